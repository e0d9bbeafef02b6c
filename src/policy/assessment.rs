//! What the webhook did: a row of the policy table.

use regex_lite::Regex;

use super::errors::Codes;
use crate::verdict::envelope::Envelope;
use crate::verdict::{Effects, Fault, Reason, Removed, Verdict};

#[derive(Debug)]
pub(crate) enum Assessment {
    /// A good answer, a denial, or something that is not ours to judge.
    Sound(Reason),
    /// A patch that the apiserver accepts, and that takes fields away or is a hazard.
    Notable(Effects),
    /// We could not judge the answer.
    Unjudged(Fault),
    /// A bad patch or a listed error code, which would block the request whatever its `failurePolicy`.
    BadAnswer {
        fault: Fault,
        mended: Option<String>,
    },
    FailedCall(Fault),
    NoAnswer(Fault),
    /// No answer, and an allow is out of the question: a denial had begun, or the request was not ours to judge.
    Unanswerable(Fault),
}

impl Assessment {
    /// What an answer comes to. `judge` is asked only if there is a patch.
    pub(super) fn of(
        envelope: Envelope,
        (codes, messages): (&Codes, Option<&Regex>),
        judge: impl FnOnce(&[u8]) -> Verdict,
    ) -> Self {
        match envelope {
            Envelope::Allowed { patch } if patch.is_empty() => Self::Sound(Reason::Ok),
            Envelope::Allowed { patch } => Self::of_verdict(judge(&patch)),
            Envelope::Denied { code, message } => {
                let problem = match code.filter(|&code| codes.contains(code)) {
                    Some(code) => format!("the webhook reported an error, with code {code}"),
                    None if messages.is_some_and(|it| it.is_match(&message)) => {
                        "the webhook reported an error".to_owned()
                    }
                    None => return Self::Sound(Reason::Denied),
                };
                let fault = Fault::plain(Reason::ErrorCode, problem).hint("Look for the error in the webhook's log.");
                Self::BadAnswer { fault: fault.quoting(message), mended: None }
            }
            Envelope::Opaque => Self::Sound(Reason::Opaque),
            Envelope::Failed(fault) => Self::FailedCall(fault),
            Envelope::Limit => Self::of_verdict(Verdict::Limit),
        }
    }

    fn of_verdict(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Good(effects) if effects.removed.is_empty() && effects.hazards.is_empty() => {
                Self::Sound(Reason::Ok)
            }
            Verdict::Good(effects) => Self::Notable(effects),
            Verdict::Bad { fault, mended } => Self::BadAnswer { fault: *fault, mended },
            Verdict::Limit => Self::Unjudged(Fault::plain(Reason::CheckLimit, "too deep or too large to check")),
        }
    }

    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Sound(_) | Self::Notable(_) => None,
            Self::Unjudged(fault)
            | Self::BadAnswer { fault, .. }
            | Self::FailedCall(fault)
            | Self::NoAnswer(fault)
            | Self::Unanswerable(fault) => Some(fault),
        }
    }

    pub fn removed(&self) -> &[Removed] {
        if let Self::Notable(effects) = self { &effects.removed } else { &[] }
    }

    /// Its fault, or else its hazards.
    pub fn problems(&self) -> &[Fault] {
        match self {
            Self::Notable(effects) => &effects.hazards,
            _ => self.fault().map_or(&[], std::slice::from_ref),
        }
    }

    pub fn mended(&self) -> Option<&str> {
        match self {
            Self::BadAnswer { mended, .. } => mended.as_deref(),
            _ => None,
        }
    }

    pub fn reason(&self) -> Reason {
        match self {
            Self::Sound(reason) => *reason,
            Self::Notable(_) => Reason::Ok,
            other => other.fault().map_or(Reason::Internal, |fault| fault.reason),
        }
    }
}
