//! Documents to objects, and back to text.

use serde_json::Value;

use super::object::{Object, WORKLOADS, kind, list, text};
use crate::yaml::{Document, to_yaml};

/// What we read or change, beside workloads.
const OTHER_KINDS: &[&str] = &[
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
    "Service",
    "NetworkPolicy",
    "PodDisruptionBudget",
    "ServiceAccount",
    "Secret",
    "Certificate",
    "Job",
];

/// The objects that matter in all documents, with those inside lists.
pub(super) fn objects(documents: &[Document]) -> Vec<Object> {
    let mut objects = Vec::new();
    for (index, document) in documents.iter().enumerate() {
        collect(&document.value, (index, String::new()), &mut objects);
    }
    objects
}

fn collect(value: &Value, (document, pointer): (usize, String), objects: &mut Vec<Object>) {
    if is_list(value) {
        for (index, item) in list(value, "/items").iter().enumerate() {
            collect(item, (document, format!("{pointer}/items/{index}")), objects);
        }
    } else if WORKLOADS.contains(&kind(value)) || OTHER_KINDS.contains(&kind(value)) {
        objects.push(Object::new(value.clone(), Some((document, pointer))));
    }
}

fn is_list(value: &Value) -> bool {
    text(value, "/kind").ends_with("List") && value.get("items").is_some_and(Value::is_array)
}

/// The stream again. A document that means what it meant before comes out byte for byte.
pub(super) fn write(stream: &str, documents: &[Document], objects: Vec<Object>) -> String {
    let (mut values, mut added): (Vec<Option<Value>>, _) = (vec![None; documents.len()], Vec::new());
    for Object { value, place, earlier, record, .. } in objects {
        match place {
            None => added.push(value),
            Some(_) if earlier.is_none() && record.is_none() => {}
            Some((index, pointer)) => {
                let whole = values
                    .get_mut(index)
                    .zip(documents.get(index))
                    .map(|(slot, document)| slot.get_or_insert_with(|| document.value.clone()));
                if let Some(slot) = whole.and_then(|whole| whole.pointer_mut(&pointer)) {
                    *slot = value;
                }
            }
        }
    }
    let mut output = if documents.is_empty() { stream.to_owned() } else { String::with_capacity(stream.len()) };
    for (document, value) in documents.iter().zip(values) {
        match value {
            None => output += stream.get(document.range.clone()).unwrap_or_default(),
            Some(Value::Null) => {}
            Some(mut value) => {
                drop_removed(&mut value);
                output += &document.rewrite(stream, &value);
            }
        }
    }
    let is_json = documents.iter().any(Document::is_json);
    let line_break = if stream.contains("\r\n") { "\r\n" } else { "\n" };
    for value in added {
        let text = if is_json { format!("{value:#}\n") } else { format!("---\n{}", to_yaml(&value)) };
        output += if output.ends_with('\n') { "" } else { line_break };
        output += &text.replace('\n', line_break);
    }
    output
}

fn drop_removed(value: &mut Value) {
    if is_list(value)
        && let Some(Value::Array(items)) = value.get_mut("items")
    {
        items.retain(|item| !item.is_null());
        items.iter_mut().for_each(drop_removed);
    }
}
