//! A container's probes and lifecycle hooks.

use super::container::is_port;
use super::{Check, Rule, rule};
use crate::verdict::json::Json;
use crate::verdict::names::is_header_name;

const COUNTS: [&str; 5] =
    ["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"];

pub(super) const RULES: &[Rule] = &[
    rule("probe-handler", "a probe or a hook needs exactly one handler", one_handler),
    rule("probe-action", "a handler needs a command or a valid port, HTTP or HTTPS, and valid header names", action),
    rule("probe-timing", "a probe's times and thresholds may not be negative", timing),
    rule("probe-success-threshold", "successThreshold must be 1 in a liveness or startup probe", |check, container| {
        for probe in [container.get("livenessProbe"), container.get("startupProbe")] {
            check.within(probe, "successThreshold", ..=1);
        }
    }),
    rule(
        "probe-grace-period",
        "terminationGracePeriodSeconds must be positive, and is not for a readiness probe",
        grace_period,
    ),
];

fn probes(container: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    let probes = ["livenessProbe", "readinessProbe", "startupProbe"].into_iter();
    probes.map(move |field| container.get(field)).filter(|probe| probe.exists())
}

fn hooks(container: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    let lifecycle = container.get("lifecycle");
    [lifecycle.get("postStart"), lifecycle.get("preStop")].into_iter().filter(|hook| hook.exists())
}

fn one_handler<'a>(check: &mut Check<'a>, container: Json<'a>) {
    probes(container).for_each(|probe| check.exactly_one(probe, &["httpGet", "exec", "tcpSocket", "grpc"], &COUNTS));
    hooks(container).for_each(|hook| check.exactly_one(hook, &["httpGet", "exec", "tcpSocket"], &[]));
}

fn action<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for handler in probes(container).chain(hooks(container)) {
        check.present(handler.get("exec"), "command");
        let http = handler.get("httpGet");
        for action in [http, handler.get("tcpSocket")] {
            check.require(is_port(action.get("port")), action, "port");
        }
        check.one_of(http, "scheme", &["", "HTTP", "HTTPS"]);
        http.get("httpHeaders").items().for_each(|header| check.text(header, "name", is_header_name));
    }
    for grpc in probes(container).map(|probe| probe.get("grpc")) {
        check.require(is_port(grpc.get("port")), grpc, "port");
    }
}

fn timing<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for probe in probes(container) {
        COUNTS.into_iter().for_each(|field| check.within(probe, field, 0..));
    }
}

fn grace_period<'a>(check: &mut Check<'a>, container: Json<'a>) {
    probes(container).for_each(|probe| check.within(probe, "terminationGracePeriodSeconds", 1..));
    check.forbid(container.get("readinessProbe"), "terminationGracePeriodSeconds");
}
