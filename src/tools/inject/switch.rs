//! Points a Service at failopen, but only once that cannot break the pods that lack it.

use serde_json::Value;

use super::plan::Plan;
use super::refusal::Result;
use super::route::Route;
use crate::tools::manifest::value::{list_mut, set};
use crate::tools::manifest::{PortRef, SERVICE_PORTS, ServicePort, ServicePortId, Target};

/// A sidecar that has been added.
pub(super) struct Added {
    pub target: Target,
    pub listen: u16,
    pub port_name: String,
    /// The sidecar took over the name of the webhook's port, so old pods have a port of that name too.
    pub took_name: bool,
}

pub(super) fn to_sidecars(plan: &mut Plan<'_>, route: &Route, added: &[Added]) -> Result<()> {
    let ServicePortId { service, port } = route.service_port;
    let who = plan.manifests.object(service).to_string();
    let mut switched = plan.earlier.get(&service).into_iter().flat_map(|record| &record.target_ports);
    let was_switched = switched.any(|(number, _)| *number == port) && !plan.request.takes_back("switch-service");
    let behind: Vec<_> = added.iter().filter(|added| route.targets.contains(&added.target)).collect();
    let (Some(first), Some(PortRef::Number(number))) =
        (behind.first(), plan.manifests.service(service).target_port(port))
    else {
        return Ok(());
    };
    if behind.iter().all(|added| added.listen == number) {
        return Ok(());
    }
    let share_name = behind.iter().all(|added| added.port_name == first.port_name);
    let is_safe = share_name && behind.iter().all(|added| added.took_name);
    if !is_safe && !was_switched && !plan.request.switch_service {
        return Ok(());
    }
    let target: Value = if share_name {
        first.port_name.clone().into()
    } else if behind.iter().all(|added| added.listen == first.listen) {
        first.listen.into()
    } else {
        return Err(
            format!("{who}: its workloads' sidecars share neither a port name nor a number: give --port").into()
        );
    };
    plan.notes.add(who, format!("port {port} now targets {target}"));
    retarget(plan, route.service_port, target)
}

/// Done in the same step, this could leave a Fail hook with no endpoints, rejecting failopen's own pods.
pub(super) fn to_standalone(
    plan: &mut Plan<'_>,
    service_port: ServicePortId,
    labels: Value,
    new_target: Option<u16>,
) -> Result<()> {
    let service = service_port.service;
    let was_switched = plan.earlier.get(&service).is_some_and(|record| record.selector.is_some());
    if !plan.request.switch_service && (!was_switched || plan.request.takes_back("switch-service")) {
        return Ok(());
    }
    plan.record(service).selector = Some(plan.manifests.service(service).labels().clone());
    if let Some(spec) = plan.value_mut(service)?.get_mut("spec") {
        set(spec, "selector", labels);
    }
    plan.notes.add(plan.manifests.object(service), "now selects failopen's pods");
    new_target.map_or(Ok(()), |port| retarget(plan, service_port, port.into()))
}

fn retarget(plan: &mut Plan<'_>, ServicePortId { service, port: number }: ServicePortId, target: Value) -> Result<()> {
    let port =
        list_mut(plan.value_mut(service)?, SERVICE_PORTS).find(|port| ServicePort(port).tcp_number() == Some(number));
    if let Some(port) = port {
        let was = ServicePort(port).written_target().clone();
        set(port, "targetPort", target);
        plan.record(service).target_ports.push((number, was));
    }
    Ok(())
}
