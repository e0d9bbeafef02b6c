//! Tells a violation that the patch brought in from those that were there before it.

use std::collections::HashMap;

use super::check::{Extent, Finding, MAX_FINDINGS};
use super::kinds::findings;
use crate::verdict::case::Case;
use crate::verdict::json::{Json, Step};

/// What makes two findings the same one: the rule, and the keys that lead to it. A patch shifts list indices.
type Identity = (&'static str, Vec<String>);

pub(super) fn first_new<'a>(case: &'a Case<'a>, after: Json<'a>, old: Json<'a>) -> Option<Finding<'a>> {
    let before = case.review.field("object");
    let stored = if old.exists() { findings(case, old, old, Extent::Everything) } else { Vec::new() };
    let given = findings(case, before, old, Extent::Everything);
    // With this many, some have gone uncounted.
    if stored.len().max(given.len()) >= MAX_FINDINGS {
        return None;
    }
    // What the request already had is not the patch's doing.
    let mut excused: HashMap<Identity, usize> = HashMap::new();
    given.iter().for_each(|finding| *excused.entry(identity(before, finding)).or_default() += 1);

    let mut found = findings(case, after, old, Extent::Everything);
    found.retain(|finding| !is_waived(case, &stored, finding, after));
    // Excuses go first to what the patch left alone.
    found.sort_by_key(|finding| finding.value.touched());
    found.into_iter().find(|finding| match excused.get_mut(&identity(after, finding)) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    })
}

/// For an object that was stored under looser rules, the apiserver turns off a rule that it breaks, wherever that
/// applies. For a StatefulSet, it then does not look at the pod spec at all.
fn is_waived(case: &Case<'_>, stored: &[Finding<'_>], finding: &Finding<'_>, after: Json<'_>) -> bool {
    let is_in_pod_spec = || identity(after, finding).1.iter().take(3).eq(["spec", "template", "spec"]);
    stored.iter().any(|old| old.rule.name == finding.rule.name)
        || (!stored.is_empty() && case.gvk.kind == "StatefulSet" && is_in_pod_spec())
}

fn identity(object: Json<'_>, finding: &Finding<'_>) -> Identity {
    let keys = object.steps_to(finding.value).into_iter().filter_map(|step| match step {
        Step::Key(key) => Some(key.into_owned()),
        Step::Index(_) => None,
    });
    let field = (!finding.field.is_empty()).then(|| finding.field.to_owned());
    (finding.rule.name, keys.chain(field).collect())
}
