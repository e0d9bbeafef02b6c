//! What `failopen check` prints.

use serde::Serialize;

use crate::policy::{Action, Assessment, Choice};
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
    pub fn new(assessment: &'a Assessment, choice: &Choice) -> Self {
        let fault = assessment.problems().first();
        Self {
            verdict: match assessment.reason() {
                _ if fault.is_some() => "fault",
                Reason::Denied => "denied",
                _ => "good",
            },
            reason: assessment.reason().label(),
            stage: fault.map(Fault::stage),
            operation: fault.and_then(|fault| fault.operation),
            pointer: fault.and_then(|fault| fault.pointer.as_deref()),
            rule: fault.map(|fault| fault.rule),
            message: fault.map(|fault| &*fault.problem),
            hint: fault.map(|fault| fault.hint),
            policy: choice.policy.name(),
            policy_rule: choice.rule,
            policy_file_rule: choice.file_rule,
            outcome: choice.policy.action(assessment).outcome(),
            removed: assessment.removed().iter().map(|removed| removed.pointer.as_str()).collect(),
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
        let fate = [("policy", &*format!("{}, by {by}", self.policy)), ("outcome", does)]
            .map(|(name, value)| row(name, value));
        [self.heading()].into_iter().chain(self.details()).chain(fate).collect()
    }

    pub fn heading(&self) -> String {
        match self.message {
            Some(message) => format!("fault: {message}"),
            None if self.reason == Reason::Opaque.label() => "good, as far as failopen can read this answer".to_owned(),
            None => self.verdict.to_owned(),
        }
    }

    pub fn details(&self) -> Vec<String> {
        let operation = self.operation.map(|index| index.to_string());
        let hint = self.hint.filter(|hint| !hint.is_empty());
        let rows = [
            ("stage", self.stage),
            ("operation", operation.as_deref()),
            ("pointer", self.pointer),
            ("rule", self.rule),
            ("hint", hint),
        ];
        let removed = self.removed.iter().map(|pointer| ("removes", Some(*pointer)));
        removed.chain(rows).filter_map(|(name, value)| Some(row(name, value?))).collect()
    }

    /// The server would forward such a patch, since each is good by itself.
    pub fn changes_again(&mut self, pointer: &'a str) {
        (self.verdict, self.rule, self.pointer) = ("fault", Some("changes-again"), Some(pointer));
        self.message = Some("called again on the object that it has patched, the webhook changes it again");
        self.hint = Some("Look for what the webhook adds before adding it.");
    }

    /// For `--expect-patch`. It is said of the first call, and means all of them.
    pub fn lacks_patch(&mut self) {
        (self.verdict, self.rule) = ("fault", Some("no-patch"));
        self.message = Some("no answer changed an object, in this call or any other");
        self.hint =
            Some("Check the URL's path, and that an object has the label or annotation that the webhook wants.");
    }

    pub fn reason(&self) -> &'static str {
        self.reason
    }

    pub fn is_fault(&self) -> bool {
        self.verdict == "fault"
    }

    pub fn has_remarks(&self) -> bool {
        self.is_fault() || self.reason != Reason::Ok.label() || !self.removed.is_empty()
    }
}

pub(super) fn row(name: &str, value: &str) -> String {
    format!("  {:11}{value}", format!("{name}:"))
}
