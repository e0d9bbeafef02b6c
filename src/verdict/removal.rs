//! The fields that a patch takes away. A webhook built on old Go types strips whatever it does not know.
//!
//! Only what the patch touched is compared, so the cost follows the patch.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};

use super::case::{Case, Declaration};
use super::fault::{Fault, LateStage, Reason, printable};
use super::json::{Json, Kind, Scan, Step};
use super::schema::canonical;
use super::{defaults, pointer};

/// The most removed fields that are reported for one patch.
const MAX_REPORTED: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Removed {
    pub pointer: String,
    /// The pointer with `*` for each index, and for each key that a user chooses.
    pub field: String,
}

/// `KEEP`: pointers, in which `*` stands for any one segment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Keep(Vec<Vec<String>>);

impl Keep {
    pub fn parse(text: &str) -> Result<Self, String> {
        let pointer = |text: &str| {
            let segments: Vec<_> = pointer::segments(text).map(Cow::into_owned).collect();
            let is_sound = |key: &String| key == "*" || !(key.is_empty() || key.contains(['*', ' ']));
            let problem = || format!("{text:?} is not a pointer such as /spec/initContainers/*/restartPolicy");
            (text.starts_with('/') && segments.iter().all(is_sound)).then_some(segments).ok_or_else(problem)
        };
        text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(pointer).collect::<Result<_, _>>().map(Self)
    }
}

/// Fails if the patch removes what is to be kept.
pub(super) fn find(case: &Case<'_>, keep: &Keep, after: Json<'_>) -> Result<Vec<Removed>, Box<Fault>> {
    let mut walk = Walk { case, keep, path: Vec::new(), removed: Vec::new(), lost: None };
    walk.compare(case.review.field("object"), after);
    let Some(pointer) = walk.lost else { return Ok(walk.removed) };
    let fault = Fault::new(Reason::PatchInvalid, "kept-field", "the patch removes a field that FAILOPEN_KEEP lists");
    Err(fault
        .at(&pointer)
        .hint("Build the patch from the raw object, so that no field is lost.")
        .in_stage(LateStage::Keep)
        .into())
}

struct Walk<'w> {
    case: &'w Case<'w>,
    keep: &'w Keep,
    path: Vec<Step<'static>>,
    removed: Vec<Removed>,
    /// The first pointer whose removal `keep` forbids.
    lost: Option<String>,
}

