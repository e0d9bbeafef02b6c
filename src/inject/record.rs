//! The annotation that says what `inject` did to an object, and undoing it.
//!
//! This is stored data: every later release must read it. It names things and never counts on positions, so that it
//! still holds after the apiserver has filled in defaults, or someone has edited the object.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::object::{self, Object, POD, at, describe, list_mut, set, text};
use super::options::Options;
use super::{Result, service};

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

#[derive(Serialize)]
struct Stored<'r> {
    version: u64,
    #[serde(flatten)]
    record: &'r Record,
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
        let list = self.make(pointer, json!([]))?.as_array_mut();
        list.ok_or_else(|| format!("{name}: {pointer} is not a list"))?.push(item);
        Ok(())
    }

    fn make(&mut self, pointer: &str, empty: Value) -> Result<&mut Value> {
        let name = describe(&self.value);
        if at(&self.value, pointer).is_null()
            && let Some((parent, key)) = pointer.rsplit_once('/')
        {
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
    // First, since the record must say whether the map was there.
    object.make("/metadata/annotations", json!({}))?;
    let text = json!(Stored { version: VERSION, record: object.record() }).to_string();
    let name = describe(&object.value);
    let annotations = object.make("/metadata/annotations", json!({}))?.as_object_mut();
    annotations.ok_or(format!("{name}: annotations is not a map"))?.insert(ANNOTATION.to_owned(), text.into());
    Ok(())
}

/// Restores the original, and keeps the record as `earlier`.
pub(super) fn undo(object: &mut Object) -> Result<()> {
    let value = &mut object.value;
    // A Deployment passes its annotations on to its ReplicaSets.
    let is_ours = object::WORKLOADS.contains(&&*object.kind)
        || matches!(&*object.kind, "Service" | "NetworkPolicy" | "PodDisruptionBudget");
    let Some(annotation) = at(value, "/metadata/annotations").get(ANNOTATION).filter(|_| is_ours) else {
        return Ok(());
    };
    let record =
        read(annotation).map_err(|problem| format!("{}: the annotation {ANNOTATION} {problem}", describe(value)))?;
    if let Some(annotations) = value.pointer_mut("/metadata/annotations") {
        set(annotations, ANNOTATION, Value::Null);
    }
    undo_workload(value, &record);
    undo_service(value, &record);
    undo_network_policy(value, &record);
    prune(value, &record);
    if record.generated_for.is_some() {
        *value = Value::Null;
    }
    object.earlier = Some(record);
    Ok(())
}

fn undo_workload(workload: &mut Value, record: &Record) {
    for sidecar in &record.sidecars {
        remove_named(workload, &["containers", "initContainers"], &sidecar.name);
        if let Some((original, given)) = &sidecar.renamed
            && let Some(webhook) = object::container_mut(workload, &sidecar.container)
        {
            rename_port(webhook, given, original);
        }
    }
    for volume in &record.volumes {
        remove_named(workload, &["volumes"], volume);
    }
    if record.sysctl {
        remove_named(workload, &["securityContext/sysctls"], PORT_SYSCTL);
    }
}

fn undo_service(service: &mut Value, record: &Record) {
    for (number, target) in &record.target_ports {
        for port in list_mut(service, "/spec/ports").filter(|port| service::is_port(port, *number)) {
            set(port, "targetPort", target.clone());
        }
    }
    if let (Some(selector), Some(spec)) = (&record.selector, service.get_mut("spec")) {
        set(spec, "selector", selector.clone());
    }
}

fn undo_network_policy(policy: &mut Value, record: &Record) {
    let Some(Value::Array(rules)) = policy.pointer_mut("/spec/ingress") else { return };
    for added in &record.ingress {
        if let Some(index) = rules.iter().rposition(|rule| rule == added) {
            rules.remove(index);
        }
    }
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
            if let Some(port) =
                container.pointer_mut(&format!("/{handler}/{action}/port")).filter(|port| **port == from)
            {
                *port = to.into();
            }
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
