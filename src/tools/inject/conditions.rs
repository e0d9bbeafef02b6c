//! What a webhook's cover depends on, where the manifests cannot show that it holds.
//!
//! The rules read a failopen that is planned and one that is installed alike, so `inject` and `audit` find the same.

use super::options::{Form, Options};
use super::ranking::WebhookServer;
use super::record::{Record, Sidecar};
use super::report::Condition;
use super::{certificate, container, ports};
use crate::policy::Policy;
use crate::tools::manifest::{
    Container, Failopen, Id, Kind, Resource, ServicePortId, Setting, Target, Topology, words,
};

/// One failopen in front of one port of a Service.
pub(super) struct Placement<'p> {
    pub topology: &'p Topology<'p>,
    pub service_port: ServicePortId,
    /// The webhook's port. `None` if the input has no workload behind a standalone failopen.
    pub target: Option<Target>,
    pub record: &'p Record,
    pub sidecar: &'p Sidecar,
    pub failopen: Container<'p>,
    pub edits_service: bool,
    /// The flags of this run, and whether the workload came with failopen in its template. `audit` has neither.
    pub run: Option<(&'p Options, bool)>,
}

struct ConditionRule {
    id: &'static str,
    /// Gives the words that complete "covered if", where the manifests have a sign of it.
    find: fn(&Placement<'_>, &WebhookServer<'_>) -> Option<String>,
    advice: &'static str,
}

const CHECK_THE_CERTIFICATE: &str = "Once it runs, `kubectl exec POD -c failopen -- failopen status` must say \"serving\". \"Splicing\" means that it \
     lacks the webhook's certificate";
const CHECK_THE_POLICIES: &str = "Once it runs, see that `kubectl get networkpolicies` and your network plugin's own \
                                  policies admit the port or the pods that take the calls";

const RULES: [ConditionRule; 12] = [
    ConditionRule { id: "certificate", find: unproven_certificate, advice: CHECK_THE_CERTIFICATE },
    ConditionRule { id: "shared-certificate", find: shared_certificate, advice: CHECK_THE_CERTIFICATE },
    ConditionRule {
        id: "firewall",
        find: unusual_port,
        advice: "Managed clusters often admit the control plane only to 443 and 10250. Behind a closed port the rollout \
                 succeeds, and then every call times out",
    },
    ConditionRule { id: "runtime-network-policy", find: creates_network_policies, advice: CHECK_THE_POLICIES },
    ConditionRule { id: "foreign-network-policy", find: foreign_policy_over_standalone, advice: CHECK_THE_POLICIES },
    ConditionRule {
        id: "client-ca",
        find: names_a_client_ca,
        advice: "A proxy cannot present the apiserver's client certificate, so such calls are spliced and not \
                 checked. `kubectl exec POD -c failopen -- failopen status` shows it",
    },
    ConditionRule {
        id: "controller",
        find: has_a_controller,
        advice: "A controller undoes changes to what it owns. --output admission-policy adds the sidecar to its pods \
                 instead",
    },
    ConditionRule {
        id: "injected-template",
        find: policy_over_injected_template,
        advice: "A policy does nothing to a pod that has the sidecar already, so that keeps its old image and options",
    },
    ConditionRule {
        id: "watch-only",
        find: only_watches,
        advice: "When you have read its findings, give --policy Inherit",
    },
    ConditionRule {
        id: "short-grace-period",
        find: cannot_drain,
        advice: "Calls are lost when a pod stops before failopen has drained",
    },
    ConditionRule {
        id: "manual-rollout",
        find: does_not_roll,
        advice: "A workload that is paused, partitioned or OnDelete keeps its old pods, which have no failopen",
    },
    ConditionRule {
        id: "native-sidecar",
        find: needs_a_native_port_by_name,
        advice: "Before 1.33, a Service cannot find a native sidecar's port by name, and the webhook is cut off",
    },
];

