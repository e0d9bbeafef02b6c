//! The failopen container of a workload, from its template or from an admission policy, and what it would do.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::policy::deadline::Deadline;
use crate::policy::{Choice, Judge, Policy};
use crate::sidecar::config::table::PREFIX;
use crate::sidecar::config::{Judging, Settings};
use crate::tools::manifest::value::{at, set, text};
use crate::tools::manifest::{Container, Hook, Id, Kind, Manifests, Object, POD, Pod, Resource, Topology};
use crate::verdict::cluster_view::Facts;
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::{ClusterView, HookPolicies, HooksOnPath};

/// The failopen in front of one hook.
pub(super) struct Sidecar {
    judge: Judge,
    deadline: Deadline,
    path: String,
}

/// All that a cluster would tell it that bears on its policy.
impl ClusterView for HooksOnPath {
    fn schema(&self, _: &Gvk<'_>) -> Option<Arc<Published>> {
        None
    }

    fn facts(&self, _: &str) -> Option<Facts> {
        None
    }

    fn hooks(&self, _: &str) -> HooksOnPath {
        *self
    }
}

impl Sidecar {
    /// `None` if its settings are not all in the manifest, or are unusable.
    pub fn read(topology: &Topology<'_>, container: Container<'_>, hook: Hook<'_>) -> Option<Self> {
        let (namespace, path) = (hook.service()?.namespace, hook.path());
        let lookup = |name: &str| container.expanded_setting(name.strip_prefix(PREFIX)?, &namespace);
        let Settings { judging: Judging { mut judge, service, .. }, deadline, .. } =
            Settings::parse(&lookup).ok().filter(|_| !container.has_outside_settings())?;
        judge.cluster = service.map(|ours| {
            let ports = topology.services_named(&ours).into_iter().flat_map(|service| topology.ports_of(service));
            let hooks =
                topology.hooks_on(&ports.filter(|it| ours.port.is_none_or(|port| port == it.port)).collect::<Vec<_>>());
            let policies = |it: Hook<'_>| HookPolicies {
                is_mutating: it.is_mutating(),
                ignores: it.ignores(),
                is_reinvoked: it.is_reinvoked(),
            };
            Arc::new(HooksOnPath::of(hooks.into_iter().filter(|other| other.path() == path).map(policies))) as _
        });
        Some(Self { judge, deadline, path })
    }

    /// How it would treat such a request.
    pub fn choose(&self, request: &Sample<'_>) -> Choice {
        let Sample { resource: Resource { group, version, name }, operation, namespace, labels } = request;
        let (resource, subresource) = name.split_once('/').unwrap_or((name, ""));
        let review = json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
            "uid": "audit",
            "resource": {"group": group, "version": version, "resource": resource},
            "subResource": subresource,
            "operation": operation,
            "namespace": namespace,
            "object": {"metadata": {"labels": labels}},
        }});
        self.judge.classify(&self.path, review.to_string().as_bytes()).map_or(self.judge.fallback(), |it| it.choice)
    }

    /// How long a hung call for such a request lasts.
    pub fn wait(&self, request: &Sample<'_>, timeout: Duration) -> Duration {
        self.choose(request).wait(self.deadline, timeout).min(timeout)
    }

    pub fn policies(&self) -> Vec<Policy> {
        self.judge.policies_on(&self.path)
    }

    /// Whether `POLICY` is Watch.
    pub fn watches_by_default(&self) -> bool {
        self.judge.fallback().policy == Policy::Fail
    }
}

/// As much of a request as the rules look at.
pub(super) struct Sample<'s> {
    pub resource: Resource<'s>,
    pub operation: &'s str,
    pub namespace: &'s str,
    pub labels: Option<&'s Map<String, Value>>,
}

impl Sample<'_> {
    /// A request that no rule names.
    pub const BLANK: Self =
        Self { resource: Resource { group: "", version: "", name: "" }, operation: "", namespace: "", labels: None };
}

// Workloads that get their sidecar from an admission policy. Only their pods show whether it still works.

/// Ordered from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PolicyCover {
    Covered,
    /// The input has none of the workload's pods.
    Unseen,
    /// Pods with no sidecar are still running, from before the policy.
    NeedsRestart,
    /// The newest pod has no sidecar, although the policy was there.
    Ended,
}

/// Gives each such workload the containers and volumes of its newest pod, so that the checks see what will run.
pub(super) fn assume_pods(manifests: &mut Manifests) -> HashMap<Id, PolicyCover> {
    let mut covers = HashMap::new();
    for id in manifests.within("", Kind::Workload) {
        let Some(policy) = manifests.policy_for(id).filter(|_| !manifests.workload(id).pod().has_failopen()) else {
            continue;
        };
        let (policy, mut pods) = (manifests.object(policy), manifests.pods_of(id));
        pods.retain(|&pod| !has_ended(pod));
        // A pod from a dry run was never stored, and stands for the next one.
        pods.sort_by_key(|&pod| (!pod.is_live(), created(pod)));
        covers.insert(id, cover(policy, &pods));
        let Some(newest) = pods.last().map(|pod| at(pod.0, "/spec").clone()) else { continue };
        if let Some(spec) = manifests.value_mut(id).and_then(|workload| workload.pointer_mut(POD)) {
            ["containers", "initContainers", "volumes"]
                .into_iter()
                .for_each(|it| set(spec, it, newest.get(it).cloned()));
        }
    }
    covers
}

/// `pods` has the newest last.
fn cover(policy: Object<'_>, pods: &[Object<'_>]) -> PolicyCover {
    let is_covered = |pod: &Object<'_>| Pod(at(pod.0, "/spec")).has_failopen();
    match pods.last() {
        None => PolicyCover::Unseen,
        Some(newest) if !is_covered(newest) && (!newest.is_live() || created(*newest) > created(policy)) => {
            PolicyCover::Ended
        }
        Some(_) if pods.iter().all(is_covered) => PolicyCover::Covered,
        Some(_) => PolicyCover::NeedsRestart,
    }
}

fn has_ended(pod: Object<'_>) -> bool {
    !at(pod.0, "/metadata/deletionTimestamp").is_null()
        || matches!(text(pod.0, "/status/phase"), "Succeeded" | "Failed")
}

/// The apiserver writes every timestamp in one form, so they sort as text.
fn created(object: Object<'_>) -> &str {
    text(object.0, "/metadata/creationTimestamp")
}
