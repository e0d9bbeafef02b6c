//! `SERVICE`: the hooks that call our Service, as they are now, and the mutating hooks that may run after them.

use std::sync::Arc;

use serde_json::{Value, json};

use super::connect::Connector;
use super::watched::Watched;
use crate::sidecar::config::ServiceName;
use crate::sidecar::telemetry::Metrics;
use crate::verdict::hook_rules::{NAME_LABEL, Resource, has_rule_for};
use crate::verdict::json::Json;
use crate::verdict::review::Review;
use crate::verdict::{HookPolicies, HooksOnPath, Selector};

const GROUP: &str = "admissionregistration.k8s.io";

/// The hooks of each configuration. The apiserver calls mutating ones in this order: by the configuration's name, and
/// then as they are listed.
pub(super) struct Hooks {
    mutating: Arc<Watched<Vec<Hook>>>,
    /// Only those that are ours.
    validating: Arc<Watched<Vec<Hook>>>,
}

struct Hook {
    /// The path that it calls, with no slash at either end, if it calls our Service.
    our_path: Option<String>,
    policies: HookPolicies,
    /// A hook with nothing but its `rules` and `matchPolicy`.
    rules: Value,
    namespaces: Selector,
    objects: Selector,
}

impl Hooks {
    pub fn start(connector: &Arc<Connector>, metrics: &Arc<Metrics>, service: &ServiceName) -> Self {
        let watch = |plural, is_mutating: bool| {
            let service = service.clone();
            Watched::start(connector, metrics, (GROUP, plural), move |configuration| {
                let webhooks = configuration.data.get("webhooks")?.as_array()?.iter();
                let hooks = webhooks.map(|webhook| Hook::read(webhook, is_mutating, &service));
                Some(hooks.filter(|hook| is_mutating || hook.our_path.is_some()).collect())
                    .filter(|hooks: &Vec<_>| !hooks.is_empty())
            })
        };
        Self {
            mutating: watch("mutatingwebhookconfigurations", true),
            validating: watch("validatingwebhookconfigurations", false),
        }
    }

    /// No hook is known while either list is not.
    pub fn on_path(&self, path: &str) -> HooksOnPath {
        let (mutating, validating) = (self.mutating.all(), self.validating.all());
        let lists = mutating.iter().zip(&validating).flat_map(|(mutating, validating)| [mutating, validating]);
        let hooks = lists.flat_map(|list| list.values()).flat_map(|hooks| hooks.iter());
        HooksOnPath::of(hooks.filter(|hook| hook.calls(path)).map(|hook| hook.policies))
    }

    /// A review does not say which hook sent it, so it is taken for the first that could have. Another then runs later if
    /// it comes after that one, or if it is reinvoked.
    pub fn is_last_to_mutate(&self, path: &str, review: &Review<'_>, patched: Json<'_>) -> bool {
        let (Ok(old), Some(configurations)) = (review.scan_old_object(), self.mutating.all()) else { return false };
        let (requested, old) = (review.field("object"), Json(&old));
        let hooks = || configurations.values().flat_map(|hooks| hooks.iter()).enumerate();
        let caller = hooks().find(|(_, hook)| hook.calls(path) && hook.may_match(review, requested, old));
        caller.is_some_and(|(ours, _)| {
            let mut later =
                hooks().filter(|(index, hook)| *index > ours || (*index < ours && hook.policies.is_reinvoked));
            !later.any(|(_, hook)| hook.may_match(review, patched, old))
        })
    }
}

impl Hook {
    fn read(webhook: &Value, is_mutating: bool, ours: &ServiceName) -> Self {
        let field = |name| webhook.get(name).unwrap_or(&Value::Null);
        let (called, path) = ServiceName::called_by(field("clientConfig"));
        let (ignores, is_reinvoked) = (field("failurePolicy") == "Ignore", field("reinvocationPolicy") == "IfNeeded");
        Self {
            our_path: called.filter(|called| ours.covers(called)).map(|_| path.to_owned()),
            policies: HookPolicies { is_mutating, ignores, is_reinvoked },
            rules: json!({"rules": field("rules"), "matchPolicy": field("matchPolicy")}),
            namespaces: Selector::from_value(field("namespaceSelector"), Selector::read),
            objects: Selector::from_value(field("objectSelector"), Selector::read),
        }
    }

    fn calls(&self, path: &str) -> bool {
        self.our_path.as_deref() == Some(path.trim_matches('/'))
    }

    /// For a namespaced `object`. Its `matchConditions`, and every label of the namespace but its name, may match.
    fn may_match(&self, review: &Review<'_>, object: Json<'_>, old: Json<'_>) -> bool {
        let ([group, version], name) =
            (["group", "version"].map(|field| review.field("resource").get(field).text()), review.resource());
        let (resource, namespace) =
            (Resource { group: &group, version: &version, name: &name }, review.field("namespace").text());
        let selects = |object: Json<'_>| object.exists() && self.objects.selects(object.at(&["metadata", "labels"]));
        has_rule_for(&self.rules, resource, &review.field("operation").text(), true)
            && self.namespaces.decide(|key| (key == NAME_LABEL).then_some(Some(&*namespace))) != Some(false)
            && (selects(object) || selects(old))
    }
}
