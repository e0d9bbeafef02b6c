//! Parser events to a tree that shares aliased nodes, so that its expanded size is known before it is expanded.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, Span, StructureStyle};
use serde_json::{Map, Value};

use super::text::{Error, line_at};

/// The parser's own limits do not count what aliases add.
const MAX_DEPTH: usize = 512;

pub(crate) struct Node {
    pub content: Content,
    /// It is laid out by indentation, so that its entries can be edited line by line.
    pub block: bool,
    /// About how many bytes it takes when written without aliases.
    size: usize,
    /// How many values it has then, itself included.
    values: usize,
    depth: usize,
}

pub(crate) enum Content {
    Scalar(Value),
    List(Vec<Entry>),
    Map(Vec<Entry>),
}

pub(crate) struct Entry {
    /// Where the key starts; for a list item, where its value does.
    pub start: usize,
    /// Empty in a list, and `None` for the merge key.
    pub key: Option<String>,
    pub node: Rc<Node>,
}

pub(crate) struct Root {
    pub node: Rc<Node>,
    pub start: usize,
    pub line: usize,
    pub repeated_key: Option<String>,
}

impl Node {
    pub fn to_value(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(|item| item.node.to_value()).collect(),
            Content::Map(entries) => {
                let mut map = Map::with_capacity(entries.len());
                for entry in entries {
                    match (&entry.key, entry.node.to_value()) {
                        (Some(key), value) => drop(map.insert(key.clone(), value)),
                        // As in kubectl, a merge overrides the keys before it, and the first of several maps wins.
                        (None, Value::Array(maps)) => maps.into_iter().rev().for_each(|merged| merge(&mut map, merged)),
                        (None, merged) => merge(&mut map, merged),
                    }
                }
                map.into()
            }
        }
    }
}

fn merge(map: &mut Map<String, Value>, merged: Value) {
    if let Value::Object(merged) = merged {
        map.extend(merged);
    }
}

pub(crate) fn parse(text: &str) -> Result<Vec<Root>, Error> {
    let mut builder = Builder::default();
    let options = granit_parser::options! { block_scalar_eof_without_line_feed: true };
    for event in Parser::new_from_str_with_options(text, options) {
        let step = match event {
            Ok((event, span)) => {
                builder.take(event, &span, text).map_err(|cause| (span.start.line(), cause.to_owned()))
            }
            Err(error) => Err((error.marker().line(), error.info())),
        };
        step.map_err(|(line, cause)| Error { document: builder.ended + 1, line, cause })?;
    }
    Ok(builder.roots)
}

#[derive(Default)]
struct Builder {
    roots: Vec<Root>,
    ended: usize,
    open: Vec<Open>,
    anchors: HashMap<usize, Rc<Node>>,
    /// Bytes that aliases have added to the stream.
    expanded: usize,
    /// Values that are written out, and that aliases have added.
    values: usize,
    aliased: usize,
    document_start: usize,
    repeated_key: Option<String>,
}

struct Open {
    is_map: bool,
    block: bool,
    anchor: usize,
    start: usize,
    line: usize,
    entries: Vec<Entry>,
    /// A key that waits for its value, and where it starts.
    key: Option<(Option<String>, usize)>,
}

impl Builder {
    fn take(&mut self, event: Event<'_>, span: &Span, text: &str) -> Result<(), &'static str> {
        let (start, line) = (span.start.byte_offset().unwrap_or(0), span.start.line());
        let open = |is_map, style, anchor| Open {
            is_map,
            block: style == StructureStyle::Block,
            anchor,
            start,
            line,
            entries: Vec::new(),
            key: None,
        };
        match event {
            Event::DocumentStart { .. } => {
                self.document_start = text.get(..start).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
            }
            Event::DocumentEnd { .. } => self.ended += 1,
            Event::SequenceStart { style, anchor_id, .. } => self.open.push(open(false, style, anchor_id)),
            Event::MappingStart { style, anchor_id, .. } => self.open.push(open(true, style, anchor_id)),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => return self.close(),
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let tag = tag.as_ref().map(|tag| tag.core_suffix());
                let is_text = tag.map_or(!matches!(style, ScalarStyle::Plain { .. }), |suffix| {
                    matches!(suffix, None | Some("str" | "binary"))
                });
                let scalar = if is_text { Value::from(&*value) } else { resolve(&value) };
                let node =
                    Node { content: Content::Scalar(scalar), block: false, size: value.len() + 8, values: 1, depth: 0 };
                return self.place(Rc::new(node), anchor_id, (start, line), !is_text && value == "<<");
            }
            Event::Alias { anchor_id, .. } => {
                let node = self.anchors.get(&anchor_id).cloned().ok_or("an alias may not refer to what contains it")?;
                self.expanded += node.size;
                if text.len() + self.expanded > MAX_INPUT {
                    return Err("aliases expand the input past 64 MiB");
                }
                self.aliased += node.values;
                if self.aliased > MAX_ALIASED_VALUES {
                    return Err("aliases add over 250,000 values");
                }
                return self.place(node, 0, (start, line), false);
            }
            _ => {}
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), &'static str> {
        let Some(Open { is_map, block, anchor, start, line, entries, .. }) = self.open.pop() else { return Ok(()) };
        let size =
            entries.iter().map(|entry| entry.node.size + entry.key.as_ref().map_or(0, String::len)).sum::<usize>() + 8;
        let depth = 1 + entries.iter().map(|entry| entry.node.depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err("this is nested too deeply");
        }
        if is_map && self.repeated_key.is_none() {
            let mut seen = HashSet::new();
            self.repeated_key =
                entries.iter().filter_map(|entry| entry.key.as_ref()).find(|key| !seen.insert(*key)).cloned();
        }
        let values = 1 + entries.iter().map(|entry| entry.node.values).sum::<usize>();
        let content = if is_map { Content::Map(entries) } else { Content::List(entries) };
        self.place(Rc::new(Node { content, block, size, values, depth }), anchor, (start, line), false)
    }

