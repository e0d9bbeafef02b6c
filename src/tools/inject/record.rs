//! The annotation that says what `inject` did to an object, and how that is undone.
//!
//! This is stored data: every later release must read it. It names things and never counts on positions, so that it
//! still holds after the apiserver has filled in defaults, or someone has edited the object.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::options::{StoredOptions, TlsSecret, is_unset};
use super::refusal::{Problem, Result};
use crate::sidecar::telemetry::admin::DRAINED;
use crate::tools::manifest::value::{at, list_mut, put, set, text};
use crate::tools::manifest::{
    ANNOTATIONS, Container, Id, NetworkPolicy, Object, POD, PortRef, Restatement, SERVICE_PORTS, ServicePort,
    TEMPLATE_ANNOTATIONS, Workload,
};
use crate::verdict::quantity::Quantity;

pub(super) const ANNOTATION: &str = "failopen/record";
/// A new field needs a version that no release has written, since an older reader would pass over it and undo too little.
const VERSION: u64 = 4;
pub(super) const PORT_SYSCTL: &str = "net.ipv4.ip_unprivileged_port_start";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Record {
    /// The whole object is ours, and is there for the Service or the workload of this name.
    #[serde(skip_serializing_if = "is_unset")]
    pub generated_for: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub options: Option<StoredOptions>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sidecars: Vec<Sidecar>,
    /// The name of failopen's ClusterRole and its binding. Before version 4 it was `failopen-NAMESPACE-WORKLOAD`.
    #[serde(skip_serializing_if = "is_unset")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "is_unset")]
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "is_unset")]
    pub pull_secrets: Vec<String>,
    #[serde(skip_serializing_if = "is_unset")]
    pub sysctl: bool,
    /// The amounts in the pod's own `resources` that were raised, in that order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub raised: Vec<Raised>,
    /// In a standalone Deployment, what `--workload` said is behind the Service.
    #[serde(skip_serializing_if = "is_unset")]
    pub workload: Option<String>,
    /// The labels that the pods give themselves, as `--workload` said.
    #[serde(skip_serializing_if = "is_unset")]
    pub runtime_labels: BTreeMap<String, String>,
    /// A Service's ports, each with the `targetPort` that it had, or null.
    #[serde(skip_serializing_if = "is_unset")]
    pub target_ports: Vec<(u16, Value)>,
    /// The selector that a Service had.
    #[serde(skip_serializing_if = "is_unset")]
    pub selector: Option<Value>,
    /// Rules added to a NetworkPolicy's `ingress`.
    #[serde(skip_serializing_if = "is_unset")]
    pub ingress: Vec<Value>,
    /// Pointers to lists and maps that were absent.
    #[serde(skip_serializing_if = "is_unset")]
    pub created: Vec<String>,
    /// Pointers to lists and maps that were null.
    #[serde(skip_serializing_if = "is_unset")]
    pub nulls: Vec<String>,
    /// The admission policy that this record was on, if the workload itself has none.
    #[serde(skip)]
    pub policy: Option<Id>,
    /// The earlier run made a role, and its record is from before [`Self::role`].
    #[serde(skip)]
    pub has_unnamed_role: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Sidecar {
    pub name: String,
    /// The webhook's container and the port that it had, or in a standalone Deployment the Service's port.
    pub container: String,
    pub port: u16,
    /// The sidecar's own two ports.
    pub listen: u16,
    pub admin: u16,
    /// The name that the webhook's port had, and the one that it was given.
    #[serde(skip_serializing_if = "is_unset")]
    pub renamed: Option<(String, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved: Option<Moved>,
    /// What the webhook's `lifecycle` was before it got our `preStop`.
    #[serde(skip_serializing_if = "is_unset")]
    pub pre_stop: Option<Slot>,
    /// The pod's annotations whose list of ports got `listen`.
    #[serde(skip_serializing_if = "is_unset")]
    pub mesh_lists: Vec<String>,
    /// The value of `SERVICE`, for a later run that is not given the Service.
    #[serde(skip_serializing_if = "is_unset")]
    pub service: Option<String>,
    #[serde(flatten)]
    pub paths: Paths,
    #[serde(flatten)]
    pub secrets: Secrets,
    /// The ports above are not to be kept, because the option that chose them is being taken back.
    #[serde(skip)]
    pub needs_new_ports: bool,
}

/// The Secrets that one failopen container mounts for itself.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Secrets {
    #[serde(skip_serializing_if = "is_unset")]
    pub tls_secret: Option<TlsSecret>,
    #[serde(skip_serializing_if = "is_unset")]
    pub ca_secret: Option<String>,
}

