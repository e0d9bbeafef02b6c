//! Writes a plan as the manifests themselves. Its requirements need no check, since it was made from these very objects.

use std::collections::BTreeMap;

use serde_json::Value;

use super::plan::{Edit, Plan};
use super::record::{ANNOTATION, change_port, container_mut, list_of, restate};
use crate::policy::yaml::Document;
use crate::tools::manifest::value::{list_mut, push, put, set, set_metadata};
use crate::tools::manifest::{
    ANNOTATIONS, Container, Id, Manifests, NetworkPolicy, Object, Place, PortRef, SERVICE_PORTS, ServicePort,
    TEMPLATE_ANNOTATIONS, Workload, items,
};
use crate::tools::yaml::{rewrite, to_yaml};
use crate::verdict::pointer::child;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// What the apiserver writes. Sent back, these make `kubectl apply` conflict, then or at some later time.
const SERVER_FIELDS: [&str; 6] =
    ["resourceVersion", "uid", "generation", "creationTimestamp", "managedFields", "selfLink"];

/// The objects to write.
pub(super) struct Objects {
    /// Those that take the place of one in the input. Null removes it.
    changed: BTreeMap<Id, Value>,
    added: Vec<Value>,
}

impl Objects {
    /// Objects as they are once an earlier run has been undone.
    pub fn restored(manifests: &Manifests, undone: impl IntoIterator<Item = Id>) -> Self {
        Self { changed: undone.into_iter().map(|id| (id, manifests.object(id).0.clone())).collect(), added: Vec::new() }
    }

    /// `places` are those of the objects that an earlier run made, which a new one of the same name takes.
    pub fn apply(&mut self, manifests: &Manifests, plan: &Plan, places: &BTreeMap<String, Id>) {
        for (id, edit) in &plan.edits {
            match edit {
                Edit::Create(new) => match places.get(&Object(new).to_string()) {
                    Some(&place) => _ = self.changed.insert(place, new.clone()),
                    None => self.added.push(new.clone()),
                },
                _ => _ = apply(self.changed.entry(*id).or_insert_with(|| manifests.object(*id).0.clone()), edit),
            }
        }
    }

    pub fn into_stream(self) -> String {
        write_new(self.changed.into_values().chain(self.added))
    }

    /// The stream again. A document that means what it meant before comes out byte for byte.
    pub fn write_over(self, stream: &str, documents: &[Document], manifests: &Manifests) -> String {
        let Self { changed, mut added } = self;
        let is_live = |document: &Document| items(&document.value).iter().any(|(_, object)| object.is_live());
        let mut values: Vec<_> =
            documents.iter().map(|document| is_live(document).then(|| document.value.clone())).collect();
        for (Place { document, pointer }, value) in
            changed.into_iter().filter_map(|(id, it)| Some((manifests.place(id)?, it)))
        {
            let whole = values.get_mut(*document).zip(documents.get(*document));
            let whole = whole.map(|(slot, document)| slot.get_or_insert_with(|| document.value.clone()));
            if let Some(slot) = whole.and_then(|whole| whole.pointer_mut(pointer)) {
                *slot = value;
            }
        }
        // Input that is one List stays one document, which is all that a reader of JSON may take.
        if let ([document], [slot]) = (documents, &mut values[..])
            && !added.is_empty()
            && document.value.get("kind").is_some_and(|kind| kind == "List")
            && let Some(Value::Array(items)) = slot.get_or_insert_with(|| document.value.clone()).get_mut("items")
        {
            items.append(&mut added);
        }
        let mut output = if documents.is_empty() { stream.to_owned() } else { String::with_capacity(stream.len()) };
        for (document, value) in documents.iter().zip(values) {
            match value {
                None => output += stream.get(document.range.clone()).unwrap_or_default(),
                Some(Value::Null) => {}
                Some(mut value) => {
                    tidy(&mut value);
                    output += &rewrite(stream, document, &value);
                }
            }
        }
        let is_json = documents.iter().any(|document| document.tree.is_none());
        let line_break = if stream.contains("\r\n") { "\r\n" } else { "\n" };
        for value in added {
            let text = if is_json { format!("{value:#}\n") } else { format!("---\n{}", to_yaml(&value)) };
            output += if output.ends_with('\n') { "" } else { line_break };
            output += &text.replace('\n', line_break);
        }
        output
    }
}

/// `None` only if the container or the port that the plan names is not there.
fn apply(object: &mut Value, edit: &Edit) -> Option<()> {
    match edit {
        Edit::AddToPod(list, item) if list.has(Workload(object).pod(), item) => {}
        Edit::AddToPod(list, item) => push(object, &list.pointer(), item.clone()),
        Edit::RaiseResources(raised) => put(object, &raised.pointer(), &*raised.to),
        Edit::RenamePort { container, from, to } => {
            change_port(container_mut(object, container)?, PortRef::Name(from), PortRef::Name(to));
        }
        Edit::RenumberPort { container, from, to } => {
            let webhook = container_mut(object, container)?;
            if let Some(port) = Container(webhook).port_pointer(PortRef::Number(*from)) {
                put(webhook, &format!("{port}/hostPort"), Value::Null);
            }
            change_port(webhook, PortRef::Number(*from), PortRef::Number(*to));
        }
        Edit::RestatePorts { container, restatements } => restate(container_mut(object, container)?, restatements),
        Edit::AddSetting { container, name, item } => {
            push(container_mut(object, container)?, list_of(name), item.clone())
        }
        Edit::SetPreStop { container, hook } => {
            put(container_mut(object, container)?, "/lifecycle/preStop", hook.clone())
        }
        Edit::ExtendMeshLists { lists, .. } => {
            lists.iter().for_each(|(key, list)| put(object, &child(TEMPLATE_ANNOTATIONS, key), &**list));
        }
        Edit::Retarget { port, target } => {
            let found = list_mut(object, SERVICE_PORTS).find(|it| ServicePort(it).tcp_number() == Some(*port))?;
            set(found, "targetPort", target.clone());
        }
        Edit::Select(labels) => put(object, "/spec/selector", labels.clone()),
        Edit::AddIngressRule(rule) => push(object, NetworkPolicy::INGRESS, rule.clone()),
        Edit::Create(_) => {}
        Edit::Record(record) => {
            let mut annotations = object.pointer(ANNOTATIONS).and_then(Value::as_object).cloned().unwrap_or_default();
            annotations.insert(ANNOTATION.to_owned(), record.to_text().into());
            put(object, ANNOTATIONS, annotations);
        }
    }
    Some(())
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
        SERVER_FIELDS.into_iter().for_each(|field| set_metadata(value, field, Value::Null));
        value.pointer_mut(ANNOTATIONS).into_iter().for_each(|annotations| set(annotations, LAST_APPLIED, Value::Null));
    }
    if let Some(Value::Array(items)) = value.get_mut("items").filter(|_| is_list) {
        items.retain(|item| !item.is_null());
        items.iter_mut().for_each(tidy);
    }
}
