//! What answers a hook's calls.

use super::admission_policy::PolicyCover;
use super::context::Context;
use super::sidecar::{Sidecar, named_service};
use crate::tools::manifest::{Container, Hook, Id, Kind, Manifests, ServicePortId, Target, Webhook};

pub(super) struct Backend<'m> {
    /// That of the hook's Service, which its workloads share whether they name it or not.
    pub namespace: &'m str,
    pub reach: Reach,
    /// Whether the Service has a ready endpoint, which only a live cluster shows.
    pub is_ready: Option<bool>,
    /// A standalone failopen's Deployment.
    pub standalone: Vec<Id>,
    /// The workloads that run the webhook itself.
    pub workloads: Vec<Id>,
    /// How many pods those workloads have in all. `None` if one is a DaemonSet.
    pub replicas: Option<u64>,
    /// The settings of the failopen that answers.
    pub sidecar: Option<Sidecar<'m>>,
    /// A workload that gets its sidecar from an admission policy.
    pub policy_cover: Option<(Id, PolicyCover)>,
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

impl<'m> Backend<'m> {
    pub fn of(context: &Context<'m>, webhook: Webhook<'_>, hook: &'m Hook) -> Self {
        let manifests = context.manifests;
        let namespace = hook.service.as_ref().map_or("", |service| &service.namespace);
        // A URL that only looks like a Service's name may lead anywhere.
        let slices = context.live.and_then(|live| live.namespaces.get(namespace)?.as_deref());
        let slices = slices.filter(|_| webhook.called_service().is_some());
        let service_port = hook.service_ports.first().filter(|it| !manifests.service(it.service).is_external_name());
        let is_ready =
            service_port.zip(slices).map(|(it, slices)| manifests.service(it.service).is_ready(it.port, slices));
        let selected = hook.service_ports.iter().flat_map(|it| manifests.selected_by(it.service));
        let policy_cover = selected.filter_map(|id| Some((id, *context.policy_covers.get(&id)?))).max_by_key(|it| it.1);
        let reach = match (reach(context, hook, namespace), policy_cover) {
            // The template lacks the port that the Service targets. Its pods may have it from a policy, or be older.
            (Reach::Missing(why), _) if is_ready == Some(true) => Reach::Unknown(why),
            (Reach::Missing(why), Some((_, PolicyCover::Unseen))) => Reach::Unknown(why),
            (Reach::Covered, Some((_, PolicyCover::NeedsRestart))) => Reach::NotSwitched,
            (reach, _) => reach,
        };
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
            let least = context.autoscaler_of(id, namespace).map_or(0, |autoscaler| autoscaler.min_replicas());
            manifests.workload(id).replicas().map(|replicas| if replicas == 0 { 0 } else { replicas.max(least) })
        };
        let replicas = workloads.iter().map(count).sum::<Option<u64>>().filter(|_| !workloads.is_empty());
        let sidecar = failopen.and_then(|container| Sidecar::read(container, hook, context.hooks));
        Self { namespace, reach, is_ready, standalone, workloads, replicas, sidecar, policy_cover }
    }

    /// Every workload that a call goes through.
    pub fn all(&self) -> impl Iterator<Item = Id> {
        self.workloads.iter().chain(&self.standalone).copied()
    }
}

fn reach(Context { manifests, live, .. }: &Context<'_>, hook: &Hook, namespace: &str) -> Reach {
    let Some(name) = &hook.service else { return Reach::Unknown("it is called by URL".to_owned()) };
    let (service, port) = (format!("Service {namespace}/{}", name.name), name.port.unwrap_or(443));
    let found = manifests.services_named(name);
    let Some(&service_port) = hook.service_ports.first() else {
        return match found.first() {
            None if live.is_some_and(|live| !live.namespaces.contains_key(namespace)) => {
                Reach::Unknown(format!("the Services in {namespace} could not be read"))
            }
            None if live.is_none() && !manifests.has_any(Kind::Service) => {
                Reach::Unknown("the input has no Services".to_owned())
            }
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
