//! The object under a patch: maps and lists along the paths that the patch takes, and unbuilt leaves elsewhere.
//!
//! In the `Value` tree, a number is the index of a leaf. The json-patch crate moves leaves about without
//! looking into them, so the cost follows the patch and not the object.

use std::borrow::Cow;

use bumpalo::Bump;
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation, RemoveOperation, ReplaceOperation};
use serde_json::Value;

use super::patch::Failure;
use crate::verdict::json::{Json, Keys, Kind, MAX_DEPTH, Scan, ScanError, Token};
use crate::verdict::pointer::segments;

/// The apiserver's library has three nulls, and a patch can tell them apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Null {
    /// One that the object held, or the result of an `add` without a value.
    Plain,
    /// Written as `"value": null`. It passes a test for null, but not a test of its parent.
    Added,
    /// A copy of an added one. It reads as an empty map, and cannot be written to.
    Copied,
}

/// Bounds the memory of one check, at about 130 bytes a leaf.
const MAX_LEAVES: usize = 250_000;
/// Bounds the time of one check: values visited, scanned or shifted along a list.
const MAX_WORK: usize = 20_000_000;
const MAX_TOKENS: usize = 600_000;

pub(in crate::verdict) struct Document<'a> {
    pub(super) root: Value,
    pub(super) leaves: Leaves<'a>,
    /// Bytes added by `copy` so far.
    pub(super) copied: usize,
}

impl<'a> Document<'a> {
    pub(super) fn new(object: Json<'a>, arena: &'a Bump) -> Self {
        let mut held = Vec::with_capacity(64);
        held.push(Held::Leaf(Leaf { json: object, touched: false }));
        Self { root: Value::from(0), leaves: Leaves { held, arena, work: 0, scanned: 0 }, copied: 0 }
    }

    /// Finds the container that a pointer ends in, building each one on the way.
    pub(super) fn slot<'d>(&'d mut self, pointer: &'d str) -> Result<Slot<'d>, Failure> {
        let mut keys = segments(pointer);
        let mut key = keys.next().ok_or(Failure::NoParent)?;
        let mut parent = &mut self.root;
        self.leaves.open(parent)?;
        for next in keys {
            parent = match parent {
                Value::Object(map) => map.get_mut(&*key).ok_or(Failure::NoParent)?,
                Value::Array(list) => {
                    index(&key, list.len()).and_then(|at| list.get_mut(at)).ok_or(Failure::BadIndex)?
                }
                _ => return Err(Failure::NoParent),
            };
            self.leaves.open(parent)?;
            key = next;
        }
        if let Value::Array(list) = parent {
            // An edit shifts the items behind it, some sixteen in the time that a visit takes.
            self.leaves.spend(index(&key, list.len()).map_or(0, |at| (list.len() - at) / 16))?;
        }
        let is_container = parent.is_object() || parent.is_array() || self.leaves.null(parent) == Some(Null::Copied);
        if is_container { Ok(Slot { parent, key }) } else { Err(Failure::NoParent) }
    }

    /// The value at a pointer. A key that is missing reads as null.
    pub(super) fn peek(&mut self, pointer: &str) -> Result<Value, Failure> {
        let value = self.slot(pointer)?.get()?.cloned().unwrap_or_default();
        self.leaves.visit(&value, 0, &mut |_| {})?;
        Ok(value)
    }

    pub(super) fn peek_root(&mut self) -> Result<Value, Failure> {
        self.leaves.visit(&self.root, 0, &mut |_| {})?;
        Ok(self.root.clone())
    }

    /// A value that was sound where it stood must be checked again where it lands, `depth` levels down.
    pub(super) fn mark_moved(&mut self, value: &Value, depth: usize) -> Result<(), Failure> {
        self.leaves.visit(value, depth, &mut |leaf| leaf.touched = true)
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        self.leaves.write(&self.root, &mut text);
        text
    }

