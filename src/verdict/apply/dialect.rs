//! What each operation means to the apiserver.

use std::borrow::Cow;
use std::collections::HashMap;

use bumpalo::Bump;
use serde_json::Value;

use super::document::{Document, Null};
use super::patch::{Failure, Operation, Verb, operations};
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
                (found, value) if equal(document, found, value)? => Ok(()),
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

// The `test` operation: containers by structure, scalars by their text.

/// Null equals nothing here. Only a map compares its nulls; in a list, one panics the apiserver.
fn equal<'a>(document: &mut Document<'a>, found: &Value, expected: Json<'a>) -> Result<bool, Failure> {
    let pairs: Vec<_> = match (found, expected.kind()) {
        (_, kind) if document.leaves.null(found) == Some(Null::Copied) => {
            return Ok(kind == Kind::Map && expected.is_empty());
        }
        (Value::Object(map), Kind::Map) => {
            let expected = distinct_members(expected);
            if map.len() != expected.len() || map.keys().any(|key| !expected.contains_key(key.as_str())) {
                return Ok(false);
            }
            let pairs = map.iter().filter_map(|(key, value)| Some((value, *expected.get(key.as_str())?)));
            pairs.filter(|(found, expected)| !(found.is_null() && expected.is_null())).collect()
        }
        (Value::Array(list), Kind::List) if list.len() == expected.items().count() => {
            list.iter().zip(expected.items()).collect()
        }
        _ => return document.leaves.get(found).map_or(Ok(false), |leaf| equal_text(document, leaf.json, expected)),
    };
    for (found, expected) in pairs {
        if !equal(document, found, expected)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn equal_text<'a>(document: &mut Document<'a>, found: Json<'a>, expected: Json<'a>) -> Result<bool, Failure> {
    let found = document.leaves.read(found)?;
    let pairs: Vec<_> = match (found.kind(), expected.kind()) {
        (Kind::Map, Kind::Map) => {
            document.leaves.spend(found.members().count())?;
            let (found, expected) = (distinct_members(found), distinct_members(expected));
            if found.len() != expected.len() || found.keys().any(|key| !expected.contains_key(key)) {
                return Ok(false);
            }
            let pairs = found.iter().filter_map(|(key, value)| Some((*value, *expected.get(key)?)));
            pairs.filter(|(found, expected)| !(found.is_null() && expected.is_null())).collect()
        }
        (Kind::List, Kind::List) if found.items().count() == expected.items().count() => {
            found.items().zip(expected.items()).collect()
        }
        (Kind::List | Kind::Null, _) => return Ok(false),
        (ours, theirs) => return Ok(ours == theirs && found.raw() == expected.raw()),
    };
    for (found, expected) in pairs {
        if !equal_text(document, found, expected)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn distinct_members(map: Json<'_>) -> HashMap<Cow<'_, str>, Json<'_>> {
    map.members().map(|(key, value)| (key.text(), value)).collect()
}
