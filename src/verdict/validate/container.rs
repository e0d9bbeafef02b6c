//! The rules of one container.

use std::borrow::Cow;
use std::collections::HashMap;

use super::plugins;
use crate::verdict::defaults::PROTOCOL;
use crate::verdict::json::Json;
use crate::verdict::names::{
    is_annotation_key, is_config_key, is_descending_path, is_dns_label, is_dns_subdomain, is_env_name, is_header_name,
    is_port_name, is_qualified_name,
};
use crate::verdict::quantity::Quantity;
use crate::verdict::rule::{Addition, Check, Rule, rule};

pub(super) const PROTOCOLS: &[&str] = &["", "TCP", "UDP", "SCTP"];
const PROBES: [&str; 4] = ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle"];

pub(super) const RULES: &[Rule] = &[
    rule("container-name", "a container's name must be a DNS label", |check, container| {
        check.text(container, "name", is_dns_label);
    }),
    rule("container-image", "a container needs an image", |check, container| check.present(container, "image"))
        .mended_by(Addition::Image),
    rule("pull-policy", "imagePullPolicy must be Always, IfNotPresent or Never", |check, container| {
        let is_known = matches!(&*container.get("imagePullPolicy").text(), "" | "Always" | "IfNotPresent" | "Never");
        let is_mended = || check.case.review.field("subResource").is_empty() && plugins::may_set_pull_policy(check);
        check.require(is_known || is_mended(), container, "imagePullPolicy");
    }),
    rule(
        "termination-message-policy",
        "terminationMessagePolicy must be File or FallbackToLogsOnError",
        |check, container| {
            check.one_of(container, "terminationMessagePolicy", &["", "File", "FallbackToLogsOnError"]);
        },
    ),
    rule("port-name", "a port's name must be at most 15 lower-case letters, digits or -, with a letter", port_name),
    rule("duplicate-port-name", "no two ports of a container may share a name", |check, container| {
        check.unique(container.get("ports").items(), "name");
    })
    .on_repeat(),
    rule("port-number", "a port must be 1 to 65535", port_number),
    rule("port-protocol", "protocol must be TCP, UDP or SCTP", |check, container| {
        check.each(container.get("ports")).for_each(|port| check.one_of(port, "protocol", PROTOCOLS));
    }),
    rule("mount-path", "each mount and device of a container needs a path of its own", mount_path).on_repeat(),
    rule("mount-sub-path", "a mount takes subPath or subPathExpr, relative and without ..", mount_sub_path),
    rule(
        "mount-propagation",
        "mountPropagation must be None, HostToContainer or, if privileged, Bidirectional",
        propagation,
    ),
];

pub(super) const INIT: &[Rule] = &[rule(
    "init-container-probe",
    "only an init container with restartPolicy Always may have probes or hooks",
    init_probe,
)];

pub(super) const EPHEMERAL: &[Rule] = &[
    rule(
        "ephemeral-field",
        "an ephemeral container may not have ports, resources, probes, hooks or a subPath",
        ephemeral_field,
    )
    .hint("Leave ephemeral containers out of what the webhook adds to every container."),
    rule("ephemeral-volume", "an ephemeral container may mount only a volume that the stored pod has", missing_volume)
        .hint("The ephemeralcontainers subresource discards any volume that the patch adds."),
];

pub(super) fn protocol(port: Json<'_>) -> Cow<'_, str> {
    Some(port.get("protocol").text()).filter(|protocol| !protocol.is_empty()).unwrap_or(Cow::Borrowed(PROTOCOL))
}

/// A port by number or by name.
pub(super) fn is_port(port: Json<'_>) -> bool {
    matches!(port.int(), Some(1..=65535)) || is_port_name(&port.text())
}

pub(super) fn missing_volume<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for mount in container.get("volumeMounts").items().chain(container.get("volumeDevices").items()) {
        let name = mount.get("name").text();
        check.require(!name.is_empty() && check.pod.volumes.contains(&name), mount, "name");
    }
}

fn port_name<'a>(check: &mut Check<'a>, container: Json<'a>) {
    check.each(container.get("ports")).for_each(|port| check.optional_text(port, "name", is_port_name));
}

