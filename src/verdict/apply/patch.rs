//! The operations of a patch, the pointers in them, and why one does not apply.

use std::borrow::Cow;

use crate::verdict::fault::{Fault, Reason, Stop};
use crate::verdict::json::{Json, Kind, Scan, ScanError, Token};
use crate::verdict::pointer::segments;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Add,
    Remove,
    Replace,
    Move,
    Copy,
    Test,
}

/// The apiserver reads members only as it needs them, so whatever is missing fails later, or never.
pub(super) struct Operation<'a> {
    pub source: Json<'a>,
    pub verb: Option<Verb>,
    pub path: Option<Cow<'a, str>>,
    pub from: Option<Cow<'a, str>>,
    pub value: Json<'a>,
}

/// A patch decodes as a list of maps, in which null counts as either.
pub(in crate::verdict) fn read(text: &str) -> Result<Vec<Token<'_>>, Stop> {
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

pub(super) fn operations(patch: Json<'_>) -> impl Iterator<Item = Operation<'_>> {
    patch.items().map(|source| {
        let [mut op, mut path, mut from, mut value] = [Json::ABSENT; 4];
        // Keys match by exact case, and the last of two wins.
        for (key, member) in source.members() {
            match &*key.text() {
                "op" => op = member,
                "path" => path = member,
                "from" => from = member,
                "value" => value = member,
                _ => {}
            }
        }
        let [path, from] = [path, from].map(|pointer| (pointer.kind() == Kind::String).then(|| pointer.text()));
        let verb = match &*op.text() {
            "add" => Some(Verb::Add),
            "remove" => Some(Verb::Remove),
            "replace" => Some(Verb::Replace),
            "move" => Some(Verb::Move),
            "copy" => Some(Verb::Copy),
            "test" => Some(Verb::Test),
            _ => None,
        };
        Operation { source, verb, path, from, value }
    })
}

/// The operation most likely to have caused a fault found at `value`, whose pointer is `pointer`.
///
/// That is the one whose text holds the value, or else the last of those whose path comes nearest.
pub(in crate::verdict) fn blame(patch: Json<'_>, value: Json<'_>, pointer: &str) -> Option<usize> {
    let score = |operation: &Operation<'_>| {
        let wrote_it = operation.value.0.iter().any(|token| std::ptr::eq(token.text, value.raw()));
        let nearness = |path: &Option<Cow<'_, str>>| {
            let pairs = segments(path.as_deref().unwrap_or_default()).zip(segments(pointer));
            pairs.take_while(|(ours, theirs)| ours == theirs || ours == "-").count()
        };
        let moved_from = if operation.verb == Some(Verb::Move) { nearness(&operation.from) } else { 0 };
        (wrote_it, nearness(&operation.path).max(moved_from))
    };
    let edits = operations(patch).enumerate().filter(|(_, operation)| operation.verb != Some(Verb::Test));
    edits.max_by_key(|(_, operation)| score(operation)).map(|(index, _)| index)
}

// Why an operation does not apply, and the words for that.

/// Why one operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    UnknownVerb,
    NoPointer,
    NoParent,
    NoSource,
    NoKey,
    BadIndex,
    TestFailed,
    NoValue,
    ScalarRoot,
    CopyLimit,
    /// A limit of ours, which says nothing about the patch.
    Limit,
}

impl Failure {
    pub fn explain(self, index: usize, operation: &Operation<'_>) -> Stop {
        let (rule, problem, hint) = match self {
            Self::Limit => return Stop::Limit,
            Self::UnknownVerb => (
                "unknown-op",
                "op is not add, remove, replace, move, copy or test",
                "Write op, path, from and value, and the verb, in lower case.",
            ),
            Self::NoPointer => ("no-pointer", "path or from is missing or not a string", "Give a JSON pointer."),
            Self::NoParent => (
                "missing-parent",
                "doc is missing path: its parent does not exist",
                "Add the parent map or list first, start the path with /, and write a / inside a key as ~1.",
            ),
            Self::NoSource => ("missing-source", "from does not exist", "Move or copy only what the object has."),
            Self::NoKey => ("missing-key", "there is nothing to remove", "Remove only what the object has."),
            Self::BadIndex => (
                "bad-index",
                "the list has no such index",
                "Append with /-, and remember that earlier operations shift the indices.",
            ),
            Self::TestFailed => (
                "test-failed",
                "the test does not hold",
                "The apiserver compares text: 1 is not 1.0, and an escaped character is not a plain one.",
            ),
            Self::NoValue => ("no-value", "the operation needs a value", "Give a value, if only null."),
            Self::ScalarRoot => {
                ("scalar-root", "the whole object cannot be replaced with a scalar", "Give the path of a field.")
            }
            Self::CopyLimit => ("copy-limit", "the copies add more than 3 MiB", "Copy less."),
        };
        let pointer = if self == Self::NoSource { &operation.from } else { &operation.path };
        let fault = Fault::new(Reason::PatchApply, rule, problem).hint(hint).by(Some(index));
        Stop::from(match pointer.as_deref() {
            None | Some("") => fault,
            Some(pointer) => fault.at(pointer),
        })
    }
}
