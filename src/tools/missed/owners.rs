//! Whose a pod is, and which template it came from.

use std::collections::HashMap;

use serde_json::Value;

use super::cure::Cure;
use crate::tools::manifest::value::{at, list, text};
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
        // A ReplicaSet with no controller can be edited under its pods. One with no replicas is only history.
        let has_template = kind == "Job" || (kind == "ReplicaSet" && above.is_some() && workload.replicas() != Some(0));
        let cure = match kind {
            "Job" => Cure::for_job(object),
            _ if kind != "ReplicaSet" && workload.rolls_by_itself() => Cure::Restart(object.reference()),
            _ => Cure::Delete,
        };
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
        self.controllers.insert(identity(object, text(value, "/metadata/uid")), controller);
    }

    pub(super) fn origin(&self, pod: Object<'_>) -> Origin<'_> {
        let alone = |owner, cure| Origin { owner, cure, template: None, claims: &[] };
        let Some(reference) = pod.controller_reference() else {
            return alone(format!("Pod/{}", pod.name()), Cure::for_bare_pod(pod));
        };
        let id = identity(pod, reference.uid());
        let Some(Controller { owner, parent, template, cure, claims }) = self.controllers.get(&id) else {
            return alone(reference.to_string(), Cure::Delete);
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
