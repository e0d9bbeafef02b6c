//! Whether the apiserver's own admission plugins would refuse a pod, for no other reason than the patch.

mod classes;
mod node_restriction;
mod pod;
mod resources;
mod security;

use super::case::Case;
use super::fault::{LateStage, Located};
use super::json::{Json, ScanError};
use super::mirror;
use super::rule::{Check, Extent, Violation, all_containers};

const HINT: &str = "Have the webhook give what it adds the security context and resources that the namespace needs.";

/// A pod that is refused without the patch too has nothing to gain from losing it.
pub(super) fn check<'a>(case: &'a Case<'a>, after: Json<'a>) -> Result<Option<Located<'a>>, ScanError> {
    let (before, old) = (case.review.field("object"), case.review.scan_old_object()?);
    let is_judged = match &*case.review.field("subResource").text() {
        "" => true,
        // The apiserver discards the rest of such a patch, which the rules would not.
        "ephemeralcontainers" => changes_only_ephemeral_containers(before, after),
        _ => false,
    };
    let found = refusal(case, after, Json(&old)).filter(|_| is_judged && refusal(case, before, Json(&old)).is_none());
    Ok(found.map(|violation| {
        let located = violation.located();
        let hint = if mirror::is_mirror(before) { mirror::HINT } else { HINT };
        Located { fault: located.fault.hint(hint).in_stage(LateStage::Admit).into(), ..located }
    }))
}

fn refusal<'a>(case: &'a Case<'a>, pod: Json<'a>, old: Json<'_>) -> Option<Violation<'a>> {
    let mut check = Check::new(case, Json::ABSENT, Extent::Everything);
    // Pod Security looks at an update only if it changes what runs.
    if !old.exists() || all_containers(pod.get("spec")).map(image).ne(all_containers(old.get("spec")).map(image)) {
        security::check(&mut check, pod);
    }
    if !old.exists() {
        check.run(resources::RULES, pod);
    }
    if !old.exists() && !case.may_be_reinvoked {
        check.run(classes::RULES, pod);
        if node_restriction::is_from_node(case) {
            check.run(node_restriction::RULES, pod);
        }
    }
    check.finish().into_iter().next()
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
        let cases = include_str!("../../../tests/cases/mirror.txt");
        assert!(node_restriction::RULES.iter().all(|rule| cases.contains(&format!("\n[{}] ", rule.name))));
    }
}
