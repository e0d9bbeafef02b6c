//! A Service's ports, selector and type.

use super::container::{PROTOCOLS, is_port, protocol};
use super::selector;
use crate::verdict::json::Json;
use crate::verdict::names::is_dns_label;
use crate::verdict::rule::{Check, Rule, Seen, rule};

pub(super) const RULES: &[Rule] = &[
    rule("service-ports", "a Service with a cluster IP needs a port", has_ports),
    rule("service-port-name", "each of several ports needs a name of its own that is a DNS label", port_name)
        .on_repeat(),
    rule("service-port", "a port must be 1 to 65535, over TCP, UDP or SCTP, with a valid targetPort", port),
    rule("service-port-repeated", "no two ports may share a number and a protocol", port_repeated).on_repeat(),
    rule("service-selector", "a selector's keys and values must be those of labels", |check, spec| {
        selector::labels(check, spec.get("selector"));
    }),
];

/// A Service arrives with the defaults of the type that it had, so a webhook that changes the type must clear them.
pub(super) const TYPE: &[Rule] = &[
    rule("service-type", "type must be ClusterIP, NodePort, LoadBalancer or, with an externalName, ExternalName", sort),
    rule("service-type-field", "a Service of this type may not have this field", dependent_fields)
        .hint("When the webhook changes a Service's type, have it remove the fields that only the old type takes."),
];

fn sort<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    check.one_of(spec, "type", &["", "ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]);
    if spec.get("type").is("ExternalName") {
        check.present(spec, "externalName");
    }
}

/// On an update, the apiserver itself drops what the stored Service had and the new type does not take.
fn dependent_fields<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let (sort, stored) = (spec.get("type").text(), check.old.get("spec"));
    let (is_balanced, is_name) = (sort == "LoadBalancer", sort == "ExternalName");
    let has_node_ports = is_balanced || sort == "NodePort";
    let is_external = has_node_ports || (!is_name && !spec.get("externalIPs").is_empty());
    let takes = [
        ("allocateLoadBalancerNodePorts", is_balanced),
        ("loadBalancerClass", is_balanced),
        ("loadBalancerSourceRanges", is_balanced),
        ("healthCheckNodePort", is_balanced && spec.get("externalTrafficPolicy").is("Local")),
        ("externalTrafficPolicy", is_external),
        ("clusterIP", !is_name),
        ("ipFamilies", !is_name),
        ("ipFamilyPolicy", !is_name),
    ];
    let is_set = |value: Json<'a>| !value.is_empty() && value.int() != Some(0);
    for (field, _) in takes.into_iter().filter(|(field, is_taken)| !is_taken && !stored.has(field)) {
        check.require(!is_set(spec.get(field)), spec, field);
    }
    check.require(!(has_node_ports && spec.get("clusterIP").is("None")), spec, "clusterIP");
    if !has_node_ports && !is_name && !stored.get("ports").items().any(|port| port.has("nodePort")) {
        spec.get("ports").items().for_each(|port| check.require(!is_set(port.get("nodePort")), port, "nodePort"));
    }
}

fn has_ports<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let headless =
        |spec: Json<'a>| spec.get("clusterIP").is("None") || spec.get("clusterIPs").items().any(|ip| ip.is("None"));
    if !headless(spec) && !headless(check.old.get("spec")) && !spec.get("type").is("ExternalName") {
        check.present(spec, "ports");
    }
}

fn port_name<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let ports = spec.get("ports").items();
    let several = ports.clone().count() > 1;
    for port in ports.clone() {
        check.text(port, "name", |name| is_dns_label(name) || (name.is_empty() && !several));
    }
    check.unique(ports, "name");
}

fn port<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for port in check.each(spec.get("ports")) {
        check.require(matches!(port.get("port").int(), Some(1..=65535)), port, "port");
        check.one_of(port, "protocol", PROTOCOLS);
        let target = port.get("targetPort");
        check.require(target.is_empty() || target.int() == Some(0) || is_port(target), port, "targetPort");
    }
}

fn port_repeated<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let mut seen = Seen::default();
    for port in spec.get("ports").items() {
        check.require(seen.insert((port.get("port").int(), protocol(port))), port, "port");
    }
}
