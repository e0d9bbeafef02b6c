//! Takes one patch through the stages.

use bumpalo::Bump;

use super::case::{Case, Checks};
use super::decode::{self, Identity};
use super::fault::{Fault, Located, Stop};
use super::json::{self, Json, Scan, Step};
use super::reason::Reason;
use super::removal::{self, Keep, Removed};
use super::types::Table;
use super::{admit, apply, validate};

/// What a patch is held to, beyond what is known of its kind.
#[derive(Clone, Copy)]
pub(super) struct Demands<'a> {
    pub keep: &'a Keep,
    /// Only for a pod, and only under `admit`.
    pub facts: Option<&'a admit::Facts>,
}

/// A good patch comes back with what it removes.
pub(super) fn run(case: &Case<'_>, demands: Demands<'_>, patch: &str) -> Result<Vec<Removed>, Stop> {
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
    let fault = match first_fault(case, demands, after)? {
        Some(located) => {
            let field = (!located.field.is_empty()).then_some(Step::Key(located.field.into()));
            let pointer = json::pointer(after.steps_to(located.value).into_iter().chain(field));
            located.fault.by(apply::blame(patch, located.value, &pointer)).at(&pointer)
        }
        None => match removal::find(case, demands.keep, after) {
            Ok(removed) => return Ok(removed),
            Err(fault) => {
                fault.clone().by(apply::blame(patch, Json::ABSENT, fault.pointer.as_deref().unwrap_or_default()))
            }
        },
    };
    // Go decodes each value of a repeated key, and then merges them, which the rules do not follow.
    if fault.rule != decode::FIELD_TYPE && patch.repeats_a_key() { Ok(Vec::new()) } else { Err(fault.into()) }
}

fn first_fault<'j>(case: &'j Case<'j>, demands: Demands<'_>, after: Json<'j>) -> Result<Option<Located<'j>>, Stop> {
    if case.checks == Checks::Apply {
        return Ok(None);
    }
    match check_types(case, after) {
        Err(located) => Ok(Some(located)),
        Ok(Identity::Same) if case.checks >= Checks::Validate => match (validate::check(case, after)?, demands.facts) {
            (None, Some(facts)) => Ok(admit::check(case, facts, after)?),
            (located, _) => Ok(located),
        },
        Ok(_) => Ok(None),
    }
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
