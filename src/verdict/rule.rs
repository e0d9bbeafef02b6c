//! What a rule of the `validate` and `admit` stages is, and the words that rules are written in.

use std::borrow::Cow;
use std::collections::HashSet;
use std::hash::Hash;
use std::ops::RangeBounds;

use super::case::Case;
use super::fault::{Fault, Located, Reason};
use super::json::{Json, Kind};
use super::names::may_be_enum_value;

/// Each violation costs a walk to its pointer, and only one is reported.
pub(super) const MAX_VIOLATIONS: usize = 128;

pub(super) struct Rule {
    pub name: &'static str,
    /// The requirement, with no value in it.
    pub problem: &'static str,
    pub hint: &'static str,
    /// What a later webhook could add to mend a violation, whose value then has the `name` to add it under.
    pub mended_by: Option<Addition>,
    run: for<'a> fn(&mut Check<'a>, Json<'a>),
}

#[derive(Clone, Copy)]
pub(super) enum Addition {
    Volume,
    Claim,
    Image,
}

pub(super) const fn rule(name: &'static str, problem: &'static str, run: for<'a> fn(&mut Check<'a>, Json<'a>)) -> Rule {
    let hint = "Have the webhook write a value that meets the rule, or leave the field alone.";
    Rule { name, problem, hint, mended_by: None, run }
}

impl Rule {
    pub const fn hint(self, hint: &'static str) -> Self {
        Self { hint, ..self }
    }

    pub const fn mended_by(self, addition: Addition) -> Self {
        Self { mended_by: Some(addition), ..self }
    }

    /// The same rule, reached from another value.
    pub const fn on(self, run: for<'a> fn(&mut Check<'a>, Json<'a>)) -> Self {
        Self { run, ..self }
    }

    /// For a rule that a webhook breaks by doing its work a second time.
    pub const fn on_repeat(self) -> Self {
        self.hint("Look for it before adding it: a webhook can be called again, on an object that it has patched.")
    }

    /// For a rule that a webhook breaks by treating an update as a create.
    pub const fn on_update(self) -> Self {
        self.hint("Patch this on CREATE only, and build the patch from the raw object, so that no field is lost.")
    }
}

pub(super) fn all_containers(spec: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    ["containers", "initContainers", "ephemeralContainers"].into_iter().flat_map(move |field| spec.get(field).items())
}

pub(super) struct Violation<'a> {
    pub rule: &'static Rule,
    pub value: Json<'a>,
    /// A field of `value`, which may be absent; or empty for `value` itself.
    pub field: &'static str,
}

impl<'a> Violation<'a> {
    pub fn located(&self) -> Located<'a> {
        let Self { rule, value, field } = *self;
        Located {
            fault: Fault::new(Reason::PatchInvalid, rule.name, rule.problem).hint(rule.hint).into(),
            value,
            field,
        }
    }
}

/// What the rules are run on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Touched,
    Everything,
}

/// The pod spec that container rules run within.
#[derive(Default)]
pub(super) struct PodScope<'a> {
    pub spec: Json<'a>,
    /// The volumes that a container may mount.
    pub volumes: Seen<Cow<'a, str>>,
    /// The spec's own volumes, less those that a claim template replaces.
    pub own: Vec<Json<'a>>,
}

pub(super) struct Check<'a> {
    pub case: &'a Case<'a>,
    /// The stored object, on an update.
    pub old: Json<'a>,
    pub pod: PodScope<'a>,
    everything: bool,
    rule: Option<&'static Rule>,
    found: Vec<Violation<'a>>,
}

impl<'a> Check<'a> {
    pub fn new(case: &'a Case<'a>, old: Json<'a>, extent: Extent) -> Self {
        let everything = extent == Extent::Everything;
        Self { case, old, pod: PodScope::default(), everything, rule: None, found: Vec::new() }
    }

