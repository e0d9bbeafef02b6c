//! The route from a hook to its Service, and on to the workloads, container and port behind that.

use std::collections::HashMap;

use super::container::Container;
use super::definition::Definition;
use super::hook::Webhook;
use super::names::suggests_tls;
use super::object::Kind;
use super::service::PortRef;
use super::set::{Id, Manifests};
use crate::sidecar::config::ServiceName;

/// A port of a Service.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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

/// A webhook, and where its calls go.
#[derive(Clone)]
pub(crate) struct Hook {
    pub name: String,
    pub is_mutating: bool,
    pub ignores: bool,
    pub is_reinvoked: bool,
    pub timeout_seconds: u64,
    pub has_rules: bool,
    pub service: Option<ServiceName>,
    pub path: String,
    pub service_ports: Vec<ServicePortId>,
    pub targets: Vec<Target>,
}

impl Hook {
    pub fn kind(&self) -> &'static str {
        if self.is_mutating { "mutating" } else { "validating" }
    }

    /// Its `failurePolicy`.
    pub fn policy(&self) -> &'static str {
        if self.ignores { "Ignore" } else { "Fail" }
    }
}

impl Manifests {
    pub fn webhooks(&self) -> impl Iterator<Item = Webhook<'_>> {
        self.within("", Kind::WebhookConfiguration).into_iter().flat_map(|id| Webhook::all_in(self.object(id)))
    }

    /// Each webhook with where its calls go, in the order of [`Self::webhooks`].
    pub fn hooks(&self) -> Vec<Hook> {
        self.hooks_of(self.webhooks())
    }

    pub fn conversion_webhooks(&self) -> impl Iterator<Item = Webhook<'_>> {
        self.within("", Kind::Definition)
            .into_iter()
            .filter_map(|id| Webhook::converting(Definition(self.object(id).0)))
    }

    pub fn hooks_of<'w>(&self, webhooks: impl Iterator<Item = Webhook<'w>>) -> Vec<Hook> {
        // Many hooks share a Service, which is followed only once.
        let mut followed = HashMap::new();
        let hook = |webhook: Webhook<'_>| {
            let service = webhook.service();
            let behind = service.clone().map(|name| followed.entry(name).or_insert_with_key(|name| self.follow(name)));
            let (service_ports, targets) = behind.cloned().unwrap_or_default();
            Hook {
                name: webhook.name().to_owned(),
                is_mutating: webhook.is_mutating(),
                ignores: webhook.ignores(),
                is_reinvoked: webhook.is_reinvoked(),
                timeout_seconds: webhook.timeout_seconds(),
                has_rules: webhook.has_rules(),
                service,
                path: webhook.path(),
                service_ports,
                targets,
            }
        };
        webhooks.map(hook).collect()
    }

    fn follow(&self, name: &ServiceName) -> (Vec<ServicePortId>, Vec<Target>) {
        let service_port = |service| {
            let port = name.port.filter(|&port| self.service(service).target_port(port).is_some())?;
            Some(ServicePortId { service, port })
        };
        let service_ports: Vec<_> = self.services_named(name).into_iter().filter_map(service_port).collect();
        let targets =
            service_ports.iter().flat_map(|&service_port| self.targets(service_port).unwrap_or_default()).collect();
        (service_ports, targets)
    }

    /// A Service that names the namespace goes before one that names none.
    pub fn services_named(&self, name: &ServiceName) -> Vec<Id> {
        let found = self.named(&name.namespace, Kind::Service, &name.name).into_iter();
        let (exact, other): (Vec<_>, _) = found.partition(|&id| self.object(id).namespace() == name.namespace);
        if exact.is_empty() { other } else { exact }
    }

    /// The shortest name that means this port and no other.
    pub fn name_of(&self, ServicePortId { service, port }: ServicePortId) -> ServiceName {
        let object = self.object(service);
        let has_namesake = self.named("", Kind::Service, object.name()).len() > 1;
        ServiceName {
            namespace: if has_namesake { object.namespace() } else { "" }.to_owned(),
            name: object.name().to_owned(),
            port: self.service(service).tcp_ports().nth(1).map(|_| port),
        }
    }

    /// The workloads whose pods a Service selects.
    pub fn selected_by(&self, service: Id) -> Vec<Id> {
        let Some(selector) = self.service(service).selector() else { return Vec::new() };
        self.beside(service, Kind::Workload).into_iter().filter(|&workload| self.selects(&selector, workload)).collect()
    }

    pub fn services_of(&self, workload: Id) -> Vec<Id> {
        let selects = |&service: &Id| self.service(service).selector().is_some_and(|it| self.selects(&it, workload));
        self.beside(workload, Kind::Service).into_iter().filter(selects).collect()
    }

    /// The ports of Services that lead to this port of a workload's pods.
    pub fn service_ports_to(&self, workload: Id, port: u16) -> Vec<ServicePortId> {
        let of_service = |service| self.service(service).tcp_ports().map(move |port| ServicePortId { service, port });
        let leads_there = |&it: &ServicePortId| {
            self.targets(it).unwrap_or_default().iter().any(|it| (it.workload, it.port) == (workload, port))
        };
        self.services_of(workload).into_iter().flat_map(of_service).filter(leads_there).collect()
    }

    pub fn targets(&self, service_port: ServicePortId) -> Result<Vec<Target>, String> {
        let Some(wanted) = self.service(service_port.service).target_port(service_port.port) else {
            return Ok(Vec::new());
        };
        let selected = self.selected_by(service_port.service);
        let name = match wanted {
            PortRef::Name(name) => name,
            PortRef::Number(number) => {
                let target = |&id| self.declared(id, wanted).map_or_else(|| self.undeclared(id, number), Ok);
                return selected.iter().map(target).collect();
            }
        };
        // A pod that lacks the name is simply no endpoint.
        let targets: Vec<_> = selected.iter().filter_map(|&workload| self.declared(workload, wanted)).collect();
        if targets.is_empty() && !selected.is_empty() {
            let service = self.object(service_port.service);
            let mut containers = selected.iter().flat_map(|&workload| self.workload(workload).pod().containers());
            let is_listed = containers.any(|container| container.tcp_port(wanted).is_some());
            let fault = if is_listed {
                "whose containerPort must be a number, with no quotes"
            } else {
                "which none of its pods has"
            };
            return Err(format!("{service} targets the port {name:?}, {fault}"));
        }
        Ok(targets)
    }

    pub fn container(&self, target: &Target) -> Option<Container<'_>> {
        self.workload(target.workload).pod().container(&target.container)
    }

    /// Whether there are pods behind a Service's port, and failopen answers in all of them.
    pub fn reaches_failopen(&self, service_port: ServicePortId) -> bool {
        let targets = self.targets(service_port).unwrap_or_default();
        !targets.is_empty() && targets.iter().all(|target| self.container(target).is_some_and(Container::is_failopen))
    }

    /// The container of a workload that lists this port.
    pub fn declared(&self, workload: Id, wanted: PortRef<'_>) -> Option<Target> {
        let mut containers = self.workload(workload).pod().containers();
        let (container, port) = containers.find_map(|container| Some((container, container.tcp_port(wanted)?)))?;
        Some(Target { workload, container: container.name().to_owned(), port: port.number()? })
    }

    /// A container need not declare the port that it listens on.
    fn undeclared(&self, workload: Id, port: u16) -> Result<Target, String> {
        let listens = |container: Container<'_>| {
            let address = container.failopen_setting("LISTEN_ADDR").unwrap_or(":19443");
            !container.is_failopen() || address.ends_with(&format!(":{port}"))
        };
        let only = |sign: &dyn Fn(Container<'_>) -> bool| {
            let mut found = self.workload(workload).pod().containers().filter(|&it| listens(it) && sign(it));
            found.next().filter(|_| found.next().is_none())
        };
        let mounts_tls = |container: Container<'_>| {
            container.mounts().any(|mount| suggests_tls(mount.name()) || suggests_tls(mount.path()))
        };
        let container = only(&|container| container.is_failopen())
            .or_else(|| only(&|_| true))
            .or_else(|| only(&|container| container.mentioned_ports().contains(&port)))
            .or_else(|| only(&mounts_tls));
        let unknown = || {
            let who = self.object(workload);
            format!("cannot tell which container of {who} listens on {port}: list it in that container's ports")
        };
        Ok(Target { workload, container: container.ok_or_else(unknown)?.name().to_owned(), port })
    }
}