    /// The patched object, with what the patch touched marked as such.
    pub fn tokens(&self) -> Result<Vec<Token<'_>>, ScanError> {
        let mut tokens =
            Vec::with_capacity(self.leaves.get(&Value::from(0)).map_or(0, |object| object.json.0.len()) + 256);
        self.flatten(&self.root, &mut tokens)?;
        Ok(tokens)
    }

    fn flatten<'d>(&'d self, value: &'d Value, tokens: &mut Vec<Token<'d>>) -> Result<(), ScanError> {
        let touched = |token: Token<'d>| Token { touched: true, ..token };
        let start = tokens.len();
        match (value, self.leaves.get(value)) {
            (Value::Object(map), _) => {
                let keys = map.keys().fold(Keys::NONE, |keys, key| keys.with(Keys::of(key)));
                tokens.push(touched(Token { keys, ..Token::new(Kind::Map, "{") }));
                for (key, member) in map {
                    tokens.push(Token::new(Kind::String, key));
                    self.flatten(member, tokens)?;
                }
            }
            (Value::Array(list), _) => {
                tokens.push(touched(Token::new(Kind::List, "[")));
                list.iter().try_for_each(|item| self.flatten(item, tokens))?;
            }
            (_, Some(Leaf { json, touched: false })) => tokens.extend_from_slice(json.0),
            // What was copied or moved is checked where it lands, so no part of it may stay unread.
            (_, Some(Leaf { json, .. })) if json.0.iter().any(|token| token.kind == Kind::Unread) => {
                let mut text = String::new();
                self.leaves.write(value, &mut text);
                tokens.extend(Scan::TRUSTED.read(self.leaves.arena.alloc_str(&text))?.into_iter().map(touched));
            }
            (_, Some(Leaf { json, .. })) => tokens.extend(json.0.iter().copied().map(touched)),
            (_, None) => tokens.push(touched(Token::new(Kind::Null, "null"))),
        }
        let span = (tokens.len() - start) as u32;
        if let Some(first) = tokens.get_mut(start) {
            first.span = span;
        }
        if tokens.len() > MAX_TOKENS { Err(ScanError::Limit) } else { Ok(()) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Leaf<'a> {
    pub json: Json<'a>,
    touched: bool,
}

/// What a number in the tree stands for.
#[derive(Clone, Copy)]
enum Held<'a> {
    Leaf(Leaf<'a>),
    Null(Null),
}

pub(super) struct Leaves<'a> {
    held: Vec<Held<'a>>,
    arena: &'a Bump,
    work: usize,
    /// Tokens put in the arena.
    scanned: usize,
}

impl<'a> Leaves<'a> {
    pub fn get(&self, value: &Value) -> Option<Leaf<'a>> {
        if let Some(Held::Leaf(leaf)) = self.find(value) { Some(leaf) } else { None }
    }

    /// Which null this is, if it is one.
    pub fn null(&self, value: &Value) -> Option<Null> {
        if let Some(Held::Null(null)) = self.find(value) { Some(null) } else { value.is_null().then_some(Null::Plain) }
    }

    fn find(&self, value: &Value) -> Option<Held<'a>> {
        self.held.get(usize::try_from(value.as_u64()?).ok()?).copied()
    }

    pub fn hold(&mut self, json: Json<'a>, touched: bool) -> Result<Value, Failure> {
        if json.is_null() { Ok(Value::Null) } else { self.push(Held::Leaf(Leaf { json, touched })) }
    }

    pub fn hold_null(&mut self, null: Null) -> Result<Value, Failure> {
        self.push(Held::Null(null))
    }

    fn push(&mut self, held: Held<'a>) -> Result<Value, Failure> {
        if self.held.len() >= MAX_LEAVES {
            return Err(Failure::Limit);
        }
        self.held.push(held);
        Ok(Value::from(self.held.len() - 1))
    }

    /// Writes a part of the tree as Go would.
    pub fn write(&self, value: &Value, out: &mut String) {
        write(&|leaf| self.get(leaf).map_or(Json::ABSENT, |leaf| leaf.json), value, out);
    }

    /// Holds a copy. A container stays unread, so that copies that double cost bytes and not tokens.
    pub fn hold_text(&mut self, text: &str) -> Result<Value, Failure> {
        let unread = Json(self.arena.alloc([Token::new(Kind::Unread, self.arena.alloc_str(text))]));
        let json = if text.starts_with(['{', '[']) { unread } else { self.read(unread)? };
        self.hold(json, true)
    }

    /// The same value, scanned if it was unread.
    pub fn read(&mut self, json: Json<'a>) -> Result<Json<'a>, Failure> {
        if json.kind() != Kind::Unread {
            return Ok(json);
        }
        let tokens = Scan::TRUSTED.read(json.raw()).map_err(|_| Failure::Limit)?;
        self.spend(json.raw().len() / 16)?;
        self.scanned += tokens.len();
        if self.scanned > MAX_TOKENS { Err(Failure::Limit) } else { Ok(Json(self.arena.alloc_slice_copy(&tokens))) }
    }

    pub fn spend(&mut self, work: usize) -> Result<(), Failure> {
        self.work += work;
        if self.work > MAX_WORK { Err(Failure::Limit) } else { Ok(()) }
    }

    /// Turns a leaf that is a map or a list into a container of leaves.
    fn open(&mut self, value: &mut Value) -> Result<(), Failure> {
        let Some(Leaf { json, touched }) = self.get(value) else { return Ok(()) };
        let json = self.read(json)?;
        match json.kind() {
            Kind::Map => {
                let mut map = serde_json::Map::with_capacity(json.members().count().min(MAX_LEAVES) + 1);
                for (key, member) in json.members() {
                    map.insert(key.text().into_owned(), self.hold(member, touched)?);
                }
                *value = Value::Object(map);
            }
            Kind::List => *value = json.items().map(|item| self.hold(item, touched)).collect::<Result<_, _>>()?,
            _ => {}
        }
        Ok(())
    }

    /// Calls `each` on the leaves under a value. Keeping the tree shallow here keeps all recursion over it safe.
    fn visit(&mut self, value: &Value, depth: usize, each: &mut impl FnMut(&mut Leaf<'a>)) -> Result<(), Failure> {
        // A visit stands for a clone of the value too.
        self.spend(8)?;
        match value {
            _ if depth > MAX_DEPTH => Err(Failure::Limit),
            Value::Object(map) => map.values().try_for_each(|member| self.visit(member, depth + 1, each)),
            Value::Array(list) => list.iter().try_for_each(|item| self.visit(item, depth + 1, each)),
            leaf => {
                if let Some(Held::Leaf(leaf)) = leaf.as_u64().and_then(|at| self.held.get_mut(at as usize)) {
                    each(leaf);
                }
                Ok(())
            }
        }
    }
}

/// A place in a container. Its methods turn the dialect's edits into RFC 6902 ones.
pub(super) struct Slot<'d> {
    pub parent: &'d mut Value,
    key: Cow<'d, str>,
}

