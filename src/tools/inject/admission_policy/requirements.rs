//! What a new pod must still have in common with the planned one to get the sidecar.
//!
//! The apiserver refuses a pod that a policy has made invalid, whatever the policy's `failurePolicy`, and the kubelet
//! keeps a pod unready while any container cannot start. So whatever could lead to either is ruled out here.

use serde_json::Value;

use super::cel::literal;
use super::containers::{ALL, any_port, is_port};
use super::workload::Covered;
use crate::tools::inject::record::{PORT_SYSCTL, Sidecar};
use crate::tools::manifest::{Container, PortRef};

/// Conditions on the pod as a whole.
pub(super) fn of_pod(workload: &Covered<'_>) -> Vec<String> {
    let (record, on_host) = (workload.record, workload.original().is_on_host_network());
    let names = Value::from_iter(record.sidecars.iter().map(|sidecar| sidecar.name.as_str()));
    let mut conditions = vec![
        format!("!{ALL}.exists(c, c.name in {})", literal(names)),
        // A sidecar would keep a Job's pod from ever completing.
        r#"object.spec.restartPolicy == "Always""#.to_owned(),
        format!("object.spec.?hostNetwork.orValue(false) == {on_host}"),
        r#"object.spec.?os.?name.orValue("") != "windows""#.to_owned(),
        r#"object.spec.?nodeSelector[?"kubernetes.io/os"].orValue("") != "windows""#.to_owned(),
        "!has(object.spec.resources)".to_owned(),
    ];
    if !record.volumes.is_empty() {
        conditions
            .push(format!("!object.spec.?volumes.orValue([]).exists(v, v.name in {})", literal(&*record.volumes)));
    }
    if record.sysctl {
        let sysctls = "object.spec.?securityContext.?sysctls.orValue([])";
        conditions.push(format!("!{sysctls}.exists(s, s.name == {})", literal(PORT_SYSCTL)));
    }
    conditions
}

/// Conditions for one sidecar. `webhook` is the expression for the container that it stands in front of.
pub(super) fn of_sidecar(workload: &Covered<'_>, sidecar: &Sidecar, webhook: &str) -> Vec<String> {
    let original = workload.original().container(&sidecar.container).unwrap_or(Container(&Value::Null));
    let failopen = workload.container(&sidecar.name);
    let mut conditions = vec![format!("{ALL}.exists(c, c.name == {})", literal(&*sidecar.container))];
    conditions.extend(same_port(workload, sidecar, webhook, original));
    conditions.extend(free_ports(workload, sidecar));
    for mount in failopen.mounts().filter(|mount| !workload.record.volumes.iter().any(|ours| ours == mount.name())) {
        let name = literal(mount.name());
        conditions.push(format!("object.spec.?volumes.orValue([]).exists(v, v.name == {name})"));
        if original.mounts().any(|own| own.name() == mount.name()) {
            conditions.push(format!("{webhook}.spec.?volumeMounts.orValue([]).exists(m, m.name == {name})"));
        }
    }
    // failopen's time to drain was chosen for a webhook with no preStop of its own.
    conditions.extend(sidecar.pre_stop.map(|_| format!("!{webhook}.spec.?lifecycle.?preStop.hasValue()")));
    // An address such as $(POD_IP):9443 may mean that the webhook has left loopback.
    conditions.extend(no_new_mention(&format!("[{webhook}]"), [original].into_iter(), &format!("):{}", sidecar.port)));
    if failopen.security().id("runAsUser").is_none() {
        conditions.push("object.spec.?securityContext.?runAsUser.orValue(1) != 0".to_owned());
    }
    // Under the restricted Pod Security level, a container needs a profile unless its pod has one.
    if failopen.security().seccomp().is_none() {
        let own = format!(r#"{webhook}.spec.?securityContext.?seccompProfile.?type.orValue("Unconfined")"#);
        conditions
            .push(format!(r#"(object.spec.?securityContext.?seccompProfile.hasValue() || {own} == "Unconfined")"#));
    }
    conditions
}

/// The webhook declares its port as it did, and the name that the sidecar takes means no other.
fn same_port(workload: &Covered<'_>, sidecar: &Sidecar, webhook: &str, original: Container<'_>) -> Vec<String> {
    let (number, name) = (PortRef::Number(sidecar.port), PortRef::Name(workload.port_name(sidecar)));
    let declared = Value::from_iter(original.ports().filter(|port| port.is(number)).map(|port| port.name()));
    // Where the chart has no name for the port, the policy that gives it one may have run first.
    let own = if sidecar.renamed.is_some() { String::new() } else { format!(" && !({})", is_port(name)) };
    let mut conditions = vec![
        format!(r#"{webhook}.ports.map(p, {}{own}, p.?name.orValue("")) == {}"#, is_port(number), literal(declared)),
        format!("!{}", any_port(&format!("{} && p.containerPort != {}", is_port(name), sidecar.port))),
    ];
    if let Some(moved) = sidecar.moved.as_ref().filter(|_| !workload.original().is_on_host_network()) {
        let differs = format!("p.?hostPort.orValue(0) != {}", moved.host_port.unwrap_or(0));
        conditions.push(format!("!{webhook}.ports.exists(p, {}{own} && {differs})", is_port(number)));
    }
    conditions
}

/// Nothing in the pod has come to use the numbers and names that the plan took for free.
fn free_ports(workload: &Covered<'_>, sidecar: &Sidecar) -> Vec<String> {
    let numbers = [sidecar.moved.as_ref().map_or(sidecar.listen, |moved| moved.to), sidecar.admin];
    let admin = workload.container(&sidecar.name).tcp_port(PortRef::Number(sidecar.admin)).map(|port| port.name());
    let names = Value::from_iter(admin.into_iter().chain(sidecar.renamed.as_ref().map(|(_, new)| new.as_str())));
    let mut conditions = vec![
        format!(
            "!{}",
            any_port(&format!(r#"p.containerPort in {numbers:?} || p.?name.orValue("") in {}"#, literal(names)))
        ),
        format!("!{ALL}.exists(c, c.portUses.exists(at, port, port in {numbers:?}))"),
    ];
    let mention = |number: u16| no_new_mention(ALL, workload.original().every_container(), &number.to_string());
    conditions.extend(numbers.into_iter().filter_map(mention));
    conditions
}

/// No argument or variable of these containers has the text. `None` if one of the `originals` had it, harmlessly.
fn no_new_mention<'v>(
    containers: &str,
    mut originals: impl Iterator<Item = Container<'v>>,
    text: &str,
) -> Option<String> {
    let has_it = format!("c.texts.exists(text, text.contains({}))", literal(text));
    let was_there = originals.any(|container| container.0.to_string().contains(text));
    (!was_there).then(|| format!("!{containers}.exists(c, {has_it})"))
}
