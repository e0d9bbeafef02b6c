//! Dry-applies a patch in the apiserver's dialect, which is `evanphx/json-patch` v4.12 and not RFC 6902.
//!
//! This module gives each operation its meaning there; [`document`] has the json-patch crate carry it out.

mod compare;
mod document;
mod marshal;
mod patch;
mod repair;

use bumpalo::Bump;
use serde_json::Value;

use super::json::{Json, Kind, MAX_DEPTH};
use super::{Fault, Reason, Stop};
pub(super) use document::Document;
use document::{ADDED_NULL, COPIED_NULL};
use patch::{Operation, Verb, operations};
pub(super) use patch::{blame, read};
pub(super) use repair::mend;

/// How many bytes the `copy` operations of one patch may add.
const COPY_LIMIT: usize = 3 * 1024 * 1024;

/// Why one operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Failure {
    UnknownVerb,
    NoPointer,
    NoParent,
    NoSource,
    NoKey,
    BadIndex,
    TestFailed,
    NoValue,
    CopyLimit,
    /// A limit of ours, which says nothing about the patch.
    Limit,
}

pub(super) fn apply<'a>(object: Json<'a>, patch: Json<'a>, arena: &'a Bump) -> Result<Document<'a>, Stop> {
    let mut document = Document::new(object, arena);
    for (index, operation) in operations(patch).enumerate() {
        step(&mut document, &operation).map_err(|failure| failure.explain(index, &operation))?;
    }
    Ok(document)
}

fn step<'a>(document: &mut Document<'a>, operation: &Operation<'a>) -> Result<(), Failure> {
    let verb = operation.verb.ok_or(Failure::UnknownVerb)?;
    let path = operation.path.as_deref().ok_or(Failure::NoPointer)?;
    if path.len() > MAX_DEPTH && path.matches('/').count() > MAX_DEPTH {
        return Err(Failure::Limit);
    }
    let from = || operation.from.as_deref().ok_or(Failure::NoPointer);
    let at_source = |failure| if failure == Failure::Limit { failure } else { Failure::NoSource };
    match verb {
        Verb::Add => {
            let value = new_value(document, operation.value)?;
            document.slot(path)?.add(value)
        }
        Verb::Remove => document.slot(path)?.remove().map(drop),
        Verb::Replace if path.is_empty() => replace_root(document, operation.value),
        Verb::Replace => {
            let value = new_value(document, operation.value)?;
            document.slot(path)?.replace(value)
        }
        Verb::Move => {
            let value = document.slot(from()?).and_then(|slot| slot.remove()).map_err(at_source)?;
            document.mark_moved(&value, path.matches('/').count())?;
            document.slot(path)?.add(value)
        }
        Verb::Copy => {
            let source = document.peek(from()?).map_err(at_source)?;
            document.slot(path)?;
            let copy = copy_of(document, &source)?;
            document.slot(path)?.add(copy)
        }
        Verb::Test => {
            let found = if path.is_empty() { document.peek_root()? } else { document.peek(path)? };
            match (&found, operation.value) {
                (_, value) if !value.exists() => Err(Failure::NoValue),
                (&Value::Null | &ADDED_NULL, value) if value.is_null() => Ok(()),
                (found, value) if compare::equal(document, found, value)? => Ok(()),
                _ => Err(Failure::TestFailed),
            }
        }
    }
}

fn new_value<'a>(document: &mut Document<'a>, value: Json<'a>) -> Result<Value, Failure> {
    match value.kind() {
        Kind::Null if value.exists() => Ok(ADDED_NULL),
        _ => document.leaves.hold(value, true),
    }
}

fn replace_root<'a>(document: &mut Document<'a>, value: Json<'a>) -> Result<(), Failure> {
    match value.kind() {
        Kind::Map | Kind::List => document.root = document.leaves.hold(value, true)?,
        _ if !value.exists() => return Err(Failure::NoValue),
        // The library means to refuse a scalar, but wraps a nil error, and so does nothing.
        _ => {}
    }
    Ok(())
}

/// A copy is the source written out and read again, and its size counts against the limit.
fn copy_of(document: &mut Document<'_>, source: &Value) -> Result<Value, Failure> {
    if source.is_null() {
        return Ok(Value::Null);
    }
    let mut text = String::new();
    marshal::write(&document.leaves, source, &mut text);
    document.copied += text.len();
    if document.copied > COPY_LIMIT {
        return Err(Failure::CopyLimit);
    }
    if text == "null" { Ok(COPIED_NULL) } else { document.leaves.hold_text(&text) }
}

impl Failure {
    fn explain(self, index: usize, operation: &Operation<'_>) -> Stop {
        let (rule, problem, hint) = match self {
            Self::Limit => return Stop::Limit,
            Self::UnknownVerb => (
                "unknown-op",
                "op is not add, remove, replace, move, copy or test",
                "Write op, path, from and value, and the verb, in lower case.",
            ),
            Self::NoPointer => ("no-pointer", "path or from is missing or not a string", "Give a JSON pointer."),
            Self::NoParent => (
                "missing-parent",
                "doc is missing path: its parent does not exist",
                "Add the parent map or list first, start the path with /, and write a / inside a key as ~1.",
            ),
            Self::NoSource => ("missing-source", "from does not exist", "Move or copy only what the object has."),
            Self::NoKey => ("missing-key", "there is nothing to remove", "Remove only what the object has."),
            Self::BadIndex => (
                "bad-index",
                "the list has no such index",
                "Append with /-, and remember that earlier operations shift the indices.",
            ),
            Self::TestFailed => (
                "test-failed",
                "the test does not hold",
                "The apiserver compares text: 1 is not 1.0, and an escaped character is not a plain one.",
            ),
            Self::NoValue => ("no-value", "the operation needs a value", "Give a value, if only null."),
            Self::CopyLimit => ("copy-limit", "the copies add more than 3 MiB", "Copy less."),
        };
        let pointer = if self == Self::NoSource { &operation.from } else { &operation.path };
        let fault = Fault::new(Reason::PatchApply, rule, problem).hint(hint).by(Some(index));
        Stop::from(match pointer.as_deref() {
            None | Some("") => fault,
            Some(pointer) => fault.at(pointer),
        })
    }
}
