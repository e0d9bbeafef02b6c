//! What a failopen container would do, going by its settings.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::policy::deadline::Deadline;
use crate::policy::{Choice, Judge, Policy};
use crate::sidecar::config::table::PREFIX;
use crate::sidecar::config::{Judging, ServiceName, Settings};
use crate::tools::manifest::{Container, Hook, Resource};
use crate::verdict::facts::Facts;
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::{ClusterView, HookPolicies, HooksOnPath};

/// The failopen in front of one hook.
pub(super) struct Sidecar<'m> {
    judge: Judge,
    deadline: Deadline,
    path: &'m str,
}

/// All that a cluster would tell it that bears on its policy.
impl ClusterView for HooksOnPath {
    fn schema(&self, _: &Gvk<'_>) -> Option<Arc<Published>> {
        None
    }

    fn facts(&self, _: &str) -> Option<Facts> {
        None
    }

    fn hooks(&self, _: &str) -> HooksOnPath {
        *self
    }
}

/// The Service that a container's `UPSTREAM` or `UPSTREAM_SERVER_NAME` names.
pub(super) fn named_service(container: Container<'_>, setting: &str, namespace: &str) -> Option<ServiceName> {
    let text = expand(container.failopen_setting(setting)?, namespace);
    ServiceName::called_by(&json!({"url": if text.contains("://") { text } else { format!("https://{text}") }})).0
}

/// As the kubelet does, for the one variable that `inject` refers to.
fn expand(value: &str, namespace: &str) -> String {
    value.replace("$(POD_NAMESPACE)", namespace).replace("$$", "$")
}

impl<'m> Sidecar<'m> {
    /// `None` if its settings are not all in the manifest, or are unusable. `all` are the hooks that it could watch.
    pub fn read(container: Container<'_>, hook: &'m Hook, all: &[Hook]) -> Option<Self> {
        let namespace = &hook.service.as_ref()?.namespace;
        let lookup = |name: &str| Some(expand(container.failopen_setting(name.strip_prefix(PREFIX)?)?, namespace));
        let Settings { judging: Judging { mut judge, service, .. }, deadline, .. } =
            Settings::parse(&lookup).ok().filter(|_| !container.has_outside_settings())?;
        judge.cluster = service.map(|ours| {
            let is_ours = |other: &&Hook| other.service.as_ref().is_some_and(|it| ours.covers(it));
            let on_path = all.iter().filter(|other| other.path == hook.path).filter(is_ours);
            let policies =
                |&Hook { is_mutating, ignores, is_reinvoked, .. }| HookPolicies { is_mutating, ignores, is_reinvoked };
            Arc::new(HooksOnPath::of(on_path.map(policies))) as _
        });
        Some(Self { judge, deadline, path: &hook.path })
    }

    /// How it would treat such a request.
    pub fn choose(&self, request: &Sample<'_>) -> Choice {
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
        self.judge.classify(self.path, review.to_string().as_bytes()).map_or(self.judge.fallback(), |it| it.choice)
    }

    /// How long a hung call for such a request lasts.
    pub fn wait(&self, request: &Sample<'_>, timeout: Duration) -> Duration {
        self.choose(request).wait(self.deadline, timeout).min(timeout)
    }

    pub fn policies(&self) -> Vec<Policy> {
        self.judge.policies_on(self.path)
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
