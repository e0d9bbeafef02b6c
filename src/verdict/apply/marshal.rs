//! Writes a value as Go's `json.Marshal` does, since both the copy limit and a later `test` see that text.

use serde_json::Value;

use crate::verdict::json::{Json, Kind};

/// `leaves` gives the JSON that a leaf of the tree stands for.
pub(super) fn write<'a>(leaves: &impl Fn(&Value) -> Json<'a>, value: &Value, out: &mut String) {
    match value {
        Value::Object(map) => separated(out, ['{', '}'], map.iter(), |out, (key, member)| {
            escape_html(&Value::from(key.as_str()).to_string(), out);
            out.push(':');
            write(leaves, member, out);
        }),
        Value::Array(list) => separated(out, ['[', ']'], list.iter(), |out, item| write(leaves, item, out)),
        leaf => write_json(leaves(leaf), escape_html, out),
    }
}

/// Writes a value without white space, passing the text of each string through `text`.
pub(super) fn write_json(json: Json<'_>, text: fn(&str, &mut String), out: &mut String) {
    match json.kind() {
        Kind::Map => separated(out, ['{', '}'], json.members(), |out, (key, member)| {
            write_json(key, text, out);
            out.push(':');
            write_json(member, text, out);
        }),
        Kind::List => separated(out, ['[', ']'], json.items(), |out, item| write_json(item, text, out)),
        Kind::String => {
            out.push('"');
            text(json.raw(), out);
            out.push('"');
        }
        Kind::Null => out.push_str("null"),
        // What is unread came from Go, or from here, and is in this form already.
        _ => out.push_str(json.raw()),
    }
}

fn separated<T>(
    out: &mut String,
    [open, close]: [char; 2],
    items: impl Iterator<Item = T>,
    each: impl Fn(&mut String, T),
) {
    out.push(open);
    for (index, item) in items.enumerate() {
        if index > 0 {
            out.push(',');
        }
        each(out, item);
    }
    out.push(close);
}

fn escape_html(text: &str, out: &mut String) {
    for c in text.chars() {
        match c {
            '<' => out.push_str("\\u003c"),
            '>' => out.push_str("\\u003e"),
            '&' => out.push_str("\\u0026"),
            '\u{2028}' => out.push_str("\\u2028"),
            '\u{2029}' => out.push_str("\\u2029"),
            _ => out.push(c),
        }
    }
}
