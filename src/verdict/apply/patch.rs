//! The operations of a patch, and the pointers in them.

use std::borrow::Cow;

use crate::verdict::fault::{Fault, Stop};
use crate::verdict::json::{Json, Kind, Scan, ScanError, Token};
use crate::verdict::pointer::segments;
use crate::verdict::reason::Reason;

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
