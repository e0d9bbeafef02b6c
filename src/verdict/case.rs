//! Takes one patch through the stages.

use std::borrow::Cow;

use bumpalo::Bump;

use super::decode::{self, Identity};
use super::json::{self, Json, Scan, Step};
use super::review::{Gvk, Review};
use super::schema::Published;
use super::types::{Form, Table, Type};
use super::{Checks, Fault, Located, Reason, Stop, apply, validate};

/// One review, and what is known of its kind.
pub(super) struct Case<'a> {
    pub review: &'a Review<'a>,
    pub gvk: Gvk<'a>,
    pub published: Option<&'a Published>,
    checks: Checks,
    /// The cluster's own types where we have them, since it may be older or newer than ours.
    table: &'a Table,
    ty: Option<&'a Type>,
    /// The apiserver decodes this kind into a Go type of its own.
    pub is_built_in: bool,
}

impl<'a> Case<'a> {
    pub fn new(review: &'a Review<'a>, published: Option<&'a Published>, checks: Checks) -> Self {
        let gvk = review.gvk();
        let table = published
            .and_then(Published::table)
            .filter(|table| table.kind(&gvk).is_some())
            .unwrap_or(Table::embedded());
        let ty = table.kind(&gvk);
        let is_built_in = ty.is_some() || Table::embedded().has_group(&gvk.group);
        Self { review, gvk, published, checks, table, ty, is_built_in }
    }

    pub fn run(&self, patch: &str) -> Result<(), Stop> {
        let patch = apply::read(patch)?;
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
        if located.fault.rule != decode::FIELD_TYPE && patch.repeats_a_key() {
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

    pub fn mend(&self, patch: &str) -> Option<String> {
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
