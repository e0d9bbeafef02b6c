//! Priority and runtime classes.

use super::pod::Pod;
use crate::verdict::facts::{Known, PriorityClass};
use crate::verdict::json::Json;
use crate::verdict::quantity::Quantity;
use crate::verdict::rule::{Check, Rule, rule};

pub(super) const RULES: &[Rule] = &[
    rule("priority-class", "a priority class must exist, and the pod may state no other priority or policy", priority),
    rule("runtime-class", "a runtime class must exist, and the pod may state no other overhead or nodes", runtime),
];

/// The outer `None` means that the classes are not known.
fn find<'f, T>(classes: &'f Known<T>, name: &str) -> Option<Option<&'f T>> {
    Some(classes.as_ref()?.iter().find(|(known, _)| **known == *name).map(|(_, class)| &**class))
}

/// A pod that names none gets the lowest of the default classes.
pub(super) fn priority_class_name(pod: &Pod<'_>) -> Option<String> {
    let named = pod.spec.get("priorityClassName");
    if !named.is_empty() {
        return Some(named.text().into());
    }
    let defaults = pod
        .facts
        .priority_classes
        .as_ref()
        .filter(|_| !pod.may_be_reinvoked)?
        .iter()
        .filter(|(_, class)| class.is_default);
    Some(defaults.min_by_key(|(_, class)| class.value).map(|(name, _)| name.to_string()).unwrap_or_default())
}

fn priority<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let pod = Pod::of(check, object);
    let none =
        PriorityClass { value: 0, is_default: false, preemption_policy: Some("PreemptLowerPriority".to_owned()) };
    let Some(name) = priority_class_name(&pod) else { return };
    let Some(class) = find(&pod.facts.priority_classes, &name) else { return };
    let Some(class) = class.or(name.is_empty().then_some(&none)) else {
        return check.require(false, pod.spec, "priorityClassName");
    };
    check.within(pod.spec, "priority", class.value..=class.value);
    check.pointer_text(pod.spec, "preemptionPolicy", |it| class.preemption_policy.as_ref().is_none_or(|own| own == it));
}

fn runtime<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let Pod { spec, facts, .. } = Pod::of(check, object);
    let overhead = spec.get("overhead");
    let Some(class) = find(&facts.runtime_classes, &spec.get("runtimeClassName").text()) else { return };
    let Some(class) = class else {
        check.forbid(spec, "runtimeClassName");
        return check.require(overhead.is_empty(), spec, "overhead");
    };
    let matches_class = |(name, amount): (Json<'_>, Json<'_>)| {
        Quantity::from_json(amount)
            .and_then(Quantity::millis)
            .is_none_or(|millis| class.overhead.get(&name.text()) == Some(millis))
    };
    let is_same = overhead.members().count() == class.overhead.0.len() && overhead.members().all(matches_class);
    check.require(overhead.is_empty() || is_same, spec, "overhead");
    for (key, value) in &class.node_selector {
        let own = spec.get("nodeSelector").get(key);
        check.require(own.is(value), own, "");
    }
}
