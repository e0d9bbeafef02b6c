//! Workloads that get their sidecar from an admission policy. Only their pods show whether it still works.

use std::collections::HashMap;

use crate::tools::manifest::value::{at, set, text};
use crate::tools::manifest::{Container, Id, Kind, Manifests, Object, POD, Pod, Workload};
use crate::verdict::Selector;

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

/// The policy that `inject` wrote for a workload, or that has its pods' labels since it was renamed.
pub(crate) fn policy_for<'v>(
    mut policies: impl Iterator<Item = Object<'v>>,
    workload: Object<'_>,
) -> Option<Object<'v>> {
    policies.find(|policy| {
        let ["failopen", namespace, kind, name] = policy.name().splitn(4, '.').collect::<Vec<_>>()[..] else {
            return false;
        };
        let selector = Selector::from_value(at(policy.0, "/spec/matchConstraints/objectSelector"), Selector::read);
        let selects = !selector.is_empty() && selector.matches(|key| Workload(workload.0).pod_label(key));
        kind != "service"
            && ["", namespace].contains(&workload.namespace())
            && (workload.reference() == format!("{kind}/{name}") || selects)
    })
}

/// Gives each such workload the containers and volumes of its newest pod, so that the checks see what will run.
pub(super) fn assume_pods(manifests: &mut Manifests) -> HashMap<Id, PolicyCover> {
    let (policies, mut covers) = (manifests.within("", Kind::AdmissionPolicy), HashMap::new());
    for id in manifests.within("", Kind::Workload) {
        let policy = policy_for(policies.iter().map(|&it| manifests.object(it)), manifests.object(id));
        let Some(policy) = policy.filter(|_| !has_sidecar(manifests.workload(id).pod())) else { continue };
        let mut pods: Vec<_> = manifests.beside(id, Kind::Pod).into_iter().map(|it| manifests.object(it)).collect();
        pods.retain(|&pod| manifests.workload(id).runs(pod) && !has_ended(pod));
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
    let is_covered = |pod: &Object<'_>| has_sidecar(Pod(at(pod.0, "/spec")));
    match pods.last() {
        None => PolicyCover::Unseen,
        Some(newest) if !is_covered(newest) && (!newest.is_live() || created(*newest) > created(policy)) => {
            PolicyCover::Ended
        }
        Some(_) if pods.iter().all(is_covered) => PolicyCover::Covered,
        Some(_) => PolicyCover::NeedsRestart,
    }
}

fn has_sidecar(pod: Pod<'_>) -> bool {
    pod.containers().any(Container::is_failopen)
}

fn has_ended(pod: Object<'_>) -> bool {
    !at(pod.0, "/metadata/deletionTimestamp").is_null()
        || matches!(text(pod.0, "/status/phase"), "Succeeded" | "Failed")
}

/// The apiserver writes every timestamp in one form, so they sort as text.
fn created(object: Object<'_>) -> &str {
    text(object.0, "/metadata/creationTimestamp")
}
