//! Why an operation does not apply, and the words for that.

use super::patch::Operation;
use crate::verdict::fault::{Fault, Stop};
use crate::verdict::reason::Reason;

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
