//! Points a Service at failopen, but only once that cannot break the pods that lack it.

use serde_json::Value;

use super::object::{self, Object, at, describe, list_mut};
use super::route::Route;
use super::service::{self, Target};
use super::{Plan, Result};

/// A sidecar that has been added.
pub(super) struct Added {
    pub target: Target,
    pub listen: u16,
    pub port_name: String,
    /// Old pods have a port of that name too.
    pub took_name: bool,
}

pub(super) fn to_sidecars(plan: &mut Plan<'_>, route: &Route, added: &[Added]) -> Result<()> {
    let service = plan.object(route.service)?;
    let who = describe(&service.value);
    let was_switched =
        service.earlier.iter().flat_map(|record| &record.target_ports).any(|(port, _)| *port == route.port);
    let behind: Vec<_> = added.iter().filter(|added| route.targets.contains(&added.target)).collect();
    let (Some(first), Some(Value::Number(_))) = (behind.first(), service::target_port(&service.value, route.port))
    else {
        return Ok(());
    };
    let share_name = behind.iter().all(|added| added.port_name == first.port_name);
    let is_safe = share_name && behind.iter().all(|added| added.took_name);
    if !is_safe && !was_switched && !plan.request.switch_service {
        plan.note(format!(
            "{who}: not switched yet, since the webhook's port has no name that old and new pods share. \
             Once the rollout is done, run this again with --switch-service"
        ));
        return Ok(());
    }
    let target: Value = if share_name {
        first.port_name.clone().into()
    } else if behind.iter().all(|added| added.listen == first.listen) {
        first.listen.into()
    } else {
        return Err(format!("{who}: its workloads' sidecars share neither a port name nor a number: give --port"));
    };
    plan.note(format!("{who}: port {} now targets {target}", route.port));
    retarget(plan.object(route.service)?, route.port, &target);
    Ok(())
}

/// Done in the same step, this could leave a Fail hook with no endpoints, rejecting failopen's own pods.
pub(super) fn to_standalone(plan: &mut Plan<'_>, route: &Route, labels: Value, new_target: Option<u16>) -> Result<()> {
    let asked = plan.request.switch_service;
    let service = plan.object(route.service)?;
    let who = describe(&service.value);
    if !asked && service.earlier.as_ref().is_none_or(|record| record.selector.is_none()) {
        plan.note(format!(
            "{who}: not switched yet. Once failopen's pods are ready, run this again with --switch-service"
        ));
        return Ok(());
    }
    service.record().selector = Some(at(&service.value, "/spec/selector").clone());
    if let Some(spec) = service.value.get_mut("spec") {
        object::set(spec, "selector", labels);
    }
    if let Some(port) = new_target {
        retarget(service, route.port, &port.into());
    }
    plan.note(format!("{who}: now selects failopen's pods"));
    Ok(())
}

fn retarget(service: &mut Object, number: u16, target: &Value) {
    let Some(port) = list_mut(&mut service.value, "/spec/ports").find(|port| service::is_port(port, number)) else {
        return;
    };
    let was = at(port, "/targetPort").clone();
    object::set(port, "targetPort", target.clone());
    service.record().target_ports.push((number, was));
}
