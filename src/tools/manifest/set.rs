//! The objects of a stream that bear on a webhook, indexed so that no search looks at all of them.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::hook::Hook;
use super::network::Service;
use super::object::{Kind, Object};
use super::secret::{IssuedCertificate, Secret};
use super::value::{list, text};
use super::workload::Workload;
use crate::sidecar::config::ServiceName;
use crate::verdict::Selector;

/// An object's position in its [`Manifests`], which is its order in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(usize);

/// Where an object was read.
pub(crate) struct Place {
    pub document: usize,
    pub pointer: String,
}

/// What objects can be looked up by.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Kind(Kind),
    Name(Kind, String),
    /// The workloads whose pods have this label.
    PodLabel(String, String),
    /// cert-manager's Certificates, by the Secret that they make.
    Makes(String),
    /// Secrets and Certificates, by the first label of a host name that they are for.
    Host(Kind, String),
    /// Role bindings, by the name of a service account. The empty name stands for a group.
    Subject(String),
}

#[derive(Default)]
pub(crate) struct Manifests {
    /// Each object, or null once it has been removed.
    entries: Vec<(Value, Kind, Place)>,
    /// By namespace, and under `None` for all of them.
    index: HashMap<(Option<String>, Key), Vec<Id>>,
    /// Labels that a workload's pods give themselves, and that its template therefore lacks.
    runtime_labels: HashMap<Id, BTreeMap<String, String>>,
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
                let (Some(kind), id) = (object.kind(), Id(this.entries.len())) else { continue };
                keys(object, kind).into_iter().for_each(|(namespace, key)| this.insert(namespace, key, id));
                this.entries.push((object.0.clone(), kind, Place { document, pointer }));
            }
        }
        this
    }

    fn insert(&mut self, namespace: &str, key: Key, id: Id) {
        for namespace in [None, Some(namespace.to_owned())] {
            self.index.entry((namespace, key.clone())).or_default().push(id);
        }
    }

    /// The ids of all objects, removed ones included.
    pub fn ids(&self) -> impl Iterator<Item = Id> + use<> {
        (0..self.entries.len()).map(Id)
    }

    pub fn kind(&self, id: Id) -> Option<Kind> {
        self.entries.get(id.0).map(|(_, kind, _)| *kind)
    }

    pub fn place(&self, id: Id) -> Option<&Place> {
        self.entries.get(id.0).map(|(_, _, place)| place)
    }

    pub fn object(&self, id: Id) -> Object<'_> {
        Object(self.entries.get(id.0).map_or(&Value::Null, |(value, ..)| value))
    }

    pub fn service(&self, id: Id) -> Service<'_> {
        Service(self.object(id).0)
    }

    pub fn workload(&self, id: Id) -> Workload<'_> {
        Workload(self.object(id).0)
    }

    /// An edit may change nothing that the object is indexed by.
    pub fn value_mut(&mut self, id: Id) -> Option<&mut Value> {
        self.entries.get_mut(id.0).map(|(value, ..)| value)
    }

    /// The objects that may be in a namespace. One that names none may be in any, and `""` asks for all.
    pub fn find(&self, namespace: &str, key: &Key) -> Vec<Id> {
        let mut ids = self.lists(namespace, key).concat();
        ids.retain(|&id| !self.object(id).0.is_null());
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    fn lists(&self, namespace: &str, key: &Key) -> Vec<&[Id]> {
        let namespaces = if namespace.is_empty() { vec![None] } else { vec![Some(namespace), Some("")] };
        namespaces.into_iter().filter_map(|it| Some(&**self.index.get(&(it.map(Into::into), key.clone()))?)).collect()
    }

    pub fn within(&self, namespace: &str, kind: Kind) -> Vec<Id> {
        self.find(namespace, &Key::Kind(kind))
    }

    pub fn has_any(&self, kind: Kind) -> bool {
        !self.lists("", &Key::Kind(kind)).is_empty()
    }

    /// The objects of a kind that may share a namespace with `near`.
    pub fn beside(&self, near: Id, kind: Kind) -> Vec<Id> {
        self.within(self.object(near).namespace(), kind)
    }

    pub fn named(&self, namespace: &str, kind: Kind, name: &str) -> Vec<Id> {
        self.find(namespace, &Key::Name(kind, name.to_owned()))
    }

    /// Every admission hook, in the order of the input.
    pub fn hooks(&self) -> impl Iterator<Item = Hook<'_>> {
        self.within("", Kind::WebhookConfiguration).into_iter().flat_map(|id| Hook::all_in(self.object(id)))
    }

    /// A Service that names the namespace goes before one that names none.
    pub fn services_named(&self, name: &ServiceName) -> Vec<Id> {
        let found = self.named(&name.namespace, Kind::Service, &name.name).into_iter();
        let (exact, other): (Vec<_>, _) = found.partition(|&id| self.object(id).namespace() == name.namespace);
        if exact.is_empty() { other } else { exact }
    }

    /// The workloads whose pods a Service selects.
    pub fn selected_by(&self, service: Id) -> Vec<Id> {
        self.service(service)
            .selector()
            .map(|it| self.selected(self.object(service).namespace(), &it))
            .unwrap_or_default()
    }

    pub(super) fn selected(&self, namespace: &str, selector: &Selector) -> Vec<Id> {
        let keys = selector.required().map(|(key, value)| Key::PodLabel(key.to_owned(), value.to_owned()));
        let rarest = keys.min_by_key(|key| self.lists(namespace, key).iter().map(|it| it.len()).sum::<usize>());
        let is_selected = |&id: &Id| {
            let (template, assumed) = (self.workload(id), self.assumed_labels(id));
            let label = |key: &str| assumed?.get(key).map(String::as_str);
            selector.matches(|key| template.pod_label(key))
                || selector.matches(|key| label(key).or(template.pod_label(key)))
        };
        self.find(namespace, &rarest.unwrap_or(Key::Kind(Kind::Workload))).into_iter().filter(is_selected).collect()
    }

    pub fn assume_labels(&mut self, workload: Id, labels: &BTreeMap<String, String>) {
        let namespace = self.object(workload).namespace().to_owned();
        for (key, value) in labels.clone() {
            self.insert(&namespace, Key::PodLabel(key.clone(), value.clone()), workload);
            self.runtime_labels.entry(workload).or_default().insert(key, value);
        }
    }

    /// Takes the pods of the workload of this name to have a Service's labels, if that selects nothing else.
    pub fn assume_selected(&mut self, service: Id, workload: &str) {
        let labels = self.service(service).labels().as_object().into_iter().flatten();
        let labels = labels.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect();
        if self.selected_by(service).is_empty() {
            for workload in self.named(self.object(service).namespace(), Kind::Workload, workload) {
                self.assume_labels(workload, &labels);
            }
        }
    }

    /// For each Service that selects no template, finds the workloads of the running pods that it does select.
    pub fn assume_labels_of_pods(&mut self) {
        let services = if self.has_any(Kind::Pod) { self.within("", Kind::Service) } else { Vec::new() };
        for service in services {
            let selector = self.service(service).selector().filter(|_| self.selected_by(service).is_empty());
            let Some(selector) = selector else { continue };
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

    /// The pods of the input that are a workload's own.
    pub fn pods_of(&self, workload: Id) -> Vec<Object<'_>> {
        let pods = self.beside(workload, Kind::Pod).into_iter().map(|id| self.object(id));
        pods.filter(|&pod| self.workload(workload).runs(pod)).collect()
    }
}

