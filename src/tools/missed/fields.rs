//! A pod as the fields that a report names, each with the hashes of its values.
//!
//! Maps are followed down to a scalar, which is a field with one value, or to a list, which is a field with a value for
//! each item. The lists that a pod keeps by name or by path have a field for each item instead.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use serde_json::Value;

use crate::policy::MARK;
use crate::sidecar::config::TOKEN_FOLDER;
use crate::tools::manifest::value::{at, list, text};
use crate::tools::manifest::{ANNOTATIONS, Container, LABELS, Mount, Volume};

/// The apiserver adds tolerations of these taints as its flags say, and so does the controller of DaemonSets.
const NODE_STATES: [&str; 7] = [
    "not-ready",
    "unreachable",
    "memory-pressure",
    "disk-pressure",
    "pid-pressure",
    "unschedulable",
    "network-unavailable",
];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Field {
    Container(String),
    InitContainer(String),
    /// With the container's name.
    Inside(String, ContainerField),
    Volume(String),
    /// A path under `spec`, with dots.
    Spec(String),
    Label(String),
    Annotation(String),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum ContainerField {
    Variable(String),
    Mount(String),
    /// A path with dots.
    Other(String),
}

pub(super) type Values = BTreeSet<u64>;

#[derive(Default)]
pub(super) struct Fields(pub BTreeMap<Field, Values>);

/// The same with each field hashed too, which is small enough to keep for every pod of a cluster.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digest(Box<[(u64, u64)]>);

impl Fields {
    pub fn of(pod: &Value) -> Self {
        let mut this = Self::default();
        visit(pod, &mut |field, value| _ = this.0.entry(field).or_default().insert(hash(value)));
        this
    }

    pub fn values(&self, field: &Field) -> Values {
        self.0.get(field).cloned().unwrap_or_default()
    }

    pub fn has_container(&self, name: &str) -> bool {
        [Field::Container, Field::InitContainer].iter().any(|field| self.0.contains_key(&field(name.to_owned())))
    }
}

impl Digest {
    pub fn of(pod: &Value) -> Self {
        let mut pairs = Vec::new();
        visit(pod, &mut |field, value| pairs.push((field.id(), hash(value))));
        Self(pairs.into())
    }

    pub fn values(&self, field: &Field) -> Values {
        let id = field.id();
        self.0.iter().filter(|(other, _)| *other == id).map(|(_, value)| *value).collect()
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn visit(pod: &Value, take: &mut dyn FnMut(Field, &Value)) {
    let mut take = |field: Field, value: &Value| {
        if field.is_compared(value) {
            take(field, value);
        }
    };
    members(at(pod, LABELS)).for_each(|(key, value)| take(Field::Label(key.to_owned()), value));
    members(at(pod, ANNOTATIONS)).for_each(|(key, value)| take(Field::Annotation(key.to_owned()), value));
    for (key, value) in members(at(pod, "/spec")) {
        match key {
            "containers" => list(value, "").for_each(|it| visit_container(it, Field::Container, &mut take)),
            "initContainers" => list(value, "").for_each(|it| visit_container(it, Field::InitContainer, &mut take)),
            "volumes" => list(value, "").for_each(|it| take(Field::Volume(Volume(it).name().to_owned()), it)),
            _ => descend(key.to_owned(), value, &mut |path, value| take(Field::Spec(path), value)),
        }
    }
}

fn visit_container(container: &Value, field: fn(String) -> Field, take: &mut dyn FnMut(Field, &Value)) {
    let name = Container(container).name();
    take(field(name.to_owned()), &Value::Null);
    let mut take = |field: ContainerField, value: &Value| take(Field::Inside(name.to_owned(), field), value);
    for (key, value) in members(container) {
        match key {
            "name" => {}
            "env" => list(value, "").for_each(|it| take(ContainerField::Variable(text(it, "/name").to_owned()), it)),
            "volumeMounts" => list(value, "").for_each(|it| take(ContainerField::Mount(Mount(it).path().into()), it)),
            _ => descend(key.to_owned(), value, &mut |path, value| take(ContainerField::Other(path), value)),
        }
    }
}

fn descend(path: String, value: &Value, take: &mut dyn FnMut(String, &Value)) {
    // Each of these is one of several alternatives, so another alternative is another value, and not a missing field.
    let is_union = ["Probe", "Profile", "lifecycle.preStop", "lifecycle.postStart"].iter().any(|it| path.ends_with(it));
    match value {
        Value::Array(items) => items.iter().for_each(|item| take(path.clone(), item)),
        Value::Object(_) if !is_union => {
            members(value).for_each(|(key, value)| descend(format!("{path}.{key}"), value, take));
        }
        _ => take(path, value),
    }
}

fn members(map: &Value) -> impl Iterator<Item = (&str, &Value)> {
    map.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()).map(|(key, value)| (&**key, value))
}

impl Field {
    /// A container is the same in either list, since an injector may have moved on to native sidecars.
    fn id(&self) -> u64 {
        match self {
            Self::InitContainer(name) => hash(Self::Container(name.clone())),
            _ => hash(self),
        }
    }

    /// Its path under `spec` or in its container. Empty for an item that is kept by name.
    pub fn path(&self) -> &str {
        match self {
            Self::Spec(path) | Self::Inside(_, ContainerField::Other(path)) => path,
            _ => "",
        }
    }

    fn is_compared(&self, value: &Value) -> bool {
        match self {
            // The ServiceAccount and LimitRanger plugins add these, as objects in the namespace say today.
            Self::Inside(_, ContainerField::Mount(path)) => path != TOKEN_FOLDER,
            Self::Volume(name) => !name.starts_with("kube-api-access-"),
            Self::Annotation(key) => key != "kubernetes.io/limit-ranger",
            Self::Label(key) => key != MARK,
            Self::Spec(path) => match path.split('.').next().unwrap_or(path) {
                // The first is meant to be taken off again, and the others come after admission.
                "schedulingGates" | "nodeName" | "ephemeralContainers" => false,
                // These follow from the name of a class or of an account, which is compared.
                "priority" | "preemptionPolicy" | "overhead" | "serviceAccount" => false,
                "tolerations" => {
                    text(value, "/key").strip_prefix("node.kubernetes.io/").is_none_or(|it| !NODE_STATES.contains(&it))
                }
                _ => true,
            },
            _ => true,
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Container(name) => write!(out, "container {name}"),
            Self::InitContainer(name) => write!(out, "init container {name}"),
            Self::Inside(container, ContainerField::Variable(name)) => write!(out, "variable {name} in {container}"),
            Self::Inside(container, ContainerField::Mount(path)) => write!(out, "mount {path} in {container}"),
            Self::Inside(container, ContainerField::Other(path)) => write!(out, "{path} in {container}"),
            Self::Volume(name) => write!(out, "volume {name}"),
            Self::Spec(path) => out.write_str(path),
            Self::Label(key) => write!(out, "label {key}"),
            Self::Annotation(key) => write!(out, "annotation {key}"),
        }
    }
}
