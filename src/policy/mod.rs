//! Request and verdict in, action out.

mod codes;
pub(crate) mod deadline;
mod finding;
mod rules;
mod selector;

use crate::verdict::envelope::Envelope;
use crate::verdict::review::Review;
use crate::verdict::{self, Checks, Options, Schemas};
pub(crate) use codes::Codes;
pub(crate) use finding::Finding;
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
    pub checks: Checks,
    pub repair: bool,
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

    /// The choice, if the path alone settles it, as it does when there are no rules.
    pub fn choose_by_path(&self, path: &str) -> Option<Choice> {
        match self.rules.for_path(path).next() {
            None => Some(self.fallback()),
            Some((index, rule)) => rule.names_only_paths().then_some(Choice { policy: rule.policy, rule: Some(index) }),
        }
    }

    /// `review` must have been read as far as [`Rules::reach`].
    pub fn choose(&self, path: &str, review: &Review<'_>) -> Choice {
        let found = self.rules.first_match(path, review);
        found.map_or(self.fallback(), |(index, policy)| Choice { policy, rule: Some(index) })
    }

    /// Judges the answer to `request`.
    pub fn examine(&self, choice: Choice, request: &[u8], answer: Envelope, schemas: Option<&dyn Schemas>) -> Finding {
        let error_codes = choice.rule.and_then(|index| self.rules.error_codes(index)).unwrap_or(&self.error_codes);
        let options = Options { checks: self.checks, repair: self.repair && choice.policy != Policy::Fail, schemas };
        Finding::of(answer, error_codes, |patch| verdict::judge(request, patch, options))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_settles_the_choice_unless_an_earlier_rule_looks_further() {
        let rules = "[{paths: [/a], operations: [CREATE], policy: Fail}, {paths: [/a, /b/*], policy: Ignore}]";
        let policies = Policies {
            default: Policy::Inherit,
            error_codes: Codes::default(),
            rules: Rules::parse(rules).unwrap(),
            checks: Checks::Validate,
            repair: false,
        };
        let chosen = |path| policies.choose_by_path(path).map(|choice| (choice.policy, choice.rule));
        assert_eq!(chosen("/a"), None);
        assert_eq!(chosen("/b/pods"), Some((Policy::Ignore, Some(1))));
        assert_eq!(chosen("/c"), Some((Policy::Inherit, None)));
    }
}