impl Walk<'_> {
    fn compare(&mut self, before: Json<'_>, after: Json<'_>) {
        if after.is_null() {
            return self.note(before);
        }
        read(before, |before| {
            read(after, |after| match (before.kind(), after.kind()) {
                (Kind::Map, Kind::Map) => self.members(before, after),
                (Kind::List, Kind::List) => self.items(before, after),
                _ => {}
            })
        });
    }

    fn descend(&mut self, step: impl FnOnce() -> Step<'static>, before: Json<'_>, after: Json<'_>) {
        let is_container = matches!(before.kind(), Kind::Map | Kind::List | Kind::Unread);
        if !is_same(before, after) && (is_container || after.is_null()) {
            self.path.push(step());
            self.compare(before, after);
            self.path.pop();
        }
    }

    fn members(&mut self, before: Json<'_>, after: Json<'_>) {
        // Most members are still in their order, so the index is seldom needed.
        let (mut in_order, mut index) = (after.members().peekable(), None);
        for (key, value) in before.members() {
            let key = key.text();
            let kept = in_order.next_if(|(other, _)| other.is(&key)).map(|(_, value)| value).unwrap_or_else(|| {
                let index = index.get_or_insert_with(|| {
                    after.members().map(|(key, it)| (key.text(), it)).collect::<HashMap<_, _>>()
                });
                index.get(&key).copied().unwrap_or_default()
            });
            if !self.is_the_servers(&key) {
                self.descend(|| Step::Key(Cow::Owned(key.into_owned())), value, kept);
            }
        }
    }

    /// The apiserver writes these itself, whatever the patch does.
    fn is_the_servers(&self, key: &str) -> bool {
        match &self.path[..] {
            [] => key == "status" && self.case.is_built_in && !self.case.review.field("subResource").is("status"),
            [Step::Key(parent)] => key == "managedFields" && parent == "metadata",
            _ => false,
        }
    }

    /// An item is followed to wherever it has shifted: as itself, as an equal copy, by its name, and last by its order.
    fn items(&mut self, before: Json<'_>, after: Json<'_>) {
        let mut untouched = after.items().filter(|item| !item.touched()).peekable();
        let mut old: Vec<_> = before
            .items()
            .enumerate()
            .filter(|(_, it)| untouched.next_if(|other| is_same(*it, *other)).is_none())
            .collect();
        if old.is_empty() {
            return;
        }
        let mut new: Vec<_> = after.items().filter(|item| item.touched()).chain(untouched).map(Some).collect();
        let identities: [fn(Json<'_>) -> Option<String>; 3] = [
            |item| Some(canonical(item)),
            |item| item.has("name").then(|| item.get("name").text().into()),
            |_| Some(String::new()),
        ];
        for identity in identities {
            let mut waiting: HashMap<String, VecDeque<&mut Option<Json<'_>>>> = HashMap::new();
            for (key, slot) in new.iter_mut().filter_map(|slot| Some((identity((*slot)?)?, slot))) {
                waiting.entry(key).or_default().push_back(slot);
            }
            old.retain(|&(index, item)| {
                let found = identity(item).and_then(|key| waiting.get_mut(&key)?.pop_front()?.take());
                found.map(|found| self.descend(|| Step::Index(index), item, found)).is_none()
            });
        }
        old.into_iter().for_each(|(index, item)| self.descend(|| Step::Index(index), item, Json::ABSENT));
    }

    fn note(&mut self, value: Json<'_>) {
        if !holds(value, None) {
            return;
        }
        let pointer = || printable(&pointer::of(self.path.iter().cloned()), 200);
        let is_kept = |pattern: &Vec<String>| {
            let rest = pattern.get(self.path.len()..);
            rest.is_some()
                && pattern.iter().zip(&self.path).all(|(wanted, step)| fits(wanted, step))
                && holds(value, rest)
        };
        if self.lost.is_none() && self.keep.0.iter().any(is_kept) {
            self.lost = Some(pointer());
        }
        if self.removed.len() < MAX_REPORTED && self.is_loss(value) {
            let field = printable(&pointer::of(self.case.generalise(&self.path)), 200);
            if self.removed.iter().all(|known| known.field != field) {
                self.removed.push(Removed { pointer: pointer(), field });
            }
        }
    }

    /// Whether the object means something else without this value at the present path.
    fn is_loss(&self, value: Json<'_>) -> bool {
        let Some((last, parents)) = self.path.split_last() else { return true };
        self.has_meaning(parents.iter().fold(self.case.root(), Declaration::child), last, value)
    }

    fn has_meaning(&self, parent: Declaration<'_>, step: &Step<'_>, value: Json<'_>) -> bool {
        read(value, |value| match value.kind() {
            Kind::Map => {
                let map = parent.child(step);
                value.members().any(|(key, member)| self.has_meaning(map, &Step::Key(key.text()), member))
            }
            Kind::List => holds(value, None),
            Kind::String => !value.is_empty(),
            _ => !value.is_empty() && (!is_zero(value.raw()) || self.zero_counts(parent, step)),
        })
    }

    /// Whether a 0 or a `false` here differs from nothing. Elsewhere, Go leaves those out as a matter of course.
    fn zero_counts(&self, parent: Declaration<'_>, step: &Step<'_>) -> bool {
        let (Some(name), field) = (parent.field(step), parent.child(step)) else { return true };
        match field.shape.and_then(|shape| shape.default.as_deref()) {
            Some(default) => !is_zero(default),
            // The apiserver writes a zero only for a pointer, so in a field that is newer than our types it may count.
            None => (self.case.is_built_in && field.ty.is_none()) || defaults::zero_differs_from_absent(name),
        }
    }
}

fn is_zero(scalar: &str) -> bool {
    scalar == "false" || scalar.parse() == Ok(0.0)
}

/// Whether the patch left a value alone, so that it is still the very same text.
fn is_same(before: Json<'_>, after: Json<'_>) -> bool {
    !after.touched() && after.exists() && before.raw().as_ptr() == after.raw().as_ptr()
}

fn fits(wanted: &str, step: &Step<'_>) -> bool {
    wanted == "*"
        || match step {
            Step::Key(key) => key == wanted,
            Step::Index(index) => wanted.parse() == Ok(*index),
        }
}

/// Whether there is anything but nulls, empty strings and empty containers at `pattern` inside a value.
fn holds(value: Json<'_>, pattern: Option<&[String]>) -> bool {
    let (first, rest) = pattern.and_then(<[String]>::split_first).unzip();
    read(value, |value| {
        let members = value.members().map(|(key, member)| (Step::Key(key.text()), member));
        let mut children = members.chain(value.items().enumerate().map(|(index, item)| (Step::Index(index), item)));
        match value.kind() {
            Kind::Map | Kind::List => {
                children.any(|(step, child)| first.is_none_or(|it| fits(it, &step)) && holds(child, rest))
            }
            _ => first.is_none() && !value.is_empty(),
        }
    })
}

fn read<T>(value: Json<'_>, look: impl FnOnce(Json<'_>) -> T) -> T {
    match value.kind() {
        Kind::Unread => look(Json(&Scan::TRUSTED.read(value.raw()).unwrap_or_default())),
        _ => look(value),
    }
}
