//! Whether the apiserver would call a hook for a request, as far as manifests can tell.

use super::hook::Hook;
use super::object::Kind;
use super::set::Manifests;
use crate::verdict::hook_rules::{NAME_LABEL, Resource};

/// Stands for a namespace that has no labels, and that no selector names.
pub(crate) const ORDINARY_NAMESPACE: &str = "*";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Match {
    No,
    /// The input does not show it. The text says what it depends on.
    Unknown(String),
    Yes,
}

/// A label's value, or `Some(None)` if it is known to be absent.
type Label<'v> = Option<Option<&'v str>>;

pub(crate) struct Request<'r> {
    pub resource: Resource<'r>,
    pub operation: &'r str,
    /// `None` for a resource that is not namespaced.
    pub namespace: Option<&'r str>,
    pub label: &'r dyn Fn(&str) -> Label<'r>,
}

impl Manifests {
    pub fn matches(&self, hook: Hook<'_>, request: &Request<'_>) -> Match {
        if !hook.has_rule_for(request.resource, request.operation, request.namespace.is_some()) {
            return Match::No;
        }
        let answer = |holds: Option<bool>, depends_on: String| match holds {
            Some(true) => Match::Yes,
            Some(_) => Match::No,
            None => Match::Unknown(depends_on),
        };
        let by_namespace = request.namespace.map_or(Match::Yes, |name| {
            let label = |key: &str| match (key, name) {
                (NAME_LABEL, _) => Some(Some(name)),
                (_, ORDINARY_NAMESPACE) => Some(None),
                _ => Some(self.object(*self.named("", Kind::Namespace, name).last()?).label(key)),
            };
            answer(
                hook.namespace_selector().decide(label),
                format!("the labels of the namespace {name}, which is not in the input"),
            )
        });
        let by_object =
            answer(hook.object_selector().decide(request.label), "labels that the objects get at run time".to_owned());
        let by_conditions = answer((!hook.has_conditions()).then_some(true), "its matchConditions".to_owned());
        by_namespace.min(by_object).min(by_conditions)
    }
}
