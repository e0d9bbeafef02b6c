//! Request and answer bytes in, verdict out. No I/O and no clock.
//!
//! The stages follow the apiserver: [`envelope`], [`apply`], [`decode`], [`validate`].

mod apply;
mod case;
mod decode;
pub(crate) mod envelope;
mod fault;
pub(crate) mod json;
pub(crate) mod names;
pub(crate) mod quantity;
mod reason;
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
use review::{Gvk, Reach, Review};
use schema::Published;
pub(crate) use selector::Selector;

const SMALL_PATCH: usize = 16 * 1024;
/// The apiserver has written a review's operation by this byte.
const ATTRIBUTES_END: usize = 1024;

/// Where a cluster's own schemas come from. A lookup never waits.
pub(crate) trait Schemas: Send + Sync {
    /// A request for this kind has come, and its patch may follow.
    fn notice(&self, _: &Gvk<'_>) {}
    fn lookup(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>>;
    /// A fault rested on this schema, so it had better be current.
    fn doubt(&self, gvk: &Gvk<'_>);
}

#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    pub checks: Checks,
    pub repair: bool,
    pub schemas: Option<&'a dyn Schemas>,
}

/// The verdict on a patch.
#[derive(Debug)]
pub(crate) enum Verdict {
    Good,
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
    let outline = suits_outline(&request, &patch).then(|| Review::read(&request, Reach::Outline).ok()).flatten();

    let schemas = options.schemas.filter(|_| options.checks > Checks::Apply || options.repair);
    let lookup = |review: &Review<'_>| schemas?.lookup(&review.gvk());

    let published = outline.as_ref().map(lookup);
    if let (Some(outline), Some(published)) = (&outline, &published)
        && passes_on_outline(&Case::new(outline, published.as_deref(), options.checks), &patch)
    {
        return Verdict::Good;
    }
    let Ok(review) = Review::read(&request, Reach::Object) else { return Verdict::Limit };
    let published = published.unwrap_or_else(|| lookup(&review));
    let case = Case::new(&review, published.as_deref(), options.checks);
    let fault = match stages::run(&case, &patch) {
        Ok(()) => return Verdict::Good,
        Err(Stop::Limit) => return Verdict::Limit,
        Err(Stop::Fault(fault)) => fault,
    };
    if let (Some(schemas), Some(_), Reason::PatchInvalid) = (schemas, &published, fault.reason) {
        schemas.doubt(&case.gvk);
    }
    let mendable = options.repair && fault.reason == Reason::PatchApply;
    let mended =
        mendable.then(|| stages::mend(&case, &patch)).flatten().filter(|mended| stages::run(&case, mended).is_ok());
    Verdict::Bad { fault, mended }
}

/// Most patches are small, good and for a create. An outline of the object is enough to pass one, though it takes the
/// whole to blame one. So a bad patch is applied twice, which is why it must be small.
fn suits_outline(request: &str, patch: &str) -> bool {
    static CREATE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""operation":"CREATE""#));
    let attributes = request.as_bytes().get(..ATTRIBUTES_END).unwrap_or(request.as_bytes());
    patch.len() < SMALL_PATCH && CREATE.find(attributes).is_some()
}

/// An update is compared with the stored object, and a schema can compare any two items, so neither can use it.
fn passes_on_outline(case: &Case<'_>, patch: &str) -> bool {
    let has_schema = matches!(case.published, Some(Published::Custom(_)));
    case.review.field("operation").is("CREATE") && !has_schema && stages::run(case, patch).is_ok()
}
