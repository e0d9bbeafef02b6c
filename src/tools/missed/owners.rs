//! Whose a pod is, and which template it came from.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use super::cure::{Cure, Replicated};
use crate::tools::manifest::value::{at, list};
use crate::tools::manifest::{Object, REVISION_LABEL, Workload};

/// The controllers of pods, as little of each as is needed. Templates are held as text, which is far smaller.
#[derive(Default)]
pub(crate) struct Owners {
    controllers: HashMap<Identity, Controller>,
    /// The templates that a StatefulSet or a DaemonSet has had, by the value of [`REVISION_LABEL`] on their pods.
    revisions: HashMap<(Identity, String), String>,
}

/// A namespace and a uid. Anyone can write any uid into a reference, and it counts only in their own namespace.
type Identity = (String, String);

struct Controller {
    /// As `Deployment/web`, for this object or for the one that controls it.
    owner: String,
    parent: Option<Identity>,
    /// Its template, if that is the one that all of its pods came from.
    template: Option<String>,
    cure: Cure,
    claims: Vec<String>,
}

pub(super) struct Origin<'o> {
    pub owner: String,
    pub cure: Cure,
    pub template: Option<&'o str>,
    /// The volumes that a StatefulSet adds to its template.
    pub claims: &'o [String],
}

impl Owners {
    /// Takes a Deployment, ReplicaSet, StatefulSet, DaemonSet, Job or ControllerRevision.
    pub fn add(&mut self, value: &Value) {
        let (object, workload) = (Object(value), Workload(value));
        let (kind, above) = (object.kind_name(), object.controller_reference());
        let parent = above.map(|it| identity(object, it.uid()));
        if kind == "ControllerRevision" {
            // A DaemonSet's pods are labelled with their revision's hash, and a StatefulSet's with its name.
            let revision = object.label(REVISION_LABEL).unwrap_or(object.name()).to_owned();
            let template = value.pointer("/data/spec/template").map(Value::to_string);
            self.revisions.extend(parent.map(|parent| (parent, revision)).zip(template));
            return;
        }
        // A ReplicaSet with no controller may have been edited under its pods. One with no replicas is only history.
        let is_unedited = above.is_some() || at(value, "/metadata/generation") == 1;
        let has_template = kind == "Job" || (kind == "ReplicaSet" && is_unedited && workload.replicas() != Some(0));
        let cure = if kind == "Job" { Cure::Job } else { Cure::Replace(Replicated::new(object).into()) };
        let is_intermediate = kind == "ReplicaSet" || above.is_some_and(|it| it.kind() == "CronJob");
        let controller = Controller {
            owner: above
                .filter(|_| is_intermediate)
                .map_or_else(|| format!("{kind}/{}", object.name()), |it| it.to_string()),
            parent: parent.filter(|_| kind == "ReplicaSet"),
            template: has_template.then(|| at(value, "/spec/template").to_string()),
            cure,
            claims: list(value, "/spec/volumeClaimTemplates").map(|claim| Object(claim).name().to_owned()).collect(),
        };
        self.controllers.insert(identity(object, object.uid()), controller);
    }

    /// Whether this workload is the one that would replace the pod.
    pub fn replaces(&self, workload: &Replicated, pod: Object<'_>) -> bool {
        matches!(self.origin(pod).cure, Cure::Replace(own) if own.uid == workload.uid)
    }

    pub(super) fn origin(&self, pod: Object<'_>) -> Origin<'_> {
        let alone = |owner, cure| Origin { owner, cure, template: None, claims: &[] };
        let Some(reference) = pod.controller_reference() else {
            return alone(format!("Pod/{}", pod.name()), Cure::for_bare_pod(pod));
        };
        let id = identity(pod, reference.uid());
        let Some(Controller { owner, parent, template, cure, claims }) = self.controllers.get(&id) else {
            return alone(reference.to_string(), Cure::UnknownController);
        };
        let revision = pod.label(REVISION_LABEL).and_then(|revision| self.revisions.get(&(id, revision.to_owned())));
        let deployment = parent.as_ref().and_then(|parent| self.controllers.get(parent));
        let cure = deployment.map_or(cure, |deployment| &deployment.cure).clone();
        Origin { owner: owner.clone(), cure, template: template.as_ref().or(revision).map(String::as_str), claims }
    }
}

fn identity(within: Object<'_>, uid: &str) -> Identity {
    (within.namespace().to_owned(), uid.to_owned())
}

/// A workload as a command line names it: `Deployment/web`, or in any way that kubectl takes, such as `deploy/web`.
#[derive(Clone)]
pub(crate) struct OwnerName {
    kind: String,
    name: String,
}

impl OwnerName {
    /// `owner` is as a report gives it.
    pub fn is(&self, owner: &str) -> bool {
        let Some((kind, name)) = owner.split_once('/') else { return false };
        let (kind, given) = (kind.to_lowercase(), self.kind.to_lowercase());
        let given = match given.split('.').next().unwrap_or(&given) {
            "deploy" => "deployment",
            "sts" => "statefulset",
            "ds" => "daemonset",
            "rs" => "replicaset",
            other => other,
        };
        name == self.name && (given == kind || given.strip_suffix('s') == Some(&kind))
    }
}

impl FromStr for OwnerName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('/').filter(|(kind, name)| !kind.is_empty() && !name.is_empty());
        let (kind, name) = parts.ok_or("give a kind and a name, as in Deployment/web")?;
        Ok(Self { kind: kind.to_owned(), name: name.to_owned() })
    }
}

impl fmt::Display for OwnerName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.kind, self.name)
    }
}
