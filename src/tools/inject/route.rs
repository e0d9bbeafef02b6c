//! Which ports of which Services failopen is to serve.

use super::plan::Plan;
use super::refusal::{Change, Flag, Refusal, Result};
use super::report::abbreviate;
use super::suggest;
use crate::sidecar::config::ServiceName;
use crate::tools::manifest::{Id, Kind, ServicePortId, Target};

pub(super) const NO_WORKLOAD: &str = "selects no Deployment, StatefulSet or DaemonSet of the input; \
                                      one whose pods label themselves at run time needs --workload NAME";

/// One port of a Service that failopen is to serve.
#[derive(Clone)]
pub(super) struct Route {
    pub service_port: ServicePortId,
    pub targets: Vec<Target>,
    /// The operator named this Service with `--service`.
    pub is_named: bool,
}

/// Whether it is an error if nothing is found behind a Service's port.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Required,
    IfFound,
}

/// The routes of `--service`, of mutating webhooks, and of an earlier run.
pub(super) fn find(plan: &mut Plan<'_>) -> Result<Vec<Route>> {
    let named = asked_for(plan)?;
    let hooked = plan.hooks.iter().filter(|hook| hook.is_mutating).flat_map(|hook| &hook.service_ports);
    let mut wanted: Vec<_> = named.iter().map(|&service_port| (service_port, Need::Required)).collect();
    wanted.extend(hooked.map(|&service_port| (service_port, Need::IfFound)));
    if let Some(name) = &plan.request.workload {
        assume_workload(plan, name, wanted.iter().map(|(service_port, _)| service_port.service))?;
    }
    if !plan.earlier.is_empty() {
        plan.manifests
            .within("", Kind::Service)
            .into_iter()
            .for_each(|service| add_earlier(plan, service, &mut wanted));
    }

    let mut routes: Vec<Route> = Vec::new();
    for (service_port, need) in wanted {
        if routes.iter().any(|route| route.service_port == service_port)
            || plan.refused.contains_key(&service_port.service)
        {
            continue;
        }
        let targets = plan.manifests.targets(service_port);
        let targets = targets.map_err(|reason| Refusal::from(reason).against([service_port.service]))?;
        if !targets.is_empty() || needs_no_workload(plan, service_port.service) {
            routes.push(Route { service_port, targets, is_named: named.contains(&service_port) });
        } else if need == Need::Required {
            let refusal = Refusal::from(format!("{} {NO_WORKLOAD}", plan.manifests.object(service_port.service)));
            return Err(refusal.cured_by(suggest::workload(&plan.manifests, service_port)));
        }
    }
    let mut ports = routes.iter().map(|route| &route.targets);
    plan.has_several = !plan.refused.is_empty()
        || ports.next().is_some_and(|first| ports.any(|other| other != first || other.is_empty()));
    Ok(routes)
}

fn asked_for(plan: &Plan<'_>) -> Result<Vec<ServicePortId>> {
    let mut wanted = Vec::new();
    for name in &plan.request.services {
        let found = plan.manifests.services_named(name);
        if found.is_empty() {
            let all = plan.manifests.within("", Kind::Service).into_iter();
            let names = abbreviate(all.map(|service| plan.manifests.object(service).name()));
            let listed = if names.is_empty() { names } else { format!(", but {names}") };
            return Err(format!("--service {name}: {} has no such Service{listed}", plan.request.source()).into());
        }
        for service in found {
            wanted.extend(ports_to_serve(plan, service, name)?.into_iter().map(|port| ServicePortId { service, port }));
        }
    }
    Ok(wanted)
}

fn ports_to_serve(plan: &Plan<'_>, service: Id, name: &ServiceName) -> Result<Vec<u16>> {
    let who = plan.manifests.object(service);
    let all: Vec<_> = plan.manifests.service(service).tcp_ports().collect();
    let hooked =
        plan.hooks.iter().flat_map(|hook| &hook.service_ports).filter(|service_port| service_port.service == service);
    let hooked: Vec<_> = hooked.map(|service_port| service_port.port).collect();
    let refuse = |reason: String| {
        let typed = Change::Remove(Flag { name: "service".to_owned(), value: Some(name.to_string()) });
        let port = hooked.first().copied().or(suggest::port(&plan.manifests, service).map(|it| it.port));
        let right = port.map(|_| Change::add_with("service", ServiceName { port, ..name.clone() }));
        Err(Refusal::from(reason).cured_by(right.into_iter().flat_map(|right| [typed.clone(), right])))
    };
    match name.port {
        Some(port) if all.contains(&port) => Ok(vec![port]),
        Some(port) => refuse(format!("{who} has no TCP port {port}")),
        None if !hooked.is_empty() => Ok(hooked),
        None if all.len() == 1 => Ok(all),
        None if all.contains(&443) => Ok(vec![443]),
        None => refuse(format!("cannot tell which port of {who} is the webhook's: give --service {}:PORT", who.name())),
    }
}

fn assume_workload(plan: &mut Plan<'_>, name: &str, services: impl Iterator<Item = Id>) -> Result<()> {
    let bare = plan.request.workload_name().unwrap_or(name);
    if plan.manifests.named("", Kind::Workload, bare).is_empty() {
        return Err(format!("--workload {name}: the input has no such Deployment, StatefulSet or DaemonSet").into());
    }
    services.for_each(|service| plan.manifests.assume_selected(service, bare));
    plan.hooks = plan.manifests.hooks();
    Ok(())
}

/// Adds the ports of this Service that an earlier run served, so that `--service` need not be repeated.
fn add_earlier(plan: &Plan<'_>, service: Id, wanted: &mut Vec<(ServicePortId, Need)>) {
    let (all, service_port) = (&plan.manifests, |port| ServicePortId { service, port });
    let switched = plan.earlier.get(&service).into_iter().flat_map(|record| &record.target_ports);
    wanted.extend(switched.map(|(port, _)| (service_port(*port), Need::Required)));
    let served = plan.earlier_standalone(service).into_iter().flat_map(|record| &record.sidecars);
    wanted.extend(served.map(|sidecar| (service_port(sidecar.port), Need::IfFound)));

    // Often only the pods have a record, so take any port that is the only way to them.
    let is_only_way_to_a_sidecar = |service_port: &ServicePortId| {
        let targets = all.targets(*service_port);
        targets.iter().flatten().any(|target| has_sidecar(plan, target))
            && !wanted.iter().any(|(other, _)| all.targets(*other) == targets)
    };
    let unswitched: Vec<_> =
        all.service(service).tcp_ports().map(service_port).filter(is_only_way_to_a_sidecar).collect();
    wanted.extend(unswitched.into_iter().map(|service_port| (service_port, Need::IfFound)));
}

fn has_sidecar(plan: &Plan<'_>, target: &Target) -> bool {
    let record = plan.earlier.get(&target.workload);
    record.is_some_and(|record| record.sidecars.iter().any(|sidecar| sidecar.port == target.port))
}

/// Only a standalone Deployment with a Secret of its own can do without the webhook's workload.
fn needs_no_workload(plan: &Plan<'_>, service: Id) -> bool {
    let earlier = plan.earlier_standalone(service);
    let had_secret = earlier.is_some_and(|record| record.sidecars.iter().any(|it| !it.secrets.is_empty()));
    had_secret || ((plan.request.standalone || earlier.is_some()) && !plan.request.secrets.is_empty())
}
