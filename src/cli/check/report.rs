//! What `failopen check` prints.

use serde::Serialize;

use crate::policy::{Action, Choice, Finding};
use crate::verdict::{Fault, Reason};

/// The fields of `--output json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report<'a> {
    verdict: &'static str,
    reason: &'static str,
    stage: Option<&'static str>,
    operation: Option<usize>,
    pointer: Option<&'a str>,
    rule: Option<&'static str>,
    message: Option<&'a str>,
    hint: Option<&'static str>,
    policy: &'static str,
    policy_rule: Option<usize>,
    policy_file_rule: Option<usize>,
    outcome: &'static str,
    /// Pointers to what a good patch takes away.
    removed: Vec<&'a str>,
}

impl<'a> Report<'a> {
    pub fn new(finding: &'a Finding, choice: &Choice) -> Self {
        let fault = finding.fault();
        Self {
            verdict: match finding.reason() {
                _ if fault.is_some() => "fault",
                Reason::Denied => "denied",
                _ => "good",
            },
            reason: finding.reason().label(),
            stage: fault.map(Fault::stage),
            operation: fault.and_then(|fault| fault.operation),
            pointer: fault.and_then(|fault| fault.pointer.as_deref()),
            rule: fault.map(|fault| fault.rule),
            message: fault.map(|fault| &*fault.problem),
            hint: fault.map(|fault| fault.hint),
            policy: choice.policy.name(),
            policy_rule: choice.rule,
            policy_file_rule: choice.file_rule,
            outcome: choice.policy.action(finding).outcome(),
            removed: finding.removed().iter().map(|removed| removed.pointer.as_str()).collect(),
        }
    }

    pub fn lines(&self, action: Action) -> Vec<String> {
        let does = match action {
            Action::Forward => "forwarded unchanged",
            Action::Allow => "allowed, without the webhook's answer",
            Action::Error | Action::Abandon => "errored, so that the webhook's failurePolicy decides",
            Action::Repair => "repaired",
        };
        let by = match (self.policy_file_rule, self.policy_rule) {
            (Some(index), _) => format!("rule {index} of FAILOPEN_RULES_FILE"),
            (_, Some(index)) => format!("rule {index} of FAILOPEN_RULES"),
            _ => "FAILOPEN_POLICY".to_owned(),
        };
        let (operation, policy) = (self.operation.map(|index| index.to_string()), format!("{}, by {by}", self.policy));
        let rows = [
            ("stage", self.stage),
            ("operation", operation.as_deref()),
            ("pointer", self.pointer),
            ("rule", self.rule),
            ("hint", self.hint),
            ("policy", Some(&policy)),
            ("outcome", Some(does)),
        ];
        let rows = self.removed.iter().map(|pointer| ("removes", Some(*pointer))).chain(rows);
        let rows = rows.filter_map(|(name, value)| Some(format!("  {:11}{}", format!("{name}:"), value?)));
        let heading = self.message.map_or_else(|| self.verdict.to_owned(), |message| format!("fault: {message}"));
        [heading].into_iter().chain(rows).collect()
    }
}
