//! Tells a violation that the patch brought in from those that were there before it.

use std::collections::HashMap;

use super::incomplete::Requested;
use super::kinds::violations;
use crate::verdict::case::Case;
use crate::verdict::json::{Json, Step};
use crate::verdict::rule::{Extent, MAX_VIOLATIONS, Violation};

/// What makes two violations the same one: the rule, the keys that lead to it, and whether a later webhook can mend it.
/// A patch shifts list indices.
type ViolationKey = (&'static str, Vec<String>, bool);

/// The first violation that the patch brought in, and whether a later webhook can mend all that it did.
pub(super) fn first_new<'a>(case: &'a Case<'a>, after: Json<'a>, old: Json<'a>) -> Option<(Violation<'a>, bool)> {
    let before = case.review.field("object");
    let stored = if old.exists() { violations(case, old, old, Extent::Everything) } else { Vec::new() };
    let given = violations(case, before, old, Extent::Everything);
    // With this many, some have gone uncounted.
    if stored.len().max(given.len()) >= MAX_VIOLATIONS {
        return None;
    }
    let requested = Requested::of(case);
    let can_be_completed =
        |violation: &Violation<'a>| requested.as_ref().is_some_and(|it| it.can_be_completed(violation));
    let key = |object, violation: &Violation<'a>| -> ViolationKey {
        (violation.rule.name, keys_to(object, violation), can_be_completed(violation))
    };
    // What the request already had is not the patch's doing.
    let mut excused: HashMap<ViolationKey, usize> = HashMap::new();
    given.iter().for_each(|violation| *excused.entry(key(before, violation)).or_default() += 1);

    let mut found = violations(case, after, old, Extent::Everything);
    // For an object that was stored under looser rules, the apiserver turns off a rule that it breaks.
    found.retain(|violation| stored.iter().all(|old| old.rule.name != violation.rule.name));
    // What no later webhook can mend comes first. Then, those that the patch left alone are the likeliest to have been
    // there before.
    found.sort_by_key(|violation| (can_be_completed(violation), violation.value.touched()));
    let first = found.into_iter().find(|violation| match excused.get_mut(&key(after, violation)) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    })?;
    let is_incomplete = can_be_completed(&first);
    Some((first, is_incomplete))
}

fn keys_to(object: Json<'_>, violation: &Violation<'_>) -> Vec<String> {
    let keys = object.steps_to(violation.value).into_iter().filter_map(|step| match step {
        Step::Key(key) => Some(key.into_owned()),
        Step::Index(_) => None,
    });
    let field = (!violation.field.is_empty()).then(|| violation.field.to_owned());
    keys.chain(field).collect()
}
