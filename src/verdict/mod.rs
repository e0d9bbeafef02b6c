//! Request and answer bytes in, verdict out. No I/O and no clock.
//!
//! The stages follow the apiserver: [`envelope`], [`apply`], [`decode`], [`validate`].

mod apply;
mod decode;
pub(crate) mod envelope;
mod fault;
pub(crate) mod json;
pub(crate) mod names;
pub(crate) mod quantity;
mod reason;
pub(crate) mod review;
pub(crate) mod schema;
pub(crate) mod types;
mod validate;

use std::borrow::Cow;
use std::sync::Arc;

use bumpalo::Bump;

use decode::Identity;
pub(crate) use fault::{Fault, printable};
use json::{Json, Kind, Scan, ScanError, Step};
pub(crate) use reason::Reason;
use review::{Gvk, Reach, Review};
use schema::Published;
use types::{Form, Table, Type};

/// How deep to look. Each includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Checks {
    Apply,
    Decode,
    Validate,
}

/// Where a cluster's own schemas come from. A lookup never waits.
pub(crate) trait Schemas: Send + Sync {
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

/// Why the stages ended early.
enum Stop {
    Fault(Box<Fault>),
    Limit,
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(Box::new(fault))
    }
}

impl From<ScanError> for Stop {
    fn from(_: ScanError) -> Self {
        Self::Limit
    }
}

/// A fault in the patched object: in `field` of `value`, or in `value` itself if `field` is empty.
struct Located<'a> {
    fault: Box<Fault>,
    value: Json<'a>,
    field: &'static str,
}

/// Judges the patch of an answer that allows the request.
pub(crate) fn judge(request: &[u8], patch: &[u8], options: Options<'_>) -> Verdict {
    // On a create, an outline of the object is enough to pass a patch. It takes the whole to blame one.
    let start = request.get(..1024).unwrap_or(request);
    let may_outline = patch.len() < 16 * 1024 && memchr::memmem::find(start, br#""operation":"CREATE""#).is_some();
    let (request, patch) = (json::lossy(request), json::lossy(patch));
    let Ok(review) = Review::read(&request, if may_outline { Reach::Outline } else { Reach::Object }) else {
        return Verdict::Limit;
    };
    let schemas = options.schemas.filter(|_| options.checks > Checks::Apply || options.repair);
    let published = schemas.and_then(|schemas| schemas.lookup(&review.gvk()));
    let is_create = review.field("operation").is("CREATE");
    if may_outline && is_create && Case::new(&review, published.as_deref(), options.checks).run(&patch).is_ok() {
        return Verdict::Good;
    }
    let Ok(review) = (if may_outline { Review::read(&request, Reach::Object) } else { Ok(review) }) else {
        return Verdict::Limit;
    };
    let case = Case::new(&review, published.as_deref(), options.checks);
    let fault = match case.run(&patch) {
        Ok(()) => return Verdict::Good,
        Err(Stop::Limit) => return Verdict::Limit,
        Err(Stop::Fault(fault)) => fault,
    };
    if let (Some(schemas), Some(_), Reason::PatchInvalid) = (options.schemas, &published, fault.reason) {
        schemas.doubt(&case.gvk);
    }
    let mendable = options.repair && fault.reason == Reason::PatchApply;
    let mended = mendable.then(|| case.mend(&patch)).flatten().filter(|mended| case.run(mended).is_ok());
    Verdict::Bad { fault, mended }
}

/// One review, and what is known of its kind.
struct Case<'a> {
    review: &'a Review<'a>,
    gvk: Gvk<'a>,
    published: Option<&'a Published>,
    checks: Checks,
    /// The cluster's own types where we have them, since it may be older or newer than ours.
    table: &'a Table,
    ty: Option<&'a Type>,
    /// The apiserver decodes this kind into a Go type of its own.
    is_built_in: bool,
}

