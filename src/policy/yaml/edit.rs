//! Rewrites a document entry by entry, so that what did not change keeps its comments and its spelling.

use std::ops::Range;

use serde_json::Value;

use super::tree::{Content, Entry, Node, parse};
use super::write::{self, to_yaml};

pub(super) fn rewrite(stream: &str, range: Range<usize>, tree: &Node, value: &Value) -> String {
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
    let mut old: Vec<_> =
        entries.iter().zip(starts.iter().zip(ends)).map(|(entry, (&start, &end))| (entry, start..end)).collect();

    let mut parts = Vec::new();
    for (key, value) in wanted {
        let same = |(entry, _): &(&Entry, _)| {
            if is_list { entry.node.to_value() == *value } else { entry.key.as_deref() == Some(key) }
        };
        // A list item that changed is most likely the next one that is left.
        let found = old.iter().position(same).or((is_list && !old.is_empty()).then_some(0)).map(|at| old.remove(at));
        let fresh = || if is_list { write::item(value, indent) } else { write::member(key, value, indent) };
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