fn port_number<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for port in check.each(container.get("ports")) {
        check.require(matches!(port.get("containerPort").int(), Some(1..=65535)), port, "containerPort");
        check.within(port, "hostPort", 0..=65535);
    }
}

fn mount_path<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for (list, field) in [("volumeMounts", "mountPath"), ("volumeDevices", "devicePath")] {
        let list = container.get(list);
        check.each(list).for_each(|mount| check.present(mount, field));
        check.unique(list.items(), field);
    }
}

fn mount_sub_path<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for mount in check.each(container.get("volumeMounts")) {
        check.text(mount, "subPath", is_descending_path);
        check.optional_text(mount, "subPathExpr", |path| is_descending_path(path) && mount.get("subPath").is_empty());
    }
}

fn propagation<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for mount in container.get("volumeMounts").items() {
        check.pointer_text(mount, "mountPropagation", |mode| match mode {
            "Bidirectional" => container.at(&["securityContext", "privileged"]).is_true(),
            other => matches!(other, "None" | "HostToContainer"),
        });
    }
}

/// The values of a container's restartPolicy are still growing, so any value excuses these.
fn init_probe<'a>(check: &mut Check<'a>, container: Json<'a>) {
    if !container.has("restartPolicy") {
        PROBES.into_iter().for_each(|field| check.forbid(container, field));
    }
}

fn ephemeral_field<'a>(check: &mut Check<'a>, container: Json<'a>) {
    PROBES.into_iter().for_each(|field| check.forbid(container, field));
    check.require(container.get("ports").is_empty(), container, "ports");
    let resources = container.get("resources");
    check.require(!resources.has("limits") && !resources.has("requests"), container, "resources");
    for mount in container.get("volumeMounts").items() {
        check.text(mount, "subPath", str::is_empty);
        check.text(mount, "subPathExpr", str::is_empty);
    }
}

// A container's environment, and the downward API that it shares with volumes.

const SOURCES: &[&str] = &["fieldRef", "resourceFieldRef", "configMapKeyRef", "secretKeyRef"];

pub(super) const VARIABLE: &[Rule] =
    &[rule("env-name", "a variable needs a name of printable ASCII, without =", |check_env, variable| {
        check_env.text(variable, "name", is_env_name)
    })];

/// Rules that are run on a variable that has a `valueFrom`.
pub(super) const SOURCED: &[Rule] = &[
    rule("env-source", "a variable takes a value, or a valueFrom with exactly one source", env_source),
    rule("env-field-ref", "this is not a field or a resource that a variable can refer to", env_field_ref),
    rule("env-key-ref", "a key reference needs the name of an object, and a valid key", env_key_ref),
];

pub(super) const FROM: &[Rule] = &[rule(
    "env-from",
    "envFrom needs either a configMapRef or a secretRef with a valid name, and a valid prefix",
    env_from,
)];

pub(super) fn check_env<'a>(check_env: &mut Check<'a>, container: Json<'a>) {
    for variable in check_env.each(container.get("env")) {
        check_env.run(VARIABLE, variable);
        if variable.has("valueFrom") {
            check_env.run(SOURCED, variable);
        }
    }
    check_env.each(container.get("envFrom")).for_each(|source| check_env.run(FROM, source));
}

fn env_source<'a>(check_env: &mut Check<'a>, variable: Json<'a>) {
    let from = variable.get("valueFrom");
    check_env.exactly_one(from, SOURCES, &[]);
    check_env.require(
        variable.get("value").is_empty() || !SOURCES.iter().any(|source| from.has(source)),
        variable,
        "valueFrom",
    );
}

fn env_field_ref<'a>(check_env: &mut Check<'a>, variable: Json<'a>) {
    const FIELDS: &[&str] = &[
        "spec.nodeName",
        "spec.host",
        "spec.serviceAccountName",
        "status.hostIP",
        "status.hostIPs",
        "status.podIP",
        "status.podIPs",
    ];
    field_ref(check_env, variable.at(&["valueFrom", "fieldRef"]), FIELDS);
    resource_field_ref(check_env, variable.at(&["valueFrom", "resourceFieldRef"]));
}

