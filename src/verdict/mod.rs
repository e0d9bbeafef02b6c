//! Request and answer bytes in, verdict out. No I/O and no clock.
//!
//! The stages follow the apiserver: [`envelope`], [`apply`], [`decode`], [`validate`], [`admit`]. Then [`removal`] and
//! [`hazard`] look at what a patch that passed them all does.

mod admit;
mod apply;
mod case;
pub(crate) mod cluster_view;
mod decode;
pub(crate) mod defaults;
pub(crate) mod envelope;
mod fault;
mod hazard;
pub(crate) mod hook_rules;
pub(crate) mod json;
mod mirror;
pub(crate) mod names;
pub(crate) mod pointer;
pub(crate) mod quantity;
mod removal;
pub(crate) mod review;
mod rule;
pub(crate) mod schema;
mod selector;
pub(crate) mod types;
mod validate;

use std::sync::LazyLock;

use bumpalo::Bump;
use memchr::memmem::Finder;

pub(crate) use apply::COPY_LIMIT;
use case::Case;
pub(crate) use case::Checks;
pub(crate) use cluster_view::{ClusterView, HookPolicies, HooksOnPath};
use decode::KindMatch;
pub(crate) use fault::{Fault, Reason, printable};
use fault::{Located, Stop};
pub(crate) use hazard::Hazard;
use json::{Json, Scan, Step};
pub(crate) use mirror::MIRROR_ANNOTATION;
pub(crate) use removal::{Keep, Removed};
use review::{ATTRIBUTES_END, Reach, Review};
use schema::Published;
pub(crate) use selector::Selector;
use types::Table;
use validate::Validity;

const SMALL_PATCH: usize = 16 * 1024;

#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    pub checks: Checks,
    pub repair: bool,
    pub forbidden: &'a Forbidden,
    pub cluster: Option<&'a dyn ClusterView>,
    /// The path at which the webhook was called.
    pub path: &'a str,
    /// This may be the second round of webhooks, after which no built-in plugin mutates the object.
    pub may_be_reinvoked: bool,
}

/// The verdict on a patch.
#[derive(Debug)]
pub(crate) enum Verdict {
    Good(Effects),
    /// `mended` is a patch that passes every check, and has no hazard, if repair is on and there is one.
    Bad {
        fault: Box<Fault>,
        mended: Option<String>,
    },
    /// The checks ran into a limit of their own.
    Limit,
}

/// Judges the patch of an answer that allows the request.
pub(crate) fn judge(request: &[u8], patch: &[u8], options: Options<'_>) -> Verdict {
    let (request, patch) = (json::lossy(request), json::lossy(patch));
    let suits_outline = options.checks < Checks::Admit && suits_outline(&request, &patch);
    let outline = suits_outline.then(|| Review::read(&request, Reach::Outline).ok()).flatten();
    let forbidden = options.forbidden;

    let schemas = options.cluster.filter(|_| options.checks > Checks::Apply || options.repair);
    let lookup = |review: &Review<'_>| schemas?.schema(&review.gvk());

    let published = outline.as_ref().map(lookup);
    if let (Some(outline), Some(published)) = (&outline, &published)
        && let Some(effects) = pass_on_outline(&case_of(outline, published.as_deref(), options), forbidden, &patch)
    {
        return Verdict::Good(effects);
    }
    let Ok(review) = Review::read(&request, Reach::Object) else { return Verdict::Limit };
    let published = published.unwrap_or_else(|| lookup(&review));
    let case = case_of(&review, published.as_deref(), options);
    let facts = options
        .cluster
        .filter(|_| case.runs_admit_stage())
        .and_then(|cluster| cluster.facts(&review.field("namespace").text()));
    let case = Case { facts: facts.as_ref().unwrap_or(case.facts), ..case };
    let fault = match run(&case, forbidden, &patch) {
        Ok(effects) => return Verdict::Good(effects),
        Err(Stop::Limit) => return Verdict::Limit,
        Err(Stop::Fault(fault)) => fault,
    };
    if let (Some(schemas), Some(_), Reason::PatchInvalid) = (schemas, &published, fault.reason) {
        schemas.request_refresh(&case.gvk);
    }
    let mendable = options.repair && fault.reason == Reason::PatchApply;
    let mended = mendable
        .then(|| mend(&case, &patch))
        .flatten()
        .filter(|mended| run(&case, forbidden, mended).is_ok_and(|effects| effects.hazards.is_empty()));
    Verdict::Bad { fault, mended }
}

fn case_of<'a>(review: &'a Review<'a>, published: Option<&'a Published>, options: Options<'a>) -> Case<'a> {
    let Options { checks, cluster, path, may_be_reinvoked, .. } = options;
    Case { cluster, path, may_be_reinvoked, ..Case::new(review, published, checks) }
}

/// The review's object with a patch applied, as JSON.
pub(crate) fn patched(request: &str, patch: &[u8]) -> Option<String> {
    let (review, patch, arena) = (Review::read(request, Reach::Object).ok()?, json::lossy(patch), bumpalo::Bump::new());
    let patch = apply::read(&patch).ok()?;
    Some(apply::apply(review.field("object"), json::Json(&patch), &arena, || None).ok()?.text())
}

/// Most patches are small, good and for a create. An outline of the object is enough to pass one, though it takes the
/// whole to blame one. So a bad patch is applied twice, which is why it must be small.
fn suits_outline(request: &str, patch: &str) -> bool {
    static CREATE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""operation":"CREATE""#));
    let attributes = request.as_bytes().get(..ATTRIBUTES_END).unwrap_or(request.as_bytes());
    patch.len() < SMALL_PATCH && CREATE.find(attributes).is_some()
}

/// An outline is not enough where more is looked at: an update is compared with the stored object, a schema can compare
/// any two items, and the rules for a ReplicaSet's template, a mirror pod, and a pod's own resources and claims read
/// every container. A hazard is blamed on the patch, which takes the whole too.
fn pass_on_outline(case: &Case<'_>, forbidden: &Forbidden, patch: &str) -> Option<Effects> {
    let spec = case.pod_in(case.review.field("object")).get("spec");
    let needs_more = !case.review.field("operation").is("CREATE")
        || matches!(case.published, Some(Published::Custom(_)))
        || case.gvk.kind == "ReplicaSet"
        || mirror::is_mirror(case.review.field("object"))
        || spec.has("resources")
        || spec.has("resourceClaims");
    (!needs_more).then(|| run(case, forbidden, patch).ok()).flatten().filter(|it| it.hazards.is_empty())
}

// Takes one patch through the stages.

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

fn run(case: &Case<'_>, forbidden: &Forbidden, patch: &str) -> Result<Effects, Stop> {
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

fn mend(case: &Case<'_>, patch: &str) -> Option<String> {
    let patch = Scan::STRICT.read(patch).ok()?;
    let object = Some(case.review.field("object")).filter(|object| object.exists())?;
    apply::mend(object, Json(&patch), &Bump::new(), &|keys| case.form_at(keys))
}
