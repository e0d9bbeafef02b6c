//! A pod's own `resources`, which bound those of its containers. Kubernetes has them on by default from 1.34.

use super::resources;
use crate::verdict::amount::Amount;
use crate::verdict::json::Json;
use crate::verdict::rule::{Check, Rule, rule};

const HINT: &str = "Where a pod has resources of its own, raise them too, or give what the webhook adds none.";
/// Huge pages count too, but each release has changed how they are defaulted.
const RESOURCES: [&str; 2] = ["cpu", "memory"];

pub(super) const RULES: &[Rule] = &[
    rule("pod-request-exceeded", "the containers together may not request more than the pod's own resources", requests)
        .hint(HINT),
    rule("pod-limit-exceeded", "a container's limit may not exceed the pod's own", limits).hint(HINT),
];

pub(super) fn check<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    if spec.has("resources") && is_enabled(check) {
        check.run_anyway(RULES, spec);
        check.run(resources::OF_POD, spec.get("resources"));
    }
}

/// 1.32 and 1.33 send the field to a webhook, and by default drop it afterwards. So does a later version with the
/// feature gate off, which shows in a Pod whose requests have not been filled in from its limits.
fn is_enabled(check: &Check<'_>) -> bool {
    let requested = check.case.pod_in(check.case.review.field("object")).at(&["spec", "resources"]);
    let lacks_default = |name: &&str| requested.get("limits").has(name) && !requested.get("requests").has(name);
    requested.exists() && check.case.is_from_1_34() && !(check.kind() == "Pod" && RESOURCES.iter().any(lacks_default))
}

fn exceeds(amount: Option<Amount>, bound: Option<Amount>) -> bool {
    matches!((amount, bound), (Some(Amount::Millis(amount)), Some(Amount::Millis(bound))) if amount > bound)
}

/// In a Pod, and not in a template, a limit stands in for a request that is absent.
fn requests<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let fields: &[&str] = if check.kind() == "Pod" { &["requests", "limits"] } else { &["requests"] };
    for name in RESOURCES {
        let request = |owner| fields.iter().find_map(|field| Amount::stated(owner, field, name));
        let total = Amount::total(spec, |container| request(container).unwrap_or(Amount::Absent));
        let bound = fields.iter().map(|field| spec.at(&["resources", field])).find(|amounts| amounts.has(name));
        check.require(!exceeds(Some(total), request(spec)), bound.unwrap_or_default(), name);
    }
}

fn limits<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for name in RESOURCES {
        let bound = Amount::stated(spec, "limits", name);
        for container in spec.get("containers").items() {
            let is_within = !exceeds(Amount::stated(container, "limits", name), bound);
            check.require(is_within, container.at(&["resources", "limits"]), name);
        }
    }
}
