//! What went wrong, in words that hold no value from the object or the patch.

use std::borrow::Cow;
use std::fmt;

use super::json::{Json, ScanError};

/// Long enough for real pointers, and short enough to leave room for the rule in a 256-character warning.
const MAX_POINTER: usize = 100;
pub(super) const INCOMPLETE: &str = "incomplete";

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub reason: Reason,
    pub rule: &'static str,
    pub problem: Cow<'static, str>,
    pub hint: &'static str,
    /// Index of the patch operation to blame.
    pub operation: Option<usize>,
    pub pointer: Option<String>,
    stage: Option<LateStage>,
    /// The message of a denial that counts as an error. It may quote the object, so it is never displayed or logged.
    pub for_requester: Option<Box<str>>,
}

/// The stages after `validate`, which share its reason.
#[derive(Clone, Copy, Debug)]
pub(super) enum LateStage {
    Admit,
    Keep,
    /// One that has its rule's name.
    Hazard,
    /// The hazard that several rules of `validate` find.
    Incomplete,
}

impl Fault {
    pub fn new(reason: Reason, rule: &'static str, problem: impl Into<Cow<'static, str>>) -> Self {
        let (problem, stage) = (problem.into(), None);
        Self { reason, rule, problem, hint: "", operation: None, pointer: None, stage, for_requester: None }
    }

    /// A fault that has no rule beyond its reason.
    pub fn plain(reason: Reason, problem: impl Into<Cow<'static, str>>) -> Self {
        Self::new(reason, reason.label(), problem)
    }

    pub fn hint(self, hint: &'static str) -> Self {
        Self { hint, ..self }
    }

    pub(super) fn in_stage(self, stage: LateStage) -> Self {
        Self { stage: Some(stage), ..self }
    }

    pub fn stage(&self) -> &'static str {
        match self.stage {
            Some(LateStage::Admit) => "admit",
            Some(LateStage::Keep) => "keep",
            Some(LateStage::Hazard | LateStage::Incomplete) => "hazard",
            None => self.reason.stage(),
        }
    }

    /// The name of its hazard, if it is one.
    pub fn hazard(&self) -> Option<&'static str> {
        match self.stage? {
            LateStage::Hazard => Some(self.rule),
            LateStage::Incomplete => Some(INCOMPLETE),
            LateStage::Admit | LateStage::Keep => None,
        }
    }

    pub fn at(self, pointer: &str) -> Self {
        Self { pointer: Some(printable(pointer, MAX_POINTER)), ..self }
    }

    pub fn quoting(self, message: String) -> Self {
        Self { for_requester: Some(message.into()), ..self }
    }

    pub fn by(self, operation: Option<usize>) -> Self {
        Self { operation, ..self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.operation, &self.pointer) {
            (Some(index), Some(pointer)) => write!(out, "operation {index} at {pointer}: ")?,
            (Some(index), None) => write!(out, "operation {index}: ")?,
            (None, Some(pointer)) => write!(out, "at {pointer}: ")?,
            (None, None) => {}
        }
        write!(out, "{} ({})", self.problem, self.rule)
    }
}

/// Why the stages ended early.
pub(super) enum Stop {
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
pub(super) struct Located<'a> {
    pub fault: Box<Fault>,
    pub value: Json<'a>,
    pub field: &'static str,
}

/// Text from outside as one line of at most `limit` printable ASCII characters.
///
/// The apiserver discards a warning that holds a control character, and a terminal would obey one.
pub(crate) fn printable(text: &str, limit: usize) -> String {
    let plain = |c: char| if matches!(c, ' '..='~') { c } else { '?' };
    match text.chars().nth(limit) {
        None => text.chars().map(plain).collect(),
        Some(_) => text.chars().take(limit.saturating_sub(3)).map(plain).chain("...".chars()).collect(),
    }
}

// Why a request ended as it did: the log field, the metric label and the audit annotation.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reason {
    Ok,
    Denied,
    NotReview,
    Opaque,
    PatchUndecodable,
    PatchApply,
    PatchDecode,
    PatchInvalid,
    ErrorCode,
    HttpError,
    BadEnvelope,
    Unreachable,
    Hangup,
    Timeout,
    TooLarge,
    BufferFull,
    CheckLimit,
    Internal,
    Cancelled,
}

impl Reason {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Denied => "denied",
            Self::NotReview => "not_review",
            Self::Opaque => "opaque",
            Self::PatchUndecodable => "patch_undecodable",
            Self::PatchApply => "patch_apply",
            Self::PatchDecode => "patch_decode",
            Self::PatchInvalid => "patch_invalid",
            Self::ErrorCode => "error_code",
            Self::HttpError => "http_error",
            Self::BadEnvelope => "bad_envelope",
            Self::Unreachable => "unreachable",
            Self::Hangup => "hangup",
            Self::Timeout => "timeout",
            Self::TooLarge => "too_large",
            Self::BufferFull => "buffer_full",
            Self::CheckLimit => "check_limit",
            Self::Internal => "internal",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn is_bad_patch(self) -> bool {
        matches!(self, Self::PatchUndecodable | Self::PatchApply | Self::PatchDecode | Self::PatchInvalid)
    }

    /// The stage that finds a fault of this kind.
    pub fn stage(self) -> &'static str {
        match self {
            Self::PatchUndecodable | Self::PatchApply => "apply",
            Self::PatchDecode => "decode",
            Self::PatchInvalid => "validate",
            Self::ErrorCode | Self::HttpError | Self::BadEnvelope => "envelope",
            _ => "call",
        }
    }
}
