//! The `test` operation: containers by structure, scalars by their text.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::Value;

use super::document::{Document, Null};
use super::failure::Failure;
use crate::verdict::json::{Json, Kind};

/// Null equals nothing here. Only a map compares its nulls; in a list, one panics the apiserver.
pub(super) fn equal<'a>(document: &mut Document<'a>, found: &Value, expected: Json<'a>) -> Result<bool, Failure> {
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