/// An amount in a pod's own `resources`, before and after failopen's share was added.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Raised {
    /// `requests` or `limits`.
    pub field: String,
    pub resource: String,
    pub from: Value,
    pub to: String,
}

/// What the hooks allow, for a later run that is not given them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Paths {
    /// The paths that `--policy Ignore` may open.
    #[serde(skip_serializing_if = "is_unset")]
    pub ignore_paths: Vec<String>,
    /// The paths whose hooks are all mutating and Ignore, and so can be marked.
    #[serde(skip_serializing_if = "is_unset")]
    pub mutating_paths: Vec<String>,
    /// The paths that get a timeout margin.
    #[serde(skip_serializing_if = "is_unset")]
    pub margin_paths: Vec<String>,
    /// The paths of validating hooks, on which only Leases get a margin under `--policy Repair`.
    #[serde(skip_serializing_if = "is_unset")]
    pub validating_paths: Vec<String>,
    /// `--service` named the Service, so its validating hooks count too.
    #[serde(skip_serializing_if = "is_unset")]
    pub is_named: bool,
}

/// The webhook listens on another port, so that failopen can have its own.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Moved {
    pub to: u16,
    /// The flag or the variable that states the port.
    pub setting: String,
    /// If the setting is ours, what its list was before.
    #[serde(default, skip_serializing_if = "is_unset")]
    pub added: Option<Slot>,
    /// The webhook's `hostPort`, which went to failopen with the port.
    #[serde(default, skip_serializing_if = "is_unset")]
    pub host_port: Option<u16>,
}

/// What a container's list or map was before we put something in it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Slot {
    Absent,
    Null,
    Present,
}

impl Record {
    pub fn read(object: Object<'_>) -> Result<Option<Self>> {
        let parse = |annotation: &Value| {
            let record: Value = serde_json::from_str(text(annotation, "")).map_err(|_| "is not JSON")?;
            match record.get("version").and_then(Value::as_u64) {
                Some(1..=VERSION) => Self::migrate(&record).map_err(|error| format!("is damaged: {error}")),
                Some(version) => Err(format!("has format {version}, which needs a newer failopen")),
                None => Err("has no version".to_owned()),
            }
        };
        let record = object.annotation(ANNOTATION).map(parse).transpose();
        record.map_err(|problem| Problem::Unusable(format!("the annotation {ANNOTATION} {problem}")).about(object))
    }

    /// Before version 3, the Secrets were among the options, and so the same for every sidecar.
    fn migrate(stored: &Value) -> serde_json::Result<Self> {
        let mut record = Self::deserialize(stored)?;
        if let Some(shared) = Option::<Secrets>::deserialize(at(stored, "/options"))?.filter(|it| !is_unset(it)) {
            record.sidecars.iter_mut().for_each(|sidecar| sidecar.secrets = shared.clone());
        }
        record.has_unnamed_role = record.role.is_none() && record.options.iter().any(StoredOptions::uses_cluster);
        Ok(record)
    }

    /// Version 4 adds only `role`. Any other record stays as it was, so that a new release changes no more than it must.
    pub fn to_text(&self) -> String {
        let mut stored = json!({"version": if self.role.is_some() { VERSION } else { 3 }});
        json!(self).as_object().into_iter().flatten().for_each(|(key, value)| set(&mut stored, key, value.clone()));
        stored.to_string()
    }

