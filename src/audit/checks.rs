//! The findings that concern one hook. Each says what would happen, and what cures it.

use std::time::Duration;

use super::backend::{Backend, Reach};
use super::report::{Audit, Conclusion, Id, Row};
use super::sidecar::Sample;
use crate::inject;
use crate::manifest::{self, GENERATED_LABELS, Hook, Match, Namespaces, PODS, Request, Resource, Webhook};
use crate::policy::Policy;
use crate::policy::deadline::LEASE_REQUEST_TIMEOUT;
use crate::tls;

/// What a cluster must be able to write in order to run: a namespace if there is one, a group, and resources.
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

pub(super) struct AuditedHook<'m> {
    pub webhook: Webhook<'m>,
    pub hook: &'m Hook,
    pub backend: Backend<'m>,
    pub namespaces: &'m Namespaces<'m>,
}

pub(super) fn run(audited: &AuditedHook<'_>, now: i64, audit: &mut Audit) {
    let verdicts = [
        (Id::SelfLock, self_lock(audited)),
        (Id::NoBackend, no_backend(audited)),
        (Id::ExpiredCa, expired_ca(audited, now)),
        (Id::ControlPlane, control_plane(audited)),
        (Id::SingleReplica, single_replica(audited)),
        (Id::Uncovered, uncovered(audited)),
        (Id::NotSwitched, not_switched(audited)),
    ];
    for (id, verdict) in verdicts {
        verdict.into_iter().for_each(|verdict| audit.add(id, &audited.hook.name, verdict));
    }
}

impl AuditedHook<'_> {
    pub fn row(&self) -> Row {
        let Self { hook, backend, .. } = self;
        let covered = backend.reach == Reach::Covered;
        let service_port = hook.service_ports.first().filter(|_| covered);
        Row {
            name: hook.name.clone(),
            configuration: self.webhook.configuration.name().to_owned(),
            kind: hook.kind(),
            failure_policy: hook.policy(),
            timeout_seconds: hook.timeout_seconds,
            workloads: backend.names(&backend.workloads),
            covered,
            policy: backend.sidecar.as_ref().map(|sidecar| sidecar.treats(hook, &Sample::BLANK).0.name()),
            conditions: service_port.map(|&it| inject::conditions(backend.manifests, it)).unwrap_or_default(),
        }
    }

    /// How long a hung call for this request lasts.
    pub fn wait(&self, sample: &Sample<'_>) -> Duration {
        let sidecar = self.backend.sidecar.as_ref();
        sidecar.map_or(Duration::from_secs(self.hook.timeout_seconds), |sidecar| sidecar.treats(self.hook, sample).1)
    }

    fn inject_command(&self) -> String {
        let named = self.hook.service.as_ref().filter(|_| !self.hook.is_mutating);
        format!(
            "failopen inject --image IMAGE{}",
            named.map(|service| format!(" --service {}", service.name)).unwrap_or_default()
        )
    }
}

fn self_lock(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { webhook, hook, backend, namespaces } = audited;
    if hook.ignores || (hook.has_rules && !webhook.has_rule_for(PODS, "CREATE", true)) {
        return None;
    }
    if !hook.has_rules {
        return Some(Conclusion::Unknown(
            "it has no rules yet, and its controller may fill them in at run time".to_owned(),
        ));
    }
    if let Reach::Unknown(why) = &backend.reach {
        return Some(Conclusion::Unknown(format!("it is Fail on new pods, and its own cannot be found: {why}")));
    }
    let matches = |id: manifest::Id| {
        let (workload, assumed) = (backend.manifests.workload(id), backend.namespace);
        let label = |key: &str| (!GENERATED_LABELS.contains(&key)).then(|| workload.pod_label(key));
        (
            namespaces.matches(
                *webhook,
                &Request { resource: PODS, operation: "CREATE", namespace: Some(assumed), label: &label },
            ),
            id,
        )
    };
    // A standalone failopen outlives the webhook, and can let its pods back in.
    let is_let_in = |&id: &manifest::Id| {
        let sample = Sample {
            resource: PODS,
            operation: "CREATE",
            namespace: backend.namespace,
            labels: backend.manifests.workload(id).pod_labels(),
        };
        !backend.standalone.is_empty()
            && backend.sidecar.as_ref().is_some_and(|it| it.treats(hook, &sample).0 == Policy::Ignore)
    };
    let locked = backend.workloads.iter().filter(|id| !is_let_in(id)).chain(&backend.standalone);
    let (matched, id) = locked.map(|&id| matches(id)).max()?;
    let (who, namespace) = (backend.manifests.object(id), backend.namespace);
    match matched {
        Match::No => None,
        Match::Unknown(what) => {
            Some(Conclusion::Unknown(format!("whether it matches the pods of {who} depends on {what}")))
        }
        Match::Yes => Some(Conclusion::Found(format!(
            "It is Fail, and matches the creation of the pods of {who}, which answer it. Once none is running, none can \
             start. Add to its namespaceSelector: {{key: kubernetes.io/metadata.name, operator: NotIn, values: [{namespace}]}}."
        ))),
    }
}

