//! What a failopen container would do, going by its settings.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::config::table::PREFIX;
use crate::config::{ServiceName, Settings};
use crate::manifest::{Container, Hook, Resource};
use crate::policy::deadline::Deadline;
use crate::policy::{Judge, Policy};

pub(super) struct Sidecar {
    judge: Arc<Judge>,
    deadline: Deadline,
    follows_hooks: bool,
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

impl Sidecar {
    /// `None` if its settings are not all in the manifest, or are unusable.
    pub fn read(container: Container<'_>, namespace: &str) -> Option<Self> {
        let lookup = |name: &str| Some(expand(container.failopen_setting(name.strip_prefix(PREFIX)?)?, namespace));
        let Settings { judging, deadline, .. } =
            Settings::parse(&lookup).ok().filter(|_| !container.has_outside_settings())?;
        Some(Self { judge: judging.judge.into(), deadline, follows_hooks: judging.service.is_some() })
    }

    /// The policy for such a request, and how long a hung call lasts.
    pub fn treats(&self, hook: &Hook, request: &Sample<'_>) -> (Policy, Duration) {
        let Sample { resource: Resource { group, name }, operation, namespace, labels } = request;
        let (resource, subresource) = name.split_once('/').unwrap_or((name, ""));
        let object = json!({"metadata": {"labels": labels}});
        let review = json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
            "uid": "audit",
            "resource": {"group": group, "version": "v1", "resource": resource},
            "subResource": subresource,
            "operation": operation,
            "namespace": namespace,
            "object": object,
        }});
        let text = review.to_string();
        let choice = self.judge.classify(&hook.path, text.as_bytes()).map_or(self.judge.fallback(), |it| it.choice);
        let policy = if choice.policy == Policy::Inherit && self.follows_hooks && hook.ignores {
            Policy::Ignore
        } else {
            choice.policy
        };
        let timeout = Duration::from_secs(hook.timeout_seconds);
        (policy, self.deadline.with_margin(choice.margin()).wait(timeout, policy).min(timeout))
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
        Self { resource: Resource { group: "", name: "" }, operation: "", namespace: "", labels: None };
}
