//! Request and answer bytes in, verdict out. No I/O and no clock.
//!
//! The stages follow the apiserver: [`envelope`], [`apply`], [`decode`], [`validate`], [`admit`]. Then [`removal`] and
//! [`hazard`] look at what a patch that passed them all does.

mod admit;
mod amount;
mod apply;
mod case;
mod cluster_view;
mod decode;
pub(crate) mod defaults;
pub(crate) mod envelope;
pub(crate) mod facts;
mod fault;
mod hazard;
pub(crate) mod hook_rules;
pub(crate) mod json;
mod mirror;
pub(crate) mod names;
mod pattern;
pub(crate) mod pointer;
pub(crate) mod quantity;
mod reason;
mod removal;
pub(crate) mod review;
mod rule;
pub(crate) mod schema;
mod selector;
mod stages;
pub(crate) mod types;
mod validate;

use std::sync::LazyLock;

use memchr::memmem::Finder;

pub(crate) use apply::COPY_LIMIT;
use case::Case;
pub(crate) use case::Checks;
pub(crate) use cluster_view::{ClusterView, HookPolicies, HooksOnPath};
use fault::Stop;
pub(crate) use fault::{Fault, printable};
pub(crate) use hazard::Hazard;
pub(crate) use mirror::MIRROR_ANNOTATION;
pub(crate) use reason::Reason;
pub(crate) use removal::{Keep, Removed};
use review::{ATTRIBUTES_END, Reach, Review};
use schema::Published;
pub(crate) use selector::Selector;
pub(crate) use stages::{Effects, Forbidden};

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
    let fault = match stages::run(&case, forbidden, &patch) {
        Ok(effects) => return Verdict::Good(effects),
        Err(Stop::Limit) => return Verdict::Limit,
        Err(Stop::Fault(fault)) => fault,
    };
    if let (Some(schemas), Some(_), Reason::PatchInvalid) = (schemas, &published, fault.reason) {
        schemas.request_refresh(&case.gvk);
    }
    let mendable = options.repair && fault.reason == Reason::PatchApply;
    let mended = mendable
        .then(|| stages::mend(&case, &patch))
        .flatten()
        .filter(|mended| stages::run(&case, forbidden, mended).is_ok_and(|effects| effects.hazards.is_empty()));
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
    (!needs_more).then(|| stages::run(case, forbidden, patch).ok()).flatten().filter(|it| it.hazards.is_empty())
}
