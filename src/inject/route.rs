//! Which ports of which Services failopen is to serve, and why it leaves a webhook alone.

use serde_json::Value;

use super::hooks::Hook;
use super::object::{self, describe};
use super::service::{self, Entrance, Target};
use super::{Plan, Result, standalone};

const NO_WORKLOAD: &str = "selects no Deployment, StatefulSet or DaemonSet of the input";

/// One port of a Service that failopen is to serve.
pub(super) struct Route {
    pub service: usize,
    pub port: u16,
    pub targets: Vec<Target>,
}

impl Route {
    pub fn entrance(&self) -> Entrance {
        Entrance { service: self.service, port: self.port }
    }
}

/// Whether it is an error if nothing is found behind an entrance.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Required,
    IfFound,
}

/// The routes of `--service`, of mutating webhooks, and of an earlier run.
pub(super) fn find(plan: &mut Plan<'_>) -> Result<Vec<Route>> {
    let mut wanted = asked_for(plan)?;
    let hooked = plan.hooks.iter().filter(|hook| hook.mutating).flat_map(|hook| &hook.entrances);
    wanted.extend(hooked.map(|&entrance| (entrance, Need::IfFound)));
    if plan.objects.iter().any(|object| object.earlier.is_some()) {
        (0..plan.objects.len()).for_each(|service| add_earlier(plan, service, &mut wanted));
    }

    let mut routes: Vec<Route> = Vec::new();
    for (entrance, need) in wanted {
        if routes.iter().any(|route| route.entrance() == entrance) {
            continue;
        }
        let targets = service::targets(plan, entrance)?;
        if !targets.is_empty() || needs_no_workload(plan, entrance.service) {
            routes.push(Route { service: entrance.service, port: entrance.port, targets });
        } else if need == Need::Required {
            return Err(format!("{} {NO_WORKLOAD}", describe(plan.value(entrance.service))));
        }
    }
    let lines: Vec<_> = plan.hooks.iter().map(|hook| account_for(plan, &routes, hook)).collect();
    lines.into_iter().for_each(|line| plan.note(line));
    Ok(routes)
}

fn asked_for(plan: &Plan<'_>) -> Result<Vec<(Entrance, Need)>> {
    let mut wanted = Vec::new();
    for name in &plan.request.services {
        let found = service::named(plan, name);
        if found.is_empty() {
            return Err(format!("--service {}: the input has no such Service", name.name));
        }
        for service in found {
            let ports = ports_to_serve(plan, service, name.port)?;
            wanted.extend(ports.into_iter().map(|port| (Entrance { service, port }, Need::Required)));
        }
    }
    Ok(wanted)
}

fn ports_to_serve(plan: &Plan<'_>, service: usize, given: Option<u16>) -> Result<Vec<u16>> {
    let (who, name) = (describe(plan.value(service)), object::name(plan.value(service)));
    let all: Vec<_> = service::tcp_ports(plan.value(service)).collect();
    let hooked = plan.hooks.iter().flat_map(|hook| &hook.entrances).filter(|entrance| entrance.service == service);
    let hooked: Vec<_> = hooked.map(|entrance| entrance.port).collect();
    match given {
        Some(port) if all.contains(&port) => Ok(vec![port]),
        Some(port) => Err(format!("{who} has no TCP port {port}")),
        None if !hooked.is_empty() => Ok(hooked),
        None if all.len() == 1 => Ok(all),
        None if all.contains(&443) => Ok(vec![443]),
        None => Err(format!("cannot tell which port of {who} is the webhook's: give --service {name}:PORT")),
    }
}

/// Adds the ports of this object that an earlier run served, so that `--service` need not be repeated.
fn add_earlier(plan: &Plan<'_>, service: usize, wanted: &mut Vec<(Entrance, Need)>) {
    let entrance = |port| Entrance { service, port };
    let switched = plan.earlier(service).into_iter().flat_map(|record| &record.target_ports);
    wanted.extend(switched.map(|(port, _)| (entrance(*port), Need::Required)));
    let fronted = standalone::earlier(plan, service).into_iter().flat_map(|record| &record.sidecars);
    wanted.extend(fronted.map(|sidecar| (entrance(sidecar.port), Need::IfFound)));

    // In the first of two steps only the pods have a record, so take any port that is the only way to them.
    let namespace = object::namespace(plan.value(service));
    let is_near = |other: &Entrance| plan.objects.get(other.service).is_some_and(|other| other.may_be_in(namespace));
    let is_only_way_to_a_sidecar = |entrance: &Entrance| {
        let targets = service::targets(plan, *entrance);
        targets.iter().flatten().any(|target| has_sidecar(plan, target))
            && !wanted.iter().any(|(other, _)| is_near(other) && service::targets(plan, *other) == targets)
    };
    let unswitched: Vec<_> =
        service::tcp_ports(plan.value(service)).map(entrance).filter(is_only_way_to_a_sidecar).collect();
    wanted.extend(unswitched.into_iter().map(|entrance| (entrance, Need::IfFound)));
}

fn has_sidecar(plan: &Plan<'_>, target: &Target) -> bool {
    plan.earlier(target.workload)
        .is_some_and(|record| record.sidecars.iter().any(|sidecar| sidecar.port == target.port))
}

/// Only a standalone Deployment with a Secret of its own can do without the webhook's workload.
fn needs_no_workload(plan: &Plan<'_>, service: usize) -> bool {
    let earlier = standalone::earlier(plan, service).and_then(|record| record.options.as_ref());
    (plan.request.standalone || earlier.is_some()) && plan.request.options.over(earlier).tls_secret.is_some()
}

/// The report's line for a webhook.
fn account_for(plan: &Plan<'_>, routes: &[Route], hook: &Hook) -> String {
    let first = hook.entrances.first().map(|entrance| describe(plan.value(entrance.service)));
    let is_covered = hook.entrances.iter().any(|&entrance| is_covered(plan, routes, hook, entrance));
    let what = match (&hook.service, first) {
        (_, Some(service)) if is_covered => format!("covered, through {service}"),
        (None, _) => "skipped: it is called by URL, and not through a Service".to_owned(),
        (Some(name), None) => {
            let port = name.port.unwrap_or(443);
            format!("skipped: the input has no Service {}/{} with port {port}", name.namespace, name.name)
        }
        (Some(name), _) if !hook.mutating => {
            format!("skipped: it is validating; to cover it, give --service {}", name.name)
        }
        (_, Some(service)) => format!("skipped: {service} {NO_WORKLOAD}"),
    };
    format!("webhook {} ({}, {}): {what}", hook.name, hook.path, if hook.ignores { "Ignore" } else { "Fail" })
}

/// A Service that targets the port by name follows that name to the sidecar, whether it is a route or not.
fn is_covered(plan: &Plan<'_>, routes: &[Route], hook: &Hook, entrance: Entrance) -> bool {
    let by_name = matches!(service::target_port(plan.value(entrance.service), entrance.port), Some(Value::String(_)));
    let shares_target = |route: &Route| route.targets.iter().any(|target| hook.targets.contains(target));
    routes
        .iter()
        .any(|route| route.entrance() == entrance || (by_name && !plan.request.standalone && shares_target(route)))
}
