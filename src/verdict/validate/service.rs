//! A Service's ports and selector.

use super::check::{Check, Rule, Seen, rule};
use super::container::{PROTOCOLS, is_port, protocol};
use super::selector;
use crate::verdict::json::Json;
use crate::verdict::names::is_dns_label;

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