/// What the cover of a Service's port depends on, in manifests that have been injected.
pub(crate) fn of_installed(topology: &Topology<'_>, service_port: ServicePortId) -> Vec<Condition> {
    let with_record = |it: Failopen<'_>| {
        Some((it.workload, it.container.name().to_owned(), Record::read(topology.object(it.workload)).ok()??))
    };
    let installed: Vec<_> = topology.failopens(service_port).into_iter().filter_map(with_record).collect();
    let service = topology.object(service_port.service);
    let placements = installed.iter().filter_map(|(workload, name, record)| {
        let (sidecar, failopen) =
            (record.sidecars.iter().find(|it| it.name == *name)?, topology.workload(*workload).pod().container(name)?);
        let namespace = Some(service.namespace()).filter(|it| !it.is_empty()).unwrap_or("default");
        let target = match topology.upstream_of(failopen, namespace).filter(|_| record.is_deployment()) {
            Some(services) => services
                .into_iter()
                .find_map(|service| topology.targets(ServicePortId { service, ..service_port }).first().cloned()),
            None => Some(Target { workload: *workload, container: sidecar.container.clone(), port: sidecar.port }),
        };
        let edits_service = Record::read(service).is_ok_and(|it| it.is_some());
        Some(Placement { topology, service_port, target, record, sidecar, failopen, edits_service, run: None })
    });
    find(&placements.collect::<Vec<_>>())
}

pub(super) fn find(placements: &[Placement<'_>]) -> Vec<Condition> {
    let servers = placements
        .iter()
        .map(|it| WebhookServer::new(it.topology, it.target.as_ref(), it.service_port.service, vec![it.service_port]));
    let servers: Vec<_> = servers.collect();
    let found = RULES.iter().flat_map(|&ConditionRule { id, find, advice }| {
        placements
            .iter()
            .zip(&servers)
            .filter_map(move |(it, server)| Some(Condition { id, condition: find(it, server)?, advice }))
    });
    found.collect::<indexmap::IndexSet<_>>().into_iter().collect()
}

impl Placement<'_> {
    /// The chart's workload, if failopen runs in it.
    fn host(&self) -> Option<Id> {
        self.target.as_ref().filter(|_| !self.record.is_deployment()).map(|target| target.workload)
    }

    fn is_by_policy(&self) -> bool {
        self.run.is_some_and(|(options, _)| options.form == Form::AdmissionPolicy)
    }
}

fn unproven_certificate(
    Placement { record, sidecar, .. }: &Placement<'_>,
    server: &WebhookServer<'_>,
) -> Option<String> {
    certificate::condition(server, record.options.as_ref()?, &sidecar.secrets, record.is_deployment())
}

/// A certificate names its Service, so a port behind another Service may well serve another.
fn shared_certificate(
    Placement { topology, record, sidecar, service_port, .. }: &Placement<'_>,
    server: &WebhookServer<'_>,
) -> Option<String> {
    let mut others = record.sidecars.iter().filter(|it| it.container == sidecar.container && it.port != sidecar.port);
    let other = others.find(|other| other.secrets == sidecar.secrets)?;
    let leading_there = [other.listen, other.port].map(|it| topology.service_ports_to(server.workload, it));
    let shares_service = leading_there.concat().iter().any(|it| it.service == service_port.service);
    (!shares_service || server.has_several()).then(|| {
        let [low, high] = [sidecar.port.min(other.port), sidecar.port.max(other.port)];
        format!("ports {low} and {high} serve the same certificate, or else give each --tls-secret SERVICE=NAME")
    })
}

fn unusual_port(
    Placement { topology, service_port, target, sidecar, .. }: &Placement<'_>,
    _: &WebhookServer<'_>,
) -> Option<String> {
    let called = target
        .as_ref()
        .map(|it| it.port)
        .or(topology.service(service_port.service).target_port(service_port.port)?.number());
    (called != Some(sidecar.listen) && !ports::ADMITTED_BY_FIREWALLS.contains(&sidecar.listen))
        .then(|| format!("firewalls admit the apiserver to port {}", sidecar.listen))
}

/// Such a policy follows the port that the webhook is told to listen on, whichever port has moved.
fn creates_network_policies(
    Placement { topology, record, sidecar, .. }: &Placement<'_>,
    server: &WebhookServer<'_>,
) -> Option<String> {
    const POLICIES: [Resource<'_>; 4] = [
        Resource { group: "networking.k8s.io", version: "v1", name: "networkpolicies" },
        Resource { group: "cilium.io", version: "v2", name: "ciliumnetworkpolicies" },
        Resource { group: "projectcalico.org", version: "v3", name: "networkpolicies" },
        Resource { group: "crd.projectcalico.org", version: "v1", name: "networkpolicies" },
    ];
    let needed = match &sidecar.moved {
        _ if record.is_deployment() => "admits failopen's pods".to_owned(),
        None => format!("admits port {}", sidecar.listen),
        Some(moved) => format!("still admits port {}, though the webhook now listens on {}", sidecar.listen, moved.to),
    };
    let role = POLICIES.into_iter().find_map(|policy| topology.role_that_creates(server.workload, policy))?;
    Some(format!("any NetworkPolicy that the webhook makes at run time, as its role {role} allows, {needed}"))
}

