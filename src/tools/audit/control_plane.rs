//! Hooks on what a cluster must be able to write in order to run.

use std::time::Duration;

use super::backend::Reach;
use super::hook::AuditedHook;
use super::report::{Conclusion, Statement};
use super::sidecar::{Sample, Sidecar};
use crate::policy::deadline::LEASE_REQUEST_TIMEOUT;
use crate::tools::manifest::{Match, Namespace, Request, Resource};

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

/// What only a Fail hook can stop, with whether it is namespaced. An apiserver that starts is not ready until it has
/// written any address or range of a Service that is missing, and a node cannot be drained without evictions.
const NOT_TO_BE_REFUSED: [(bool, &str, &str); 3] = [
    (false, "networking.k8s.io", "ipaddresses"),
    (false, "networking.k8s.io", "servicecidrs"),
    (true, "", "pods/eviction"),
];

/// A write that a hook may match.
struct Risk {
    matched: Match,
    resource: &'static str,
    namespace: Option<&'static str>,
}

pub(super) fn check(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let timeout = Duration::from_secs(audited.hook.timeout_seconds());
    let risks: Vec<_> = vital_risks(audited, timeout).chain(refusal_risks(audited)).collect();
    let Risk { matched, resource, namespace } = *risks.iter().find(|it| it.matched == Match::Yes).or(risks.first())?;
    let what = namespace.map_or(resource.to_owned(), |namespace| format!("{resource} in {namespace}"));
    let exclude = "Leave that out of its rules or its namespaceSelector";
    Some(match matched {
        Match::Unknown(dependency) => Conclusion::Unknown(
            Statement::new("It may match what the control plane must be able to write")
                .with_fact(format!("{what}, depending on {}", dependency.describe(namespace.unwrap_or_default()))),
        ),
        _ if !audited.hook.ignores() => Conclusion::Found(
            Statement::new(
                "It is Fail on what the control plane must write, so while it is down the cluster cannot mend itself",
            )
            .with_fact(what)
            .with_cure(exclude),
        ),
        _ if audited.reach == Reach::Covered && audited.sidecar.is_none() => Conclusion::Unknown(
            Statement::new(
                "It matches what the control plane must write, and failopen's margin cannot be read from its container",
            )
            .with_fact(what),
        ),
        _ => {
            let problem = Statement::new(format!(
                "It matches what the control plane must write, and a hang holds each such write until the timeout. A \
                 client that gives up sooner, as one that renews a lease does after {LEASE_REQUEST_TIMEOUT:?}, fails \
                 though the hook is Ignore"
            ));
            let problem = problem.with_fact(format!("{what}, for {timeout:?}"));
            let cure = format!("{exclude}, or set timeoutSeconds to 3");
            Conclusion::Found(match flags_for_margin(audited) {
                Some(flags) => audited.inject_with(problem, &format!("{cure}. To give it a margin instead"), flags),
                None => problem.with_cure(cure),
            })
        }
    })
}

/// The writes in [`VITAL`] that it can refuse, or hold for longer than their client waits.
fn vital_risks(audited: &AuditedHook<'_>, timeout: Duration) -> impl Iterator<Item = Risk> {
    let writes = VITAL.iter().flat_map(|&(namespace, group, names)| {
        let within = namespace.map(|name| audited.context.topology.namespace(name));
        names.iter().map(move |&name| (namespace, within, Resource { group, version: "v1", name }))
    });
    let risk = move |((name, namespace, resource), operation): ((Option<&'static str>, _, Resource<'static>), _)| {
        // A lease has no labels, and some of the other objects have none that a selector names.
        let unlabelled = audited.matcher.matches(&Request { resource, operation, namespace, label: &|_| Some(None) });
        let labelled = || audited.matcher.matches(&Request { resource, operation, namespace, label: &|_| None });
        let matched = if unlabelled == Match::No && resource.name != "leases" { labelled() } else { unlabelled };
        let sample = Sample { resource, operation, namespace: name.unwrap_or_default(), labels: None };
        let is_risk = matched != Match::No
            && (!audited.hook.ignores() || (timeout >= LEASE_REQUEST_TIMEOUT && audited.wait(&sample) >= timeout));
        is_risk.then_some(Risk { matched, resource: resource.name, namespace: name })
    };
    writes.flat_map(|write| ["UPDATE", "CREATE"].map(|operation| (write, operation))).filter_map(risk)
}

fn refusal_risks(audited: &AuditedHook<'_>) -> impl Iterator<Item = Risk> {
    NOT_TO_BE_REFUSED.into_iter().filter(|_| !audited.hook.ignores()).filter_map(|(is_namespaced, group, name)| {
        let (resource, namespace) =
            (Resource { group, version: "v1", name }, is_namespaced.then_some(Namespace::ORDINARY));
        // An objectSelector sees the Eviction, which has none of the pod's labels.
        let matched =
            audited.matcher.matches(&Request { resource, operation: "CREATE", namespace, label: &|_| Some(None) });
        (matched != Match::No).then_some(Risk { matched, resource: name, namespace: None })
    })
}

/// The flags with which `inject` would put a margin on this hook's path. It puts none on a path that a Fail hook or a
/// validating one shares, since there an early error could refuse a request, or let one past a denial.
fn flags_for_margin(audited: &AuditedHook<'_>) -> Option<&'static [&'static str]> {
    match audited.reach {
        _ if !audited.margin_paths.contains(&audited.path) => None,
        Reach::Direct => Some(&[]),
        Reach::Covered if audited.sidecar.as_ref().is_some_and(Sidecar::watches_by_default) => {
            Some(&["--policy", "Inherit"])
        }
        _ => None,
    }
}