    fn place(
        &mut self,
        node: Rc<Node>,
        anchor: usize,
        (start, line): (usize, usize),
        merges: bool,
    ) -> Result<(), &'static str> {
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        self.values += usize::from(self.open.last().is_none_or(|parent| !parent.is_map || parent.key.is_some()));
        if self.values > MAX_VALUES {
            return Err(TOO_MANY_VALUES);
        }
        let Some(parent) = self.open.last_mut() else {
            self.roots.push(Root { node, start: self.document_start, line, repeated_key: self.repeated_key.take() });
            return Ok(());
        };
        match (parent.is_map, parent.key.take(), &node.content) {
            (false, ..) => parent.entries.push(Entry { start, key: Some(String::new()), node }),
            (true, Some((None, _)), Content::Scalar(_)) => return Err("<< takes a map, or a list of maps"),
            (true, Some((key, start)), _) => parent.entries.push(Entry { start, key, node }),
            (true, None, Content::Scalar(key)) => {
                let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
                parent.key = Some(((!merges).then_some(key), start));
            }
            (true, None, _) => return Err("a key must be a scalar: is this a template that has not been rendered?"),
        }
        if parent.entries.len() > MAX_ENTRIES { Err(TOO_MANY_ENTRIES) } else { Ok(()) }
    }
}

// What an unquoted scalar means to kubectl, which reads YAML 1.1.

pub(crate) fn resolve(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        _ if text.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '+' | '-' | '.')) => {
            let digits = text.replace('_', "");
            integer(&digits).or_else(|| float(&digits)).unwrap_or_else(|| text.into())
        }
        _ => text.into(),
    }
}

fn integer(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    let magnitude = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    if text.starts_with('-') { 0_i64.checked_sub_unsigned(magnitude).map(Value::from) } else { Some(magnitude.into()) }
}

/// kubectl sends a whole float as an integer.
fn float(text: &str) -> Option<Value> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
    Some(if number.fract() == 0.0 && number.abs() < 9e15 { (number as i64).into() } else { number.into() })
}

// How much input we take. Memory goes by the number of values, of which a few bytes can make very many.

/// The most bytes that a stream may have, both as written and with its aliases expanded.
pub(crate) const MAX_INPUT: usize = 64 << 20;
/// Manifests have over 16 bytes for each value.
const MAX_VALUES: usize = MAX_INPUT / 16;
const TOO_MANY_VALUES: &str = "there are over 4 million values";
/// An object of 1.5 MB, the most that etcd stores, has far fewer in any one list or map.
const MAX_ENTRIES: usize = 500_000;
const TOO_MANY_ENTRIES: &str = "a list or a map has over 500,000 entries";
const MAX_ALIASED_VALUES: usize = 250_000;

/// Counts the values of JSON before it is parsed.
pub(super) fn check_json(text: &str) -> Result<(), Error> {
    let (mut values, mut open, mut in_string, mut bytes) = (0, Vec::new(), false, text.bytes().enumerate());
    while let Some((at, byte)) = bytes.next() {
        match (in_string, byte) {
            (true, b'\\') => drop(bytes.next()),
            (_, b'"') => in_string = !in_string,
            (false, b'[' | b'{') => open.push(1_usize),
            (false, b']' | b'}') => drop(open.pop()),
            (false, b',') => open.last_mut().into_iter().for_each(|entries| *entries += 1),
            _ => continue,
        }
        values += usize::from(!in_string && matches!(byte, b'[' | b'{' | b','));
        let is_too_long = open.last().is_some_and(|&entries| entries > MAX_ENTRIES);
        if is_too_long || values > MAX_VALUES {
            let cause = if is_too_long { TOO_MANY_ENTRIES } else { TOO_MANY_VALUES }.to_owned();
            return Err(Error { document: 1, line: line_at(text.as_bytes(), at), cause });
        }
    }
    Ok(())
}
