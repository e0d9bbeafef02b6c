//! What answers the calls to one port of a Service.

use std::collections::BTreeSet;

use super::context::Context;
use super::pods::PolicyCover;
use super::sidecar::Sidecar;
use crate::tools::inject::{self, Condition};
use crate::tools::manifest::{Hook, Id, Kind, ServicePortId, Target, Unresolved};

pub(super) struct Backend<'m> {
    /// That of the Service, which its workloads share whether they name it or not.
    pub namespace: String,
    pub service_ports: Vec<ServicePortId>,
    pub targets: Vec<&'m Target>,
    pub reach: Reach,
    /// Whether the Service has a ready endpoint, and so has the one behind a standalone failopen. Only a live cluster
    /// shows that.
    pub is_ready: Option<bool>,
    /// A standalone failopen's Deployment.
    pub standalone: Vec<Id>,
    /// The workloads that run the webhook itself.
    pub workloads: Vec<Id>,
    /// The settings of the failopen that answers.
    pub sidecar: Option<Sidecar>,
    /// A workload that gets its sidecar from an admission policy.
    pub policy_cover: Option<(Id, PolicyCover)>,
    /// failopen's, in the pods that run, or else in the template. A rollout may have several.
    pub images: BTreeSet<&'m str>,
    /// What the cover depends on.
    pub conditions: Vec<Condition>,
    /// The paths on which `inject` would give a hung call a margin.
    pub margin_paths: BTreeSet<String>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Reach {
    Covered,
    /// There is a failopen for this webhook, and the Service sends calls past it.
    NotSwitched,
    /// This workload's new pods get failopen, and older ones still take calls.
    OldPods(Id),
    Direct,
    /// Nothing can answer. The text names the object that is absent.
    Missing(String),
    /// The input does not show what answers. The text says why.
    Unknown(String),
}

impl<'m> Backend<'m> {
    pub fn new(context: &'m Context<'m>, hook: Hook<'m>) -> Self {
        let (topology, namespace) = (context.topology, hook.service().map(|it| it.namespace).unwrap_or_default());
        let service_ports = topology.called_by(hook);
        // A URL that only looks like a Service's name may lead anywhere.
        let slices = context.live.and_then(|live| live.namespaces.get(&namespace)?.as_deref());
        let slices = slices.filter(|_| hook.called_service().is_some());
        let service_port = service_ports.first().filter(|it| !topology.service(it.service).is_external_name());
        let has_endpoint = |service: Id| Some(topology.service(service).is_ready(service_port?.port, slices?));
        let is_ready = service_port.and_then(|it| has_endpoint(it.service));
        let selected = service_ports.iter().flat_map(|it| topology.selected_by(it.service));
        let policy_cover = selected.filter_map(|id| Some((id, context.pods.get(&id)?.policy?))).max_by_key(|it| it.1);
        let targets: Vec<_> = service_ports.iter().flat_map(|&it| topology.targets(it)).collect();
        let direct: Vec<_> = targets.iter().map(|target| target.workload).collect();
        let old_pods = direct.iter().copied().find(|id| context.pods.get(id).is_some_and(|it| it.has_old_pods));
        let reach = match (reach(context, hook, &service_ports), policy_cover, old_pods) {
            // The template lacks the port that the Service targets. Its pods may have it from a policy, or be older.
            (Reach::Missing(why), ..) if is_ready == Some(true) => Reach::Unknown(why),
            (Reach::Missing(why), Some((_, PolicyCover::Unseen)), _) => Reach::Unknown(why),
            (Reach::Covered, _, Some(workload)) => Reach::OldPods(workload),
            (reach, ..) => reach,
        };
        let is_covered = reach == Reach::Covered;
        let failopen = targets.first().and_then(|target| topology.container(target)).filter(|_| is_covered);
        let upstream = failopen.and_then(|container| topology.upstream_of(container, &namespace));
        let is_upstream_down = upstream.iter().flatten().any(|&service| has_endpoint(service) == Some(false));
        let (standalone, workloads) = match upstream {
            Some(services) => (direct, services.into_iter().flat_map(|id| topology.selected_by(id)).collect()),
            None => (Vec::new(), direct),
        };
        let ways: Vec<_> = targets.iter().flat_map(|it| topology.service_ports_to(it.workload, it.port)).collect();
        let conditions = service_ports.first().filter(|_| is_covered).map(|&it| inject::conditions(topology, it));
        Self {
            sidecar: failopen.and_then(|container| Sidecar::read(topology, container, &namespace)),
            is_ready: is_ready.map(|is_ready| is_ready && !is_upstream_down),
            images: images(context, &service_ports),
            conditions: conditions.unwrap_or_default(),
            margin_paths: inject::margin_paths(&topology.hooks_on(&ways)).into_iter().collect(),
            namespace,
            service_ports,
            targets,
            reach,
            standalone,
            workloads,
            policy_cover,
        }
    }

    /// Every workload that a call goes through.
    pub fn all_workloads(&self) -> impl Iterator<Item = Id> {
        self.workloads.iter().chain(&self.standalone).copied()
    }
}

fn reach(Context { topology, live, .. }: &Context<'_>, hook: Hook<'_>, service_ports: &[ServicePortId]) -> Reach {
    let Some(name) = hook.service() else { return Reach::Unknown("it is called by URL".to_owned()) };
    let (service, namespace) = (format!("Service {}", name.without_port()), &name.namespace);
    let Some(&service_port) = service_ports.first() else {
        return match topology.services_named(&name).first() {
            None if live.is_some_and(|live| !live.namespaces.contains_key(namespace)) => {
                Reach::Unknown(format!("the Services in {namespace} could not be read"))
            }
            None if live.is_none() && !topology.has_any(Kind::Service) => {
                Reach::Unknown("the input has no Services".to_owned())
            }
            None => Reach::Missing(format!("there is no {service}")),
            Some(&id) if topology.service(id).is_external_name() => {
                Reach::Unknown(format!("{service} leads out of the cluster"))
            }
            Some(_) => Reach::Missing(format!("{service} has no port {}", name.port())),
        };
    };
    let (targets, failopens) = (topology.targets(service_port), topology.failopens(service_port));
    match topology.unresolved(service_port) {
        Some(problem @ Unresolved::UnknownContainer(..)) => Reach::Unknown(problem.to_string()),
        Some(problem) => Reach::Missing(problem.to_string()),
        None if targets.is_empty() => Reach::Unknown(format!("{service} selects no workload of the input")),
        None if failopens.iter().any(|it| !it.takes_calls) => Reach::NotSwitched,
        None if failopens.len() == targets.len() => Reach::Covered,
        None => Reach::Direct,
    }
}

fn images<'m>(Context { topology, pods, .. }: &'m Context<'m>, service_ports: &[ServicePortId]) -> BTreeSet<&'m str> {
    let mut images = BTreeSet::new();
    for failopen in service_ports.iter().flat_map(|&it| topology.failopens(it)) {
        match pods.get(&failopen.workload).filter(|it| !it.images.is_empty()) {
            Some(running) => images.extend(running.images.iter().map(String::as_str)),
            None => images.extend([failopen.container.image()]),
        }
    }
    images
}
