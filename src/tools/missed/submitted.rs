//! A pod as its creator submitted it, for one that has no template.
//!
//! The apiserver records who set each field before it calls any webhook. So a field with no manager was added in
//! admission. Sent again, such fields would make a careless injector add its container twice, and would let one webhook
//! change a container that another had added after it.

use serde_json::{Map, Value};

use crate::tools::manifest::value::{at, list, set, text};

/// Its labels, annotations and spec, in the form of a template.
pub(super) fn copy(pod: &Value) -> Value {
    let entries = list(pod, "/metadata/managedFields").filter(|entry| text(entry, "/subresource").is_empty());
    let managed = extract(pod, &entries.map(|entry| at(entry, "/fieldsV1")).collect::<Vec<_>>());
    // The record can be cleared, and is left out of an object that would be too large with it.
    let source = if list(&managed, "/spec/containers").len() > 0 { &managed } else { pod };
    let mut spec = at(source, "/spec").clone();
    // These are refused in a new pod, or are filled in from classes that may have changed.
    for field in ["ephemeralContainers", "priority", "preemptionPolicy", "overhead"] {
        set(&mut spec, field, Value::Null);
    }
    serde_json::json!({"metadata": at(source, "/metadata"), "spec": spec})
}

/// The part of `value` that is in any of these field sets. A set with no members stands for the whole value.
fn extract(value: &Value, sets: &[&Value]) -> Value {
    let members = || sets.iter().filter_map(|set| set.as_object()).flatten().filter(|(key, _)| *key != ".");
    match value {
        _ if members().next().is_none() => value.clone(),
        Value::Object(fields) => {
            let field = |(key, value): (&String, &Value)| {
                let member = format!("f:{key}");
                let inner: Vec<_> = sets.iter().filter_map(|set| set.get(&member)).collect();
                (!inner.is_empty()).then(|| (key.clone(), extract(value, &inner)))
            };
            fields.iter().filter_map(field).collect()
        }
        Value::Array(items) => {
            let parse = |(key, set): (&String, _)| Some((serde_json::from_str(key.strip_prefix("k:")?).ok()?, set));
            let keyed: Vec<(Map<String, Value>, &Value)> = members().filter_map(parse).collect();
            let item = |item: &Value| {
                let has_key = |key: &Map<_, _>| key.iter().all(|(field, value)| item.get(field) == Some(value));
                let inner: Vec<_> = keyed.iter().filter(|(key, _)| has_key(key)).map(|(_, set)| *set).collect();
                // `kubectl set image` manages one field of an injected container, and not the container itself.
                let is_whole = |set: &&Value| set.as_object().is_some_and(|it| it.is_empty() || it.contains_key("."));
                inner.iter().any(is_whole).then(|| extract(item, &inner))
            };
            items.iter().filter_map(item).collect()
        }
        _ => value.clone(),
    }
}
