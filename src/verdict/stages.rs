//! Takes one patch through the stages.

use bumpalo::Bump;

use super::case::{Case, Checks};
use super::decode::{self, KindMatch};
use super::fault::{Fault, Located, Stop};
use super::hazard::Hazard;
use super::json::{Json, Scan, Step};
use super::reason::Reason;
use super::removal::{self, Keep, Removed};
use super::types::Table;
use super::validate::{self, Validity};
use super::{admit, apply, pointer};

/// What there is to say of a patch that the apiserver accepts.
#[derive(Debug, Default)]
pub(crate) struct Effects {
    pub removed: Vec<Removed>,
    pub hazards: Vec<Fault>,
}

/// The effects that make a patch a bad one: `KEEP` and `DROP_HAZARDS`.
#[derive(Clone, Default)]
pub(crate) struct Forbidden {
    pub keep: Keep,
    pub hazards: Vec<Hazard>,
}

pub(super) fn run(case: &Case<'_>, forbidden: &Forbidden, patch: &str) -> Result<Effects, Stop> {
    let patch = apply::read(patch)?;
    let (patch, before) = (Json(&patch), case.review.field("object"));
    if patch.is_empty() {
        return Ok(Effects::default());
    }
    if !before.exists() {
        let fault = Fault::new(Reason::PatchApply, "no-object", "this request has no object to patch");
        return Err(fault.hint("Send no patch when request.object is null, as it is on DELETE.").into());
    }
    let arena = Bump::new();
    let document = apply::apply(before, patch, &arena, || case.cluster?.minor_version())?;
    let after = document.tokens()?;
    let after = Json(&after);
    let result = match validity(case, after)? {
        Validity::Valid => effects(case, forbidden, patch, after),
        Validity::Invalid(located) => Err(blamed(patch, after, located).into()),
        Validity::Incomplete(located) => {
            let fault = blamed(patch, after, Hazard::Incomplete.tag(located));
            incomplete(case, forbidden, patch, after, fault)
        }
    };
    // Go decodes each value of a repeated key, and then merges them, which the rules do not follow.
    let rests_on_a_rule = match &result {
        Ok(effects) => !effects.hazards.is_empty(),
        Err(Stop::Fault(fault)) => fault.rule != decode::FIELD_TYPE,
        Err(Stop::Limit) => false,
    };
    if rests_on_a_rule && patch.repeats_a_key() { Ok(Effects::default()) } else { result }
}

/// A patch that only a later webhook can make valid is bad where there is none, or where the operator says so.
fn incomplete<'j>(
    case: &'j Case<'j>,
    forbidden: &Forbidden,
    patch: Json<'_>,
    after: Json<'j>,
    fault: Fault,
) -> Result<Effects, Stop> {
    if forbidden.hazards.contains(&Hazard::Incomplete)
        || case.cluster.is_some_and(|cluster| cluster.is_last_to_mutate(case.path, case.review, after))
    {
        return Err(fault.into());
    }
    let mut effects = effects(case, forbidden, patch, after)?;
    effects.hazards.insert(0, fault);
    Ok(effects)
}

fn effects<'j>(case: &'j Case<'j>, forbidden: &Forbidden, patch: Json<'_>, after: Json<'j>) -> Result<Effects, Stop> {
    let removed = removal::find(case, &forbidden.keep, after).map_err(|fault| {
        let operation = apply::blame(patch, Json::ABSENT, fault.pointer.as_deref().unwrap_or_default());
        fault.by(operation)
    })?;
    let mut hazards = Vec::new();
    for hazard in Hazard::possible_in(case) {
        match hazard.find(case, after)?.map(|located| blamed(patch, after, located)) {
            Some(fault) if forbidden.hazards.contains(hazard) => return Err(fault.into()),
            fault => hazards.extend(fault),
        }
    }
    Ok(Effects { removed, hazards })
}

/// The fault with its pointer, and with the operation that caused it.
fn blamed<'j>(patch: Json<'_>, after: Json<'j>, located: Located<'j>) -> Fault {
    let field = (!located.field.is_empty()).then_some(Step::Key(located.field.into()));
    let pointer = pointer::of(after.steps_to(located.value).into_iter().chain(field));
    located.fault.by(apply::blame(patch, located.value, &pointer)).at(&pointer)
}

fn validity<'j>(case: &'j Case<'j>, after: Json<'j>) -> Result<Validity<'j>, Stop> {
    if case.checks == Checks::Apply {
        return Ok(Validity::Valid);
    }
    match check_types(case, after) {
        Err(located) => Ok(Validity::Invalid(located)),
        Ok(KindMatch::Same) if case.checks >= Checks::Validate => match validate::check(case, after)? {
            validity @ (Validity::Valid | Validity::Incomplete(_)) if case.runs_admit_stage() => {
                Ok(admit::check(case, after)?.map_or(validity, Validity::Invalid))
            }
            validity => Ok(validity),
        },
        Ok(_) => Ok(Validity::Valid),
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
