//! A pod against what the cluster says that bears on it: classes, LimitRanges and quotas.

use std::borrow::Cow;

use crate::verdict::cluster_view::{Amounts, Bounds, DEMANDS, Facts, Known, LimitRange, PriorityClass, Scope};
use crate::verdict::json::Json;
use crate::verdict::quantity::{Amount, Quantity};
use crate::verdict::rule::{Check, Rule, rule};

pub(super) struct Pod<'a> {
    pub spec: Json<'a>,
    pub facts: &'a Facts,
    /// The mutating plugins may not run after this patch, so they may neither fill in a default nor refuse the pod.
    pub may_be_reinvoked: bool,
}

impl<'a> Pod<'a> {
    pub fn of(check: &Check<'a>, object: Json<'a>) -> Self {
        let (facts, may_be_reinvoked) = (check.case.facts, check.case.may_be_reinvoked);
        Self { spec: object.get("spec"), facts, may_be_reinvoked }
    }

    /// The containers that have resources, which ephemeral ones do not.
    pub fn containers(&self) -> impl Iterator<Item = Json<'a>> + use<'a> {
        self.spec.get("containers").items().chain(self.spec.get("initContainers").items())
    }
}

// Priority and runtime classes.

pub(super) const CLASS_RULES: &[Rule] = &[
    rule("priority-class", "a priority class must exist, and the pod may state no other priority or policy", priority),
    rule("runtime-class", "a runtime class must exist, and the pod may state no other overhead or nodes", runtime),
];

/// The outer `None` means that the classes are not known.
fn find<'f, T>(classes: &'f Known<T>, name: &str) -> Option<Option<&'f T>> {
    Some(classes.as_ref()?.iter().find(|(known, _)| **known == *name).map(|(_, class)| &**class))
}

/// A pod that names none gets the lowest of the default classes.
fn priority_class_name(pod: &Pod<'_>) -> Option<String> {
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

// LimitRanges, and a quota's demand for requests and limits.

pub(super) const RESOURCE_RULES: &[Rule] = &[
    rule("limit-range-default", "with the namespace's default resources, a request and its limit do not fit", defaults),
    rule(
        "limit-range-container",
        "a container's resources must be within the namespace's LimitRange",
        container_bounds,
    ),
    rule("limit-range-pod", "the pod's resources in all must be within the namespace's LimitRange", pod_bounds),
    rule("quota-demand", "the namespace's quota needs every container to state its requests or limits", quota),
];

/// A container's amounts of one resource, once the apiserver and the LimitRanger plugin have filled in their defaults.
#[derive(Clone, Copy)]
struct Usage {
    request: Amount,
    limit: Amount,
}

fn ranges<'f>(pod: &Pod<'f>) -> impl Iterator<Item = &'f LimitRange> + use<'f> {
    pod.facts.limit_ranges.iter().flatten().map(|(_, range)| &**range)
}

fn usage(pod: &Pod<'_>, container: Json<'_>, resource: &str) -> Usage {
    let stated = |field| Amount::stated(container, field, resource);
    let default = |of: fn(&LimitRange) -> &Amounts| {
        let defaults = ranges(pod).filter_map(|range| of(range).get(resource)).map(Amount::Millis);
        let defaults = defaults.map(|default| if pod.may_be_reinvoked { Amount::Unknown } else { default });
        defaults.reduce(|one, other| if one == other { one } else { Amount::Unknown }).unwrap_or(Amount::Absent)
    };
    Usage {
        request: stated("requests").or(stated("limits")).unwrap_or_else(|| default(|range| &range.default_requests)),
        limit: stated("limits").unwrap_or_else(|| default(|range| &range.default_limits)),
    }
}

impl Usage {
    fn is_absent(self) -> bool {
        (self.request, self.limit) == (Amount::Absent, Amount::Absent)
    }
}

fn stated_names(container: Json<'_>) -> impl Iterator<Item = Cow<'_, str>> {
    // A container has a handful, and each costs a search.
    let members = ["requests", "limits"]
        .into_iter()
        .flat_map(move |field| container.at(&["resources", field]).members().take(32));
    members.map(|(name, _)| name.text())
}

/// Compares requests with limits, which the `validate` stage leaves alone wherever a default might mend them.
fn defaults<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let pod = &Pod::of(check, object);
    if pod.facts.limit_ranges.is_none() {
        return;
    }
    let breaks = |container: Json<'a>, name: &str| {
        let is_huge_pages = name.starts_with("hugepages-");
        let must_be_equal = is_huge_pages || (name.contains('/') && !name.contains("kubernetes.io/"));
        let Usage { request, limit } = usage(pod, container, name);
        match (request, limit) {
            _ if is_huge_pages && ["cpu", "memory"].iter().all(|other| usage(pod, container, other).is_absent()) => {
                true
            }
            (Amount::Millis(request), Amount::Millis(limit)) => request > limit || (must_be_equal && request != limit),
            (_, limit) => must_be_equal && limit == Amount::Absent,
        }
    };
    for container in pod.containers() {
        check.require(!stated_names(container).any(|name| breaks(container, &name)), container, "resources");
    }
}

