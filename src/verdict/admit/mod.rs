//! Whether the apiserver's own admission plugins would refuse a pod, for no other reason than the patch.

mod pod;
mod security;

use crate::verdict::case::Case;
use crate::verdict::fault::{LateStage, Located};
use crate::verdict::json::{Json, ScanError};
use crate::verdict::mirror::{self, forbid_in_environment, forbid_name, is_mirror};
use crate::verdict::rule::{Check, Extent, Rule, Violation, all_containers, rule};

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
        check.run(pod::RESOURCE_RULES, pod);
    }
    if !old.exists() && !case.may_be_reinvoked {
        check.run(pod::CLASS_RULES, pod);
        if is_from_node(case) {
            check.run(RULES, pod);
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

// The pods that the plugin NodeRestriction lets a kubelet create.

const RULES: &[Rule] = &[
    rule("node-mirror-only", "a node may create only mirror pods", |check, pod| {
        check.require(is_mirror(pod), pod.get("metadata"), "annotations");
    }),
    rule("node-reference", "a node's mirror pod may not refer to a ConfigMap or a claim", reference),
    rule("node-owner", "a node's mirror pod must have that Node as its only owner", |check, pod| {
        let mut owners = pod.at(&["metadata", "ownerReferences"]).items();
        let is_node = owners.next().is_some_and(|owner| owner.get("kind").is("Node"));
        check.require(is_node && owners.next().is_none(), pod.get("metadata"), "ownerReferences");
    }),
];

fn is_from_node(case: &Case<'_>) -> bool {
    let user = case.review.field("userInfo");
    user.get("username").text().starts_with("system:node:")
        && user.get("groups").items().any(|it| it.is("system:nodes"))
}

fn reference<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let spec = pod.get("spec");
    forbid_in_environment(check, spec, "configMapKeyRef", "configMapRef");
    for volume in spec.get("volumes").items() {
        forbid_name(check, volume.get("configMap"), "name");
        check.forbid(volume, "persistentVolumeClaim");
        volume.at(&["projected", "sources"]).items().for_each(|it| forbid_name(check, it.get("configMap"), "name"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_has_a_case() {
        let cases = include_str!("../../../tests/suite/cluster/admit.rs");
        let rules = security::RULES.iter().map(|(.., rule)| rule).chain(pod::RESOURCE_RULES).chain(pod::CLASS_RULES);
        let missing: Vec<_> =
            rules.map(|rule| rule.name).filter(|name| !cases.contains(&format!("\"{name}\""))).collect();
        assert!(missing.is_empty(), "no case for {missing:?}");
        let cases = include_str!("../../../tests/cases/mirror.txt");
        assert!(RULES.iter().all(|rule| cases.contains(&format!("\n[{}] ", rule.name))));
    }
}
