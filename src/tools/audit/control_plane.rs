//! Hooks on what a cluster must be able to write in order to run.

use std::time::Duration;

use super::hook::{AuditedHook, Reach};
use super::report::Conclusion;
use super::sidecar::{Sample, Sidecar};
use crate::policy::deadline::LEASE_REQUEST_TIMEOUT;
use crate::tools::inject;
use crate::tools::manifest::{Match, Request, Resource};

/// A namespace if there is one, a group, and resources.
const VITAL: [(Option<&str>, &str, &[&str]); 7] = [
    (Some("kube-system"), "coordination.k8s.io", &["leases"]),
    (Some("kube-node-lease"), "coordination.k8s.io", &["leases"]),
    (None, "", &["nodes", "nodes/status"]),
    (
        Some("kube-system"),
        "",
        &[
            "pods",
            "pods/binding",
            "pods/status",
            "configmaps",
            "secrets",
            "services",
            "endpoints",
            "serviceaccounts",
            "serviceaccounts/token",
        ],
    ),
    (Some("kube-system"), "apps", &["deployments", "daemonsets", "replicasets", "statefulsets", "controllerrevisions"]),
    (Some("kube-system"), "discovery.k8s.io", &["endpointslices"]),
    (Some("kube-system"), "rbac.authorization.k8s.io", &["roles", "rolebindings"]),
];

pub(super) fn check(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { hook, .. } = audited;
    let timeout = Duration::from_secs(hook.timeout_seconds());
    let writes = VITAL.iter().flat_map(|&(namespace, group, names)| {
        names.iter().map(move |&name| (namespace, Resource { group, version: "v1", name }))
    });
    let risks = writes.flat_map(|write| ["UPDATE", "CREATE"].map(|operation| (write, operation))).filter_map(
        |((namespace, resource), operation)| {
            // A lease has no labels, and some of the other objects have none that a selector names.
            let unlabelled = audited.matches(&Request { resource, operation, namespace, label: &|_| Some(None) });
            let labelled = || audited.matches(&Request { resource, operation, namespace, label: &|_| None });
            let matched = if unlabelled == Match::No && resource.name != "leases" { labelled() } else { unlabelled };
            let sample = Sample { resource, operation, namespace: namespace.unwrap_or_default(), labels: None };
            let is_risk = matched != Match::No
                && (!hook.ignores() || (timeout >= LEASE_REQUEST_TIMEOUT && audited.wait(&sample) >= timeout));
            is_risk.then(|| {
                (
                    matched,
                    namespace.map_or(resource.name.to_owned(), |namespace| format!("{} in {namespace}", resource.name)),
                )
            })
        },
    );
    let (matched, what) =
        risks.reduce(|worst, next| if next.0 == Match::Yes && worst.0 != Match::Yes { next } else { worst })?;
    let exclude = "Leave that out of its rules, or out of its namespaceSelector";
    Some(match matched {
        Match::Unknown(depends_on) => Conclusion::Unknown(format!("whether it matches {what} depends on {depends_on}")),
        _ if !hook.ignores() => Conclusion::Found(format!(
            "It is Fail on {what}, so while it is down the cluster cannot mend itself. {exclude}."
        )),
        _ if audited.reach == Reach::Covered && audited.sidecar.is_none() => {
            Conclusion::Unknown(format!("it matches {what}, and failopen's margin cannot be read from its container"))
        }
        _ => Conclusion::Found(format!(
            "It matches {what}, and a hang holds each such write for {timeout:?}. A client that gives up sooner, as one \
             that renews a lease does after {LEASE_REQUEST_TIMEOUT:?}, fails though the hook is Ignore. {exclude}, or set \
             timeoutSeconds to 3.{}",
            margin(audited).map(|cure| format!(" To give it a margin instead, {cure}")).unwrap_or_default()
        )),
    })
}

/// The cure by a margin, where `inject` would put one on this hook's path. It puts none on a path that a Fail hook or a
/// validating one shares, since there an early error could refuse a request, or let one past a denial.
fn margin(audited: &AuditedHook<'_>) -> Option<String> {
    let AuditedHook { hook, context, .. } = audited;
    let flags: &[&str] = match audited.reach {
        Reach::Direct => &[],
        Reach::Covered if audited.sidecar.as_ref().is_some_and(Sidecar::watches_by_default) => &["--policy", "Inherit"],
        _ => return None,
    };
    let ways = audited.targets.iter().flat_map(|it| context.topology.service_ports_to(it.workload, it.port));
    let beside = context.topology.hooks_on(&ways.collect::<Vec<_>>());
    inject::margin_paths(&beside).contains(&hook.path()).then(|| audited.inject_with(flags))
}