fn no_backend(AuditedHook { webhook, hook, backend, .. }: &AuditedHook<'_>) -> Option<Conclusion> {
    let missing = match &backend.reach {
        _ if hook.ignores => return None,
        Reach::Missing(what) => what.clone(),
        Reach::Unknown(why) if hook.service.is_some() => return Some(Conclusion::Unknown(why.clone())),
        _ if backend.replicas == Some(0) && backend.standalone.is_empty() => {
            "its workload is scaled to zero".to_owned()
        }
        _ => return None,
    };
    let (kind, name) = (webhook.configuration.kind_name().to_lowercase(), webhook.configuration.name());
    Some(Conclusion::Found(format!(
        "It is Fail, and {missing}, so every request that it matches is refused. Restore that, or if the webhook has been \
         uninstalled: kubectl delete {kind} {name}"
    )))
}

fn expired_ca(AuditedHook { webhook, hook, .. }: &AuditedHook<'_>, now: i64) -> Option<Conclusion> {
    let last = tls::expiries(&webhook.ca_bundle()).into_iter().max().filter(|&last| last < now)?;
    let (day, effect) = (
        jiff::Timestamp::from_second(last).ok()?.strftime("%F"),
        if hook.ignores { "admitted unseen" } else { "refused" },
    );
    Some(Conclusion::Found(format!(
        "The last certificate in its caBundle expired on {day}, so every call fails, and each request is {effect}. Renew \
         the webhook's certificate, and put its CA in the caBundle."
    )))
}

fn control_plane(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { webhook, hook, backend, namespaces } = audited;
    let timeout = Duration::from_secs(hook.timeout_seconds);
    let writes = VITAL
        .iter()
        .flat_map(|&(namespace, group, names)| names.iter().map(move |&name| (namespace, Resource { group, name })));
    let risks = writes.flat_map(|write| ["UPDATE", "CREATE"].map(|operation| (write, operation))).filter_map(
        |((namespace, resource), operation)| {
            // A lease has no labels, and some of the other objects have none that a selector names.
            let unlabelled =
                namespaces.matches(*webhook, &Request { resource, operation, namespace, label: &|_| Some(None) });
            let labelled =
                || namespaces.matches(*webhook, &Request { resource, operation, namespace, label: &|_| None });
            let matched = if unlabelled == Match::No && resource.name != "leases" { labelled() } else { unlabelled };
            let sample = Sample { resource, operation, namespace: namespace.unwrap_or_default(), labels: None };
            let is_risk = matched != Match::No
                && (!hook.ignores || (timeout >= LEASE_REQUEST_TIMEOUT && audited.wait(&sample) >= timeout));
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
        _ if !hook.ignores => Conclusion::Found(format!(
            "It is Fail on {what}, so while it is down the cluster cannot mend itself. {exclude}."
        )),
        _ if backend.reach == Reach::Covered && backend.sidecar.is_none() => {
            Conclusion::Unknown(format!("it matches {what}, and failopen's margin cannot be read from its container"))
        }
        _ => Conclusion::Found(format!(
            "It matches {what}, and a hang holds each such write for {timeout:?}. A client that gives up sooner, as one \
             that renews a lease does after {LEASE_REQUEST_TIMEOUT:?}, fails though the hook is Ignore. {exclude}, set \
             timeoutSeconds to 3, or give it a margin: {} --set TIMEOUT_MARGIN=1250ms",
            audited.inject_command()
        )),
    })
}

fn single_replica(AuditedHook { hook, backend, .. }: &AuditedHook<'_>) -> Option<Conclusion> {
    let id = backend.workloads.iter().find(|&&id| backend.manifests.workload(id).replicas() == Some(1));
    let who = backend.manifests.object(*id.filter(|_| !hook.ignores && backend.replicas == Some(1))?);
    Some(Conclusion::Found(format!(
        "It is Fail, and {who} has one replica, so each restart or lost node refuses requests. Set replicas to 2, or: \
         kubectl scale -n {} {}/{} --replicas=2",
        backend.namespace,
        who.kind_name().to_lowercase(),
        who.name()
    )))
}

fn uncovered(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    match &audited.backend.reach {
        _ if !audited.hook.is_mutating || !audited.hook.ignores => None,
        Reach::Unknown(why) | Reach::Missing(why) => Some(Conclusion::Unknown(why.clone())),
        Reach::Covered | Reach::NotSwitched => None,
        Reach::Direct => Some(Conclusion::Found(format!(
            "It is Ignore, which covers only a failed call: a bad patch still blocks the request. Pipe its manifests \
             through: {}",
            audited.inject_command()
        ))),
    }
}

fn not_switched(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    (audited.backend.reach == Reach::NotSwitched).then(|| {
        let command = audited.inject_command();
        Conclusion::Found(format!("failopen is there, and the Service sends calls past it. Once its pods are ready: {command} --switch-service"))
    })
}
