//! Objects back to text.

use serde_json::Value;

use super::record::ANNOTATION;
use crate::policy::yaml::{Document, to_yaml};
use crate::tools::manifest::value::set;
use crate::tools::manifest::{ANNOTATIONS, Id, Manifests, Object, Place, items};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// What the apiserver writes. Sent back, these make `kubectl apply` conflict, then or at some later time.
const SERVER_FIELDS: [&str; 6] =
    ["resourceVersion", "uid", "generation", "creationTimestamp", "managedFields", "selfLink"];

/// The stream again. A document that means what it meant before comes out byte for byte.
pub(super) fn write(
    stream: &str,
    documents: &[Document],
    manifests: &Manifests,
    has_changed: impl Fn(Id) -> bool,
) -> String {
    let is_live = |document: &Document| items(&document.value).iter().any(|(_, object)| object.is_live());
    let mut values: Vec<_> =
        documents.iter().map(|document| is_live(document).then(|| document.value.clone())).collect();
    let mut added = Vec::new();
    for id in manifests.ids().filter(|&id| has_changed(id)) {
        let value = manifests.object(id).0;
        let Some(Place { document, pointer }) = manifests.place(id) else {
            added.push(value);
            continue;
        };
        let whole = values.get_mut(*document).zip(documents.get(*document));
        let whole = whole.map(|(slot, document)| slot.get_or_insert_with(|| document.value.clone()));
        if let Some(slot) = whole.and_then(|whole| whole.pointer_mut(pointer)) {
            slot.clone_from(value);
        }
    }
    // Input that is one List stays one document, which is all that a reader of JSON may take.
    if let ([document], [slot]) = (documents, &mut values[..])
        && !added.is_empty()
        && document.value.get("kind").is_some_and(|kind| kind == "List")
        && let Some(Value::Array(items)) = slot.get_or_insert_with(|| document.value.clone()).get_mut("items")
    {
        items.extend(added.drain(..).cloned());
    }
    let mut output = if documents.is_empty() { stream.to_owned() } else { String::with_capacity(stream.len()) };
    for (document, value) in documents.iter().zip(values) {
        match value {
            None => output += stream.get(document.range.clone()).unwrap_or_default(),
            Some(Value::Null) => {}
            Some(mut value) => {
                tidy(&mut value);
                output += &document.rewrite(stream, &value);
            }
        }
    }
    let is_json = documents.iter().any(Document::is_json);
    let line_break = if stream.contains("\r\n") { "\r\n" } else { "\n" };
    for value in added {
        let text = if is_json { format!("{value:#}\n") } else { format!("---\n{}", to_yaml(value)) };
        output += if output.ends_with('\n') { "" } else { line_break };
        output += &text.replace('\n', line_break);
    }
    output
}

/// Objects that have no text of their own.
pub(super) fn write_new(objects: impl IntoIterator<Item = Value>) -> String {
    let document = |mut object: Value| {
        tidy(&mut object);
        format!("---\n{}", to_yaml(&object))
    };
    objects.into_iter().filter(|object| !object.is_null()).map(document).collect()
}

/// Whether the cluster has failopen in this object, and `kubectl apply` does not know that it put it there.
pub(super) fn resists_apply(object: Object<'_>) -> bool {
    object.is_live()
        && !object.annotation(LAST_APPLIED).and_then(Value::as_str).is_some_and(|it| it.contains(ANNOTATION))
}

/// Drops the items that were removed, and makes a manifest of each object that came from a cluster.
fn tidy(value: &mut Value) {
    let (is_live, is_list) = (Object(value).is_live(), Object(value).kind_name().ends_with("List"));
    if is_live || is_list {
        set(value, "status", Value::Null);
        if let Some(metadata) = value.get_mut("metadata") {
            SERVER_FIELDS.into_iter().for_each(|field| set(metadata, field, Value::Null));
        }
        if let Some(annotations) = value.pointer_mut(ANNOTATIONS) {
            set(annotations, LAST_APPLIED, Value::Null);
        }
    }
    if let Some(Value::Array(items)) = value.get_mut("items").filter(|_| is_list) {
        items.retain(|item| !item.is_null());
        items.iter_mut().for_each(tidy);
    }
}
