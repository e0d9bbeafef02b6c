//! What is compared: the names of a pod's parts, and never their values.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::Value;

use crate::policy::MARK;
use crate::sidecar::config::TOKEN_FOLDER;
use crate::tools::manifest::value::{at, list};
use crate::tools::manifest::{ANNOTATIONS, Container, LABELS};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Container(String),
    InitContainer(String),
    Variable { container: String, name: String },
    Mount { container: String, path: String },
    Label(String),
    Annotation(String),
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Parts(pub BTreeSet<Part>);

impl Parts {
    pub fn of(pod: &Value) -> Self {
        let keys = |field| at(pod, field).as_object().into_iter().flat_map(|map| map.keys().cloned());
        let mut parts: BTreeSet<_> =
            keys(LABELS).map(Part::Label).chain(keys(ANNOTATIONS).map(Part::Annotation)).collect();
        for (field, part) in
            [("/spec/containers", Part::Container as fn(_) -> _), ("/spec/initContainers", Part::InitContainer)]
        {
            for it in list(pod, field).map(Container) {
                let container = || it.name().to_owned();
                parts.insert(part(container()));
                parts.extend(
                    it.variables().map(|(name, _)| Part::Variable { container: container(), name: name.into() }),
                );
                parts
                    .extend(it.mounts().map(|mount| Part::Mount { container: container(), path: mount.path().into() }));
            }
        }
        Self(parts)
    }

    /// What the webhooks added to a pod.
    pub fn added(sent: &Value, admitted: &Value) -> Self {
        let (sent, Self(mut parts)) = (Self::of(sent), Self::of(admitted));
        parts.retain(|part| !sent.0.contains(part) && !part.is_from_no_webhook());
        Self(parts)
    }

    /// Those of `wanted` that are not here. A container that is absent stands for all that would be in it.
    pub fn lacking<'p>(&self, wanted: &'p Self) -> impl Iterator<Item = &'p Part> {
        wanted.0.iter().filter(|part| match part {
            Part::Container(name) | Part::InitContainer(name) => !self.has_container(name),
            Part::Variable { container, .. } | Part::Mount { container, .. } if !self.has_container(container) => false,
            _ => !self.0.contains(part),
        })
    }

    /// In either list, since an injector may have moved on to native sidecars.
    fn has_container(&self, name: &str) -> bool {
        [Part::Container, Part::InitContainer].iter().any(|part| self.0.contains(&part(name.to_owned())))
    }
}

impl Part {
    /// The ServiceAccount and LimitRanger plugins add these, as objects in the namespace say today; and so does failopen.
    fn is_from_no_webhook(&self) -> bool {
        match self {
            Self::Mount { path, .. } => path == TOKEN_FOLDER,
            Self::Annotation(key) => key == "kubernetes.io/limit-ranger",
            Self::Label(key) => key == MARK,
            _ => false,
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Container(name) => write!(out, "container {name}"),
            Self::InitContainer(name) => write!(out, "init container {name}"),
            Self::Variable { container, name } => write!(out, "variable {name} in {container}"),
            Self::Mount { container, path } => write!(out, "mount {path} in {container}"),
            Self::Label(key) => write!(out, "label {key}"),
            Self::Annotation(key) => write!(out, "annotation {key}"),
        }
    }
}
