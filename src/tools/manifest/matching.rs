//! Whether the apiserver would call a hook for a request, as far as manifests can tell.

use super::hook::Hook;
use super::object::{Kind, Object};
use super::set::Manifests;
use crate::verdict::Selector;
use crate::verdict::hook_rules::{NAME_LABEL, Resource};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Match {
    No,
    Unknown(Dependency),
    Yes,
}

/// What a match depends on, and the input does not show.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Dependency {
    Conditions,
    ObjectLabels,
    NamespaceLabels,
}

/// A label's value, or `Some(None)` if it is known to be absent.
pub(crate) type Label<'v> = Option<Option<&'v str>>;

#[derive(Clone, Copy)]
pub(crate) struct Namespace<'n> {
    pub name: &'n str,
    /// `None` if it is not in the input, so that its labels are not known.
    pub object: Option<Object<'n>>,
}

pub(crate) struct Request<'r> {
    pub resource: Resource<'r>,
    pub operation: &'r str,
    /// `None` for a resource that is not namespaced.
    pub namespace: Option<Namespace<'r>>,
    pub label: &'r dyn Fn(&str) -> Label<'r>,
}

/// A hook with its selectors parsed, to be tried on many requests.
pub(crate) struct Matcher<'m> {
    pub hook: Hook<'m>,
    pub namespaces: Selector,
    pub objects: Selector,
    has_conditions: bool,
}

impl<'m> Matcher<'m> {
    pub fn new(hook: Hook<'m>) -> Self {
        let (namespaces, objects) = (hook.namespace_selector(), hook.object_selector());
        Self { hook, namespaces, objects, has_conditions: hook.has_conditions() }
    }

    pub fn matches(&self, &Request { resource, operation, namespace, label }: &Request<'_>) -> Match {
        let has_rule = self.hook.has_rule_for(resource, operation, namespace.is_some());
        if has_rule { self.selects(namespace, label) } else { Match::No }
    }

    /// The same, for a request that its rules are known to name.
    pub fn selects<'l>(&self, namespace: Option<Namespace<'_>>, label: impl Fn(&str) -> Label<'l>) -> Match {
        let answer = |holds: Option<bool>, dependency| match holds {
            Some(true) => Match::Yes,
            Some(false) => Match::No,
            None => Match::Unknown(dependency),
        };
        let by_namespace = namespace.map_or(Some(true), |it| self.namespaces.decide(|key| it.label(key)));
        answer(by_namespace, Dependency::NamespaceLabels)
            .min(answer(self.objects.decide(label), Dependency::ObjectLabels))
            .min(answer((!self.has_conditions).then_some(true), Dependency::Conditions))
    }
}

impl<'n> Namespace<'n> {
    /// Stands for a namespace that has no labels, and that no selector names.
    pub const ORDINARY: Self = Self::unlabelled("*");

    pub const fn unlabelled(name: &'n str) -> Self {
        Self { name, object: Some(Object(&serde_json::Value::Null)) }
    }

    fn label(self, key: &str) -> Label<'n> {
        if key == NAME_LABEL { Some(Some(self.name)) } else { Some(self.object?.label(key)) }
    }
}

impl Manifests {
    pub fn namespace<'n>(&'n self, name: &'n str) -> Namespace<'n> {
        Namespace { name, object: self.named("", Kind::Namespace, name).last().map(|&id| self.object(id)) }
    }
}

impl Dependency {
    /// The words that complete "depends on".
    pub fn describe(self, namespace: &str) -> String {
        match self {
            Self::Conditions => "its matchConditions".to_owned(),
            Self::ObjectLabels => "labels that the objects get at run time".to_owned(),
            Self::NamespaceLabels => format!("the labels of the namespace {namespace}, which is not in the input"),
        }
    }
}
