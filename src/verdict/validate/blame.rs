//! Tells a violation that the patch brought in from those that were there before it.

use std::collections::HashMap;

use super::check::{Extent, Finding, MAX_FINDINGS};
use super::kinds::findings;
use crate::verdict::case::Case;
use crate::verdict::json::{Json, Step};

/// What makes two findings the same one: the rule, and the keys that lead to it. A patch shifts list indices.
type Identity = (&'static str, Vec<String>);

pub(super) fn first_new<'a>(case: &'a Case<'a>, after: Json<'a>, old: Json<'a>) -> Option<Finding<'a>> {
    let mut excused = excused(case, old)?;
    let mut found = findings(case, after, old, Extent::Everything);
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

/// What the request already had is not the patch's doing, and what is already stored is often let through.
/// `None` if there is too much of either to count.
fn excused<'a>(case: &'a Case<'a>, old: Json<'a>) -> Option<HashMap<Identity, usize>> {
    let mut excused = HashMap::new();
    for object in [case.review.field("object"), old].into_iter().filter(|object| object.exists()) {
        let found = findings(case, object, old, Extent::Everything);
        if found.len() >= MAX_FINDINGS {
            return None;
        }
        let mut counts: HashMap<_, usize> = HashMap::new();
        for finding in &found {
            *counts.entry(identity(object, finding)).or_default() += 1;
        }
        for (identity, count) in counts {
            let most = excused.entry(identity).or_insert(0);
            *most = count.max(*most);
        }
    }
    Some(excused)
}

fn identity(object: Json<'_>, finding: &Finding<'_>) -> Identity {
    let keys = object.steps_to(finding.value).into_iter().filter_map(|step| match step {
        Step::Key(key) => Some(key.into_owned()),
        Step::Index(_) => None,
    });
    let field = (!finding.field.is_empty()).then(|| finding.field.to_owned());
    (finding.rule.name, keys.chain(field).collect())
}