impl Slot<'_> {
    pub fn get(&mut self) -> Result<Option<&mut Value>, Failure> {
        match &mut *self.parent {
            Value::Array(list) => index(&self.key, list.len()).map(|at| list.get_mut(at)).ok_or(Failure::BadIndex),
            other => Ok(other.get_mut(&*self.key)),
        }
    }

    pub fn add(self, value: Value) -> Result<(), Failure> {
        let path = match &*self.parent {
            Value::Array(_) if self.key == "-" => PointerBuf::from_tokens(["-"]),
            _ => self.path(1)?,
        };
        self.edit(PatchOperation::Add(AddOperation { path, value }))
    }

    /// Sets the value here. In a map, the key need not exist.
    pub fn replace(self, value: Value) -> Result<(), Failure> {
        if !self.parent.is_array() {
            return self.add(value);
        }
        let path = self.path(0)?;
        self.edit(PatchOperation::Replace(ReplaceOperation { path, value }))
    }

    pub fn remove(mut self) -> Result<Value, Failure> {
        let value = self.get()?.ok_or(Failure::NoKey)?.take();
        let path = self.path(0)?;
        self.edit(PatchOperation::Remove(RemoveOperation { path }))?;
        Ok(value)
    }

    /// The key as a standard pointer from the parent. An insert has one `extra` place to choose from.
    fn path(&self, extra: usize) -> Result<PointerBuf, Failure> {
        Ok(match &*self.parent {
            Value::Array(list) => {
                PointerBuf::from_tokens([index(&self.key, list.len() + extra).ok_or(Failure::BadIndex)?])
            }
            _ => PointerBuf::from_tokens([&*self.key]),
        })
    }

    fn edit(self, operation: PatchOperation) -> Result<(), Failure> {
        json_patch::patch_unsafe(self.parent, &[operation]).map_err(|_| Failure::NoParent)
    }
}

/// An index among `places`, as Go's `Atoi` reads it: `+1` and `01` are 1, and a negative one counts from the end.
fn index(key: &str, places: usize) -> Option<usize> {
    let index: isize = key.parse().ok()?;
    let index = if index < 0 { places.checked_add_signed(index)? } else { index.unsigned_abs() };
    (index < places).then_some(index)
}

// Writes a value as Go's `json.Marshal` does, since both the copy limit and a later `test` see that text.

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
