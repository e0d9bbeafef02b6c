//! What every stage knows of a review: its kind, and the types and schema for that.

use std::borrow::Cow;

use super::review::{Gvk, Review};
use super::schema::Published;
use super::types::{Form, Table, Type};

/// How deep to look. Each includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Checks {
    Apply,
    Decode,
    Validate,
}

/// One review, and what is known of its kind.
pub(super) struct Case<'a> {
    pub review: &'a Review<'a>,
    pub gvk: Gvk<'a>,
    pub published: Option<&'a Published>,
    pub checks: Checks,
    /// The cluster's own types where we have them, since it may be older or newer than ours.
    pub table: &'a Table,
    pub ty: Option<&'a Type>,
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

    pub fn form_at(&self, keys: &[Cow<'_, str>]) -> Option<Form> {
        match (self.ty, keys) {
            (Some(ty), _) => self.table.form_at(ty, keys),
            (None, [first, rest @ ..]) if first == "metadata" => {
                Table::embedded().form_at(Table::embedded().object_meta(), rest)
            }
            (None, _) => self.published?.custom(&self.gvk.kind)?.shape.form_at(keys),
        }
    }
}
