//! Values as block YAML that means the same under YAML 1.1 and 1.2.

use std::fmt::Write;

use serde_json::Value;

use super::scalar;

pub(crate) fn to_yaml(value: &Value) -> String {
    block(value, 0)
}

/// A value that starts where the cursor is, at column `indent`, and ends with a line break.
fn block(value: &Value, indent: usize) -> String {
    let entries: Vec<_> = match value {
        Value::Object(map) if !map.is_empty() => map.iter().map(|(key, value)| member(key, value, indent)).collect(),
        Value::Array(list) if !list.is_empty() => list.iter().map(|value| item(value, indent)).collect(),
        Value::String(text) if is_lines(text) => {
            return format!("|\n{}", text.lines().map(|line| format!("{:indent$}{line}\n", "")).collect::<String>());
        }
        Value::String(text) => return string(text) + "\n",
        other => return format!("{other}\n"),
    };
    entries.join(&" ".repeat(indent))
}

pub(super) fn member(key: &str, value: &Value, indent: usize) -> String {
    let inner = match value {
        Value::Object(map) if !map.is_empty() => indent + 2,
        Value::Array(list) if !list.is_empty() => indent,
        _ => return format!("{}: {}", string(key), block(value, indent + 2)),
    };
    format!("{}:\n{:inner$}{}", string(key), "", block(value, inner))
}

pub(super) fn item(value: &Value, indent: usize) -> String {
    format!("- {}", block(value, indent + 2))
}

/// Whether a literal block, with no indicator, holds exactly this text.
fn is_lines(text: &str) -> bool {
    let is_plain = |line: &str| !line.trim().is_empty() && line.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    !text.starts_with(' ') && text.strip_suffix('\n').is_some_and(|text| text.split('\n').all(is_plain))
}

fn string(text: &str) -> String {
    let plain = text.strip_prefix("--").unwrap_or(text).starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_./:@=+-".contains(&byte))
        && !text.ends_with(':')
        && scalar::resolve(text).is_string();
    if plain {
        return text.to_owned();
    }
    // JSON reads best between single quotes.
    if text.contains('"') && text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return format!("'{}'", text.replace('\'', "''"));
    }
    let mut quoted = String::new();
    for c in Value::from(text).to_string().chars() {
        match c {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                let _ = write!(quoted, "\\u{:04x}", u32::from(c));
            }
            _ => quoted.push(c),
        }
    }
    quoted
}
