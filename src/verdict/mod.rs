//! Request and answer bytes in, verdict out. No I/O and no clock.
//!
//! The stages follow the apiserver: [`envelope`], [`apply`], [`decode`], [`validate`], [`admit`].

pub(crate) mod admit;
mod apply;
mod case;
mod decode;
pub(crate) mod envelope;
mod fault;
pub(crate) mod json;
pub(crate) mod names;
mod pattern;
pub(crate) mod quantity;
mod reason;
mod removal;
pub(crate) mod review;
pub(crate) mod schema;
mod selector;
mod stages;
pub(crate) mod types;
mod validate;

use std::sync::{Arc, LazyLock};

use memchr::memmem::Finder;

use case::Case;
pub(crate) use case::Checks;
use fault::Stop;
pub(crate) use fault::{Fault, printable};
pub(crate) use reason::Reason;
pub(crate) use removal::{Keep, Removed};
use review::{Gvk, Reach, Review};
use schema::Published;
pub(crate) use selector::Selector;
use stages::Demands;

const SMALL_PATCH: usize = 16 * 1024;
/// The apiserver has written a review's operation by this byte.
const ATTRIBUTES_END: usize = 1024;

/// What a cluster tells us. In the server, none of these waits.
pub(crate) trait ClusterView: Send + Sync {
    /// A request for this kind has come, and its patch may follow.
    fn notice(&self, _: &Gvk<'_>) {}
    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>>;
    /// A fault rested on this schema, so it had better be current.
    fn doubt(&self, _: &Gvk<'_>) {}
    fn facts(&self, namespace: &str) -> Option<admit::Facts>;
    /// Whether there are hooks on this path, and all are known to be Ignore now.
    fn all_hooks_ignore(&self, _path: &str) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    pub checks: Checks,
    pub repair: bool,
    pub keep: &'a Keep,
    pub cluster: Option<&'a dyn ClusterView>,
}

/// The verdict on a patch.
#[derive(Debug)]
pub(crate) enum Verdict {
    Good {
        removed: Vec<Removed>,
    },
    /// `mended` is a patch that passes every check, if repair is on and there is one.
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
    let (outline, keep) = (suits_outline.then(|| Review::read(&request, Reach::Outline).ok()).flatten(), options.keep);

    let schemas = options.cluster.filter(|_| options.checks > Checks::Apply || options.repair);
    let lookup = |review: &Review<'_>| schemas?.schema(&review.gvk());

    let published = outline.as_ref().map(lookup);
    if let (Some(outline), Some(published)) = (&outline, &published)
        && let Some(removed) = pass_on_outline(&Case::new(outline, published.as_deref(), options.checks), keep, &patch)
    {
        return Verdict::Good { removed };
    }
    let Ok(review) = Review::read(&request, Reach::Object) else { return Verdict::Limit };
    let published = published.unwrap_or_else(|| lookup(&review));
    let case = Case::new(&review, published.as_deref(), options.checks);
    let is_admitted = options.checks == Checks::Admit && case.gvk.group.is_empty() && case.gvk.kind == "Pod";
    let facts =
        options.cluster.filter(|_| is_admitted).and_then(|cluster| cluster.facts(&review.field("namespace").text()));
    let demands = Demands { keep, facts: facts.as_ref() };
    let fault = match stages::run(&case, demands, &patch) {
        Ok(removed) => return Verdict::Good { removed },
        Err(Stop::Limit) => return Verdict::Limit,
        Err(Stop::Fault(fault)) => fault,
    };
    if let (Some(schemas), Some(_), Reason::PatchInvalid) = (schemas, &published, fault.reason) {
        schemas.doubt(&case.gvk);
    }
    let mendable = options.repair && fault.reason == Reason::PatchApply;
    let mended = mendable
        .then(|| stages::mend(&case, &patch))
        .flatten()
        .filter(|mended| stages::run(&case, demands, mended).is_ok());
    Verdict::Bad { fault, mended }
}

/// The review's object with a patch applied, as JSON.
pub(crate) fn patched(request: &str, patch: &[u8]) -> Option<String> {
    let (review, patch, arena) = (Review::read(request, Reach::Object).ok()?, json::lossy(patch), bumpalo::Bump::new());
    let patch = apply::read(&patch).ok()?;
    Some(apply::apply(review.field("object"), json::Json(&patch), &arena).ok()?.text())
}

/// Most patches are small, good and for a create. An outline of the object is enough to pass one, though it takes the
/// whole to blame one. So a bad patch is applied twice, which is why it must be small.
fn suits_outline(request: &str, patch: &str) -> bool {
    static CREATE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""operation":"CREATE""#));
    let attributes = request.as_bytes().get(..ATTRIBUTES_END).unwrap_or(request.as_bytes());
    patch.len() < SMALL_PATCH && CREATE.find(attributes).is_some()
}

/// An update is compared with the stored object, and a schema can compare any two items, so neither can use it.
fn pass_on_outline(case: &Case<'_>, keep: &Keep, patch: &str) -> Option<Vec<Removed>> {
    let has_schema = matches!(case.published, Some(Published::Custom(_)));
    let is_enough = case.review.field("operation").is("CREATE") && !has_schema;
    is_enough.then(|| stages::run(case, Demands { keep, facts: None }, patch).ok()).flatten()
}
