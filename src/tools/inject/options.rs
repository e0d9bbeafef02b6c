//! What the operator asks for.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::refusal::Change;
use super::secrets::GivenSecret;
use crate::sidecar::config::table::{self, PREFIX};
use crate::sidecar::config::{ServiceName, Settings, values};
use crate::verdict::quantity::Quantity;

#[derive(Default)]
pub(crate) struct Request {
    pub image: String,
    pub services: Vec<ServiceName>,
    /// The workload to inject, for a Service whose selector matches no template.
    pub workload: Option<String>,
    pub options: Options,
    pub secrets: Vec<GivenSecret>,
    /// The flags that were given in their `--no-` form.
    pub taken_back: Vec<&'static str>,
    pub standalone: bool,
    pub switch_service: bool,
    pub form: Form,
    /// The minor version of Kubernetes, if it is known.
    pub kube_minor: Option<u32>,
    /// The input is what a cluster holds, and no file.
    pub is_live: bool,
}

/// What the plan is written as.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Form {
    /// The manifests, in the form that they came in
    #[default]
    Yaml,
    /// A Kustomize component with the changes
    Kustomize,
    /// MutatingAdmissionPolicies, which add the sidecar to pods as they are created
    AdmissionPolicy,
}

impl Request {
    /// The names of the workload and of the Secrets that the flags give.
    pub fn names(&self) -> Vec<&str> {
        let secrets = self.secrets.iter().flat_map(|given| given.secrets.names());
        secrets.chain(self.workload_name()).collect()
    }

    /// As in `kubectl`, a kind may come before the name in `--workload`.
    pub(super) fn workload_name(&self) -> Option<&str> {
        self.workload.as_deref()?.rsplit('/').next()
    }

    /// What messages call the input.
    pub(super) fn source(&self) -> &'static str {
        if self.is_live { "the cluster" } else { "the input" }
    }

    pub(super) fn takes_back(&self, flag: &str) -> bool {
        self.taken_back.contains(&flag)
    }
}

/// The options that are kept in the record, so that a later run need not repeat them.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Options {
    /// Settings by name, less the prefix. An empty value takes back what an earlier run set.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The argument that states the webhook's port, or empty if it is to be found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_port: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub native: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cluster: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mark: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub capture: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules_config_map: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pull_secrets: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<Amounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Amounts>,
}

