//! What a workload's pods show and its template cannot: whether a rollout has finished, and what a policy adds.

use std::collections::{BTreeSet, HashMap};

use crate::tools::manifest::value::{at, set, text};
use crate::tools::manifest::{Id, Kind, Manifests, Object, POD, Pod};

pub(super) struct Pods {
    /// If it gets its sidecar from an admission policy.
    pub policy: Option<PolicyCover>,
    /// Its new pods get failopen, and some without it still take calls.
    pub has_old_pods: bool,
    /// Only its pods have failopen, and neither its template nor a policy.
    pub is_only_in_pods: bool,
    /// failopen's, in the pods that take calls.
    pub images: BTreeSet<String>,
}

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

/// Gives a workload the containers and volumes of its newest pod, where that says more of failopen than the template.
pub(super) fn assume(manifests: &mut Manifests) -> HashMap<Id, Pods> {
    let mut all = HashMap::new();
    for id in manifests.within("", Kind::Workload) {
        let (is_in_template, mut pods) = (manifests.workload(id).pod().has_failopen(), manifests.pods_of(id));
        pods.retain(|&pod| !pod.is_being_deleted() && !matches!(phase(pod), "Succeeded" | "Failed"));
        // A pod from a dry run was never stored, and stands for the next one.
        pods.sort_by_key(|&pod| (!pod.is_live(), created(pod)));
        let policy = manifests.policy_for(id).filter(|_| !is_in_template).map(|it| cover(manifests.object(it), &pods));
        // While none is ready, those that run are the ones that will take calls.
        let has_ready = pods.iter().any(|pod| pod.is_ready());
        let takes_calls = |pod: &Object<'_>| if has_ready { pod.is_ready() } else { phase(*pod) == "Running" };
        let serving: Vec<_> = pods.iter().copied().filter(takes_calls).collect();
        let are_covered = serving.iter().all(has_failopen);
        let failopens = serving.iter().flat_map(|&pod| spec(pod).containers()).filter(|it| it.is_failopen());
        let found = Pods {
            policy,
            has_old_pods: policy == Some(PolicyCover::NeedsRestart) || (is_in_template && !are_covered),
            is_only_in_pods: policy.is_none() && !is_in_template && are_covered && !serving.is_empty(),
            images: failopens.map(|it| it.image().to_owned()).collect(),
        };
        all.insert(id, found);
        let newest = if policy.is_some() { pods.last() } else { serving.last().filter(|_| are_covered) };
        let Some(newest) = newest.map(|&pod| spec(pod).0.clone()) else { continue };
        if let Some(spec) = manifests.value_mut(id).and_then(|workload| workload.pointer_mut(POD)) {
            for field in ["containers", "initContainers", "volumes"] {
                set(spec, field, newest.get(field).cloned());
            }
        }
    }
    all
}

/// `pods` has the newest last.
fn cover(policy: Object<'_>, pods: &[Object<'_>]) -> PolicyCover {
    match pods.last() {
        None => PolicyCover::Unseen,
        Some(newest) if !has_failopen(newest) && (!newest.is_live() || created(*newest) > created(policy)) => {
            PolicyCover::Ended
        }
        Some(_) if pods.iter().all(has_failopen) => PolicyCover::Covered,
        Some(_) => PolicyCover::NeedsRestart,
    }
}

fn spec(pod: Object<'_>) -> Pod<'_> {
    Pod(at(pod.0, "/spec"))
}

fn has_failopen(pod: &Object<'_>) -> bool {
    spec(*pod).has_failopen()
}

fn phase(pod: Object<'_>) -> &str {
    text(pod.0, "/status/phase")
}

/// The apiserver writes every timestamp in one form, so they sort as text.
fn created(object: Object<'_>) -> &str {
    text(object.0, "/metadata/creationTimestamp")
}
