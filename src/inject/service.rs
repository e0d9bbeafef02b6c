//! Follows a Service's port to the workloads, container and port behind it.

use serde_json::Value;

use super::object::{self, Object, WORKLOADS, at, containers, describe, is_tcp, list, text};
use super::options::ServiceName;
use super::{Plan, Result, certificate, ports};

/// A port of a Service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Entrance {
    pub service: usize,
    pub port: u16,
}

/// A port that a webhook listens on.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Target {
    pub workload: usize,
    pub container: String,
    pub port: u16,
}

/// A Service that names the namespace goes before one that names none.
pub(super) fn named(plan: &Plan<'_>, name: &ServiceName) -> Vec<usize> {
    let is_it = |object: &Object| {
        object.name == name.name
            && object.kind == "Service"
            && object.may_be_in(&name.namespace)
            && !object.value.is_null()
    };
    let found = plan.objects.iter().enumerate().filter(|(_, object)| is_it(object));
    let (exact, other): (Vec<_>, Vec<_>) = found.partition(|(_, object)| object.namespace == name.namespace);
    let best = if exact.is_empty() { other } else { exact };
    best.into_iter().map(|(index, _)| index).collect()
}

pub(super) fn tcp_ports(service: &Value) -> impl Iterator<Item = u16> {
    list(service, "/spec/ports").iter().filter(|port| is_tcp(port)).filter_map(|port| object::port(port, "/port"))
}

/// Whether this entry of a Service's `ports` is the TCP one with that number.
pub(super) fn is_port(port: &Value, number: u16) -> bool {
    object::port(port, "/port") == Some(number) && is_tcp(port)
}

/// The `targetPort` of a Service's port, which defaults to the port itself.
pub(super) fn target_port(service: &Value, number: u16) -> Option<Value> {
    let target = at(list(service, "/spec/ports").iter().find(|port| is_port(port, number))?, "/targetPort");
    let is_unset = target.is_null() || *target == 0 || *target == "";
    Some(if is_unset { number.into() } else { target.clone() })
}

pub(super) fn selects(service: &Value, workload: &Value) -> bool {
    let labels = at(workload, "/spec/template/metadata/labels");
    at(service, "/spec/selector").as_object().is_some_and(|selector| {
        !selector.is_empty() && selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    })
}

pub(super) fn workloads(plan: &Plan<'_>, service: &Value) -> Vec<usize> {
    plan.beside(service, WORKLOADS).filter(|(_, workload)| selects(service, workload)).map(|(index, _)| index).collect()
}

pub(super) fn targets(plan: &Plan<'_>, entrance: Entrance) -> Result<Vec<Target>> {
    let service = plan.value(entrance.service);
    let Some(wanted) = target_port(service, entrance.port) else { return Ok(Vec::new()) };
    let selected = workloads(plan, service);
    if let Some(number) = object::port(&wanted, "") {
        let target =
            |&workload| declared(plan, workload, &wanted).map_or_else(|| undeclared(plan, workload, number), Ok);
        return selected.iter().map(target).collect();
    }
    // A pod that lacks the name is simply no endpoint.
    let targets: Vec<_> = selected.iter().filter_map(|&workload| declared(plan, workload, &wanted)).collect();
    if targets.is_empty() && !selected.is_empty() {
        return Err(format!("{} targets the port {wanted}, which none of its pods has", describe(service)));
    }
    Ok(targets)
}

/// `wanted` is a name or a number.
fn declared(plan: &Plan<'_>, workload: usize, wanted: &Value) -> Option<Target> {
    let is_it = |port: &&Value| is_tcp(port) && [at(port, "/name"), at(port, "/containerPort")].contains(&wanted);
    let (container, port) = containers(plan.value(workload))
        .find_map(|container| Some((container, list(container, "/ports").iter().find(is_it)?)))?;
    Some(Target {
        workload,
        container: text(container, "/name").to_owned(),
        port: object::port(port, "/containerPort")?,
    })
}

/// A container need not declare the port that it listens on.
fn undeclared(plan: &Plan<'_>, workload: usize, port: u16) -> Result<Target> {
    let only = |sign: &dyn Fn(&Value) -> bool| {
        let mut found = containers(plan.value(workload)).filter(|container| sign(container));
        found.next().filter(|_| found.next().is_none())
    };
    let container = only(&|_| true)
        .or_else(|| only(&|container| ports::mentioned(container).contains(&port)))
        .or_else(|| only(&certificate::looks_mounted));
    let Some(container) = container else {
        let who = describe(plan.value(workload));
        return Err(format!(
            "cannot tell which container of {who} listens on {port}: list it in that container's ports"
        ));
    };
    Ok(Target { workload, container: text(container, "/name").to_owned(), port })
}