/// What an object is indexed by, each with the namespace in which that counts.
fn keys(object: Object<'_>, kind: Kind) -> Vec<(&str, Key)> {
    let mut keys = vec![Key::Kind(kind), Key::Name(kind, object.name().to_owned())];
    let host = |name: &str| Key::Host(kind, name.split('.').next().unwrap_or(name).to_owned());
    match kind {
        Kind::Workload => {
            let labels = Workload(object.0).pod_labels().into_iter().flatten();
            keys.extend(labels.map(|(key, value)| Key::PodLabel(key.clone(), text(value, "").to_owned())));
        }
        Kind::Certificate => {
            let issued = IssuedCertificate(object.0);
            keys.extend(issued.hosts().map(host).chain([Key::Makes(issued.secret().to_owned())]));
        }
        Kind::Secret => keys.extend(Secret(object.0).certificates().hosts().iter().map(|name| host(name))),
        _ => {}
    }
    // An admission policy has no namespace, and the name of one of ours says which it acts in.
    let acts_in = object.derived_from().filter(|_| kind == Kind::AdmissionPolicy);
    let namespace = acts_in.map_or(object.namespace(), |[namespace, _]| namespace);
    let accounts = list(object.0, "/subjects").filter_map(service_account);
    let subjects = accounts.map(|(home, name)| (home, Key::Subject(name.to_owned())));
    keys.into_iter().map(|key| (namespace, key)).chain(subjects).collect()
}

/// The namespace and the name of the service accounts that a binding's subject stands for. Empty means any.
pub(crate) fn service_account(subject: &Value) -> Option<(&str, &str)> {
    let name = text(subject, "/name");
    match (text(subject, "/kind"), &name.split(':').collect::<Vec<_>>()[..]) {
        ("ServiceAccount", _) => Some((text(subject, "/namespace"), name)),
        ("User", ["system", "serviceaccount", home, name]) => Some((home, name)),
        ("Group", ["system", "serviceaccounts", home]) => Some((home, "")),
        ("Group", ["system", "serviceaccounts" | "authenticated"]) => Some(("", "")),
        _ => None,
    }
}
