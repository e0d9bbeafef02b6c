//! What answers a hook's calls.

use std::collections::HashMap;

use super::sidecar::{Sidecar, named_service};
use crate::manifest::{Container, Hook, Id, Kind, Manifests, ServicePortId, Target};

/// The least replicas that each autoscaler keeps, by its target's namespace, kind and name.
pub(super) type Autoscalers<'m> = HashMap<[&'m str; 3], u64>;

pub(super) struct Backend<'m> {
    pub manifests: &'m Manifests,
    /// That of the hook's Service, which its workloads share whether they name it or not.
    pub namespace: &'m str,
    pub reach: Reach,
    /// A standalone failopen's Deployment.
    pub standalone: Vec<Id>,
    /// The workloads that run the webhook itself.
    pub workloads: Vec<Id>,
    /// How many pods those workloads have in all. `None` if one is a DaemonSet.
    pub replicas: Option<u64>,
    /// The settings of the failopen that answers.
    pub sidecar: Option<Sidecar>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Reach {
    Covered,
    /// There is a failopen for this webhook, and the calls go past it.
    NotSwitched,
    Direct,
    /// Nothing can answer. The text names the object that is absent.
    Missing(String),
    /// The input does not show what answers. The text says why.
    Unknown(String),
}

pub(super) fn autoscalers(manifests: &Manifests) -> Autoscalers<'_> {
    let all = manifests.within("", Kind::Autoscaler).into_iter().map(|id| manifests.object(id));
    all.map(|scaler| (scaler.scale_target(), scaler.min_replicas())).collect()
}

impl<'m> Backend<'m> {
    pub fn of(manifests: &'m Manifests, scalers: &Autoscalers<'_>, hook: &'m Hook) -> Self {
        let namespace = hook.service.as_ref().map_or("", |service| &service.namespace);
        let reach = reach(manifests, hook, namespace);
        let failopen =
            hook.targets.first().and_then(|target| manifests.container(target)).filter(|_| reach == Reach::Covered);
        let behind = failopen.and_then(|container| named_service(container, "UPSTREAM", namespace));
        let direct: Vec<_> = hook.targets.iter().map(|target| target.workload).collect();
        let (standalone, workloads) = match behind {
            Some(name) => {
                (direct, manifests.services_named(&name).into_iter().flat_map(|id| manifests.selected_by(id)).collect())
            }
            None => (Vec::new(), direct),
        };
        let count = |&id: &Id| {
            let object = manifests.object(id);
            let least = scalers.get(&[object.namespace(), object.kind_name(), object.name()]).copied().unwrap_or(0);
            manifests.workload(id).replicas().map(|replicas| if replicas == 0 { 0 } else { replicas.max(least) })
        };
        let replicas = workloads.iter().map(count).sum::<Option<u64>>().filter(|_| !workloads.is_empty());
        let sidecar = failopen.and_then(|container| Sidecar::read(container, namespace));
        Self { manifests, namespace, reach, standalone, workloads, replicas, sidecar }
    }

    pub fn names(&self, workloads: &[Id]) -> Vec<String> {
        workloads.iter().map(|&id| self.manifests.object(id).to_string()).collect()
    }
}

fn reach(manifests: &Manifests, hook: &Hook, namespace: &str) -> Reach {
    let Some(name) = &hook.service else { return Reach::Unknown("it is called by URL".to_owned()) };
    let (service, port) = (format!("Service {namespace}/{}", name.name), name.port.unwrap_or(443));
    let found = manifests.services_named(name);
    let Some(&service_port) = hook.service_ports.first() else {
        return match found.first() {
            None if !manifests.has_any(Kind::Service) => Reach::Unknown("the input has no Services".to_owned()),
            None => Reach::Missing(format!("there is no {service}")),
            Some(&id) if manifests.service(id).is_external_name() => {
                Reach::Unknown(format!("{service} leads out of the cluster"))
            }
            Some(_) => Reach::Missing(format!("{service} has no port {port}")),
        };
    };
    match manifests.targets(service_port) {
        Err(problem)
            if manifests.service(service_port.service).target_port(port).is_some_and(|it| it.name().is_some()) =>
        {
            Reach::Missing(problem)
        }
        Err(problem) => Reach::Unknown(problem),
        Ok(targets) if targets.is_empty() => Reach::Unknown(format!("{service} selects no workload of the input")),
        Ok(_) if manifests.reaches_failopen(service_port) => Reach::Covered,
        Ok(targets) if targets.iter().any(|target| has_sidecar(manifests, target)) => Reach::NotSwitched,
        Ok(_) if has_standalone(manifests, service_port, namespace) => Reach::NotSwitched,
        Ok(_) => Reach::Direct,
    }
}

fn has_sidecar(manifests: &Manifests, target: &Target) -> bool {
    let port = format!(":{}", target.port);
    let is_in_front = |container: Container<'_>| {
        container.failopen_setting("UPSTREAM").is_some_and(|it| it.trim_end_matches('/').ends_with(&port))
    };
    manifests.workload(target.workload).pod().containers().any(is_in_front)
}

/// A standalone failopen verifies the webhook by the name of the Service that it is to take over.
fn has_standalone(manifests: &Manifests, ServicePortId { service, .. }: ServicePortId, namespace: &str) -> bool {
    let name = manifests.object(service).name();
    let mut containers =
        manifests.beside(service, Kind::Workload).into_iter().flat_map(|id| manifests.workload(id).pod().containers());
    containers.any(|container| {
        named_service(container, "UPSTREAM_SERVER_NAME", namespace).is_some_and(|named| named.name == name)
    })
}
