//! Follows a webhook to its Service, and on to the workloads, container and port behind that.

use std::collections::HashMap;

use serde_json::Value;

use super::object::{self, Object, WORKLOADS, at, containers, describe, is_tcp, list, text};
use super::options::ServiceName;
use super::{Plan, Result, standalone};

/// One port of a Service that failopen is to serve.
pub(super) struct Route {
    pub service: usize,
    pub port: u16,
    pub targets: Vec<Target>,
}

/// A port that a webhook listens on.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Target {
    pub workload: usize,
    pub container: String,
    pub port: u16,
}

/// The routes of mutating webhooks, of `--service`, and of an earlier run.
pub(super) fn find(plan: &mut Plan<'_>) -> Result<Vec<Route>> {
    let mut wanted = Vec::new();
    for name in &plan.request.services {
        let found = services(plan, name);
        if found.is_empty() {
            return Err(format!("--service {}: the input has no such Service", name.name));
        }
        for service in found {
            wanted.extend(ports_to_serve(plan, service, name.port)?.into_iter().map(|port| (service, port, true)));
        }
    }
    for hook in plan.hooks.iter().filter(|hook| hook.mutating) {
        wanted.extend(hook.entrances.iter().map(|&(service, port)| (service, port, false)));
    }
    let was_run_before = plan.objects.iter().any(|object| object.earlier.is_some());
    for (service, object) in plan.objects.iter().enumerate().filter(|_| was_run_before) {
        let switched = object.earlier.iter().flat_map(|record| &record.target_ports).map(|(port, _)| *port);
        let fronted = standalone::earlier(plan, service)
            .into_iter()
            .flat_map(|record| &record.sidecars)
            .map(|sidecar| sidecar.port);
        wanted.extend(switched.map(|port| (service, port, true)).chain(fronted.map(|port| (service, port, false))));
        // In the first of two steps, only the pods have a record.
        let numbers = list(&object.value, "/spec/ports").iter().filter_map(|port| object::port(port, "/port"));
        let has_sidecar = |port: &u16| {
            targets(plan, service, *port).is_ok_and(|targets| targets.iter().any(|target| was_injected(plan, target)))
        };
        let is_only_way = |port: &u16| {
            let (ours, namespace) = (targets(plan, service, *port), object::namespace(&object.value));
            let mut near = wanted
                .iter()
                .filter(|(other, ..)| plan.objects.get(*other).is_some_and(|other| other.may_be_in(namespace)));
            !near.any(|&(other, number, _)| targets(plan, other, number) == ours)
        };
        let unswitched: Vec<_> = numbers.filter(has_sidecar).filter(is_only_way).collect();
        wanted.extend(unswitched.into_iter().map(|port| (service, port, false)));
    }

    wanted.dedup();
    let mut routes: Vec<Route> = Vec::new();
    for (service, port, asked_for) in wanted {
        let targets = targets(plan, service, port)?;
        // Only a standalone Deployment with a Secret of its own can do without the webhook's workload.
        let earlier = standalone::earlier(plan, service).and_then(|record| record.options.as_ref());
        let is_standalone = plan.request.standalone || earlier.is_some();
        if targets.is_empty() && !(is_standalone && plan.request.options.over(earlier).tls_secret.is_some()) {
            if asked_for {
                return Err(format!(
                    "{} selects no Deployment, StatefulSet or DaemonSet of the input",
                    describe(plan.value(service))
                ));
            }
        } else if !routes.iter().any(|route| (route.service, route.port) == (service, port)) {
            routes.push(Route { service, port, targets });
        }
    }
    report_skipped(plan, &routes);
    Ok(routes)
}

fn was_injected(plan: &Plan<'_>, target: &Target) -> bool {
    let earlier = plan.objects.get(target.workload).and_then(|object| object.earlier.as_ref());
    earlier.is_some_and(|record| record.sidecars.iter().any(|sidecar| sidecar.port == target.port))
}

fn report_skipped(plan: &mut Plan<'_>, routes: &[Route]) {
    let served: Vec<_> = routes.iter().map(|route| (route.service, route.port)).collect();
    for hook in plan.hooks.clone() {
        let entrances = &hook.entrances;
        let follows_name = |&(service, port): &(usize, u16)| {
            target_port(plan.value(service), port).is_some_and(|target| target.is_string())
                && !plan.request.standalone
                && routes.iter().any(|route| route.targets.iter().any(|target| hook.targets.contains(target)))
        };
        let what = match (&hook.service, entrances.first()) {
            (_, Some(&(service, _)))
                if entrances.iter().any(|entrance| served.contains(entrance) || follows_name(entrance)) =>
            {
                format!("covered, through {}", describe(plan.value(service)))
            }
            (None, _) => "skipped: it is called by URL, and not through a Service".to_owned(),
            (Some(service), None) => format!(
                "skipped: the input has no Service {}/{} with port {}",
                service.namespace,
                service.name,
                service.port.unwrap_or(443)
            ),
            (Some(service), _) if !hook.mutating => {
                format!("skipped: it is validating; to cover it, give --service {}", service.name)
            }
            (_, Some(&(service, _))) => format!(
                "skipped: {} selects no Deployment, StatefulSet or DaemonSet of the input",
                describe(plan.value(service))
            ),
        };
        plan.note(format!(
            "webhook {} ({}, {}): {what}",
            hook.name,
            hook.path,
            if hook.ignores { "Ignore" } else { "Fail" }
        ));
    }
}