/// `extra` lists the fields beyond those that both variables and volumes can use.
pub(super) fn field_ref<'a>(check_env: &mut Check<'a>, reference: Json<'a>, extra: &[&str]) {
    check_env.one_of(reference, "apiVersion", &["", "v1"]);
    check_env.text(reference, "fieldPath", |path| {
        match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
            Some(("metadata.labels", key)) => is_qualified_name(key),
            Some(("metadata.annotations", key)) => is_annotation_key(key),
            _ => matches!(path, "metadata.name" | "metadata.namespace" | "metadata.uid") || extra.contains(&path),
        }
    });
}

/// Resources are still being added here, so only the form, as in `limits.cpu`, is held to.
pub(super) fn resource_field_ref<'a>(check_env: &mut Check<'a>, reference: Json<'a>) {
    check_env.text(reference, "resource", |resource| resource.contains('.'));
}

fn env_key_ref<'a>(check_env: &mut Check<'a>, variable: Json<'a>) {
    for reference in ["configMapKeyRef", "secretKeyRef"].map(|source| variable.at(&["valueFrom", source])) {
        check_env.text(reference, "name", is_dns_subdomain);
        check_env.text(reference, "key", is_config_key);
    }
}

fn env_from<'a>(check_env: &mut Check<'a>, source: Json<'a>) {
    check_env.exactly_one(source, &["configMapRef", "secretRef"], &["prefix"]);
    check_env.optional_text(source, "prefix", is_env_name);
    for reference in [source.get("configMapRef"), source.get("secretRef")] {
        // The apiserver checks this name as if it were a prefix, and so lets a last dash pass.
        check_env.text(reference, "name", |name| is_dns_subdomain(name) || (name.len() > 1 && name.ends_with('-')));
    }
}

// A container's probes and lifecycle hooks.

const COUNTS: [&str; 5] =
    ["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"];

const ACTION: Rule =
    rule("probe-action", "a handler needs a command or a valid port, HTTP or HTTPS, and valid header names", action);
const HANDLER: Rule = rule("probe-handler", "a probe or a hook needs exactly one handler", |check_probes, probe| {
    check_probes.exactly_one(probe, &["httpGet", "exec", "tcpSocket", "grpc"], &COUNTS);
});
const GRACE_PERIOD: Rule = rule(
    "probe-grace-period",
    "terminationGracePeriodSeconds must be positive, and is not for a readiness probe",
    |check_probes, probe| {
        check_probes.within(probe, "terminationGracePeriodSeconds", 1..);
    },
);

pub(super) const PROBE: &[Rule] = &[
    HANDLER,
    ACTION,
    ACTION.on(|check_probes, probe| {
        check_probes.require(is_port(probe.at(&["grpc", "port"])), probe.get("grpc"), "port")
    }),
    rule("probe-timing", "a probe's times and thresholds may not be negative", |check_probes, probe| {
        COUNTS.into_iter().for_each(|field| check_probes.within(probe, field, 0..));
    }),
];

pub(super) const LIVENESS_OR_STARTUP: &[Rule] = &[
    GRACE_PERIOD,
    rule(
        "probe-success-threshold",
        "successThreshold must be 1 in a liveness or startup probe",
        |check_probes, probe| {
            check_probes.within(probe, "successThreshold", ..=1);
        },
    ),
];

const READINESS: &[Rule] =
    &[GRACE_PERIOD.on(|check_probes, probe| check_probes.forbid(probe, "terminationGracePeriodSeconds"))];
const HOOK: &[Rule] =
    &[HANDLER.on(|check_probes, hook| check_probes.exactly_one(hook, &["httpGet", "exec", "tcpSocket"], &[])), ACTION];

pub(super) fn check_probes<'a>(check_probes: &mut Check<'a>, container: Json<'a>) {
    for (field, extra) in
        [("livenessProbe", LIVENESS_OR_STARTUP), ("startupProbe", LIVENESS_OR_STARTUP), ("readinessProbe", READINESS)]
    {
        let probe = container.get(field);
        check_probes.run(PROBE, probe);
        check_probes.run(extra, probe);
    }
    let lifecycle = container.get("lifecycle");
    check_probes.run(HOOK, lifecycle.get("postStart"));
    check_probes.run(HOOK, lifecycle.get("preStop"));
}

