//! Reading and changing JSON whose shape is not known.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};

/// Declares views, each of which wraps a value.
macro_rules! views {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) struct $name<'v>(pub &'v serde_json::Value);
    )*};
}
pub(super) use views;

/// Null if there is nothing there. The pointer has keys only, and no escapes.
pub(crate) fn at<'v>(value: &'v Value, pointer: &str) -> &'v Value {
    pointer.split('/').skip(1).try_fold(value, |value, key| value.get(key)).unwrap_or(&Value::Null)
}

pub(crate) fn text<'v>(value: &'v Value, pointer: &str) -> &'v str {
    at(value, pointer).as_str().unwrap_or_default()
}

/// A field of bytes, in base64 that may have line breaks. Empty if it is not that.
pub(super) fn bytes(value: &Value, pointer: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(text(value, pointer).replace(['\r', '\n'], "")).unwrap_or_default()
}

pub(crate) fn list<'v>(value: &'v Value, pointer: &str) -> std::slice::Iter<'v, Value> {
    at(value, pointer).as_array().map_or(&[][..], Vec::as_slice).iter()
}

pub(crate) fn texts<'v>(value: &'v Value, pointer: &str) -> impl Iterator<Item = &'v str> + Clone + use<'v> {
    list(value, pointer).filter_map(Value::as_str)
}

pub(super) fn port(value: &Value, pointer: &str) -> Option<u16> {
    at(value, pointer).as_u64()?.try_into().ok().filter(|&port| port != 0)
}

pub(super) fn is_tcp(port: &Value) -> bool {
    matches!(text(port, "/protocol"), "" | "TCP")
}

pub(crate) fn list_mut<'v>(value: &'v mut Value, pointer: &str) -> impl Iterator<Item = &'v mut Value> + use<'v> {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Sets a member of a map, in its old position if it has one. Null removes it.
pub(crate) fn set(map: &mut Value, key: &str, value: impl Into<Value>) {
    match (map.as_object_mut(), value.into()) {
        (Some(map), Value::Null) => _ = map.shift_remove(key),
        (Some(map), value) => _ = map.insert(key.to_owned(), value),
        (None, _) => {}
    }
}

/// The same at a pointer, whose parents need not exist yet. Only a key that does exist may have an escape.
pub(crate) fn put(value: &mut Value, pointer: &str, new: impl Into<Value>) {
    let (new, (parent, key)) = (new.into(), pointer.rsplit_once('/').unwrap_or_default());
    if let Some(old) = value.pointer_mut(pointer).filter(|_| !new.is_null()) {
        *old = new;
        return;
    }
    if !new.is_null() && value.pointer(parent).is_none_or(Value::is_null) {
        put(value, parent, Map::new());
    }
    value.pointer_mut(parent).into_iter().for_each(|map| set(map, key, new.clone()));
}

/// Appends to a list, which need not exist yet.
pub(crate) fn push(value: &mut Value, pointer: &str, item: Value) {
    match value.pointer_mut(pointer) {
        Some(Value::Array(items)) => items.push(item),
        _ => put(value, pointer, vec![item]),
    }
}

/// Sets a member of an object's `metadata`, if it has that.
pub(crate) fn set_metadata(object: &mut Value, key: &str, value: impl Into<Value>) {
    if let Some(metadata) = object.get_mut("metadata") {
        set(metadata, key, value);
    }
}
