//! The annotation that says what `inject` did to an object.
//!
//! This is stored data: every later release must read it. It names things and never counts on positions, so that it
//! still holds after the apiserver has filled in defaults, or someone has edited the object.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::options::Options;
use super::refusal::Result;
use super::secrets::Secrets;
use crate::tools::manifest::Object;

pub(super) const ANNOTATION: &str = "failopen/record";
/// A new field needs a version that no release has written, since an older reader would pass over it and undo too little.
const VERSION: u64 = 3;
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pull_secrets: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sysctl: bool,
    /// The amounts in the pod's own `resources` that were raised, in that order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub raised: Vec<Raised>,
    /// In a standalone Deployment, what `--workload` said is behind the Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    /// The labels that the pods give themselves, as `--workload` said.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub runtime_labels: BTreeMap<String, String>,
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
    /// Pointers to lists and maps that were null.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nulls: Vec<String>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed: Option<(String, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved: Option<Moved>,
    /// What the webhook's `lifecycle` was before it got our `preStop`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pre_stop: Option<Slot>,
    /// The pod's annotations whose list of ports got `listen`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mesh_lists: Vec<String>,
    /// The value of `SERVICE`, for a later run that is not given the Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    #[serde(flatten)]
    pub paths: Paths,
    #[serde(flatten)]
    pub secrets: Secrets,
    /// The ports above are not to be kept, because the option that chose them is being taken back.
    #[serde(skip)]
    pub needs_new_ports: bool,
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignore_paths: Vec<String>,
    /// The paths whose hooks are all mutating and Ignore, and so can be marked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mutating_paths: Vec<String>,
    /// The paths that get a timeout margin.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub margin_paths: Vec<String>,
    /// The paths of validating hooks, on which only Leases get a margin under `--policy Repair`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub validating_paths: Vec<String>,
    /// `--service` named the Service, so its validating hooks count too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_named: bool,
}

/// The webhook listens on another port, so that failopen can have its own.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Moved {
    pub to: u16,
    /// The flag or the variable that states the port.
    pub setting: String,
    /// If the setting is ours, what its list was before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub added: Option<Slot>,
    /// The webhook's `hostPort`, which went to failopen with the port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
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

#[derive(Serialize)]
struct Stored<'r> {
    version: u64,
    #[serde(flatten)]
    record: &'r Record,
}

impl Record {
    pub fn read(object: Object<'_>) -> Result<Option<Self>> {
        let parse = |annotation: &Value| {
            let text = annotation.as_str().unwrap_or_default();
            let record: Value = serde_json::from_str(text).map_err(|_| "is not JSON")?;
            match record.get("version").and_then(Value::as_u64) {
                Some(1..=VERSION) => Self::migrate(&record).map_err(|error| format!("is damaged: {error}")),
                Some(version) => Err(format!("has format {version}, which needs a newer failopen")),
                None => Err("has no version".to_owned()),
            }
        };
        let record = object.annotation(ANNOTATION).map(parse).transpose();
        record.map_err(|problem| format!("{object}: the annotation {ANNOTATION} {problem}").into())
    }

    /// Before version 3, the Secrets were among the options, and so the same for every sidecar.
    fn migrate(stored: &Value) -> serde_json::Result<Self> {
        let mut record = Self::deserialize(stored)?;
        let shared = Option::<Secrets>::deserialize(stored.get("options").unwrap_or(&Value::Null))?;
        if let Some(shared) = shared.filter(|secrets| !secrets.is_empty()) {
            record.sidecars.iter_mut().for_each(|sidecar| sidecar.secrets = shared.clone());
        }
        Ok(record)
    }

    pub fn to_text(&self) -> String {
        json!(Stored { version: VERSION, record: self }).to_string()
    }

    pub fn is_deployment(&self) -> bool {
        self.generated_for.is_some() && self.options.is_some()
    }
}

impl Sidecar {
    /// Where the webhook listens.
    pub fn upstream_port(&self) -> u16 {
        self.moved.as_ref().map_or(self.port, |moved| moved.to)
    }
}

/// The name of the Service or the workload that `inject` made this object for.
pub(crate) fn generated_for(object: Object<'_>) -> Option<String> {
    Some(Record::read(object).ok()??.generated_for?.rsplit('/').next()?.to_owned())
}

pub(super) fn is_injected(object: Object<'_>) -> bool {
    object.annotation(ANNOTATION).is_some()
}

/// How a generated object names its Service.
pub(super) fn identity(service: Object<'_>) -> String {
    format!("{}/{}", service.namespace(), service.name())
}