    pub fn is_deployment(&self) -> bool {
        self.generated_for.is_some() && self.options.is_some()
    }

    /// An object that had no namespace when this was made for it has one when it is read from a cluster.
    pub fn is_generated_for(&self, owner: Object<'_>) -> bool {
        self.generated_for
            .as_ref()
            .is_some_and(|it| *it == identity(owner) || it.strip_prefix('/') == Some(owner.name()))
    }

    /// The name of the role that was made for the workload with this record, which is in this namespace.
    pub fn role_of(&self, workload: Object<'_>, namespace: &str) -> Option<String> {
        self.role.clone().or_else(|| self.has_unnamed_role.then(|| format!("failopen-{namespace}-{}", workload.name())))
    }

    /// Restores the original. An object that we made becomes null.
    pub fn undo(&self, object: &mut Value) {
        object.pointer_mut(ANNOTATIONS).into_iter().for_each(|all| set(all, ANNOTATION, Value::Null));
        self.undo_workload(object);
        for (number, target) in &self.target_ports {
            for port in list_mut(object, SERVICE_PORTS).filter(|port| ServicePort(port).tcp_number() == Some(*number)) {
                set(port, "targetPort", target.clone());
            }
        }
        self.selector.iter().for_each(|selector| put(object, "/spec/selector", selector.clone()));
        if let Some(Value::Array(rules)) = object.pointer_mut(NetworkPolicy::INGRESS) {
            for added in &self.ingress {
                rules.iter().rposition(|rule| rule == added).map(|index| rules.remove(index));
            }
        }
        let (absent, null) =
            (self.created.iter().map(|it| (it, Slot::Absent)), self.nulls.iter().map(|it| (it, Slot::Null)));
        let mut made: Vec<_> = absent.chain(null).collect();
        made.sort_by_key(|(pointer, _)| std::cmp::Reverse(pointer.len()));
        made.into_iter().for_each(|(pointer, slot)| slot.restore(object, pointer));
        if self.generated_for.is_some() {
            *object = Value::Null;
        }
    }

    fn undo_workload(&self, workload: &mut Value) {
        let remove = |workload: &mut Value, list: &str, name: &str| {
            remove_from(workload, &format!("{POD}/{list}"), |item| text(item, "/name") == name);
        };
        for sidecar in self.sidecars.iter().rev() {
            ["containers", "initContainers"].into_iter().for_each(|list| remove(workload, list, &sidecar.name));
            for key in &sidecar.mesh_lists {
                if let Some(Value::String(list)) =
                    workload.pointer_mut(TEMPLATE_ANNOTATIONS).and_then(|it| it.get_mut(key))
                {
                    *list =
                        list.split(',').filter(|it| *it != sidecar.listen.to_string()).collect::<Vec<_>>().join(",");
                }
            }
            container_mut(workload, &sidecar.container).into_iter().for_each(|webhook| sidecar.undo(webhook));
        }
        self.volumes.iter().for_each(|volume| remove(workload, "volumes", volume));
        self.pull_secrets.iter().for_each(|secret| remove(workload, "imagePullSecrets", secret));
        if self.sysctl {
            remove(workload, "securityContext/sysctls", PORT_SYSCTL);
        }
        // An amount that someone has changed since stays.
        for raised in self.raised.iter().rev() {
            let amount =
                workload.pointer_mut(&raised.pointer()).filter(|it| nanos(it) == nanos(&raised.to.clone().into()));
            amount.into_iter().for_each(|amount| amount.clone_from(&raised.from));
        }
    }
}

impl Sidecar {
    /// Where the webhook listens.
    pub fn upstream_port(&self) -> u16 {
        self.moved.as_ref().map_or(self.port, |moved| moved.to)
    }

    /// The port that the pod did not use before: the webhook's new one, or else failopen's.
    pub fn new_port(&self) -> u16 {
        self.moved.as_ref().map_or(self.listen, |moved| moved.to)
    }

