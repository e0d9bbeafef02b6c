//! Workloads that get their sidecar from an admission policy. Only their pods show whether it still works.

use std::collections::HashMap;

use crate::tools::manifest::value::{at, set, text};
use crate::tools::manifest::{Id, Kind, Manifests, Object, POD, Pod};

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
