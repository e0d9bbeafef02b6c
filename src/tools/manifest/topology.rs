//! The graph that `inject` and `audit` read: from a hook to its Service, and on to the workloads, containers and ports
//! behind that, with their network policies, and any failopen on the way.

use std::collections::HashMap;
use std::ops::Deref;

use serde_json::json;

use super::container::{Container, suggests_tls};
use super::hook::{Definition, Hook};
use super::network::{NetworkPolicy, PortRef};
use super::object::{Kind, Object};
use super::set::{Id, Manifests};
use super::value::at;
use super::workload::{Pod, Workload};
use crate::sidecar::config::ServiceName;
use crate::verdict::Selector;

pub(crate) struct Topology<'m> {
    manifests: &'m Manifests,
    /// Every admission hook, in the order of the input.
    pub hooks: Vec<Hook<'m>>,
    /// The hooks that call each port of a Service, with the configuration that has them.
    callers: HashMap<ServicePortId, Vec<(Id, Hook<'m>)>>,
    backends: HashMap<ServicePortId, Result<Backends, Unresolved>>,
    /// The Services and the NetworkPolicies that select each workload.
    selectors: HashMap<Id, Vec<Id>>,
    /// Each failopen that has pods of its own, by the name of the Service that it is to take over.
    standalones: HashMap<String, Vec<Failopen<'m>>>,
}

/// A port of a Service.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ServicePortId {
    pub service: Id,
    pub port: u16,
}

/// A port that a container listens on.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Target {
    pub workload: Id,
    pub container: String,
    pub port: u16,
}

/// What a Service's port leads to.
#[derive(Default)]
struct Backends {
    targets: Vec<Target>,
    /// Workloads that a numeric `targetPort` reaches too, and that have no webhook.
    strays: Vec<Id>,
}

/// Why a Service's port cannot be followed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Unresolved {
    #[error("{0} targets the port {1:?}, which none of its pods has")]
    NoSuchName(String, String),
    #[error("{0} targets the port {1:?}, whose containerPort must be a number, with no quotes")]
    QuotedNumber(String, String),
    #[error("cannot tell which container of {0} listens on {1}: list it in that container's ports")]
    UnknownContainer(String, u16),
}

/// A failopen container that stands in front of a webhook.
#[derive(Clone, Copy)]
pub(crate) struct Failopen<'m> {
    pub workload: Id,
    pub container: Container<'m>,
    /// The Service sends its calls here, and not past it.
    pub takes_calls: bool,
}

impl Deref for Topology<'_> {
    type Target = Manifests;

    fn deref(&self) -> &Manifests {
        self.manifests
    }
}

impl<'m> Topology<'m> {
    pub fn of(manifests: &'m Manifests) -> Self {
        let (hooks, callers, backends, selectors, standalones) = Default::default();
        let mut this = Self { manifests, hooks, callers, backends, selectors, standalones };
        for id in manifests.within("", Kind::WebhookConfiguration) {
            for hook in Hook::all_in(manifests.object(id)) {
                this.hooks.push(hook);
                this.called_by(hook).into_iter().for_each(|it| this.callers.entry(it).or_default().push((id, hook)));
            }
        }
        for service in manifests.within("", Kind::Service) {
            let selected = manifests.selected_by(service);
            selected.iter().for_each(|&workload| this.selectors.entry(workload).or_default().push(service));
            for port in manifests.service(service).tcp_ports() {
                let service_port = ServicePortId { service, port };
                this.backends.insert(service_port, this.follow(service_port, &selected));
            }
        }
        for policy in manifests.within("", Kind::NetworkPolicy) {
            let object = manifests.object(policy);
            let selected = manifests.selected(object.namespace(), &NetworkPolicy(object.0).selector());
            selected.into_iter().for_each(|workload| this.selectors.entry(workload).or_default().push(policy));
        }
        for workload in manifests.within("", Kind::Workload) {
            for container in manifests.workload(workload).pod().containers() {
                let Some(service) = named_service(container, "UPSTREAM_SERVER_NAME", "any") else { continue };
                let failopen = Failopen { workload, container, takes_calls: false };
                this.standalones.entry(service.name).or_default().push(failopen);
            }
        }
        this
    }

