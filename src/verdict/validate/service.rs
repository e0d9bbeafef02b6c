//! A Service's ports, selector and type, and what is fixed once it is set.

use super::container::{PROTOCOLS, is_port, protocol};
use super::metadata;
use crate::verdict::json::Json;
use crate::verdict::names::{is_dns_label, is_qualified_name};
use crate::verdict::rule::{Check, Rule, Seen, rule};

pub(super) const RULES: &[Rule] = &[
    rule("service-ports", "a Service with a cluster IP needs a port", has_ports),
    rule("service-port-name", "each of several ports needs a name of its own that is a DNS label", port_name)
        .on_repeat(),
    rule("service-port", "a port must be 1 to 65535, over TCP, UDP or SCTP, with a valid targetPort", port),
    rule("service-port-repeated", "no two ports may share a number and a protocol", port_repeated).on_repeat(),
    rule("service-selector", "a selector's keys and values must be those of labels", |check, spec| {
        metadata::labels(check, spec.get("selector"));
    }),
    rule("service-class", "loadBalancerClass must be a qualified name, such as example.com/internal", |check, spec| {
        if spec.get("type").is("LoadBalancer") {
            check.pointer_text(spec, "loadBalancerClass", is_qualified_name);
        }
    }),
];

/// A Service arrives with the defaults of the type that it had, so a webhook that changes the type must clear them.
pub(super) const TYPE: &[Rule] = &[
    rule(
        "service-type",
        "type must be ClusterIP, NodePort, LoadBalancer or, with an externalName, ExternalName",
        service_type,
    ),
    rule("service-type-field", "a Service of this type may not have this field", dependent_fields)
        .hint("When the webhook changes a Service's type, have it remove the fields that only the old type takes."),
];

pub(super) const UPDATE: &[Rule] = &[rule(
    "service-immutable",
    "an update cannot change a Service's loadBalancerClass, cluster IPs, IP families or healthCheckNodePort",
    immutable,
)
.on_update()];

/// A field is free again when the type changes to or from one that lacks it. The apiserver puts back an address or a
/// port that it has allocated, if the update leaves that out.
fn immutable<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let stored = check.old.get("spec");
    let either_is = |field, value| [spec, stored].iter().any(|it| it.get(field).is(value));
    let both_are = |field, value| [spec, stored].iter().all(|it| it.get(field).is(value));
    if !stored.exists() || either_is("type", "ExternalName") {
        return;
    }
    if both_are("type", "LoadBalancer") {
        let [new, old] = [spec, stored].map(|it| it.get("loadBalancerClass").text());
        check.require(new == old, spec, "loadBalancerClass");
    }
    if both_are("type", "LoadBalancer") && both_are("externalTrafficPolicy", "Local") {
        let [new, old] = [spec, stored].map(|it| it.get("healthCheckNodePort").int().unwrap_or(0));
        check.require(new == 0 || new == old, spec, "healthCheckNodePort");
    }
    check.optional_text(spec, "clusterIP", |address| stored.get("clusterIP").is(address));
    // A second address or family may come and go, and a headless Service may change its families.
    let is_headless = stored.get("clusterIP").is("None");
    for field in ["clusterIPs"].into_iter().chain((!is_headless).then_some("ipFamilies")) {
        let mut pairs = spec.get(field).items().zip(stored.get(field).items());
        check.require(pairs.all(|(new, old)| new.text() == old.text()), spec, field);
    }
}

fn service_type<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    check.one_of(spec, "type", &["", "ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]);
    if spec.get("type").is("ExternalName") {
        check.present(spec, "externalName");
    }
}

/// On an update, the apiserver itself drops what the stored Service had and the new type does not take.
fn dependent_fields<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let (service_type, stored) = (spec.get("type").text(), check.old.get("spec"));
    let (is_balanced, is_name) = (service_type == "LoadBalancer", service_type == "ExternalName");
    let has_node_ports = is_balanced || service_type == "NodePort";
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
