//! The policy that does to each new pod what a workload's record says was done to its template.

use serde_json::{Value, json};

use super::cel::{self, literal};
use super::containers::{self, ALL, change_port, is_port};
use super::policy::{Policy, Scope};
use super::workload::Covered;
use super::{keep_port, requirements};
use crate::tools::inject::mesh;
use crate::tools::inject::record::{PORT_SYSCTL, Sidecar};
use crate::tools::manifest::value::{at, list_mut};
use crate::tools::manifest::{Container, PortRef};

/// The label of pods that have the sidecar, where a NetworkPolicy of ours must tell them from those that have not.
pub(super) const LABEL: (&str, &str) = ("failopen/injected", "true");

/// The apiserver refuses a pod if a policy gives it a field that it does not know, though it drops one from a chart.
const MOUNT_FIELDS: [&str; 5] = ["name", "mountPath", "subPath", "readOnly", "recursiveReadOnly"];

pub(super) fn policy(workload: &Covered<'_>, needs_label: bool) -> Policy {
    let (mut variables, mut conditions) = (containers::variables(), requirements::of_pod(workload));
    let (mut operations, mut afterwards) = (Vec::new(), Vec::new());
    for (index, sidecar) in workload.record.sidecars.iter().enumerate() {
        let variable = if index == 0 { "webhook".to_owned() } else { format!("webhook{}", index + 1) };
        let webhook = format!("variables.{variable}");
        variables.push((variable, format!("{ALL}.filter(c, c.name == {})[0]", literal(&*sidecar.container))));
        conditions.extend(requirements::of_sidecar(workload, sidecar, &webhook));
        if let Some((moved, original)) = sidecar.moved.as_ref().zip(workload.original().container(&sidecar.container)) {
            let [more_conditions, more_operations] = keep_port::restate(&webhook, original, sidecar.port, moved);
            conditions.extend(more_conditions);
            operations.extend(more_operations);
        }
        match &sidecar.renamed {
            Some((from, to)) => operations.extend(change_port(&webhook, PortRef::Name(from), PortRef::Name(to))),
            None => afterwards.push(leave_name_to(sidecar, workload.port_name(sidecar))),
        }
        operations.extend(pre_stop(workload, sidecar, &webhook));
        operations.extend(append_container(workload.container(&sidecar.name), index == 0));
        afterwards.extend(sidecar.moved.is_none().then(|| extend_mesh_lists(sidecar)));
    }
    operations.extend(extend_pod(workload));
    operations.extend(needs_label.then(|| cel::set_metadata("labels", LABEL.0, LABEL.1)).into_iter().flatten());
    variables.push(("fits".to_owned(), cel::all(&conditions)));
    Policy {
        name: workload.policy_name(),
        namespace: workload.namespace.to_owned(),
        scope: Scope::Pods(workload.injected.identifying_labels()),
        variables,
        mutations: [cel::when("variables.fits", &operations)].into_iter().chain(afterwards).collect(),
    }
}

fn pre_stop(workload: &Covered<'_>, sidecar: &Sidecar, webhook: &str) -> Vec<String> {
    let hook = cel::write(at(workload.container(&sidecar.container).0, "/lifecycle/preStop"), 0);
    let path = |rest: &str| format!(r#"{webhook}.path + "/lifecycle{rest}""#);
    let create = cel::when(&format!("!has({webhook}.spec.lifecycle)"), &[format!("[{}]", cel::add(&path(""), "{}"))]);
    sidecar.pre_stop.map_or_else(Vec::new, |_| vec![create, format!("[{}]", cel::add(&path("/preStop"), &hook))])
}

fn append_container(failopen: Container<'_>, is_first: bool) -> Vec<String> {
    let mut container = failopen.0.clone();
    for mount in list_mut(&mut container, "/volumeMounts").filter_map(Value::as_object_mut) {
        mount.retain(|field, value| MOUNT_FIELDS.contains(&field.as_str()) && !value.is_null());
    }
    let list = if failopen.is_native_sidecar() { "/spec/initContainers" } else { "/spec/containers" };
    let create = (failopen.is_native_sidecar() && is_first).then(|| cel::create_if_absent(list, "[]"));
    create.into_iter().chain([append(list, &cel::write(&container, 2))]).collect()
}

/// The volumes, pull secrets and sysctl that the sidecars need.
fn extend_pod(Covered { record, injected, .. }: &Covered<'_>) -> Vec<String> {
    let mut operations = Vec::new();
    operations.extend(record.volumes.first().map(|_| cel::create_if_absent("/spec/volumes", "[]")));
    let volumes = record.volumes.iter().filter_map(|name| injected.pod().volume(name));
    operations.extend(volumes.map(|volume| append("/spec/volumes", &cel::write(volume.0, 0))));
    let pull_secrets = record.options.iter().flat_map(|options| &options.pull_secrets);
    operations.extend(pull_secrets.clone().next().map(|_| cel::create_if_absent("/spec/imagePullSecrets", "[]")));
    for name in pull_secrets {
        let has_it = format!(r#"exists(s, s.?name.orValue("") == {})"#, literal(&**name));
        let addition = append("/spec/imagePullSecrets", &literal(json!({"name": name})));
        operations.push(cel::when(&format!("!object.spec.?imagePullSecrets.orValue([]).{has_it}"), &[addition]));
    }
    if record.sysctl {
        operations.push(cel::create_if_absent("/spec/securityContext", "{}"));
        operations.push(cel::create_if_absent("/spec/securityContext/sysctls", "[]"));
        operations.push(append("/spec/securityContext/sysctls", &literal(json!({"name": PORT_SYSCTL, "value": "0"}))));
    }
    operations
}

fn append(list: &str, item: &str) -> String {
    format!("[{}]", cel::add(&literal(format!("{list}/-")), item))
}

/// Policies run in no fixed order, so the one that names a Service's port may have given that name to the webhook.
fn leave_name_to(sidecar: &Sidecar, name: &str) -> String {
    let (failopen, is_it) = (literal(&*sidecar.name), is_port(PortRef::Name(name)));
    let has_it = format!("c.ports.exists(p, {is_it})");
    let removal = cel::remove(&format!(r#"c.path + "/ports/" + string(c.ports.transformList(i, p, {is_it}, i)[0])"#));
    let from_others = format!("{ALL}.map(c, c.name != {failopen} && {has_it},\n  {removal})");
    cel::when(&format!("{ALL}.exists(c, c.name == {failopen} && {has_it})"), &[from_others])
}

/// An upgrade may join the pod to a mesh, so this looks at every such list, and not only at those of the plan.
fn extend_mesh_lists(Sidecar { name, port, listen, mesh_lists, .. }: &Sidecar) -> String {
    let has = |port: &u16| format!(r#"list.split(",").exists(item, item.trim() == "{port}")"#);
    let planned = if mesh_lists.is_empty() { String::new() } else { format!(" || key in {}", literal(&**mesh_lists)) };
    let lacks =
        format!("key in {} &&\n  ({}{planned}) &&\n  !{}", cel::write(&json!(mesh::LISTS), 1), has(port), has(listen));
    let extension =
        cel::replace(r#""/metadata/annotations/" + jsonpatch.escapeKey(key)"#, &format!(r#"list + ",{listen}""#));
    let operations =
        format!("object.metadata.?annotations.orValue({{}}).transformList(key, list, {lacks},\n  {extension})");
    let is_there = format!("c.name == {} && c.ports.exists(p, p.containerPort == {listen})", literal(&**name));
    cel::when(&format!("{ALL}.exists(c, {is_there})"), &[operations])
}
