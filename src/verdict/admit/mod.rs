//! Whether the apiserver's own admission plugins would refuse a pod, for no other reason than the patch.

mod classes;
mod facts;
mod resources;
mod rule;
mod security;

use super::case::Case;
use super::fault::{Fault, LateStage, Located};
use super::json::{Json, ScanError};
use super::reason::Reason;
pub(crate) use facts::{Facts, Known, Level, LimitRange, PriorityClass, Quota, RuntimeClass, Security};
use rule::{Pod, Rule, Site};

const HINT: &str = "Have the webhook give what it adds the security context and resources that the namespace needs.";

/// A pod that is refused without the patch too has nothing to gain from losing it.
pub(super) fn check<'a>(case: &Case<'_>, facts: &Facts, after: Json<'a>) -> Result<Option<Located<'a>>, ScanError> {
    let (before, old) = (case.review.field("object"), case.review.scan_old_object()?);
    let is_judged = match &*case.review.field("subResource").text() {
        "" => true,
        // The apiserver discards the rest of such a patch, which the rules would not.
        "ephemeralcontainers" => changes_only_ephemeral_containers(before, after),
        _ => false,
    };
    let found = refusal(facts, after, Json(&old)).filter(|_| is_judged && refusal(facts, before, Json(&old)).is_none());
    Ok(found.map(|(rule, (value, field))| Located {
        fault: Fault::new(Reason::PatchInvalid, rule.name, rule.problem).hint(HINT).in_stage(LateStage::Admit).into(),
        value,
        field,
    }))
}

fn refusal<'a>(facts: &Facts, object: Json<'a>, old: Json<'_>) -> Option<(&'static Rule, Site<'a>)> {
    let pod = Pod { metadata: object.get("metadata"), spec: object.get("spec"), facts };
    let on_create = resources::RULES.iter().chain(classes::RULES).filter(|_| !old.exists());
    // Pod Security looks at an update only if it changes what runs.
    let stored = Pod { metadata: Json::ABSENT, spec: old.get("spec"), facts };
    let runs_the_same = old.exists() && pod.all_containers().map(image).eq(stored.all_containers().map(image));
    security::enforced(&pod)
        .filter(|_| !runs_the_same)
        .chain(on_create)
        .find_map(|rule| Some((rule, (rule.find)(&pod)?)))
}

fn image(container: Json<'_>) -> String {
    container.get("image").text().into()
}

fn changes_only_ephemeral_containers(before: Json<'_>, after: Json<'_>) -> bool {
    let (spec, annotations) = (after.get("spec"), after.at(&["metadata", "annotations"]));
    spec.members().all(|(key, value)| !value.touched() || key.is("ephemeralContainers"))
        && spec.members().count() == before.get("spec").members().count()
        && !annotations.touched()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_has_a_case() {
        let cases = include_str!("../../../tests/suite/cluster/admit.rs");
        let rules = security::RULES.iter().map(|(.., rule)| rule).chain(resources::RULES).chain(classes::RULES);
        let missing: Vec<_> =
            rules.map(|rule| rule.name).filter(|name| !cases.contains(&format!("\"{name}\""))).collect();
        assert!(missing.is_empty(), "no case for {missing:?}");
    }
}