impl Options {
    /// Takes `NAME=VALUE`, with or without the prefix.
    pub fn set(&mut self, assignment: &str) -> Result<(), String> {
        let (name, value) =
            assignment.split_once('=').ok_or_else(|| format!("--set {assignment:?} is not NAME=VALUE"))?;
        let name = name.trim().to_uppercase();
        let name = name.strip_prefix(PREFIX).unwrap_or(&name);
        match name {
            _ if !table::is_known(name) => {
                Err(format!("--set {name:?} is not a setting; the nearest is {}", table::nearest(name)))
            }
            "LISTEN_ADDR" => Err("--set LISTEN_ADDR would leave the Service behind: use --port".to_owned()),
            _ if self.settings.insert(name.to_owned(), value.to_owned()).is_some_and(|other| other != value) => {
                Err(format!("{PREFIX}{name} is given twice"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Whether `--policy` is spelt so, in any case.
    pub(super) fn has_policy(&self, name: &str) -> bool {
        self.setting("POLICY").is_some_and(|policy| policy.eq_ignore_ascii_case(name))
    }

    /// Parses the settings as the server will, over `base`.
    pub(super) fn parse(&self, base: &[(&str, String)]) -> Result<Settings, Vec<String>> {
        Settings::parse(&|name| {
            let name = name.strip_prefix(PREFIX)?;
            let given = self.settings.get(name).filter(|value| !value.trim().is_empty());
            given.or(base.iter().find(|(key, _)| *key == name).map(|(_, value)| value)).cloned()
        })
    }

    /// Finds mistakes before any manifest is read.
    pub fn check(&self) -> Result<(), Vec<String>> {
        let mut base = vec![("UPSTREAM", "https://127.0.0.1:1"), ("LISTEN_ADDR", ":0"), ("KUBECONFIG", "-")];
        if self.setting("TLS_DIR").or(self.setting("TLS_CA_DIR")).is_none() {
            base.extend([("TLS_CERT", "-"), ("TLS_KEY", "-")]);
        }
        self.parse(&base.into_iter().map(|(name, value)| (name, value.to_owned())).collect::<Vec<_>>()).map(drop)
    }

    /// A mark is safe only while the hook is Ignore, which takes the cluster to tell.
    pub(super) fn follows_hooks(&self) -> bool {
        self.cluster || self.mark
    }

    /// Whether failopen gets a token and a role.
    pub(super) fn uses_cluster(&self) -> bool {
        self.follows_hooks() || self.has_events()
    }

    fn has_events(&self) -> bool {
        self.setting("EVENTS").is_some_and(|value| values::boolean(value) == Ok(true))
    }

    /// Whether the operator has said where the certificate's files are.
    pub(super) fn names_tls_files(&self) -> bool {
        ["TLS_DIR", "TLS_CA_DIR", "TLS_CERT", "TLS_KEY"].iter().any(|name| self.setting(name).is_some())
    }

    /// Takes back `--port` or `--keep-port`, whichever there is.
    pub(super) fn undo_choice_of_port(&self) -> Option<Change> {
        self.port.map(|_| "port").or(self.keep_port.as_ref().map(|_| "keep-port")).map(Change::remove)
    }

    /// Takes back the flags that only a sidecar can have.
    pub(super) fn undo_sidecar_flags(&self) -> impl Iterator<Item = Change> {
        let flags = [("native", self.native), ("keep-port", self.keep_port.is_some())];
        flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| Change::remove(name))
    }

    /// A new choice of port replaces both `--port` and `--keep-port`.
    pub(super) fn over(&self, earlier: Option<&Self>) -> Self {
        let earlier = earlier.unwrap_or(self);
        let mut settings = earlier.settings.clone();
        settings.extend(self.settings.clone());
        settings.retain(|_, value| !value.trim().is_empty());
        let ports = if self.port.is_some() || self.keep_port.is_some() { self } else { earlier };
        Self {
            settings,
            port: ports.port,
            keep_port: ports.keep_port.clone(),
            native: self.native || earlier.native,
            cluster: self.cluster || earlier.cluster,
            mark: self.mark || earlier.mark,
            capture: self.capture || earlier.capture,
            rules_config_map: self.rules_config_map.clone().or(earlier.rules_config_map.clone()),
            pull_secrets: if self.pull_secrets.is_empty() { earlier } else { self }.pull_secrets.clone(),
            requests: self.requests.clone().or(earlier.requests.clone()),
            limits: self.limits.clone().or(earlier.limits.clone()),
        }
    }

    /// The options as they would be typed. Of the settings, only the policy shows its value.
    pub(super) fn flags(&self) -> Vec<String> {
        let setting = |(name, value): (&String, &String)| match name.as_str() {
            "POLICY" => format!("--policy {value}"),
            "EVENTS" if self.has_events() => "--events".to_owned(),
            _ => format!("--set {name}"),
        };
        let others = [
            self.port.map(|port| format!("--port {port}")),
            self.keep_port.as_ref().map(|_| "--keep-port".to_owned()),
            self.native.then(|| "--native".to_owned()),
            self.cluster.then(|| "--cluster".to_owned()),
            self.mark.then(|| "--mark".to_owned()),
            self.capture.then(|| "--capture".to_owned()),
            self.rules_config_map.as_ref().map(|name| format!("--rules-configmap {name}")),
            self.pull_secrets.first().map(|_| "--image-pull-secret".to_owned()),
            self.requests.as_ref().map(|_| "--requests".to_owned()),
            self.limits.as_ref().map(|_| "--limits".to_owned()),
        ];
        self.settings.iter().map(setting).chain(others.into_iter().flatten()).collect()
    }
}

/// `cpu=100m,memory=256Mi`, as `kubectl set resources` takes it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Amounts(pub(super) BTreeMap<String, String>);

impl FromStr for Amounts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = |pair: &str| {
            let (name, value) = pair.split_once('=').map(|(name, value)| (name.trim().to_lowercase(), value.trim()))?;
            let is_valid =
                matches!(&*name, "cpu" | "memory" | "ephemeral-storage") && Quantity::parse(value)?.nanos()? >= 0;
            is_valid.then(|| (name, value.to_owned()))
        };
        let amounts = text.split(',').map(amount).collect::<Option<_>>();
        amounts.map(Self).ok_or("give amounts of cpu, memory or ephemeral-storage, such as cpu=100m,memory=256Mi")
    }
}
