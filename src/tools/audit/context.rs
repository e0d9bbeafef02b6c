//! What the checks of all hooks share.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::pods::Pods;
use crate::tools::calls::CallCounts;
use crate::tools::manifest::{Id, Object, Topology};
use crate::tools::shell::{kubectl, to_shell};

/// What a cluster shows and a file cannot: that something is absent, how calls have gone, and what could not be read.
pub(crate) struct Live {
    /// The namespaces whose Services were all read, each with its EndpointSlices if those were too.
    pub namespaces: BTreeMap<String, Option<Vec<Value>>>,
    pub counts: Option<CallCounts>,
    /// Whether the policies of every network plugin that we know could be listed.
    pub has_foreign_policies: bool,
    /// A line for each thing that could not be read.
    pub unread: Vec<String>,
    /// What makes a command reach the same cluster.
    pub flags: Vec<String>,
}

pub(super) struct Context<'m> {
    pub topology: &'m Topology<'m>,
    /// By their target's namespace, kind and name.
    pub autoscalers: HashMap<[&'m str; 3], Object<'m>>,
    /// How many hooks there are of each name and kind.
    pub names: HashMap<(&'m str, &'static str), usize>,
    /// For each workload.
    pub pods: HashMap<Id, Pods>,
    pub live: Option<&'m Live>,
    /// In seconds since the epoch.
    pub now: i64,
}

impl<'m> Context<'m> {
    /// `namespace` is that of the workload's Service. In a rendered chart, either object may name none.
    pub fn autoscaler_of(&self, workload: Id, namespace: &str) -> Option<Object<'m>> {
        let object = self.topology.object(workload);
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
