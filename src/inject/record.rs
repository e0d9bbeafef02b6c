//! The annotation that says what `inject` did to an object, and undoing it.
//!
//! This is stored data: every later release must read it. It names things and never counts on positions, so that it
//! still holds after the apiserver has filled in defaults, or someone has edited the object.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Result;
use super::object::{self, Object, POD, at, describe, list_mut, set, text};
use super::options::Options;

const ANNOTATION: &str = "failopen/record";
const VERSION: u64 = 1;
pub(super) const PORT_SYSCTL: &str = "net.ipv4.ip_unprivileged_port_start";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Record {
    /// The whole object is ours, and stands in front of the Service of this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generated_for: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub options: Option<Options>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sidecars: Vec<Sidecar>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sysctl: bool,
    /// A Service's ports, each with the `targetPort` that it had, or null.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub target_ports: Vec<(u16, Value)>,
    /// The selector that a Service had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<Value>,
    /// Rules added to a NetworkPolicy's `ingress`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ingress: Vec<Value>,
    /// Pointers to lists and maps that were absent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub created: Vec<String>,
    /// Likewise, to those that were null.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nulls: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Sidecar {
    pub name: String,
    /// The webhook's container and port, or in a standalone Deployment the Service's port.
    pub container: String,
    pub port: u16,
    /// The sidecar's own two ports.
    pub listen: u16,
    pub admin: u16,
    /// The name that the webhook's port had, and the one that it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed: Option<(String, String)>,
    /// The paths whose hooks were all Ignore, for a later run that is not given the hooks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignore_paths: Vec<String>,
}

impl Record {
    pub fn is_deployment(&self) -> bool {
        self.generated_for.is_some() && self.options.is_some()
    }
}

impl Object {
    pub fn record(&mut self) -> &mut Record {
        self.record.get_or_insert_default()
    }

    /// Appends to the list at `pointer`, which need not exist yet.
    pub fn push(&mut self, pointer: &str, item: Value) -> Result<()> {
        let name = describe(&self.value);
        self.make(pointer, json!([]))?
            .as_array_mut()
            .map(|list| list.push(item))
            .ok_or_else(|| format!("{name}: {pointer} is not a list"))
    }

    fn make(&mut self, pointer: &str, empty: Value) -> Result<&mut Value> {
        let name = describe(&self.value);
        if let (true, Some((parent, key))) = (at(&self.value, pointer).is_null(), pointer.rsplit_once('/')) {
            let map = self
                .make(parent, json!({}))?
                .as_object_mut()
                .ok_or_else(|| format!("{name}: {parent} is not a map"))?;
            let was_null = map.insert(key.to_owned(), empty).is_some();
            let record = self.record();
            if was_null { &mut record.nulls } else { &mut record.created }.push(pointer.to_owned());
        }
        self.value.pointer_mut(pointer).ok_or_else(|| format!("{name}: {pointer} cannot be set"))
    }
}

/// Puts this run's record on its object.
pub(super) fn write(object: &mut Object) -> Result<()> {
    if object.record.is_none() {
        return Ok(());
    }
    object.make("/metadata/annotations", json!({}))?;
    let mut record = json!({"version": VERSION});
    json!(object.record)
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| set(&mut record, key, value.clone()));
    let name = describe(&object.value);
    let annotations = object
        .make("/metadata/annotations", json!({}))?
        .as_object_mut()
        .ok_or(format!("{name}: annotations is not a map"))?;
    annotations.insert(ANNOTATION.to_owned(), record.to_string().into());
    Ok(())
}

