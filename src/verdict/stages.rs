//! Takes one patch through the stages.

use bumpalo::Bump;

use super::case::{Case, Checks};
use super::decode::{self, Identity};
use super::fault::{Fault, Located, Stop};
use super::json::{self, Json, Scan, Step};
use super::reason::Reason;
use super::types::Table;
use super::{apply, validate};

pub(super) fn run(case: &Case<'_>, patch: &str) -> Result<(), Stop> {
    let patch = apply::read(patch)?;
    let (patch, before) = (Json(&patch), case.review.field("object"));
    if patch.is_empty() {
        return Ok(());
    }
    if !before.exists() {
        let fault = Fault::new(Reason::PatchApply, "no-object", "this request has no object to patch");
        return Err(fault.hint("Send no patch when request.object is null, as it is on DELETE.").into());
    }
    let arena = Bump::new();
    let document = apply::apply(before, patch, &arena)?;
    if case.checks == Checks::Apply {
        return Ok(());
    }
    let after = document.tokens()?;
    let after = Json(&after);
    let located = match check_types(case, after) {
        Err(located) => located,
        Ok(Identity::Same) if case.checks == Checks::Validate => match validate::check(case, after)? {
            Some(located) => located,
            None => return Ok(()),
        },
        Ok(_) => return Ok(()),
    };
    // Go decodes each value of a repeated key, and then merges them, which the rules do not follow.
    if located.fault.rule != decode::FIELD_TYPE && patch.repeats_a_key() {
        return Ok(());
    }
    let field = (!located.field.is_empty()).then_some(Step::Key(located.field.into()));
    let pointer = json::pointer(after.steps_to(located.value).into_iter().chain(field));
    Err(located.fault.by(apply::blame(patch, located.value, &pointer)).at(&pointer).into())
}

fn check_types<'j>(case: &Case<'_>, after: Json<'j>) -> Result<Identity, Located<'j>> {
    let identity = decode::identity(&case.gvk, after, case.is_built_in)?;
    match case.ty {
        _ if identity == Identity::Unsure => {}
        Some(ty) => decode::check(case.table, ty, after)?,
        None if case.is_built_in => {
            decode::check(Table::embedded(), Table::embedded().object_meta(), after.get("metadata"))?;
        }
        None => decode::check_untyped(after)?,
    }
    Ok(identity)
}

pub(super) fn mend(case: &Case<'_>, patch: &str) -> Option<String> {
    let patch = Scan::STRICT.read(patch).ok()?;
    let object = Some(case.review.field("object")).filter(|object| object.exists())?;
    apply::mend(object, Json(&patch), &Bump::new(), &|keys| case.form_at(keys))
}
