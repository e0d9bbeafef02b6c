//! Takes one patch through the stages.

use bumpalo::Bump;

use super::case::{Case, Checks};
use super::decode::{self, KindMatch};
use super::fault::{Fault, Located, Stop};
use super::json::{Json, Scan, Step};
use super::reason::Reason;
use super::removal::{self, Keep, Removed};
use super::types::Table;
use super::{admit, apply, pointer, validate};

/// A good patch comes back with what it removes.
pub(super) fn run(case: &Case<'_>, keep: &Keep, patch: &str) -> Result<Vec<Removed>, Stop> {
    let patch = apply::read(patch)?;
    let (patch, before) = (Json(&patch), case.review.field("object"));
    if patch.is_empty() {
        return Ok(Vec::new());
    }
    if !before.exists() {
        let fault = Fault::new(Reason::PatchApply, "no-object", "this request has no object to patch");
        return Err(fault.hint("Send no patch when request.object is null, as it is on DELETE.").into());
    }
    let arena = Bump::new();
    let document = apply::apply(before, patch, &arena)?;
    let after = document.tokens()?;
    let after = Json(&after);
    let fault = match first_fault(case, after)? {
        Some(located) => {
            let field = (!located.field.is_empty()).then_some(Step::Key(located.field.into()));
            let pointer = pointer::of(after.steps_to(located.value).into_iter().chain(field));
            located.fault.by(apply::blame(patch, located.value, &pointer)).at(&pointer)
        }
        None => match removal::find(case, keep, after) {
            Ok(removed) => return Ok(removed),
            Err(fault) => {
                fault.clone().by(apply::blame(patch, Json::ABSENT, fault.pointer.as_deref().unwrap_or_default()))
            }
        },
    };
    // Go decodes each value of a repeated key, and then merges them, which the rules do not follow.
    if fault.rule != decode::FIELD_TYPE && patch.repeats_a_key() { Ok(Vec::new()) } else { Err(fault.into()) }
}

fn first_fault<'j>(case: &'j Case<'j>, after: Json<'j>) -> Result<Option<Located<'j>>, Stop> {
    if case.checks == Checks::Apply {
        return Ok(None);
    }
    match check_types(case, after) {
        Err(located) => Ok(Some(located)),
        Ok(KindMatch::Same) if case.checks >= Checks::Validate => match validate::check(case, after)? {
            None if case.runs_admit_stage() => Ok(admit::check(case, after)?),
            located => Ok(located),
        },
        Ok(_) => Ok(None),
    }
}

fn check_types<'j>(case: &Case<'_>, after: Json<'j>) -> Result<KindMatch, Located<'j>> {
    let kind_match = decode::kind_match(&case.gvk, after, case.is_built_in)?;
    match case.ty {
        _ if kind_match == KindMatch::Unsure => {}
        Some(ty) => decode::check(case.table, ty, after)?,
        None if case.is_built_in => {
            decode::check(Table::embedded(), Table::embedded().object_meta(), after.get("metadata"))?;
        }
        None => decode::check_untyped(after)?,
    }
    Ok(kind_match)
}

pub(super) fn mend(case: &Case<'_>, patch: &str) -> Option<String> {
    let patch = Scan::STRICT.read(patch).ok()?;
    let object = Some(case.review.field("object")).filter(|object| object.exists())?;
    apply::mend(object, Json(&patch), &Bump::new(), &|keys| case.form_at(keys))
}