/// Restores the original, and keeps the record as `earlier`.
pub(super) fn undo(object: &mut Object) -> Result<()> {
    let value = &mut object.value;
    // A Deployment passes its annotations on to its ReplicaSets.
    let is_ours = object::WORKLOADS
        .iter()
        .chain(&["Service", "NetworkPolicy", "PodDisruptionBudget"])
        .any(|ours| *ours == object.kind);
    let Some(annotation) = at(value, "/metadata/annotations").get(ANNOTATION).filter(|_| is_ours) else {
        return Ok(());
    };
    let record =
        read(annotation).map_err(|problem| format!("{}: the annotation {ANNOTATION} {problem}", describe(value)))?;
    value
        .pointer_mut("/metadata/annotations")
        .into_iter()
        .for_each(|annotations| set(annotations, ANNOTATION, Value::Null));

    for sidecar in &record.sidecars {
        remove_named(value, &["containers", "initContainers"], &sidecar.name);
        if let (Some((original, given)), Some(webhook)) =
            (&sidecar.renamed, object::container_mut(value, &sidecar.container))
        {
            rename_port(webhook, given, original);
        }
    }
    record.volumes.iter().for_each(|volume| remove_named(value, &["volumes"], volume));
    if record.sysctl {
        remove_named(value, &["securityContext/sysctls"], PORT_SYSCTL);
    }
    for (number, target) in &record.target_ports {
        let ports = list_mut(value, "/spec/ports")
            .filter(|port| object::port(port, "/port") == Some(*number) && object::is_tcp(port));
        ports.for_each(|port| set(port, "targetPort", target.clone()));
    }
    if let (Some(selector), Some(spec)) = (&record.selector, value.get_mut("spec")) {
        set(spec, "selector", selector.clone());
    }
    if let Some(Value::Array(rules)) = value.pointer_mut("/spec/ingress") {
        for added in &record.ingress {
            rules.iter().rposition(|rule| rule == added).map(|index| rules.remove(index));
        }
    }
    prune(value, &record);
    if record.generated_for.is_some() {
        *value = Value::Null;
    }
    object.earlier = Some(record);
    Ok(())
}

fn read(annotation: &Value) -> Result<Record> {
    let record: Value = annotation.as_str().and_then(|text| serde_json::from_str(text).ok()).ok_or("is not JSON")?;
    match at(&record, "/version").as_u64() {
        Some(VERSION) => Record::deserialize(&record).map_err(|error| format!("is damaged: {error}")),
        Some(version) => Err(format!("has format {version}, which needs a newer failopen")),
        None => Err("has no version".to_owned()),
    }
}

fn remove_named(workload: &mut Value, lists: &[&str], name: &str) {
    for list in lists {
        if let Some(Value::Array(items)) = workload.pointer_mut(&format!("{POD}/{list}")) {
            items.retain(|item| text(item, "/name") != name);
        }
    }
}

/// Renames a container's port, in its probes and hooks too.
pub(super) fn rename_port(container: &mut Value, from: &str, to: &str) {
    list_mut(container, "/ports").filter(|port| text(port, "/name") == from).for_each(|port| set(port, "name", to));
    for handler in object::HANDLERS {
        for action in ["httpGet", "tcpSocket"] {
            container
                .pointer_mut(&format!("/{handler}/{action}/port"))
                .into_iter()
                .filter(|port| **port == from)
                .for_each(|port| *port = to.into());
        }
    }
}

/// Takes away the lists and maps that we made, innermost first, if nothing else has come to live in them.
fn prune(value: &mut Value, record: &Record) {
    let mut pointers: Vec<_> = record.created.iter().chain(&record.nulls).collect();
    pointers.sort_by_key(|pointer| std::cmp::Reverse(pointer.len()));
    for pointer in pointers {
        let is_empty = [json!([]), json!({})].contains(at(value, pointer));
        let Some((parent, key)) = pointer.rsplit_once('/').filter(|_| is_empty) else { continue };
        match value.pointer_mut(parent).and_then(Value::as_object_mut) {
            Some(map) if record.nulls.contains(pointer) => drop(map.insert(key.to_owned(), Value::Null)),
            Some(map) => drop(map.shift_remove(key)),
            None => {}
        }
    }
}
