//! The JSON patch from one object to another, with a test of each thing that it overwrites.

use serde_json::{Value, json};

use crate::tools::manifest::ANNOTATIONS;

/// A test for null passes only where there is nothing.
pub(super) fn test(path: &str, value: Option<&Value>) -> Value {
    json!({"op": "test", "path": path, "value": value})
}

/// The object's annotations are left out.
pub(super) fn differ(path: &str, before: &Value, after: &Value, operations: &mut Vec<Value>) {
    let mut guard = |path: &str, value| {
        if !operations.contains(&test(path, value)) {
            operations.push(test(path, value));
        }
    };
    match (before, after) {
        _ if before == after || path == ANNOTATIONS => {}
        (Value::Null, _) => {
            guard(path, None);
            operations.push(json!({"op": "add", "path": path, "value": after}));
        }
        (_, Value::Null) => operations.push(json!({"op": "remove", "path": path})),
        (Value::Object(old), Value::Object(new)) => {
            for key in new.keys().chain(old.keys().filter(|key| !new.contains_key(*key))) {
                let [old, new] = [old, new].map(|map| map.get(key).unwrap_or(&Value::Null));
                differ(&crate::verdict::pointer::child(path, key), old, new, operations);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() <= new.len() => {
            let changed = || old.iter().zip(new).enumerate().filter(|(_, (old, new))| old != new);
            for (index, (old, _)) in changed() {
                if let Some(key) = ["name", "port"].into_iter().find(|key| old.get(key).is_some()) {
                    guard(&format!("{path}/{index}/{key}"), old.get(key));
                }
            }
            changed().for_each(|(index, (old, new))| differ(&format!("{path}/{index}"), old, new, operations));
            operations.extend(
                new.iter().skip(old.len()).map(|item| json!({"op": "add", "path": format!("{path}/-"), "value": item})),
            );
        }
        _ => {
            guard(path, Some(before));
            operations.push(json!({"op": "replace", "path": path, "value": after}));
        }
    }
}