    fn undo(&self, webhook: &mut Value) {
        if let Some(slot) = self.pre_stop {
            // A preStop that someone has put in the place of ours stays.
            if at(webhook, "/lifecycle/preStop/httpGet/path") == DRAINED {
                put(webhook, "/lifecycle/preStop", Value::Null);
            }
            slot.restore(webhook, "/lifecycle");
        }
        if let Some((original, given)) = &self.renamed {
            change_port(webhook, PortRef::Name(given), PortRef::Name(original));
        }
        let Some(Moved { to, setting, added, host_port }) = &self.moved else { return };
        change_port(webhook, PortRef::Number(*to), PortRef::Number(self.port));
        if let Some((port, host_port)) = Container(webhook).port_pointer(PortRef::Number(self.port)).zip(*host_port) {
            put(webhook, &format!("{port}/hostPort"), host_port);
        }
        let Some(slot) = added else {
            return restate(webhook, &[Restatement { spelling: setting.clone(), from: *to, to: self.port }]);
        };
        let is_ours =
            |item: &Value| text(item, "/name") == setting || text(item, "").starts_with(&format!("{setting}="));
        remove_from(webhook, list_of(setting), is_ours);
        slot.restore(webhook, list_of(setting));
    }
}

impl Raised {
    pub fn pointer(&self) -> String {
        format!("{POD}/resources/{}/{}", self.field, self.resource)
    }
}

impl Slot {
    pub fn of(value: &Value, pointer: &str) -> Self {
        value.pointer(pointer).map_or(Self::Absent, |it| if it.is_null() { Self::Null } else { Self::Present })
    }

    /// Takes away a list or a map that we made, if nothing else has come to live in it.
    fn restore(self, value: &mut Value, pointer: &str) {
        let Some(made) = value.pointer_mut(pointer).filter(|it| [json!([]), json!({})].contains(it)) else { return };
        match self {
            Self::Absent => put(value, pointer, Value::Null),
            Self::Null => *made = Value::Null,
            Self::Present => {}
        }
    }
}

pub(super) fn container_mut<'v>(workload: &'v mut Value, name: &str) -> Option<&'v mut Value> {
    workload.pointer_mut(&Workload(workload).pod().container_pointer(name)?)
}

/// Gives a port another name or another number, in the container's probes and hooks too.
pub(super) fn change_port(container: &mut Value, from: PortRef<'_>, to: PortRef<'_>) {
    Container(container).port_references(from).iter().for_each(|pointer| put(container, pointer, to));
}

pub(super) fn restate(container: &mut Value, restatements: &[Restatement]) {
    let rewrites: Vec<_> =
        Container(container).rewrites(restatements).into_iter().map(|it| (it.pointer, it.new)).collect();
    rewrites.into_iter().for_each(|(pointer, new)| put(container, &pointer, new));
}

/// Where a container has a flag or a variable of this name.
pub(super) fn list_of(setting: &str) -> &'static str {
    if setting.starts_with('-') { "/args" } else { "/env" }
}

fn remove_from(value: &mut Value, list: &str, is_ours: impl Fn(&Value) -> bool) {
    value.pointer_mut(list).and_then(Value::as_array_mut).into_iter().for_each(|it| it.retain(|item| !is_ours(item)));
}

/// A quantity, which may be written as a number.
pub(super) fn nanos(amount: &Value) -> Option<i128> {
    Quantity::parse(amount.as_str().map_or_else(|| amount.to_string(), str::to_owned).trim())?.nanos()
}

/// The name of the Service or the workload that `inject` made this object for.
pub(crate) fn generated_for(object: Object<'_>) -> Option<String> {
    Some(Record::read(object).ok()??.generated_for?.rsplit('/').next()?.to_owned())
}

/// How a generated object names the Service or the workload that it is for.
pub(super) fn identity(object: Object<'_>) -> String {
    format!("{}/{}", object.namespace(), object.name())
}
