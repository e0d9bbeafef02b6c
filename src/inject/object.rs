//! One Kubernetes object, and reading it without assuming its shape.

use serde_json::Value;

use super::record::Record;

pub(super) const WORKLOADS: &[&str] = &["Deployment", "StatefulSet", "DaemonSet"];
pub(super) const POD: &str = "/spec/template/spec";
/// Where a container can refer to one of its ports.
pub(super) const HANDLERS: [&str; 5] =
    ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle/preStop", "lifecycle/postStart"];

#[derive(Clone)]
pub(super) struct Object {
    /// Null once it has been removed.
    pub value: Value,
    /// Read once, since every search goes by them. They stay when it has been removed.
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// Its document and its pointer there; `None` if it is new.
    pub place: Option<(usize, String)>,
    /// What an earlier run did to it.
    pub earlier: Option<Record>,
    /// What this run does to it.
    pub record: Option<Record>,
}

impl Object {
    pub fn new(value: Value, place: Option<(usize, String)>) -> Self {
        let [kind, namespace, name] = [kind, namespace, name].map(|read| read(&value).to_owned());
        Self { value, kind, namespace, name, place, earlier: None, record: None }
    }

    /// An object with no namespace lands in whichever one it is applied to.
    pub fn may_be_in(&self, namespace: &str) -> bool {
        self.namespace.is_empty() || namespace.is_empty() || self.namespace == namespace
    }
}

pub(super) fn at<'v>(value: &'v Value, pointer: &str) -> &'v Value {
    pointer.split('/').skip(1).try_fold(value, |value, key| value.get(key)).unwrap_or(&Value::Null)
}

pub(super) fn text<'v>(value: &'v Value, pointer: &str) -> &'v str {
    at(value, pointer).as_str().unwrap_or_default()
}

pub(super) fn list<'v>(value: &'v Value, pointer: &str) -> &'v [Value] {
    at(value, pointer).as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn list_mut<'v>(value: &'v mut Value, pointer: &str) -> impl Iterator<Item = &'v mut Value> + use<'v> {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

pub(super) fn port(value: &Value, pointer: &str) -> Option<u16> {
    at(value, pointer).as_u64()?.try_into().ok().filter(|&port| port != 0)
}

pub(super) fn is_tcp(port: &Value) -> bool {
    matches!(text(port, "/protocol"), "" | "TCP")
}

/// Sets a member of a map, in its old position if it has one. Null removes it.
pub(super) fn set(map: &mut Value, key: &str, value: impl Into<Value>) {
    match (map.as_object_mut(), value.into()) {
        (Some(map), Value::Null) => drop(map.shift_remove(key)),
        (Some(map), value) => drop(map.insert(key.to_owned(), value)),
        (None, _) => {}
    }
}

/// Empty for a custom resource, which may share its kind's name with a built-in one.
pub(super) fn kind(object: &Value) -> &str {
    let group = text(object, "/apiVersion").split_once('/').map_or("", |(group, _)| group);
    match group {
        "" | "apps" | "policy" | "networking.k8s.io" | "admissionregistration.k8s.io" | "cert-manager.io" => {
            text(object, "/kind")
        }
        _ => "",
    }
}

pub(super) fn name(object: &Value) -> &str {
    text(object, "/metadata/name")
}

pub(super) fn namespace(object: &Value) -> &str {
    text(object, "/metadata/namespace")
}

pub(super) fn describe(object: &Value) -> String {
    match namespace(object) {
        "" => format!("{} {}", kind(object), name(object)),
        namespace => format!("{} {namespace}/{}", kind(object), name(object)),
    }
}

/// A workload's containers and native sidecars: all that can serve a port.
pub(super) fn containers(workload: &Value) -> impl Iterator<Item = &Value> {
    let pod = at(workload, POD);
    list(pod, "/containers")
        .iter()
        .chain(list(pod, "/initContainers").iter().filter(|container| container.get("restartPolicy").is_some()))
}

pub(super) fn container<'v>(workload: &'v Value, name: &str) -> Option<&'v Value> {
    containers(workload).find(|container| text(container, "/name") == name)
}

pub(super) fn container_mut<'v>(workload: &'v mut Value, name: &str) -> Option<&'v mut Value> {
    let lists = workload
        .pointer_mut(POD)?
        .as_object_mut()?
        .iter_mut()
        .filter(|(key, _)| matches!(key.as_str(), "containers" | "initContainers"));
    lists.flat_map(|(_, containers)| list_mut(containers, "")).find(|container| text(container, "/name") == name)
}

/// A container's command, arguments and variables, as pairs of a lower-case flag or name and its value.
pub(super) fn settings(container: &Value) -> Vec<(String, &str)> {
    let arguments = list(container, "/command").iter().chain(list(container, "/args")).filter_map(Value::as_str);
    let (mut pairs, mut flag) = (Vec::new(), "");
    for word in arguments.flat_map(str::split_whitespace) {
        let (name, value) = word.split_once('=').unwrap_or((flag, word));
        pairs.push((name.to_lowercase(), value.trim_matches(['"', '\'', ';'])));
        flag = if word.starts_with('-') && !word.contains('=') { word } else { "" };
    }
    pairs.extend(
        list(container, "/env")
            .iter()
            .map(|variable| (text(variable, "/name").to_lowercase(), text(variable, "/value"))),
    );
    pairs
}

/// `stem`, or `stem-2` and so on: the first that is free.
pub(super) fn free_name(stem: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut names = (1..).map(|number| if number == 1 { stem.to_owned() } else { format!("{stem}-{number}") });
    names.find(|name| !is_taken(name)).unwrap_or_default()
}
