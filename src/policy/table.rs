//! The policy table: what the webhook did, and what each policy does about it.

use std::ops::RangeInclusive;

use regex_lite::Regex;

use crate::verdict::envelope::Envelope;
use crate::verdict::{Effects, Fault, HooksOnPath, Reason, Removed, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    Ignore,
    Inherit,
    /// Mends a bad patch, or else forwards it.
    Repair,
    Fail,
}

impl Policy {
    pub fn parse(text: &str) -> Result<Self, String> {
        let known = [Self::Ignore, Self::Inherit, Self::Repair, Self::Fail]
            .into_iter()
            .find(|policy| policy.name().eq_ignore_ascii_case(text.trim()));
        // People read Fail as "make it fail".
        let watch = text.trim().eq_ignore_ascii_case("Watch").then_some(Self::Fail);
        known.or(watch).ok_or_else(|| format!("{text:?} is not Ignore, Inherit, Repair or Fail (also called Watch)"))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ignore => "Ignore",
            Self::Inherit => "Inherit",
            Self::Repair => "Repair",
            Self::Fail => "Fail",
        }
    }

    pub fn action(self, assessment: &Assessment) -> Action {
        match (assessment, self) {
            (Assessment::Sound(_) | Assessment::Notable(_) | Assessment::Unjudged(_), _) => Action::Forward,
            (Assessment::BadAnswer { .. }, Self::Fail) => Action::Forward,
            // An error would do for an Ignore hook what an allow does.
            (Assessment::BadAnswer { mended: None, .. }, Self::Repair) => Action::Forward,
            (Assessment::BadAnswer { mended: Some(_), .. }, _) => Action::Repair,
            (Assessment::BadAnswer { .. } | Assessment::FailedCall(_) | Assessment::NoAnswer(_), Self::Ignore) => {
                Action::Allow
            }
            (Assessment::FailedCall(_), _) => Action::Forward,
            (Assessment::BadAnswer { .. } | Assessment::NoAnswer(_) | Assessment::Unanswerable(_), _) => Action::Error,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Forward,
    Allow,
    Error,
    Repair,
    /// The caller left first.
    Abandon,
}

impl Action {
    /// The `outcome` label.
    pub fn outcome(self) -> &'static str {
        match self {
            Self::Forward => "forwarded",
            Self::Allow => "allowed",
            Self::Error => "errored",
            Self::Repair => "repaired",
            Self::Abandon => "abandoned",
        }
    }
}

// What the webhook did: a row of the policy table.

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

// Which denials the operator counts as errors.

#[derive(Clone, Debug, Default)]
pub(crate) struct Errors {
    pub codes: Codes,
    pub messages: Option<Regex>,
}

impl Errors {
    /// One that matches any text would turn every denial into an allow, and is more likely a slip, such as a last `|`.
    pub fn parse_messages(text: &str) -> Result<Regex, String> {
        let pattern = Regex::new(text).map_err(|error| format!("is not a regular expression: {error}"))?;
        if pattern.is_match("") {
            Err("matches the empty message, and so perhaps every denial".to_owned())
        } else {
            Ok(pattern)
        }
    }
}

/// Status codes and ranges, such as `500,502-504`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Codes(Vec<RangeInclusive<i64>>);

impl Codes {
    pub fn parse(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            let code = |text: &str| text.trim().parse::<i64>().ok().filter(|code| (100..=599).contains(code));
            let range = code(low).zip(code(high)).map(|(low, high)| low..=high).filter(|range| !range.is_empty());
            range.ok_or_else(|| format!("{:?} is not a code from 100 to 599, or a range such as 502-504", part.trim()))
        };
        text.split(',').filter(|part| !part.trim().is_empty()).map(range).collect::<Result<_, _>>().map(Self)
    }

    pub fn contains(&self, code: i64) -> bool {
        self.0.iter().any(|range| range.contains(&code))
    }
}

// Whether a request went on without its webhook, as far as we can know.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Skip {
    Certain,
    /// The call failed, and we do not know what the apiserver made of that.
    Possible,
}

impl Skip {
    /// `None` if the webhook's answer took effect, or the request was refused.
    pub(super) fn of(action: Action, assessment: &Assessment, hooks: HooksOnPath) -> Option<Self> {
        let is_failed_call = match (action, assessment) {
            (Action::Allow, _) => return Some(Self::Certain),
            (Action::Error, _) | (Action::Forward, Assessment::FailedCall(_)) => true,
            // The time that ran out may have been the client's, and then the request failed.
            (Action::Abandon, Assessment::NoAnswer(_)) => false,
            // Newer apiservers count this as a failed call, and older ones refuse the request.
            (Action::Forward, _) if assessment.reason() == Reason::PatchUndecodable => false,
            _ => return None,
        };
        (!hooks.all_fail).then_some(if is_failed_call && hooks.all_ignore { Self::Certain } else { Self::Possible })
    }
}
