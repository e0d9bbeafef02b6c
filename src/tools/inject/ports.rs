//! Finds ports that nothing else in a pod uses.

use std::collections::BTreeSet;

use super::record::PORT_SYSCTL;
use super::refusal::Result;
use crate::tools::manifest::{Container, ContainerPort, Id, Kind, Manifests, Pod};

pub(super) const LISTEN: u16 = 19443;
pub(super) const ADMIN: u16 = 19090;
/// The ports of the kubelet and kube-proxy, which a pod on the host's network cannot have.
const NODE_PORTS: [u16; 4] = [10248, 10249, 10250, 10256];

#[derive(Default)]
pub(super) struct Ports {
    /// Numbers that appear anywhere in the pod. We avoid them when we choose a port.
    mentioned: BTreeSet<u16>,
    /// Ports that are certainly in use. They are refused even if the operator chooses one.
    bound: BTreeSet<u16>,
}

impl Ports {
    /// On the host's network, the pod shares its ports with the kubelet and with every other such pod.
    pub fn of(manifests: &Manifests, workload: Id) -> Self {
        let (mut ports, pod) = (Self::default(), manifests.workload(workload).pod());
        ports.add_containers(pod);
        if pod.is_on_host_network() {
            ports.bound.extend(NODE_PORTS);
            let others = [Kind::Workload, Kind::Job].into_iter().flat_map(|kind| manifests.within("", kind));
            for other in others.map(|other| manifests.workload(other).pod()) {
                ports.bound.extend(other.containers().flat_map(Container::ports).filter_map(ContainerPort::host_port));
                if other.is_on_host_network() {
                    ports.add_containers(other);
                }
            }
        }
        // A Service can target a port that no container declares.
        let served = manifests.services_of(workload).into_iter().flat_map(|service| manifests.service(service).ports());
        ports.bound.extend(served.filter_map(|port| u16::try_from(port.written_target().as_u64()?).ok()));
        ports
    }

    fn add_containers(&mut self, pod: Pod<'_>) {
        for container in pod.containers() {
            self.mentioned.extend(container.mentioned_ports());
            self.bound.extend(container.bound_ports());
        }
    }

    pub fn reserve(&mut self, port: u16) {
        self.bound.insert(port);
    }

    /// Takes `wanted`, or else the first free port from `start` on.
    pub fn take(&mut self, wanted: Option<u16>, start: u16) -> Result<u16> {
        let free = || (start..=u16::MAX).find(|port| !self.mentioned.contains(port) && !self.bound.contains(port));
        let port = wanted.or_else(free).ok_or("no port is free")?;
        if self.bound.insert(port) { Ok(port) } else { Err(format!("port {port} is in use").into()) }
    }
}

/// A capability does not reach a process that is not root, but this sysctl is allowed at every security level.
pub(super) fn needs_sysctl(pod: Pod<'_>, port: u16) -> Result<bool> {
    match pod.security().sysctl(PORT_SYSCTL).map(|start| start.parse().unwrap_or(1024)) {
        start if port >= start.unwrap_or(1024) => Ok(false),
        None if !pod.is_on_host_network() => Ok(true),
        _ => Err(format!("only root could listen on port {port} in this pod, so failopen needs a higher one").into()),
    }
}
