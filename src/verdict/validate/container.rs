//! One container: its name, image, ports and mounts.

use std::borrow::Cow;

use super::plugins;
use crate::verdict::defaults::PROTOCOL;
use crate::verdict::json::Json;
use crate::verdict::names::{is_descending_path, is_dns_label, is_port_name};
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