/// A Service that names the namespace goes before one that names none.
fn services(plan: &Plan<'_>, name: &ServiceName) -> Vec<usize> {
    let is_it = |object: &Object| {
        object.name == name.name
            && object.kind == "Service"
            && object.may_be_in(&name.namespace)
            && !object.value.is_null()
    };
    let found: Vec<_> =
        plan.objects.iter().enumerate().filter(|(_, object)| is_it(object)).map(|(index, _)| index).collect();
    let exact: Vec<_> =
        found.iter().copied().filter(|&index| object::namespace(plan.value(index)) == name.namespace).collect();
    if exact.is_empty() { found } else { exact }
}

/// Follows each hook once. Many share a Service.
pub(super) fn resolve_hooks(plan: &mut Plan<'_>) {
    let (mut hooks, mut known) = (std::mem::take(&mut plan.hooks), HashMap::new());
    for hook in &mut hooks {
        let Some((name, port)) = hook.service.clone().and_then(|name| name.port.map(|port| (name, port))) else {
            continue;
        };
        let follow = || {
            let services =
                services(plan, &name).into_iter().filter(|&service| target_port(plan.value(service), port).is_some());
            let entrances: Vec<_> = services.map(|service| (service, port)).collect();
            let targets: Vec<_> = entrances
                .iter()
                .flat_map(|&(service, port)| targets(plan, service, port).unwrap_or_default())
                .collect();
            (entrances, targets)
        };
        (hook.entrances, hook.targets) =
            known.entry((name.namespace.clone(), name.name.clone(), port)).or_insert_with(follow).clone();
    }
    plan.hooks = hooks;
}

fn ports_to_serve(plan: &Plan<'_>, service: usize, given: Option<u16>) -> Result<Vec<u16>> {
    let value = plan.value(service);
    let all: Vec<_> = list(value, "/spec/ports")
        .iter()
        .filter(|port| is_tcp(port))
        .filter_map(|port| object::port(port, "/port"))
        .collect();
    let hooked = plan.hooks.iter().flat_map(|hook| hook.entrances.clone()).filter(|(index, _)| *index == service);
    let hooked: Vec<_> = hooked.map(|(_, port)| port).collect();
    match given {
        Some(port) if all.contains(&port) => Ok(vec![port]),
        Some(port) => Err(format!("{} has no TCP port {port}", describe(value))),
        None if !hooked.is_empty() => Ok(hooked),
        None if all.len() == 1 => Ok(all),
        None if all.contains(&443) => Ok(vec![443]),
        None => Err(format!(
            "cannot tell which port of {} is the webhook's: give --service {}:PORT",
            describe(value),
            object::name(value)
        )),
    }
}

/// The `targetPort` of a Service's port, which defaults to the port itself.
pub(super) fn target_port(service: &Value, number: u16) -> Option<Value> {
    let port =
        list(service, "/spec/ports").iter().find(|port| object::port(port, "/port") == Some(number) && is_tcp(port))?;
    Some(
        port.get("targetPort")
            .filter(|target| !target.is_null() && **target != 0 && **target != "")
            .cloned()
            .unwrap_or(number.into()),
    )
}

pub(super) fn selects(service: &Value, workload: &Value) -> bool {
    let (selector, labels) =
        (at(service, "/spec/selector").as_object(), at(workload, "/spec/template/metadata/labels"));
    selector.is_some_and(|selector| {
        !selector.is_empty() && selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    })
}

pub(super) fn workloads(plan: &Plan<'_>, service: &Value) -> Vec<usize> {
    plan.beside(service, WORKLOADS).filter(|(_, workload)| selects(service, workload)).map(|(index, _)| index).collect()
}

pub(super) fn targets(plan: &Plan<'_>, service: usize, port: u16) -> Result<Vec<Target>> {
    let service = plan.value(service);
    let Some(wanted) = target_port(service, port) else { return Ok(Vec::new()) };
    let selected = workloads(plan, service);
    let declared = |&workload: &usize| {
        let mut ports = containers(plan.value(workload))
            .flat_map(|container| list(container, "/ports").iter().map(move |port| (container, port)));
        let (container, port) = ports
            .find(|(_, port)| is_tcp(port) && [at(port, "/name"), at(port, "/containerPort")].contains(&&wanted))?;
        Some(Target {
            workload,
            container: text(container, "/name").to_owned(),
            port: object::port(port, "/containerPort")?,
        })
    };
    match object::port(&wanted, "") {
        Some(number) => selected
            .iter()
            .map(|workload| declared(workload).map_or_else(|| undeclared(plan, *workload, number), Ok))
            .collect(),
        // A pod that lacks the name is simply no endpoint.
        None if selected.is_empty() || selected.iter().any(|workload| declared(workload).is_some()) => {
            Ok(selected.iter().filter_map(declared).collect())
        }
        None => Err(format!("{} targets the port {wanted}, which none of its pods has", describe(service))),
    }
}

/// A container need not declare the port that it listens on.
fn undeclared(plan: &Plan<'_>, workload: usize, port: u16) -> Result<Target> {
    let all: Vec<_> = containers(plan.value(workload)).collect();
    let mentioning: Vec<_> =
        all.iter().copied().filter(|container| super::ports::mentioned(container).contains(&port)).collect();
    let has_certificate = |container: &&Value| super::certificate::looks_mounted(container);
    let certified: Vec<_> = all.iter().copied().filter(has_certificate).collect();
    match [all, mentioning, certified].iter().find(|found| found.len() == 1).and_then(|found| found.first()) {
        Some(container) => Ok(Target { workload, container: text(container, "/name").to_owned(), port }),
        None => Err(format!(
            "cannot tell which container of {} listens on {port}: list it in that container's ports",
            describe(plan.value(workload))
        )),
    }
}
