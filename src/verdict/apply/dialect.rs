//! What each operation means to the apiserver.

use bumpalo::Bump;
use serde_json::Value;

use super::compare;
use super::document::{Document, Null};
use super::failure::Failure;
use super::patch::{Operation, Verb, operations};
use crate::verdict::fault::Stop;
use crate::verdict::json::{Json, Kind, MAX_DEPTH};

/// How many bytes the `copy` operations of one patch may add.
pub(crate) const COPY_LIMIT: usize = 3 * 1024 * 1024;

/// The first Kubernetes whose library (v4.13.0) refuses to replace the root with a scalar. Older ones mean to, but wrap a
/// nil error, and so do nothing.
const REFUSES_SCALAR_ROOT: u32 = 35;

/// `minor_version` is the apiserver's, which is asked for only where versions differ.
pub(in crate::verdict) fn apply<'a>(
    object: Json<'a>,
    patch: Json<'a>,
    arena: &'a Bump,
    minor_version: impl Fn() -> Option<u32>,
) -> Result<Document<'a>, Stop> {
    let mut document = Document::new(object, arena);
    for (index, operation) in operations(patch).enumerate() {
        match step(&mut document, &operation) {
            Err(Failure::ScalarRoot) if minor_version() < Some(REFUSES_SCALAR_ROOT) => {}
            result => result.map_err(|failure| failure.explain(index, &operation))?,
        }
    }
    Ok(document)
}

pub(super) fn step<'a>(document: &mut Document<'a>, operation: &Operation<'a>) -> Result<(), Failure> {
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
                // Older versions of the library panic here, and newer ones let it pass.
                (found, value) if !value.exists() => document.leaves.null(found).map(drop).ok_or(Failure::NoValue),
                (found, value)
                    if value.is_null() && matches!(document.leaves.null(found), Some(Null::Plain | Null::Added)) =>
                {
                    Ok(())
                }
                (found, value) if compare::equal(document, found, value)? => Ok(()),
                _ => Err(Failure::TestFailed),
            }
        }
    }
}

fn new_value<'a>(document: &mut Document<'a>, value: Json<'a>) -> Result<Value, Failure> {
    match value.kind() {
        Kind::Null if value.exists() => document.leaves.hold_null(Null::Added),
        _ => document.leaves.hold(value, true),
    }
}

fn replace_root<'a>(document: &mut Document<'a>, value: Json<'a>) -> Result<(), Failure> {
    match value.kind() {
        Kind::Map | Kind::List => document.root = document.leaves.hold(value, true)?,
        _ if !value.exists() => return Err(Failure::NoValue),
        _ => return Err(Failure::ScalarRoot),
    }
    Ok(())
}

/// A copy is the source written out and read again, and its size counts against the limit.
fn copy_of(document: &mut Document<'_>, source: &Value) -> Result<Value, Failure> {
    if source.is_null() {
        return Ok(Value::Null);
    }
    let mut text = String::new();
    document.leaves.write(source, &mut text);
    document.copied += text.len();
    if document.copied > COPY_LIMIT {
        return Err(Failure::CopyLimit);
    }
    if text == "null" { document.leaves.hold_null(Null::Copied) } else { document.leaves.hold_text(&text) }
}
