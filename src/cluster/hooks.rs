//! `SERVICE`: the `failurePolicy` and `reinvocationPolicy` of each hook that calls our Service, as it is now.

use std::sync::Arc;

use serde_json::Value;

use super::connect::Connector;
use super::watched::Watched;
use crate::config::ServiceName;
use crate::telemetry::Metrics;
use crate::verdict::HooksOnPath;

const GROUP: &str = "admissionregistration.k8s.io";

/// Of each configuration, mutating or validating, the hooks that are ours.
pub(super) struct Hooks([Arc<Watched<Vec<Hook>>>; 2]);

struct Hook {
    /// The path that it calls, with no slash at either end.
    path: String,
    ignores: bool,
    is_reinvoked: bool,
}

impl Hooks {
    pub fn start(connector: &Arc<Connector>, metrics: &Arc<Metrics>, service: &ServiceName) -> Self {
        Self(["mutatingwebhookconfigurations", "validatingwebhookconfigurations"].map(|plural| {
            let service = service.clone();
            Watched::start(connector, metrics, (GROUP, plural), move |configuration| {
                let webhooks = configuration.data.get("webhooks")?.as_array()?.iter();
                Some(webhooks.filter_map(|webhook| Hook::read(webhook, &service)).collect())
                    .filter(|ours: &Vec<_>| !ours.is_empty())
            })
        }))
    }

    /// Nothing is known while either list is not.
    pub fn on_path(&self, path: &str) -> HooksOnPath {
        let [Some(mutating), Some(validating)] = self.0.each_ref().map(|watched| watched.within("")) else {
            return HooksOnPath::default();
        };
        let hooks = mutating.iter().chain(&validating).flat_map(|(_, hooks)| hooks.iter());
        let on_path = hooks.filter(|hook| hook.path == path.trim_matches('/'));
        HooksOnPath::of(on_path.map(|hook| (hook.ignores, hook.is_reinvoked)))
    }
}

impl Hook {
    fn read(webhook: &Value, ours: &ServiceName) -> Option<Self> {
        let (called, path) = ServiceName::called_by(webhook.get("clientConfig")?);
        called.filter(|called| ours.covers(called))?;
        Some(Self {
            path: path.to_owned(),
            ignores: webhook.get("failurePolicy").is_some_and(|policy| policy == "Ignore"),
            is_reinvoked: webhook.get("reinvocationPolicy").is_some_and(|policy| policy == "IfNeeded"),
        })
    }
}
