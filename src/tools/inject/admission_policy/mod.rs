//! The plan as MutatingAdmissionPolicies, which add the sidecar to pods as they are created.
//!
//! The chart changes under a policy, and an upgrade may end the cover but never the webhook. So a policy finds
//! everything by name, and leaves a pod alone unless all that the plan relied on is still there.

mod cel;
mod containers;
mod keep_port;
mod network_policy;
mod policy;
mod refusals;
mod requirements;
mod service;
mod sidecar;
mod steps;
mod workload;

use serde_json::Value;

use super::options::Request;
use super::plan::Plan;
use super::refusal::Result;
use super::report::Notes;
use super::route::Route;
pub(crate) use policy::api_version;
use policy::{BETA, STABLE};
pub(super) use refusals::check_request;
use service::Retargeted;
pub(crate) use steps::{Pipeline, Steps};
use workload::Covered;

/// What the apiserver needs before [`STABLE`].
pub(crate) const FEATURE_FLAGS: &str =
    "--feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true";

/// The objects are in the order in which they are safe to apply: each comes after what it relies on.
pub(super) fn render(plan: &Plan<'_>, routes: &[Route]) -> Result<(Vec<Value>, Steps)> {
    refusals::check_plan(plan)?;
    let workloads = Covered::all(plan)?;
    let services = Retargeted::all(plan, routes, &workloads)?;
    let roles = plan.records.iter().filter(|(_, record)| record.generated_for.is_some());
    let mut objects: Vec<_> = roles.map(|(&id, _)| plan.manifests.object(id).0.clone()).collect();
    let mut policies: Vec<_> = services.iter().flat_map(Retargeted::pod_policies).collect();
    for workload in &workloads {
        let network_policy = network_policy::for_sidecars(plan, workload);
        policies.push(sidecar::policy(workload, network_policy.is_some()));
        objects.extend(network_policy);
    }
    policies.extend(services.iter().filter_map(Retargeted::service_policy));
    let has_new_names = services.iter().any(Retargeted::targets_our_name);
    let steps =
        if policies.is_empty() { Steps::default() } else { steps::new(&policies, &workloads, &objects, has_new_names) };
    objects.extend(policies.iter().flat_map(|policy| policy.objects(api_version(plan.request.kube_minor))));
    Ok((objects, steps))
}

/// Says what the cluster must have.
pub(super) fn note_needs(request: &Request, notes: &mut Notes) {
    let beta = format!("the apiserver needs {FEATURE_FLAGS}");
    let needs = match request.kube_minor {
        Some(minor @ ..STABLE) => format!("on Kubernetes 1.{minor}, {beta}"),
        Some(_) => format!("these policies need Kubernetes 1.{STABLE} or later, and no feature gate"),
        None => format!(
            "these policies need Kubernetes 1.{STABLE} or later. For 1.{BETA} and 1.35, give --kube-version; there {beta}"
        ),
    };
    notes.add("", needs);
}
