//! What the checks of all hooks share.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::admission_policy::PolicyCover;
use crate::tools::manifest::{Hook, Id, Kind, Manifests, Namespaces, Object};
use crate::tools::shell::{kubectl, to_shell};

/// What a cluster shows and a file cannot: that something is absent, and what could not be read.
pub(crate) struct Live {
    /// The namespaces whose Services were all read, each with its EndpointSlices if those were too.
    pub namespaces: BTreeMap<String, Option<Vec<Value>>>,
    /// A line for each thing that could not be read.
    pub unread: Vec<String>,
    /// What makes a command reach the same cluster.
    pub flags: Vec<String>,
}

/// By their target's namespace, kind and name.
type Autoscalers<'m> = HashMap<[&'m str; 3], Object<'m>>;

pub(super) struct Context<'m> {
    pub manifests: &'m Manifests,
    /// Every admission hook.
    pub hooks: &'m [Hook],
    pub namespaces: Namespaces<'m>,
    pub autoscalers: Autoscalers<'m>,
    /// For each workload that has an admission policy of ours.
    pub policy_covers: HashMap<Id, PolicyCover>,
    pub live: Option<&'m Live>,
    /// In seconds since the epoch.
    pub now: i64,
}

pub(super) fn autoscalers(manifests: &Manifests) -> Autoscalers<'_> {
    let all = manifests.within("", Kind::Autoscaler).into_iter().map(|id| manifests.object(id));
    all.map(|scaler| (scaler.scale_target(), scaler)).collect()
}

impl<'m> Context<'m> {
    /// `namespace` is that of the workload's Service. In a rendered chart, either object may name none.
    pub fn autoscaler_of(&self, workload: Id, namespace: &str) -> Option<Object<'m>> {
        let object = self.manifests.object(workload);
        let within = |namespace| self.autoscalers.get(&[namespace, object.kind_name(), object.name()]).copied();
        within(namespace).or_else(|| within(""))
    }

    pub fn kubectl(&self, namespace: &str, arguments: &[&str]) -> String {
        self.on_cluster(kubectl(namespace, arguments))
    }

    /// A command as one line, for the cluster that was read.
    pub fn on_cluster(&self, mut words: Vec<String>) -> String {
        words.extend(self.live.into_iter().flat_map(|live| live.flags.clone()));
        to_shell(&words)
    }
}
