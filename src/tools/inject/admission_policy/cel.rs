//! Pieces of CEL. Whatever comes from a manifest enters an expression through [`literal`], and so stays data.

use std::fmt::Write;

use serde_json::Value;

/// A JSON value as a CEL literal, on one line.
pub(super) fn literal(value: impl Into<Value>) -> String {
    write(&value.into(), 0)
}

/// The same, with a line for each item down to `levels` deep.
pub(super) fn write(value: &Value, levels: usize) -> String {
    // The items of a CEL list or map must have one type.
    let inner = |item: &Value, is_all_text: bool| {
        let text = write(item, levels.saturating_sub(1));
        if is_all_text { text } else { format!("dyn({text})") }
    };
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::String(text) => return string(text),
        Value::Array(list) => {
            let is_all_text = list.iter().all(Value::is_string);
            ('[', list.iter().map(|item| inner(item, is_all_text)).collect(), ']')
        }
        Value::Object(map) => {
            let is_all_text = map.values().all(Value::is_string);
            ('{', map.iter().map(|(key, item)| format!("{}: {}", string(key), inner(item, is_all_text))).collect(), '}')
        }
        other => return other.to_string(),
    };
    if levels == 0 || items.len() < 2 {
        return format!("{open}{}{close}", items.join(", "));
    }
    format!("{open}\n{}\n{close}", indent(&items.join(",\n")))
}

fn string(text: &str) -> String {
    let mut quoted = String::from('"');
    for letter in text.chars() {
        let _ = match letter {
            '"' | '\\' => write!(quoted, "\\{letter}"),
            ' '..='~' => write!(quoted, "{letter}"),
            _ => write!(quoted, "\\U{:08x}", u32::from(letter)),
        };
    }
    quoted + "\""
}

fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

/// The arguments of this function and of those below are expressions.
pub(super) fn add(path: &str, value: &str) -> String {
    format!(r#"JSONPatch{{op: "add", path: {path}, value: {value}}}"#)
}

pub(super) fn replace(path: &str, value: &str) -> String {
    format!(r#"JSONPatch{{op: "replace", path: {path}, value: {value}}}"#)
}

pub(super) fn remove(path: &str) -> String {
    format!(r#"JSONPatch{{op: "remove", path: {path}}}"#)
}

/// The operations of these lists in turn, if the condition holds.
pub(super) fn when(condition: &str, lists: &[String]) -> String {
    match lists {
        [only] if !only.contains('\n') => format!("({condition} ? {only} : [])"),
        _ => format!("({condition} ?\n{}\n: [])", indent(&lists.join(" +\n"))),
    }
}

pub(super) fn all(conditions: &[String]) -> String {
    conditions.join(" &&\n")
}

/// Adds an empty list or map to the object, if it has nothing at this pointer. The pointer is ours, and has no escapes.
pub(super) fn create_if_absent(pointer: &str, empty: &str) -> String {
    let absent = format!("!object{}.hasValue()", pointer.replace('/', ".?"));
    when(&absent, &[format!("[{}]", add(&literal(pointer), empty))])
}

/// Sets a label or an annotation. `map` is `labels` or `annotations`.
pub(super) fn set_metadata(map: &str, key: &str, value: &str) -> [String; 2] {
    let operation = add(&literal(metadata_pointer(map, key)), &literal(value));
    [create_if_absent(&format!("/metadata/{map}"), "{}"), format!("[{operation}]")]
}

pub(super) fn metadata_pointer(map: &str, key: &str) -> String {
    crate::verdict::pointer::child(&format!("/metadata/{map}"), key)
}

/// An annotation of the object, which is empty if it has none.
pub(super) fn annotation(key: &str) -> String {
    format!(r#"object.metadata.?annotations[?{}].orValue("")"#, literal(key))
}
