//! The settings of a failopen container, and what it would do with a request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::policy::deadline::Deadline;
use crate::policy::{Choice, Judge, Policy};
use crate::sidecar::config::table::PREFIX;
use crate::sidecar::config::{Judging, Settings};
use crate::tools::manifest::{Container, Resource, Topology};
use crate::verdict::cluster_view::Facts;
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::{ClusterView, HookPolicies, HooksOnPath};

pub(super) struct Sidecar {
    judge: Judge,
    deadline: Deadline,
}

/// All that a cluster would tell it that bears on its policy: the hooks that call each path.
struct HooksByPath(HashMap<String, Vec<HookPolicies>>);

impl ClusterView for HooksByPath {
    fn schema(&self, _: &Gvk<'_>) -> Option<Arc<Published>> {
        None
    }

    fn facts(&self, _: &str) -> Option<Facts> {
        None
    }

    fn hooks(&self, path: &str) -> HooksOnPath {
        HooksOnPath::of(self.0.get(path).into_iter().flatten().copied())
    }
}

impl Sidecar {
    /// `None` if its settings are not all in the manifest, or are unusable.
    pub fn read(topology: &Topology<'_>, container: Container<'_>, namespace: &str) -> Option<Self> {
        let lookup = |name: &str| container.expanded_setting(name.strip_prefix(PREFIX)?, namespace);
        let Settings { judging: Judging { mut judge, service, .. }, deadline, .. } =
            Settings::parse(&lookup).ok().filter(|_| !container.has_outside_settings())?;
        judge.cluster = service.map(|ours| {
            let ports = topology.services_named(&ours).into_iter().flat_map(|service| topology.ports_of(service));
            let hooks =
                topology.hooks_on(&ports.filter(|it| ours.port.is_none_or(|port| port == it.port)).collect::<Vec<_>>());
            let mut by_path = HashMap::<_, Vec<_>>::new();
            for hook in hooks {
                let (is_mutating, ignores, is_reinvoked) = (hook.is_mutating(), hook.ignores(), hook.is_reinvoked());
                by_path.entry(hook.path()).or_default().push(HookPolicies { is_mutating, ignores, is_reinvoked });
            }
            Arc::new(HooksByPath(by_path)) as _
        });
        Some(Self { judge, deadline })
    }

    /// How it would treat such a request.
    pub fn choose(&self, path: &str, request: &Sample<'_>) -> Choice {
        let Sample { resource: Resource { group, version, name }, operation, namespace, labels } = request;
        let (resource, subresource) = name.split_once('/').unwrap_or((name, ""));
        let review = json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
            "uid": "audit",
            "resource": {"group": group, "version": version, "resource": resource},
            "subResource": subresource,
            "operation": operation,
            "namespace": namespace,
            "object": {"metadata": {"labels": labels}},
        }});
        self.judge.classify(path, review.to_string().as_bytes()).map_or(self.judge.fallback(), |it| it.choice)
    }

    /// How long a hung call for such a request lasts.
    pub fn wait(&self, path: &str, request: &Sample<'_>, timeout: Duration) -> Duration {
        self.choose(path, request).wait(self.deadline, timeout).min(timeout)
    }

    pub fn policies_on(&self, path: &str) -> Vec<Policy> {
        self.judge.policies_on(path)
    }

    /// Whether `POLICY` is Watch.
    pub fn watches_by_default(&self) -> bool {
        self.judge.fallback().policy == Policy::Fail
    }
}

/// As much of a request as the rules look at.
pub(super) struct Sample<'s> {
    pub resource: Resource<'s>,
    pub operation: &'s str,
    pub namespace: &'s str,
    pub labels: Option<&'s Map<String, Value>>,
}

impl Sample<'_> {
    /// A request that no rule names.
    pub const BLANK: Self =
        Self { resource: Resource { group: "", version: "", name: "" }, operation: "", namespace: "", labels: None };
}
