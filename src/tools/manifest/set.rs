//! The objects of a stream that bear on a webhook, by kind and namespace.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::object::{Kind, Object};
use super::service::Service;
use super::value::list;
use super::workload::Workload;
use crate::verdict::Selector;

/// An object's position in its [`Manifests`], which is its order in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(usize);

/// Where an object was read.
#[derive(Clone)]
pub(crate) struct Place {
    pub document: usize,
    pub pointer: String,
}

#[derive(Default)]
pub(crate) struct Manifests {
    entries: Vec<Entry>,
    index: HashMap<Kind, HashMap<String, Vec<Id>>>,
    /// Labels that a workload's pods give themselves, and that its template therefore lacks.
    runtime_labels: HashMap<Id, BTreeMap<String, String>>,
}

struct Entry {
    /// The object, or null once it has been removed.
    value: Value,
    kind: Kind,
    /// Where the object was read. `None` if we made it.
    place: Option<Place>,
}

/// The objects of a document, with those inside lists, and the pointer to each.
pub(crate) fn items(document: &Value) -> Vec<(String, Object<'_>)> {
    if !Object(document).kind_name().ends_with("List") || !document.get("items").is_some_and(Value::is_array) {
        return vec![(String::new(), Object(document))];
    }
    let inside = |(index, item)| items(item).into_iter().map(move |(rest, it)| (format!("/items/{index}{rest}"), it));
    list(document, "/items").enumerate().flat_map(inside).collect()
}

impl Manifests {
    pub fn read<'v>(documents: impl IntoIterator<Item = &'v Value>) -> Self {
        let mut this = Self::default();
        for (document, value) in documents.into_iter().enumerate() {
            for (pointer, object) in items(value) {
                if let Some(kind) = object.kind() {
                    this.add(kind, object.0.clone(), Some(Place { document, pointer }));
                }
            }
        }
        this
    }

    pub fn add(&mut self, kind: Kind, value: Value, place: Option<Place>) -> Id {
        let id = Id(self.entries.len());
        self.index.entry(kind).or_default().entry(Object(&value).namespace().to_owned()).or_default().push(id);
        self.entries.push(Entry { value, kind, place });
        id
    }

    /// The ids of all objects, removed ones included.
    pub fn ids(&self) -> impl Iterator<Item = Id> + use<> {
        (0..self.entries.len()).map(Id)
    }

    pub fn kind(&self, id: Id) -> Option<Kind> {
        self.entries.get(id.0).map(|entry| entry.kind)
    }

    pub fn place(&self, id: Id) -> Option<&Place> {
        self.entries.get(id.0)?.place.as_ref()
    }

    pub fn object(&self, id: Id) -> Object<'_> {
        Object(self.entries.get(id.0).map_or(&Value::Null, |entry| &entry.value))
    }

    pub fn service(&self, id: Id) -> Service<'_> {
        Service(self.object(id).0)
    }

    pub fn workload(&self, id: Id) -> Workload<'_> {
        Workload(self.object(id).0)
    }

    /// An edit may not change an object's namespace.
    pub fn value_mut(&mut self, id: Id) -> Option<&mut Value> {
        self.entries.get_mut(id.0).map(|entry| &mut entry.value)
    }

    /// The objects of a kind that may be in a namespace. One that names none may be in any, and `""` asks for all.
    pub fn within(&self, namespace: &str, kind: Kind) -> Vec<Id> {
        let Some(index) = self.index.get(&kind) else { return Vec::new() };
        let mut ids: Vec<Id> = match namespace {
            "" => index.values().flatten().copied().collect(),
            _ => [namespace, ""].into_iter().filter_map(|namespace| index.get(namespace)).flatten().copied().collect(),
        };
        ids.retain(|&id| !self.object(id).0.is_null());
        ids.sort_unstable();
        ids
    }

    pub fn has_any(&self, kind: Kind) -> bool {
        self.index.contains_key(&kind)
    }

    /// The objects of a kind that may share a namespace with `near`.
    pub fn beside(&self, near: Id, kind: Kind) -> Vec<Id> {
        self.within(self.object(near).namespace(), kind)
    }

    pub fn named(&self, namespace: &str, kind: Kind, name: &str) -> Vec<Id> {
        self.within(namespace, kind).into_iter().filter(|&id| self.object(id).name() == name).collect()
    }

    pub fn assume_labels(&mut self, workload: Id, labels: impl IntoIterator<Item = (String, String)>) {
        self.runtime_labels.entry(workload).or_default().extend(labels);
    }

    /// Takes the pods of the workload of this name to have a Service's labels, if that selects nothing else.
    pub fn assume_selected(&mut self, service: Id, workload: &str) {
        let labels = self.service(service).labels().as_object().into_iter().flatten();
        let labels: Vec<_> =
            labels.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect();
        if self.selected_by(service).is_empty() {
            for workload in self.named(self.object(service).namespace(), Kind::Workload, workload) {
                self.assume_labels(workload, labels.clone());
            }
        }
    }

    /// For each Service that selects no template, finds the workloads of the running pods that it does select.
    pub fn assume_labels_of_pods(&mut self) {
        let services = if self.has_any(Kind::Pod) { self.within("", Kind::Service) } else { Vec::new() };
        for service in services {
            let Some(selector) = self.service(service).selector() else { continue };
            let mut pods: Vec<_> = self.beside(service, Kind::Pod).into_iter().map(|id| self.object(id)).collect();
            pods.retain(|pod| pod.is_live() && selector.matches(|key| pod.label(key)));
            let mut owners = self.beside(service, Kind::Workload).into_iter();
            if let Some(owner) = owners.find(|&id| pods.iter().any(|&pod| self.workload(id).runs(pod))) {
                let name = self.object(owner).name().to_owned();
                self.assume_selected(service, &name);
            }
        }
    }

    pub fn forget_assumed_labels(&mut self) {
        self.runtime_labels.clear();
    }

    pub fn assumed_labels(&self, workload: Id) -> Option<&BTreeMap<String, String>> {
        self.runtime_labels.get(&workload)
    }

    pub fn selects(&self, selector: &Selector, workload: Id) -> bool {
        let (template, assumed) = (self.workload(workload), self.assumed_labels(workload));
        selector.matches(|key| template.pod_label(key))
            || assumed.is_some_and(|labels| {
                selector.matches(|key| labels.get(key).map(String::as_str).or(template.pod_label(key)))
            })
    }
}
