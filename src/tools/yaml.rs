//! Writes values as block YAML that means the same under YAML 1.1 and 1.2, afresh or over a document's own text.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;
use std::ops::Range;

use serde_json::Value;

use crate::policy::yaml::Document;
use crate::policy::yaml::tree::{self, Content, Entry, Node, parse};

/// A document's text in `stream`, changed as little as it takes to mean `value`.
pub(crate) fn rewrite(stream: &str, document: &Document, value: &Value) -> String {
    let original = stream.get(document.range.clone()).unwrap_or_default();
    let text = match &document.tree {
        _ if *value == document.value => return original.to_owned(),
        None => format!("{value:#}\n"),
        Some(tree) => rewrite_yaml(stream, document.range.clone(), tree, value),
    };
    if original.contains("\r\n") { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text }
}

/// Goes entry by entry, so that what did not change keeps its comments and its spelling.
fn rewrite_yaml(stream: &str, range: Range<usize>, tree: &Node, value: &Value) -> String {
    // Anchors and unusual layouts can defeat the edit, so it counts only if it reads back right.
    let reads_back = |text: &String| matches!(parse(text).as_deref(), Ok([root]) if root.node.to_value() == *value);
    container(stream, range.clone(), tree, value).filter(reads_back).unwrap_or_else(|| {
        let lines = stream.get(range.clone()).unwrap_or_default().lines();
        let comments: String = lines
            .take_while(|line| line.starts_with('#') || line.trim() == "---")
            .filter(|line| line.starts_with('#'))
            .flat_map(|line| [line, "\n"])
            .collect();
        let marked = range.start > 0 || stream.starts_with("---");
        format!("{}{comments}{}", if marked { "---\n" } else { "" }, to_yaml(value))
    })
}

/// The text of `range`, which ends with the block container `node`, edited so that the container means `value`.
fn container(stream: &str, range: Range<usize>, node: &Node, value: &Value) -> Option<String> {
    let (entries, wanted): (_, Vec<(&str, &Value)>) = match (&node.content, value) {
        (Content::Map(entries), Value::Object(map)) => {
            (entries, map.iter().map(|(key, value)| (key.as_str(), value)).collect())
        }
        (Content::List(entries), Value::Array(list)) => (entries, list.iter().map(|value| ("", value)).collect()),
        _ => return None,
    };
    let is_list = value.is_array();
    let start_of = |entry: &Entry| {
        if is_list {
            stream.get(..entry.start)?.trim_end().strip_suffix('-').map(str::len)
        } else {
            entry.key.as_ref().map(|_| entry.start)
        }
    };
    let starts: Vec<_> = entries.iter().map(start_of).collect::<Option<_>>()?;
    let first = *starts.first().filter(|first| node.block && range.contains(first) && !wanted.is_empty())?;
    let indent = stream.get(..first)?.chars().rev().take_while(|&c| c != '\n').count();
    let ends = starts.iter().skip(1).chain([&range.end]);
    let mut old: BTreeMap<_, _> =
        entries.iter().zip(starts.iter().zip(ends).map(|(&start, &end)| start..end)).enumerate().collect();
    // A map's entry is known by its key, and a list's by its value.
    let mut positions = HashMap::<_, BTreeSet<usize>>::new();
    for (index, entry) in entries.iter().enumerate() {
        positions
            .entry(if is_list { entry.node.to_value() } else { entry.key.clone().into() })
            .or_default()
            .insert(index);
    }

    let mut parts = Vec::new();
    for (key, value) in wanted {
        let same = if is_list { positions.get_mut(value) } else { positions.get_mut(&key.into()) };
        let same = same.and_then(|same| std::iter::from_fn(|| same.pop_first()).find_map(|index| old.remove(&index)));
        // A list item that changed is most likely the next one that is left.
        let found = same.or_else(|| is_list.then(|| old.pop_first()).flatten().map(|(_, entry)| entry));
        let fresh = || if is_list { item(value, indent) } else { member(key, value, indent) };
        parts.push(match found {
            Some((entry, range)) if entry.node.to_value() == *value => whole_lines(stream.get(range)?),
            Some((entry, range)) => container(stream, range.clone(), &entry.node, value)
                .unwrap_or_else(|| fresh() + &trailing_comments(stream.get(range).unwrap_or_default())),
            None => fresh(),
        });
    }
    Some(stream.get(range.start..first)?.to_owned() + &parts.join(&" ".repeat(indent)))
}

/// An entry's range runs on into the indentation of the next.
fn whole_lines(text: &str) -> String {
    let text = text.trim_end_matches(' ');
    if text.ends_with('\n') { text.to_owned() } else { format!("{text}\n") }
}

/// The comment lines at the end of an entry, which belong to the next one.
fn trailing_comments(text: &str) -> String {
    let text = whole_lines(text);
    let lines = text
        .split_inclusive('\n')
        .rev()
        .take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'));
    text.get(text.len() - lines.map(str::len).sum::<usize>()..).unwrap_or_default().to_owned()
}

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

fn member(key: &str, value: &Value, indent: usize) -> String {
    let inner = match value {
        Value::Object(map) if !map.is_empty() => indent + 2,
        Value::Array(list) if !list.is_empty() => indent,
        _ => return format!("{}: {}", string(key), block(value, indent + 2)),
    };
    format!("{}:\n{:inner$}{}", string(key), "", block(value, inner))
}

fn item(value: &Value, indent: usize) -> String {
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
        && tree::resolve(text).is_string();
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::yaml::read;

    fn value(text: &str) -> Value {
        read(text).unwrap().remove(0).value
    }

    #[test]
    fn a_rewrite_keeps_comments_and_spelling() {
        let text = "# top\na: 0644 # mode\nlist:\n  - name: x # first\n    port: 1\n  # between\n  - name: w\nz: 'q'";
        let document = read(text).unwrap().remove(0);
        let mut changed = document.value.clone();
        changed["list"][0]["port"] = json!("on");
        changed["list"].as_array_mut().unwrap().push(json!({"name": "new"}));
        let expected = "# top\na: 0644 # mode\nlist:\n  - name: x # first\n    port: \"on\"\n  \
                        # between\n  - name: w\n  - name: new\nz: 'q'\n";
        assert_eq!(rewrite(text, &document, &changed), expected);
    }

    #[test]
    fn a_change_under_an_anchor_does_not_reach_its_alias() {
        let text = "a: &x\n  k: 1\nb: *x\n";
        let changed = json!({"a": {"k": 2}, "b": {"k": 1}});
        assert_eq!(value(&rewrite(text, &read(text).unwrap()[0], &changed)), changed);
    }

    #[test]
    fn any_string_survives_being_written() {
        let mut random = fastrand::Rng::with_seed(3);
        let parts = [
            "on", "0", "7", "e", ":", " ", "#", "-", "\n", "'", "\"", "\\", "é", "\u{85}", "\u{feff}", "<<", "~", ".",
            "a", "/",
        ];
        for _ in 0..5000 {
            let text: String = (0..random.usize(..4)).map(|_| *random.choice(&parts).unwrap()).collect();
            let written = json!({&text: [text, {"k": [[text]], "text": text}]});
            assert_eq!(value(&to_yaml(&written)), written);
        }
    }
}