impl<'a> Case<'a> {
    fn new(review: &'a Review<'a>, published: Option<&'a Published>, checks: Checks) -> Self {
        let gvk = review.gvk();
        let table = published
            .and_then(Published::table)
            .filter(|table| table.kind(&gvk).is_some())
            .unwrap_or(Table::embedded());
        let ty = table.kind(&gvk);
        let is_built_in = ty.is_some() || Table::embedded().has_group(&gvk.group);
        Self { review, gvk, published, checks, table, ty, is_built_in }
    }

    fn run(&self, patch: &str) -> Result<(), Stop> {
        let patch = read_patch(patch)?;
        let (patch, before) = (Json(&patch), self.review.field("object"));
        if patch.is_empty() {
            return Ok(());
        }
        if !before.exists() {
            let fault = Fault::new(Reason::PatchApply, "no-object", "this request has no object to patch");
            return Err(fault.hint("Send no patch when request.object is null, as it is on DELETE.").into());
        }
        let arena = Bump::new();
        let document = apply::apply(before, patch, &arena)?;
        if self.checks == Checks::Apply {
            return Ok(());
        }
        let after = document.tokens()?;
        let after = Json(&after);
        let located = match self.decode(after) {
            Err(located) => located,
            Ok(Identity::Same) if self.checks == Checks::Validate => match validate::check(self, after)? {
                Some(located) => located,
                None => return Ok(()),
            },
            Ok(_) => return Ok(()),
        };
        // Go decodes each value of a repeated key, and then merges them, which the rules do not follow.
        if located.fault.rule != "field-type" && patch.repeats_a_key() {
            return Ok(());
        }
        let field = (!located.field.is_empty()).then_some(Step::Key(located.field.into()));
        let pointer = json::pointer(after.steps_to(located.value).into_iter().chain(field));
        Err(located.fault.by(apply::blame(patch, located.value, &pointer)).at(&pointer).into())
    }

    fn decode<'j>(&self, after: Json<'j>) -> Result<Identity, Located<'j>> {
        let identity = decode::identity(&self.gvk, after, self.is_built_in)?;
        match self.ty {
            _ if identity == Identity::Unsure => {}
            Some(ty) => decode::check(self.table, ty, after)?,
            None if self.is_built_in => {
                decode::check(Table::embedded(), Table::embedded().object_meta(), after.get("metadata"))?;
            }
            None => decode::check_untyped(after)?,
        }
        Ok(identity)
    }

    fn mend(&self, patch: &str) -> Option<String> {
        let patch = Scan::STRICT.read(patch).ok()?;
        let object = Some(self.review.field("object")).filter(|object| object.exists())?;
        apply::mend(object, Json(&patch), &Bump::new(), &|keys| self.form_at(keys))
    }

    fn form_at(&self, keys: &[Cow<'_, str>]) -> Option<Form> {
        match (self.ty, keys) {
            (Some(ty), _) => self.table.form_at(ty, keys),
            (None, [first, rest @ ..]) if first == "metadata" => {
                Table::embedded().form_at(Table::embedded().object_meta(), rest)
            }
            (None, _) => self.published?.custom(&self.gvk.kind)?.shape.form_at(keys),
        }
    }
}

/// A patch decodes as a list of maps, in which null counts as either.
fn read_patch(text: &str) -> Result<Vec<json::Token<'_>>, Stop> {
    let undecodable = |problem| {
        Fault::new(Reason::PatchUndecodable, "not-a-patch", problem).hint("A patch is a JSON list of operations.")
    };
    let tokens = match Scan::STRICT.read(text) {
        Err(ScanError::Syntax(_)) => return Err(undecodable("the patch is not JSON").into()),
        tokens => tokens?,
    };
    if !matches!(Json(&tokens).kind(), Kind::List | Kind::Null) {
        return Err(undecodable("the patch is not a list").into());
    }
    match Json(&tokens).items().position(|item| !matches!(item.kind(), Kind::Map | Kind::Null)) {
        Some(index) => Err(undecodable("an operation must be a map").by(Some(index)).into()),
        None => Ok(tokens),
    }
}