    pub fn finish(self) -> Vec<Violation<'a>> {
        self.found
    }

    /// Runs a table on a value, unless the patch left that value alone.
    pub fn run(&mut self, rules: &'static [Rule], value: Json<'a>) {
        if self.covers(value) {
            self.run_anyway(rules, value);
        }
    }

    /// Runs a table even on a value that the patch left alone, for rules that a change elsewhere can break.
    pub fn run_anyway(&mut self, rules: &'static [Rule], value: Json<'a>) {
        for rule in rules {
            self.rule = Some(rule);
            (rule.run)(self, value);
        }
    }

    pub fn covers(&self, value: Json<'_>) -> bool {
        value.touched() || (self.everything && value.exists() && value.kind() != Kind::Unread)
    }

    /// The items of a list that need looking at.
    pub fn each(&self, list: Json<'a>) -> impl Iterator<Item = Json<'a>> + use<'a> {
        let everything = self.everything;
        let list = if self.covers(list) { list } else { Json::ABSENT };
        list.items().filter(move |item| everything || item.touched())
    }

    /// The members of a map that need looking at.
    pub fn each_member(&self, map: Json<'a>) -> impl Iterator<Item = (Json<'a>, Json<'a>)> + use<'a> {
        let everything = self.everything;
        let map = if self.covers(map) { map } else { Json::ABSENT };
        map.members().filter(move |(_, value)| everything || value.touched())
    }

    pub fn is_update(&self) -> bool {
        self.case.review.field("operation").is("UPDATE")
    }

    pub fn kind(&self) -> &'a str {
        &self.case.gvk.kind
    }

    /// Records a violation of the running rule unless `holds`. Nothing is required of a value that is absent.
    pub fn require(&mut self, holds: bool, value: Json<'a>, field: &'static str) {
        if let (false, Some(rule)) = (holds, self.rule) {
            self.flag(rule, value, field);
        }
    }

    pub fn flag(&mut self, rule: &'static Rule, value: Json<'a>, field: &'static str) {
        if value.exists() && self.found.len() < MAX_VIOLATIONS {
            self.found.push(Violation { rule, value, field });
        }
    }

    /// A string field, read as `""` if it is absent.
    pub fn text(&mut self, value: Json<'a>, field: &'static str, valid: impl Fn(&str) -> bool) {
        self.require(!value.exists() || valid(&value.get(field).text()), value, field);
    }

    /// A string field that may be empty or absent.
    pub fn optional_text(&mut self, value: Json<'a>, field: &'static str, valid: impl Fn(&str) -> bool) {
        self.text(value, field, |text| text.is_empty() || valid(text));
    }

    /// A pointer to a string: it may be absent, but `""` is a value like any other.
    pub fn pointer_text(&mut self, value: Json<'a>, field: &'static str, valid: impl Fn(&str) -> bool) {
        if value.has(field) {
            self.text(value, field, valid);
        }
    }

    pub fn present(&mut self, value: Json<'a>, field: &'static str) {
        self.require(!value.get(field).is_empty(), value, field);
    }

    pub fn forbid(&mut self, value: Json<'a>, field: &'static str) {
        self.require(!value.has(field), value, field);
    }

    /// An enum. List `""` if the field may be left out.
    pub fn one_of(&mut self, value: Json<'a>, field: &'static str, values: &[&str]) {
        self.text(value, field, |text| values.contains(&text));
    }

    /// An enum that is still growing, or may be left out. A known value in the wrong case is no new one.
    pub fn open_enum(&mut self, value: Json<'a>, field: &'static str, known: &[&str]) {
        let is_new = |text: &str| may_be_enum_value(text) && !known.iter().any(|it| it.eq_ignore_ascii_case(text));
        self.optional_text(value, field, |text| known.contains(&text) || is_new(text));
    }

    /// An integer field that may be absent.
    pub fn within(&mut self, value: Json<'a>, field: &'static str, range: impl RangeBounds<i64>) {
        self.require(value.get(field).int().is_none_or(|int| range.contains(&int)), value, field);
    }

    /// No two items may share a string field, empty ones aside.
    pub fn unique(&mut self, items: impl IntoIterator<Item = Json<'a>>, field: &'static str) {
        let mut seen = Seen::default();
        for item in items {
            let text = item.get(field).text();
            self.require(text.is_empty() || seen.insert(text), item, field);
        }
    }

    /// A union must have one of its `known` members, unless it has another key: a newer version may know that one.
    pub fn exactly_one(&mut self, union: Json<'a>, known: &[&str], beside: &[&str]) {
        let set = known.iter().filter(|name| union.has(name)).count();
        let unknown = |(key, value): (Json<'_>, Json<'_>)| !value.is_null() && !beside.iter().any(|name| key.is(name));
        self.require(set == 1 || (set == 0 && union.members().any(unknown)), union, "");
    }
}

/// A set that costs no hashing while it is small, as nearly all of them are.
pub(super) struct Seen<T> {
    few: Vec<T>,
    many: Option<HashSet<T>>,
}

impl<T> Default for Seen<T> {
    fn default() -> Self {
        Self { few: Vec::new(), many: None }
    }
}

impl<T: Eq + Hash> Seen<T> {
    pub fn contains(&self, value: &T) -> bool {
        self.few.contains(value) || self.many.as_ref().is_some_and(|many| many.contains(value))
    }

    /// Whether the value is new.
    pub fn insert(&mut self, value: T) -> bool {
        if self.contains(&value) {
            return false;
        }
        if self.few.len() < 16 {
            self.few.push(value);
        } else {
            self.many.get_or_insert_default().insert(value);
        }
        true
    }
}

impl<T: Eq + Hash> FromIterator<T> for Seen<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut seen = Self::default();
        for value in values {
            seen.insert(value);
        }
        seen
    }
}
