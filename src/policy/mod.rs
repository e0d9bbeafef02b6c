//! Request and verdict in, action out.

mod codes;
pub(crate) mod deadline;
mod rules;
mod selector;

use crate::verdict::envelope::Envelope;
use crate::verdict::review::Review;
use crate::verdict::{Fault, Reason, Verdict};
pub(crate) use codes::Codes;
pub(crate) use rules::Rules;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    Ignore,
    Inherit,
    Fail,
}

impl Policy {
    pub fn parse(text: &str) -> Result<Self, String> {
        let known = [Self::Ignore, Self::Inherit, Self::Fail]
            .into_iter()
            .find(|policy| policy.name().eq_ignore_ascii_case(text.trim()));
        known.ok_or_else(|| format!("{text:?} is not Ignore, Inherit or Fail"))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ignore => "Ignore",
            Self::Inherit => "Inherit",
            Self::Fail => "Fail",
        }
    }

    pub fn action(self, finding: &Finding) -> Action {
        match (finding, self) {
            (Finding::Sound(_) | Finding::Unjudged(_), _) => Action::Forward,
            (Finding::BadAnswer { .. }, Self::Fail) => Action::Forward,
            (Finding::BadAnswer { mended: Some(_), .. }, _) => Action::Repair,
            (Finding::BadAnswer { .. } | Finding::FailedCall(_) | Finding::NoAnswer(_), Self::Ignore) => Action::Allow,
            (Finding::FailedCall(_), _) => Action::Forward,
            (Finding::BadAnswer { .. } | Finding::NoAnswer(_) | Finding::Unanswerable(_), _) => Action::Error,
        }
    }
}

/// What the webhook did: a row of the policy table.
#[derive(Debug)]
pub(crate) enum Finding {
    /// A good answer, a denial, or something that is not ours to judge.
    Sound(Reason),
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

impl Finding {
    /// What an envelope comes to, or the patch that is still to be judged.
    pub fn of_envelope(envelope: Envelope, error_codes: &Codes) -> Result<Self, Vec<u8>> {
        Ok(match envelope {
            Envelope::Allowed { patch } if patch.is_empty() => Self::Sound(Reason::Ok),
            Envelope::Allowed { patch } => return Err(patch),
            Envelope::Denied { code: Some(code) } if error_codes.contains(code) => {
                let fault = Fault::plain(Reason::ErrorCode, format!("the webhook reported an error, with code {code}"));
                Self::BadAnswer { fault: fault.hint("Look for the error in the webhook's log."), mended: None }
            }
            Envelope::Denied { .. } => Self::Sound(Reason::Denied),
            Envelope::Opaque => Self::Sound(Reason::Opaque),
            Envelope::Failed(fault) => Self::FailedCall(fault),
            Envelope::Limit => Self::of_verdict(Verdict::Limit),
        })
    }

    pub fn of_verdict(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Good => Self::Sound(Reason::Ok),
            Verdict::Bad { fault, mended } => Self::BadAnswer { fault: *fault, mended },
            Verdict::Limit => Self::Unjudged(Fault::plain(Reason::CheckLimit, "too deep or too large to check")),
        }
    }

    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Sound(_) => None,
            Self::Unjudged(fault)
            | Self::BadAnswer { fault, .. }
            | Self::FailedCall(fault)
            | Self::NoAnswer(fault)
            | Self::Unanswerable(fault) => Some(fault),
        }
    }

    pub fn reason(&self) -> Reason {
        match self {
            Self::Sound(reason) => *reason,
            other => other.fault().map_or(Reason::Internal, |fault| fault.reason),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Forward,
    Allow,
    Error,
    Repair,
}

impl Action {
    /// The `outcome` label.
    pub fn outcome(self) -> &'static str {
        match self {
            Self::Forward => "forwarded",
            Self::Allow => "allowed",
            Self::Error => "errored",
            Self::Repair => "repaired",
        }
    }
}

/// The settings that say how to treat a request.
#[derive(Debug)]
pub(crate) struct Policies {
    pub default: Policy,
    pub error_codes: Codes,
    pub rules: Rules,
}

/// How to treat one request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Choice {
    pub policy: Policy,
    /// The index of the rule that decided.
    pub rule: Option<usize>,
}

impl Policies {
    pub fn fallback(&self) -> Choice {
        Choice { policy: self.default, rule: None }
    }

    /// `review` must have been read as far as [`Rules::reach`].
    pub fn choose(&self, path: &str, review: &Review<'_>) -> Choice {
        self.rules
            .first_match(path, review)
            .map_or(self.fallback(), |(index, policy)| Choice { policy, rule: Some(index) })
    }

    pub fn error_codes(&self, choice: Choice) -> &Codes {
        choice.rule.and_then(|index| self.rules.error_codes(index)).unwrap_or(&self.error_codes)
    }
}