    pub fn conversion_hooks(&self) -> impl Iterator<Item = Hook<'m>> {
        let definitions = self.within("", Kind::Definition).into_iter();
        definitions.filter_map(|id| Hook::converting(Definition(self.manifests.object(id).0)))
    }

    /// The ports that a hook calls. There are several only if Services that name no namespace have the same name.
    pub fn called_by(&self, hook: Hook<'_>) -> Vec<ServicePortId> {
        let Some(name) = hook.service() else { return Vec::new() };
        let ports = self.services_named(&name).into_iter().map(|service| ServicePortId { service, port: name.port() });
        ports.filter(|it| self.service(it.service).target_port(it.port).is_some()).collect()
    }

    /// The hooks that call a Service's port, each with its configuration.
    pub fn callers(&self, service_port: ServicePortId) -> &[(Id, Hook<'m>)] {
        self.callers.get(&service_port).map_or(&[], Vec::as_slice)
    }

    pub fn hooks_on(&self, service_ports: &[ServicePortId]) -> Vec<Hook<'m>> {
        service_ports.iter().flat_map(|&it| self.callers(it)).map(|(_, hook)| *hook).collect()
    }

    /// The hooks that call any Service that selects a workload.
    pub fn hooks_of(&self, workload: Id) -> Vec<Hook<'m>> {
        self.hooks_on(&self.selecting(workload, Kind::Service).flat_map(|it| self.ports_of(it)).collect::<Vec<_>>())
    }

    pub fn ports_of(&self, service: Id) -> impl Iterator<Item = ServicePortId> {
        self.service(service).tcp_ports().map(move |port| ServicePortId { service, port })
    }

    /// Empty also if the port is [`Self::unresolved`].
    pub fn targets(&self, service_port: ServicePortId) -> &[Target] {
        self.backends.get(&service_port).and_then(|it| it.as_ref().ok()).map_or(&[], |it| &it.targets)
    }

    pub fn strays(&self, service_port: ServicePortId) -> &[Id] {
        self.backends.get(&service_port).and_then(|it| it.as_ref().ok()).map_or(&[], |it| &it.strays)
    }

    pub fn unresolved(&self, service_port: ServicePortId) -> Option<&Unresolved> {
        self.backends.get(&service_port)?.as_ref().err()
    }

    pub fn container(&self, target: &Target) -> Option<Container<'m>> {
        self.manifests.workload(target.workload).pod().container(&target.container)
    }

    /// The Services, or the NetworkPolicies, that select a workload's pods.
    pub fn selecting(&self, workload: Id, kind: Kind) -> impl Iterator<Item = Id> {
        self.selectors.get(&workload).into_iter().flatten().copied().filter(move |&id| self.kind(id) == Some(kind))
    }

    /// The ports of Services that lead to this port of a workload's pods.
    pub fn service_ports_to(&self, workload: Id, port: u16) -> Vec<ServicePortId> {
        let all = self.selecting(workload, Kind::Service).flat_map(|service| self.ports_of(service));
        all.filter(|&it| self.targets(it).iter().any(|it| (it.workload, it.port) == (workload, port))).collect()
    }

    /// For a Service that selects no template: the only workload that has the port that it targets.
    pub fn likely_workload(&self, ServicePortId { service, port }: ServicePortId) -> Option<Id> {
        let wanted = self.service(service).target_port(port).filter(|_| self.service(service).selector().is_some())?;
        let mut found =
            self.beside(service, Kind::Workload).into_iter().filter(|&id| self.declared(id, wanted).is_some());
        found.next().filter(|_| found.next().is_none())
    }

    /// The shortest name that means this port and no other.
    pub fn name_of(&self, ServicePortId { service, port }: ServicePortId) -> ServiceName {
        let object = self.object(service);
        let has_namesake = self.named("", Kind::Service, object.name()).len() > 1;
        ServiceName {
            namespace: if has_namesake { object.namespace() } else { "" }.to_owned(),
            name: object.name().to_owned(),
            port: self.ports_of(service).nth(1).map(|_| port),
        }
    }

    /// Each failopen that is there for a Service's port, going by its settings, so that one written by hand counts too.
    pub fn failopens(&self, service_port: ServicePortId) -> Vec<Failopen<'m>> {
        let beside = |target: &Target| {
            let (workload, port) = (target.workload, format!(":{}", target.port));
            let is_in_front = |it: &Container<'_>| {
                it.failopen_setting("UPSTREAM").is_some_and(|url| url.trim_end_matches('/').ends_with(&port))
            };
            let called = self.container(target).filter(|it| it.is_failopen());
            let container =
                called.or_else(|| self.manifests.workload(workload).pod().containers().find(is_in_front))?;
            Some(Failopen { workload, container, takes_calls: called.is_some() })
        };
        let found: Vec<_> = self.targets(service_port).iter().filter_map(beside).collect();
        let service = self.object(service_port.service);
        let is_beside_it = |it: &&Failopen<'_>| service.may_be_in(self.object(it.workload).namespace());
        let waiting = self.standalones.get(service.name()).filter(|_| found.is_empty()).into_iter().flatten();
        waiting.filter(is_beside_it).copied().chain(found).collect()
    }

    /// The Services that a standalone failopen forwards to. `namespace` is its own.
    pub fn upstream_of(&self, failopen: Container<'_>, namespace: &str) -> Option<Vec<Id>> {
        Some(self.services_named(&named_service(failopen, "UPSTREAM", namespace)?))
    }

    fn follow(&self, ServicePortId { service, port }: ServicePortId, selected: &[Id]) -> Result<Backends, Unresolved> {
        let pod = |&workload: &Id| self.workload(workload).pod();
        match self.service(service).target_port(port) {
            None => Ok(Backends::default()),
            Some(wanted @ PortRef::Number(number)) => {
                let (serving, strays) = self.part_from_strays(selected, number);
                let target = |id| self.declared(id, wanted).map_or_else(|| self.undeclared(id, number), Ok);
                Ok(Backends { targets: serving.into_iter().map(target).collect::<Result<_, _>>()?, strays })
            }
            Some(wanted @ PortRef::Name(name)) => {
                // A pod that lacks the name is simply no endpoint.
                let targets: Vec<_> = selected.iter().filter_map(|&id| self.declared(id, wanted)).collect();
                if !targets.is_empty() || selected.is_empty() {
                    return Ok(Backends { targets, strays: Vec::new() });
                }
                let is_listed =
                    selected.iter().map(pod).flat_map(Pod::containers).any(|it| it.tcp_port(wanted).is_some());
                let fault = if is_listed { Unresolved::QuotedNumber } else { Unresolved::NoSuchName };
                Err(fault(self.object(service).to_string(), name.to_owned()))
            }
        }
    }

    /// With a numeric `targetPort`, every pod that is selected is an endpoint. If only some workloads show a sign of
    /// serving the port, the others are strays, except for one that declares no port at all and is otherwise alike.
    fn part_from_strays(&self, selected: &[Id], port: u16) -> (Vec<Id>, Vec<Id>) {
        let containers = |id: Id| self.workload(id).pod().containers();
        let signs: [&dyn Fn(Container<'_>) -> bool; 2] = [&|it| it.bound_ports().contains(&port), &mounts_tls];
        let shown_by = |sign: &dyn Fn(Container<'_>) -> bool| {
            let serving: Vec<_> = selected.iter().flat_map(|&id| containers(id)).filter(|&it| sign(it)).collect();
            let is_alike =
                |it: Container<'_>| it.ports().count() == 0 && serving.iter().any(|&other| are_alike(it, other));
            (!serving.is_empty())
                .then(|| selected.iter().partition(|&&id| containers(id).any(|it| sign(it) || is_alike(it))))
        };
        signs.into_iter().filter(|_| selected.len() > 1).find_map(shown_by).unwrap_or((selected.to_vec(), Vec::new()))
    }

    /// A container need not declare the port that it listens on.
    fn undeclared(&self, workload: Id, port: u16) -> Result<Target, Unresolved> {
        let listens = |container: Container<'_>| {
            let address = container.failopen_setting("LISTEN_ADDR").unwrap_or(":19443");
            !container.is_failopen() || address.ends_with(&format!(":{port}"))
        };
        let only = |sign: &dyn Fn(Container<'_>) -> bool| {
            let mut found = self.workload(workload).pod().containers().filter(|&it| listens(it) && sign(it));
            found.next().filter(|_| found.next().is_none())
        };
        let container = only(&|container| container.is_failopen())
            .or_else(|| only(&|_| true))
            .or_else(|| only(&|container| container.mentioned_ports().contains(&port)))
            .or_else(|| only(&mounts_tls));
        let unknown = || Unresolved::UnknownContainer(self.object(workload).to_string(), port);
        Ok(Target { workload, container: container.ok_or_else(unknown)?.name().to_owned(), port })
    }
}

