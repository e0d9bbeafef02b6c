//! Priority and runtime classes.

use super::facts::{Known, PriorityClass};
use super::rule::{Pod, Rule, Site, rule};
use crate::verdict::json::Json;
use crate::verdict::quantity::Quantity;

pub(super) const RULES: &[Rule] = &[
    rule("priority-class", "a priority class must exist, and the pod may state no other priority or policy", priority),
    rule("runtime-class", "a runtime class must exist, and the pod may state no other overhead or nodes", runtime),
];

/// The outer `None` means that the classes are not known.
fn find<'f, T>(classes: &'f Known<T>, name: &str) -> Option<Option<&'f T>> {
    Some(classes.as_ref()?.iter().find(|(known, _)| **known == *name).map(|(_, class)| &**class))
}

/// A pod that names none gets the lowest of the default classes.
pub(super) fn priority_class_name(pod: &Pod<'_, '_>) -> Option<String> {
    let named = pod.spec.get("priorityClassName");
    if !named.is_empty() {
        return Some(named.text().into());
    }
    let defaults = pod.facts.priority_classes.as_ref()?.iter().filter(|(_, class)| class.is_default);
    Some(defaults.min_by_key(|(_, class)| class.value).map(|(name, _)| name.to_string()).unwrap_or_default())
}

fn priority<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let none =
        PriorityClass { value: 0, is_default: false, preemption_policy: Some("PreemptLowerPriority".to_owned()) };
    let name = priority_class_name(pod)?;
    let Some(class) = find(&pod.facts.priority_classes, &name)?.or(name.is_empty().then_some(&none)) else {
        return Some((pod.spec, "priorityClassName"));
    };
    if pod.spec.get("priority").int().is_some_and(|priority| priority != class.value) {
        return Some((pod.spec, "priority"));
    }
    let policy = pod.spec.get("preemptionPolicy");
    (policy.exists() && !policy.is(class.preemption_policy.as_ref()?)).then_some((pod.spec, "preemptionPolicy"))
}

fn runtime<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let (name, overhead) = (pod.spec.get("runtimeClassName"), pod.spec.get("overhead"));
    let class = find(&pod.facts.runtime_classes, &name.text())?;
    let Some(class) = class else {
        return if name.exists() {
            Some((pod.spec, "runtimeClassName"))
        } else {
            (!overhead.is_empty()).then_some((pod.spec, "overhead"))
        };
    };
    let is_the_classes = |(name, amount): (Json<'_>, Json<'_>)| {
        Quantity::from_json(amount)
            .and_then(Quantity::millis)
            .is_none_or(|millis| class.overhead.get(&name.text()) == Some(millis))
    };
    if !overhead.is_empty()
        && (overhead.members().count() != class.overhead.0.len() || !overhead.members().all(is_the_classes))
    {
        return Some((pod.spec, "overhead"));
    }
    let own = |key: &str| pod.spec.get("nodeSelector").get(key);
    class
        .node_selector
        .iter()
        .find(|(key, value)| own(key).exists() && !own(key).is(value))
        .map(|(key, _)| (own(key), ""))
}