fn foreign_policy_over_standalone(
    Placement { topology, record, service_port, .. }: &Placement<'_>,
    _: &WebhookServer<'_>,
) -> Option<String> {
    let policy =
        *record.is_deployment().then(|| topology.beside(service_port.service, Kind::ForeignPolicy))?.first()?;
    Some(format!("{} lets calls pass to failopen's pods, and on to the webhook", topology.object(policy)))
}

fn names_a_client_ca(Placement { failopen, .. }: &Placement<'_>, server: &WebhookServer<'_>) -> Option<String> {
    let webhook = server.container;
    let source = |name| server.pod().volume(name).map_or("", |volume| volume.source_name());
    let settings = webhook.settings().into_iter().filter(Setting::is_on);
    let mut names_and_values = (settings.map(|setting| [setting.spelling, setting.value]))
        .chain(webhook.referred_variables().map(|name| [name, ""]))
        .chain(webhook.mounts().flat_map(|it| [it.path(), source(it.name())].map(|value| [it.name(), value])));
    let is_of_metrics = |text: &&str| text.to_lowercase().contains("metric");
    let [name, _] = names_and_values.find(|both| {
        !both[0].is_empty() && both.iter().any(|it| is_of_client_ca(it)) && !both.iter().any(is_of_metrics)
    })?;
    let presents_its_own = failopen.failopen_setting("UPSTREAM_CERT").is_some();
    (!presents_its_own)
        .then(|| format!("the webhook accepts calls with no client certificate, though {name} names a client CA"))
}

fn is_of_client_ca(name: &str) -> bool {
    let words = words(name);
    let is_ca = |word: &str| matches!(word, "ca" | "cas" | "cacert" | "cacerts" | "cafile" | "cabundle");
    words.iter().any(|word| word.strip_prefix("client").is_some_and(is_ca))
        || words.windows(2).any(|pair| matches!(pair, [first, next] if first == "client" && is_ca(next)))
}

fn has_a_controller(placement: &Placement<'_>, _: &WebhookServer<'_>) -> Option<String> {
    let service =
        (placement.record.is_deployment() || placement.edits_service).then_some(placement.service_port.service);
    let mut changed = placement
        .host()
        .into_iter()
        .chain(service)
        .filter(|_| !placement.is_by_policy())
        .map(|id| placement.topology.object(id));
    changed
        .find_map(|object| Some(format!("{}, which owns {object}, leaves the change in place", object.controller()?)))
}

fn policy_over_injected_template(placement: &Placement<'_>, _: &WebhookServer<'_>) -> Option<String> {
    let workload = placement
        .host()
        .filter(|_| placement.is_by_policy() && placement.run.is_some_and(|(_, is_injected)| is_injected))?;
    Some(format!(
        "you apply {} without the sidecar that it has here, as uninject gives it",
        placement.topology.object(workload)
    ))
}

fn only_watches(placement: &Placement<'_>, _: &WebhookServer<'_>) -> Option<String> {
    let policy = Policy::parse(placement.failopen.failopen_setting("POLICY")?).ok()?;
    (policy == Policy::Fail).then(|| "you change the policy from Watch, which changes no answer".to_owned())
}

fn cannot_drain(placement: &Placement<'_>, server: &WebhookServer<'_>) -> Option<String> {
    let (grace, needed) =
        (placement.host().map(|_| server.pod().grace_seconds())?, container::least_grace_seconds(server.container));
    (grace < needed).then(|| {
        format!("you raise terminationGracePeriodSeconds from {grace} to at least {needed}, for failopen to drain")
    })
}

fn does_not_roll(placement @ Placement { topology, .. }: &Placement<'_>, _: &WebhookServer<'_>) -> Option<String> {
    let workload = placement.host().filter(|&id| !topology.workload(id).rolls_by_itself())?;
    Some(format!("you replace the pods of {}, which does not do so by itself", topology.object(workload)))
}

fn needs_a_native_port_by_name(placement: &Placement<'_>, _: &WebhookServer<'_>) -> Option<String> {
    let Placement { topology, service_port, sidecar, failopen, run, .. } = placement;
    let is_by_name = topology.service(service_port.service).target_port(service_port.port)?.name().is_some();
    let is_version_known = placement.is_by_policy() || run.is_some_and(|(options, _)| options.kube_minor.is_some());
    (failopen.is_native_sidecar() && (is_by_name || sidecar.moved.is_none()) && !is_version_known)
        .then(|| "the cluster runs Kubernetes 1.33 or later, which --native needs".to_owned())
}