impl Manifests {
    /// The container of a workload that lists this port.
    pub fn declared(&self, workload: Id, wanted: PortRef<'_>) -> Option<Target> {
        let mut containers = self.workload(workload).pod().containers();
        let (container, port) = containers.find_map(|container| Some((container, container.tcp_port(wanted)?)))?;
        Some(Target { workload, container: container.name().to_owned(), port: port.number()? })
    }

    /// The admission policy that `inject` wrote for a workload, or that has its pods' labels since it was renamed.
    pub fn policy_for(&self, workload: Id) -> Option<Id> {
        let (object, template) = (self.object(workload), self.workload(workload));
        let is_named = |policy: Object<'_>, namespace| policy.name() == object.derived_name(namespace);
        let rank = |&id: &Id| {
            let [namespace, kind] = self.object(id).derived_from()?;
            let is_named = is_named(self.object(id), namespace);
            (is_named || (kind != "service" && selects_pods_of(self.object(id), template))).then_some((is_named, id))
        };
        Some(self.beside(workload, Kind::AdmissionPolicy).iter().filter_map(rank).max()?.1)
    }
}

fn selects_pods_of(policy: Object<'_>, workload: Workload<'_>) -> bool {
    let selector = Selector::from_value(at(policy.0, "/spec/matchConstraints/objectSelector"), Selector::read);
    !selector.is_empty() && selector.matches(|key| workload.pod_label(key))
}

/// One image often has both a webhook and a controller, which its arguments or its mounts then tell apart.
fn are_alike(a: Container<'_>, b: Container<'_>) -> bool {
    a.image() == b.image() && a.command_line().eq(b.command_line()) && mounts_tls(a) == mounts_tls(b)
}

fn mounts_tls(container: Container<'_>) -> bool {
    container.mounts().any(|mount| suggests_tls(mount.name()) || suggests_tls(mount.path()))
}

/// The Service that a setting of failopen's names.
fn named_service(container: Container<'_>, setting: &str, namespace: &str) -> Option<ServiceName> {
    let text = container.expanded_setting(setting, namespace)?;
    ServiceName::called_by(&json!({"url": if text.contains("://") { text } else { format!("https://{text}") }})).0
}
