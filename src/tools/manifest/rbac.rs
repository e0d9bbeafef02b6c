//! What the roles and bindings of the input let a workload's service account do.

use serde_json::Value;

use super::Resource;
use super::object::{Kind, Object};
use super::set::{Id, Key, Manifests};
use super::value::{at, list, text, texts};
use crate::verdict::Selector;

/// Every cluster has these roles, so no manifest holds them. Each may write all that is built into a namespace.
const BUILT_IN_WRITERS: [&str; 3] = ["cluster-admin", "admin", "edit"];

impl Manifests {
    /// The name of a role that lets the workload's pods create a resource in their own namespace.
    pub fn role_that_creates(&self, workload: Id, resource: Resource<'_>) -> Option<&str> {
        let allows = |rule: &Value| {
            let has = |field, wanted: &str| texts(rule, field).any(|item| item == "*" || item == wanted);
            // A rule that lists names allows no create, since the name is not known when it is authorized.
            has("/verbs", "create")
                && has("/apiGroups", resource.group)
                && has("/resources", resource.name)
                && list(rule, "/resourceNames").len() == 0
        };
        let grants = |binding: &Object<'_>| {
            let is_built_in = text(binding.0, "/roleRef/kind") == "ClusterRole"
                && BUILT_IN_WRITERS.contains(&text(binding.0, "/roleRef/name"));
            is_built_in || self.rules_of(*binding).any(allows)
        };
        self.bindings_of(workload).find(grants).map(|binding| text(binding.0, "/roleRef/name"))
    }

    /// The Secrets that the workload's roles list by name.
    pub fn secrets_granted_by_name(&self, workload: Id) -> impl Iterator<Item = &str> {
        let rules = self.bindings_of(workload).flat_map(|binding| self.rules_of(binding));
        let of_secrets = rules.filter(|rule| texts(rule, "/resources").any(|name| name == "secrets"));
        of_secrets.flat_map(|rule| texts(rule, "/resourceNames"))
    }

    fn bindings_of(&self, workload: Id) -> impl Iterator<Item = Object<'_>> {
        let (namespace, account) = (self.object(workload).namespace(), self.workload(workload).pod().service_account());
        let bound = [account, ""].map(|name| self.find(namespace, &Key::Subject(name.to_owned()))).concat();
        bound
            .into_iter()
            .map(|id| self.object(id))
            .filter(move |binding| binding.kind() == Some(Kind::ClusterRoleBinding) || binding.may_be_in(namespace))
    }

    /// The rules of a binding's role, and of the roles that it aggregates.
    fn rules_of<'m>(&'m self, binding: Object<'_>) -> impl Iterator<Item = &'m Value> + use<'m> {
        let name = text(binding.0, "/roleRef/name");
        let mut roles = match text(binding.0, "/roleRef/kind") {
            "Role" => self.named(binding.namespace(), Kind::Role, name),
            _ => self.named("", Kind::ClusterRole, name),
        };
        let rules = roles.iter().map(|&role| at(self.object(role).0, "/aggregationRule"));
        let selectors: Vec<_> = rules
            .flat_map(|rule| list(rule, "/clusterRoleSelectors"))
            .map(|selector| Selector::from_value(selector, Selector::read))
            .collect();
        let is_aggregated = |&role: &Id| selectors.iter().any(|it| it.matches(|key| self.object(role).label(key)));
        if !selectors.is_empty() {
            roles.extend(self.within("", Kind::ClusterRole).into_iter().filter(is_aggregated));
        }
        roles.into_iter().flat_map(|role| list(self.object(role).0, "/rules"))
    }
}
