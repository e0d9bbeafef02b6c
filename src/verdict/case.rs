//! What every stage knows of a review: its kind, and the types and schema for that.

use std::borrow::Cow;

use super::cluster_view::{ClusterView, Facts};
use super::json::{Json, Step};
use super::review::{Gvk, Review};
use super::schema::{Published, Shape};
use super::types::{Form, Table, Type};

/// How deep to look. Each includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Checks {
    Apply,
    Decode,
    Validate,
    Admit,
}

impl Checks {
    pub fn parse(text: &str) -> Result<Self, String> {
        let levels =
            [("apply", Self::Apply), ("decode", Self::Decode), ("validate", Self::Validate), ("admit", Self::Admit)];
        let found = levels.into_iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        found.map(|(_, level)| level).ok_or_else(|| format!("{text:?} is not one of apply, decode, validate, admit"))
    }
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
    /// For the object's namespace. Only the `admit` stage has any.
    pub facts: &'a Facts,
    /// This may be the second round of webhooks, after which no built-in plugin mutates the object.
    pub may_be_reinvoked: bool,
    pub cluster: Option<&'a dyn ClusterView>,
    /// The path at which the webhook was called.
    pub path: &'a str,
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
        let (facts, may_be_reinvoked, cluster, path) = (&Facts::UNKNOWN, false, None, "");
        Self { review, gvk, published, checks, table, ty, is_built_in, facts, may_be_reinvoked, cluster, path }
    }

    /// The object itself if it is a Pod, or else its pod template, if its kind has one.
    pub fn pod_in<'j>(&self, object: Json<'j>) -> Json<'j> {
        match (&*self.gvk.group, &*self.gvk.kind) {
            ("", "Pod") => object,
            ("", "PodTemplate") => object.get("template"),
            ("apps", _) | ("batch", "Job") | ("", "ReplicationController") => object.at(&["spec", "template"]),
            ("batch", "CronJob") => object.at(&["spec", "jobTemplate", "spec", "template"]),
            _ => Json::ABSENT,
        }
    }

    /// Whether the review shows Kubernetes 1.34 or later, the first to leave `creationTimestamp: null` out of a new pod
    /// or a template. A review does not name its version.
    pub fn is_from_1_34(&self) -> bool {
        !self.pod_in(self.review.field("object")).get("metadata").member("creationTimestamp").exists()
    }

    pub fn runs_admit_stage(&self) -> bool {
        self.checks == Checks::Admit && self.gvk.group.is_empty() && self.gvk.kind == "Pod"
    }

    /// The schema of a custom resource.
    pub fn shape(&self) -> Option<&'a Shape> {
        Some(&self.published?.custom(&self.gvk.kind)?.shape)
    }

    pub fn root(&self) -> Declaration<'a> {
        Declaration { table: self.table, ty: self.ty, shape: self.shape(), is_root: true }
    }

    /// The same steps, with `*` for each index, and for each key of a map whose keys users choose.
    pub fn generalise<'s>(&self, steps: &[Step<'s>]) -> Vec<Step<'s>> {
        let step = |parent: &mut Declaration<'a>, step: &Step<'s>| {
            // Where no type says which they are, a field's name is at least a plain word.
            let is_field = parent.field(step).is_some_and(|key| key.bytes().all(|byte| byte.is_ascii_alphanumeric()));
            *parent = parent.child(step);
            Some(if is_field { step.clone() } else { Step::Key("*".into()) })
        };
        steps.iter().scan(self.root(), step).collect()
    }

    /// With `matchPolicy: Equivalent`, the result is converted back, and validated in the version that was asked for.
    pub fn is_converted(&self) -> bool {
        let asked = self.review.field("requestKind");
        asked.has("version")
            && !(asked.get("version").is(&self.gvk.version) && asked.get("group").text() == self.gvk.group)
    }

    pub fn form_at(&self, keys: &[Cow<'_, str>]) -> Option<Form> {
        match (self.ty, keys) {
            (Some(ty), _) => self.table.form_at(ty, keys),
            (None, [first, rest @ ..]) if first == "metadata" => {
                Table::embedded().form_at(Table::embedded().object_meta(), rest)
            }
            (None, _) => self.shape()?.form_at(keys),
        }
    }
}

/// What the types or the schema declare for one place in an object.
#[derive(Clone, Copy)]
pub(super) struct Declaration<'a> {
    table: &'a Table,
    pub ty: Option<&'a Type>,
    pub shape: Option<&'a Shape>,
    is_root: bool,
}

impl Declaration<'_> {
    pub fn child(self, step: &Step<'_>) -> Self {
        let key = if let Step::Key(key) = step { &**key } else { "" };
        // Every kind has the same metadata, whatever a custom schema says.
        if self.is_root && key == "metadata" {
            let table = Table::embedded();
            return Self { table, ty: Some(table.object_meta()), shape: None, is_root: false };
        }
        let (ty, shape) = (self.ty.and_then(|ty| self.table.child(ty, key)), self.shape.and_then(|it| it.child(key)));
        Self { ty, shape, is_root: false, ..self }
    }

    /// The name of the field that this step leads to. `None` for an item of a list, or a key that users choose.
    pub fn field<'s>(self, step: &'s Step<'_>) -> Option<&'s str> {
        let is_map = matches!(self.ty, Some(Type::Map(_))) || self.shape.is_some_and(|shape| shape.each.is_some());
        match step {
            Step::Key(key) if !is_map && !key.is_empty() => Some(key),
            _ => None,
        }
    }
}