fn exceeds(bounds: &Bounds, usage: impl Fn(&str) -> Usage) -> bool {
    use Amount::{Absent, Millis};
    let is = |amount, test: &dyn Fn(i128) -> bool| matches!(amount, Millis(millis) if test(millis));
    let is_under = |(name, min)| {
        let Usage { request, limit } = usage(name);
        request == Absent || [request, limit].into_iter().any(|amount| is(amount, &|millis| millis < min))
    };
    let is_over = |(name, max)| {
        let Usage { request, limit } = usage(name);
        limit == Absent || [request, limit].into_iter().any(|amount| is(amount, &|millis| millis > max))
    };
    let is_too_wide = |(name, ratio): (&str, i128)| match usage(name) {
        Usage { request: Absent | Millis(0), .. } | Usage { limit: Absent | Millis(0), .. } => true,
        Usage { request: Millis(request), limit: Millis(limit) } => limit * 1000 > ratio.saturating_mul(request),
        _ => false,
    };
    bounds.min.iter().any(is_under) || bounds.max.iter().any(is_over) || bounds.max_ratio.iter().any(is_too_wide)
}

fn container_bounds<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let pod = &Pod::of(check, object);
    for container in pod.containers() {
        let breaks = ranges(pod).any(|range| exceeds(&range.container, |name| usage(pod, container, name)));
        check.require(!breaks, container, "resources");
    }
}

/// Pod-level resources have defaults of their own, which are still changing.
fn pod_bounds<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let pod = &Pod::of(check, object);
    let in_all = |name: &str| Usage {
        request: Amount::total(pod.spec, |container| usage(pod, container, name).request),
        limit: Amount::total(pod.spec, |container| usage(pod, container, name).limit),
    };
    let breaks = ranges(pod).any(|range| exceeds(&range.pod, in_all));
    check.require(pod.spec.has("resources") || !breaks, pod.spec, "containers");
}

fn quota<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let pod = &Pod::of(check, object);
    if pod.facts.limit_ranges.is_none() || pod.spec.has("resources") {
        return;
    }
    let quotas = pod
        .facts
        .quotas
        .iter()
        .flatten()
        .filter(|(_, quota)| quota.scopes.iter().all(|scope| is_in(pod, scope) == Some(true)));
    let demands = quotas.flat_map(|(_, quota)| DEMANDS.into_iter().zip(quota.demands)).filter(|(_, is_made)| *is_made);
    for ((_, field, resource), _) in demands {
        for container in pod.containers() {
            let Usage { request, limit } = usage(pod, container, resource);
            check.require(Amount::Absent != if field == "limits" { limit } else { request }, container, "resources");
        }
    }
}

/// `None` if we cannot tell.
fn is_in(pod: &Pod<'_>, scope: &Scope) -> Option<bool> {
    let is_best_effort = || {
        let usages = pod.containers().flat_map(|container| ["cpu", "memory"].map(|name| usage(pod, container, name)));
        let mut amounts = usages.flat_map(|Usage { request, limit }| [request, limit]);
        amounts.try_fold(true, |all, it| {
            (it != Amount::Unknown).then_some(all && matches!(it, Amount::Absent | Amount::Millis(0)))
        })
    };
    match scope.name.as_str() {
        "Terminating" => Some(pod.spec.has("activeDeadlineSeconds")),
        "NotTerminating" => Some(!pod.spec.has("activeDeadlineSeconds")),
        "BestEffort" => is_best_effort(),
        "NotBestEffort" => is_best_effort().map(|is| !is),
        "PriorityClass" => {
            let name = priority_class_name(pod)?;
            let is_listed = !name.is_empty() && scope.values.contains(&name);
            let holds = [
                ("Exists", !name.is_empty()),
                ("DoesNotExist", name.is_empty()),
                ("In", is_listed),
                ("NotIn", !is_listed),
            ];
            holds.into_iter().find(|(operator, _)| *operator == scope.operator).map(|(_, holds)| holds)
        }
        _ => None,
    }
}
