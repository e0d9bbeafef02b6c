//! The ports that are to get a sidecar, as they are before any change.

use super::plan::Plan;
use super::record::Sidecar;
use super::route::Route;
use super::{keep_port, network_policy, ports};
use crate::tools::manifest::{Hook, Manifests, PortRef, ServicePortId, Target};

/// A port that is to get a sidecar, and who reaches it now.
pub(super) struct Site {
    pub target: Target,
    pub hooks: Vec<Hook>,
    pub service_ports: Vec<ServicePortId>,
    /// `--service` named one of those Services.
    pub is_named: bool,
    /// Some Service will go on dialling the webhook's port by number.
    pub is_dialled_directly: bool,
    /// failopen could take this port, with no argument or variable named for it.
    pub can_keep_port: bool,
    /// On a new port, failopen would get no calls until a Service is switched, or a policy is edited by hand. Keeping
    /// the port saves that step only if every workload behind those Services keeps its own too.
    pub keeping_saves_a_step: bool,
}

impl Site {
    pub fn all(plan: &Plan<'_>, routes: &[Route]) -> Vec<Self> {
        targets(plan, routes).into_iter().map(|target| Self::new(plan, routes, target)).collect()
    }

    fn new(plan: &Plan<'_>, routes: &[Route], target: Target) -> Self {
        let all = &plan.manifests;
        let leading_here = || routes.iter().filter(|route| route.targets.contains(&target));
        let is_shut_out = network_policy::foreign_obstacle(all, target.workload, target.port, ports::LISTEN).is_some();
        let needs_second_step = is_shut_out || leading_here().any(|route| !share_a_port_name(all, &route.targets));
        let will_keep = |target: &Target| can_keep_port(all, target) && !runs_on_a_new_port(plan, target);
        Self {
            hooks: plan.hooks.iter().filter(|hook| hook.targets.contains(&target)).cloned().collect(),
            service_ports: leading_here().map(|route| route.service_port).collect(),
            is_named: leading_here().any(|route| route.is_named),
            is_dialled_directly: has_direct_service(plan, routes, &target),
            can_keep_port: can_keep_port(all, &target),
            keeping_saves_a_step: needs_second_step && leading_here().flat_map(|route| &route.targets).all(will_keep),
            target,
        }
    }
}

fn can_keep_port(all: &Manifests, target: &Target) -> bool {
    let pod = all.workload(target.workload).pod();
    all.container(target).is_some_and(|webhook| keep_port::unaided(pod, webhook, target.port).is_some())
}

/// Whether an earlier run gave this target a sidecar on another port, where it will stay.
fn runs_on_a_new_port(plan: &Plan<'_>, target: &Target) -> bool {
    let mut sidecars = plan.earlier.get(&target.workload).into_iter().flat_map(|record| &record.sidecars);
    sidecars.any(|it| it.port == target.port && it.moved.is_none() && !it.needs_new_ports)
}

/// Only a name that all pods have, old and new, lets a Service be switched at once.
fn share_a_port_name(all: &Manifests, targets: &[Target]) -> bool {
    let name = |target: &Target| Some(all.container(target)?.tcp_port(PortRef::Number(target.port))?.name());
    let first = targets.first().and_then(name).filter(|name| !name.is_empty());
    first.is_some() && targets.iter().all(|target| name(target) == first)
}

/// Each port once. Those that had a sidecar before come first, and so keep their names.
fn targets(plan: &Plan<'_>, routes: &[Route]) -> Vec<Target> {
    let earlier = plan.earlier.iter().filter(|(_, record)| !record.is_deployment()).flat_map(|(&workload, record)| {
        let target =
            move |sidecar: &Sidecar| Target { workload, container: sidecar.container.clone(), port: sidecar.port };
        record.sidecars.iter().map(target)
    });
    let mut targets: Vec<Target> = Vec::new();
    for target in earlier.chain(routes.iter().flat_map(|route| route.targets.clone())) {
        if !targets.iter().any(|other| (other.workload, other.port) == (target.workload, target.port)) {
            targets.push(target);
        }
    }
    targets
}

fn has_direct_service(plan: &Plan<'_>, routes: &[Route], target: &Target) -> bool {
    plan.manifests.services_of(target.workload).into_iter().any(|service| {
        let view = plan.manifests.service(service);
        view.tcp_ports().any(|port| {
            view.target_port(port) == Some(PortRef::Number(target.port))
                && !routes.iter().any(|route| route.service_port == ServicePortId { service, port })
        })
    })
}
