//! The policies, and what each does with an assessment.

use super::assessment::Assessment;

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
