//! A container's probes and lifecycle hooks.

use super::container::is_port;
use crate::verdict::json::Json;
use crate::verdict::names::is_header_name;
use crate::verdict::rule::{Check, Rule, rule};

const COUNTS: [&str; 5] =
    ["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"];

const ACTION: Rule =
    rule("probe-action", "a handler needs a command or a valid port, HTTP or HTTPS, and valid header names", action);
const HANDLER: Rule = rule("probe-handler", "a probe or a hook needs exactly one handler", |check, probe| {
    check.exactly_one(probe, &["httpGet", "exec", "tcpSocket", "grpc"], &COUNTS);
});
const GRACE_PERIOD: Rule = rule(
    "probe-grace-period",
    "terminationGracePeriodSeconds must be positive, and is not for a readiness probe",
    |check, probe| {
        check.within(probe, "terminationGracePeriodSeconds", 1..);
    },
);

pub(super) const PROBE: &[Rule] = &[
    HANDLER,
    ACTION,
    ACTION.on(|check, probe| check.require(is_port(probe.at(&["grpc", "port"])), probe.get("grpc"), "port")),
    rule("probe-timing", "a probe's times and thresholds may not be negative", |check, probe| {
        COUNTS.into_iter().for_each(|field| check.within(probe, field, 0..));
    }),
];

pub(super) const LIVENESS_OR_STARTUP: &[Rule] = &[
    GRACE_PERIOD,
    rule("probe-success-threshold", "successThreshold must be 1 in a liveness or startup probe", |check, probe| {
        check.within(probe, "successThreshold", ..=1);
    }),
];

const READINESS: &[Rule] = &[GRACE_PERIOD.on(|check, probe| check.forbid(probe, "terminationGracePeriodSeconds"))];
const HOOK: &[Rule] =
    &[HANDLER.on(|check, hook| check.exactly_one(hook, &["httpGet", "exec", "tcpSocket"], &[])), ACTION];

pub(super) fn check<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for (field, extra) in
        [("livenessProbe", LIVENESS_OR_STARTUP), ("startupProbe", LIVENESS_OR_STARTUP), ("readinessProbe", READINESS)]
    {
        let probe = container.get(field);
        check.run(PROBE, probe);
        check.run(extra, probe);
    }
    let lifecycle = container.get("lifecycle");
    check.run(HOOK, lifecycle.get("postStart"));
    check.run(HOOK, lifecycle.get("preStop"));
}

fn action<'a>(check: &mut Check<'a>, handler: Json<'a>) {
    check.present(handler.get("exec"), "command");
    let http = handler.get("httpGet");
    for action in [http, handler.get("tcpSocket")] {
        check.require(is_port(action.get("port")), action, "port");
    }
    check.one_of(http, "scheme", &["", "HTTP", "HTTPS"]);
    http.get("httpHeaders").items().for_each(|header| check.text(header, "name", is_header_name));
}
