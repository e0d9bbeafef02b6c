//! Which requests the `rules` of a hook name. The hook is an entry of a webhook configuration.

use serde_json::Value;

use super::types::Table;

/// The label that the apiserver gives each namespace, with its name as the value.
pub(crate) const NAME_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Resource<'r> {
    pub group: &'r str,
    pub version: &'r str,
    /// As `pods` or `pods/status`.
    pub name: &'r str,
}

/// Unless the hook's `matchPolicy` is Exact, a rule for one served version also matches requests in the others.
pub(crate) fn has_rule_for(hook: &Value, resource: Resource<'_>, operation: &str, is_namespaced: bool) -> bool {
    let split = |name| str::split_once(name, '/').unwrap_or((name, ""));
    let (name, subresource) = resource.name.split_once('/').unwrap_or((resource.name, ""));
    let fits = |pattern: &str, value: &str| pattern == "*" || pattern == value;
    let is_exact = hook.get("matchPolicy").is_some_and(|policy| policy == "Exact");
    let converts_to = |version| !is_exact && is_served(resource.group, version);
    let other_scope = if is_namespaced { "Cluster" } else { "Namespaced" };
    items(hook, "rules").any(|rule| {
        let texts = |field| items(rule, field).filter_map(Value::as_str);
        texts("apiGroups").any(|group| fits(group, resource.group))
            && texts("apiVersions").any(|version| fits(version, resource.version) || converts_to(version))
            && texts("resources").map(split).any(|(first, second)| fits(first, name) && fits(second, subresource))
            && texts("operations").any(|pattern| fits(pattern, operation))
            && rule.get("scope").is_none_or(|scope| scope != other_scope)
    })
}

/// A custom group may serve any version. The alpha and beta versions of a built-in one are off, or have been removed.
pub(crate) fn is_served(group: &str, version: &str) -> bool {
    !Table::embedded().has_group(group) || version == "v1" || (group, version) == ("autoscaling", "v2")
}

fn items<'v>(map: &'v Value, field: &str) -> impl Iterator<Item = &'v Value> + use<'v> {
    map.get(field).and_then(Value::as_array).into_iter().flatten()
}