fn action<'a>(check_probes: &mut Check<'a>, handler: Json<'a>) {
    check_probes.present(handler.get("exec"), "command");
    let http = handler.get("httpGet");
    for action in [http, handler.get("tcpSocket")] {
        check_probes.require(is_port(action.get("port")), action, "port");
    }
    check_probes.one_of(http, "scheme", &["", "HTTP", "HTTPS"]);
    http.get("httpHeaders").items().for_each(|header| check_probes.text(header, "name", is_header_name));
}

// A container's requests and limits.

pub(super) const RESOURCE_RULES: &[Rule] = &[
    NAME,
    AMOUNT,
    REQUEST_ABOVE_LIMIT,
    rule("resource-overcommit", "huge pages and extended resources need a limit equal to the request", overcommit),
    rule("huge-pages-alone", "a container with huge pages needs cpu or memory too", huge_pages_alone),
];

/// Those of the rules that also hold for a pod's own resources.
pub(super) const OF_POD: &[Rule] = &[NAME, AMOUNT, REQUEST_ABOVE_LIMIT];

const NAME: Rule = rule(
    "resource-name",
    "a resource must be cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME",
    resource_name,
);
const AMOUNT: Rule =
    rule("resource-amount", "an amount may not be negative, and that of an extended resource must be whole", amount);
const REQUEST_ABOVE_LIMIT: Rule =
    rule("request-above-limit", "a request may not exceed its limit", request_above_limit)
        .hint("When the webhook sets one of the two, have it look at the other.");

/// Names and amounts, of both requests and limits.
fn entries(resources: Json<'_>) -> impl Iterator<Item = (Cow<'_, str>, Json<'_>)> {
    let members = resources.get("requests").members().chain(resources.get("limits").members());
    members.map(|(name, amount)| (name.text(), amount))
}

/// Each request, with its limit if it has one.
fn requests(resources: Json<'_>) -> impl Iterator<Item = (Cow<'_, str>, Json<'_>, Option<Json<'_>>)> {
    let limits = resources.get("limits");
    let index: Option<HashMap<_, _>> =
        (limits.0.len() > 32).then(|| limits.members().map(|(name, limit)| (name.text(), limit)).collect());
    resources.get("requests").members().map(move |(name, request)| {
        let name = name.text();
        let limit = index.as_ref().map_or_else(|| Some(limits.member(&name)), |index| index.get(&name).copied());
        (name, request, limit.filter(|limit| limit.exists()))
    })
}

fn millis(amount: Json<'_>) -> Option<i128> {
    Quantity::from_json(amount)?.millis()
}

fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

fn resource_name<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (name, amount) in entries(resources) {
        // KEP-5359 adds a limit on swap, and no request for it.
        let is_swap_limit = name == "swap" && !resources.get("requests").has("swap");
        let standard = matches!(&*name, "cpu" | "memory" | "ephemeral-storage") || is_swap_limit;
        let other = || is_qualified_name(&name) && (name.contains('/') || name.starts_with("hugepages-"));
        check.require(standard || other(), amount, "");
    }
}

fn amount<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (name, amount) in entries(resources) {
        let sound = |millis: i128| millis >= 0 && (millis % 1000 == 0 || !is_extended(&name));
        check.require(millis(amount).is_none_or(sound), amount, "");
    }
}

fn request_above_limit<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (_, request, limit) in requests(resources) {
        let both = limit.and_then(millis).zip(millis(request));
        check.require(both.is_none_or(|(limit, request)| request <= limit), request, "");
    }
}

fn overcommit<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (name, request, limit) in requests(resources) {
        if is_extended(&name) || name.starts_with("hugepages-") {
            let equal = |limit| millis(limit).zip(millis(request)).is_none_or(|(limit, request)| limit == request);
            check.require(limit.map_or_else(|| plugins::may_default(check, "limits", &name), equal), request, "");
        }
    }
}

fn huge_pages_alone<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    let has = |is_it: fn(&str) -> bool| entries(resources).any(|(name, _)| is_it(&name));
    if has(|name| name.starts_with("hugepages-")) && !has(|name| matches!(name, "cpu" | "memory")) {
        let is_mended = ["cpu", "memory"].iter().any(|name| plugins::may_default(check, "requests", name));
        check.require(is_mended, resources, "");
    }
}
