//! Finds ports that nothing else in a pod uses.

use std::collections::BTreeSet;

use serde_json::Value;

use super::object::{self, Object, POD, at, containers, list};
use super::{Plan, Result, service};

pub(super) const LISTEN: u16 = 19443;
pub(super) const ADMIN: u16 = 19090;
/// The kubelet's and kube-proxy's.
const NODE_PORTS: [u16; 4] = [10248, 10249, 10250, 10256];

/// Every port that a container declares or probes, and every number in its arguments and variables.
pub(super) fn mentioned(container: &Value) -> BTreeSet<u16> {
    let settings = object::settings(container);
    let numbers = settings
        .iter()
        .flat_map(|(_, value)| value.split(|c: char| !c.is_ascii_digit()))
        .filter_map(|digits| digits.parse().ok());
    declared(container).chain(numbers).collect()
}

fn declared(container: &Value) -> impl Iterator<Item = u16> {
    let probed = object::HANDLERS
        .into_iter()
        .flat_map(|handler| ["httpGet", "tcpSocket", "grpc"].map(|action| format!("/{handler}/{action}/port")));
    let ports = list(container, "/ports").iter().filter_map(|port| object::port(port, "/containerPort"));
    ports.chain(probed.filter_map(|pointer| object::port(container, &pointer)))
}

/// The ports that a container plainly listens on. A number in some URL of its arguments is not one.
fn bound(container: &Value) -> BTreeSet<u16> {
    let is_address =
        |(name, value): &(String, &str)| !value.contains("://") && (value.contains(':') || name.contains("port"));
    let settings = object::settings(container).into_iter().filter(is_address);
    declared(container).chain(settings.filter_map(|(_, value)| value.rsplit(':').next()?.parse().ok())).collect()
}

pub(super) fn is_on_host_network(workload: &Value) -> bool {
    at(workload, POD).get("hostNetwork") == Some(&Value::Bool(true))
}

#[derive(Default)]
pub(super) struct Ports {
    /// Avoided when we choose.
    mentioned: BTreeSet<u16>,
    /// Refused even when the operator chooses.
    bound: BTreeSet<u16>,
}

impl Ports {
    /// On the host's network, the pod shares its ports with the kubelet and with every other such pod.
    pub fn of(plan: &Plan<'_>, workload: &Value) -> Self {
        let mut ports = Self::default();
        ports.add_containers(workload);
        if is_on_host_network(workload) {
            ports.bound.extend(NODE_PORTS);
            for Object { value: other, .. } in &plan.objects {
                let declared = containers(other).flat_map(|container| list(container, "/ports"));
                ports.bound.extend(declared.filter_map(|port| object::port(port, "/hostPort")));
                if is_on_host_network(other) {
                    ports.add_containers(other);
                }
            }
        }
        // A Service can target a port that no container declares.
        let services = plan.beside(workload, &["Service"]).filter(|(_, service)| service::selects(service, workload));
        let served = services.flat_map(|(_, service)| list(service, "/spec/ports"));
        ports.bound.extend(served.filter_map(|port| object::port(port, "/targetPort")));
        ports
    }

    fn add_containers(&mut self, workload: &Value) {
        for container in containers(workload) {
            self.mentioned.extend(mentioned(container));
            self.bound.extend(bound(container));
        }
    }

    pub fn reserve(&mut self, port: u16) {
        self.bound.insert(port);
    }

    /// Takes `wanted`, or else the first free port from `start` on.
    pub fn take(&mut self, wanted: Option<u16>, start: u16) -> Result<u16> {
        let free = || (start..=u16::MAX).find(|port| !self.mentioned.contains(port) && !self.bound.contains(port));
        let port = wanted.or_else(free).ok_or("no port is free")?;
        if self.bound.insert(port) { Ok(port) } else { Err(format!("port {port} is in use: choose another")) }
    }
}
