//! What `failopen check` prints, for files and for `--url`.

use serde::Serialize;

use crate::cli::output::word;
use crate::policy::{Action, Assessment, Choice};
use crate::tools::check::objects::Source;
use crate::tools::check::{Denial, Outcome, Step};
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

// What `failopen check --url` prints.

/// The fields of `--output json`.
#[derive(Serialize)]
pub(super) struct Summary<'a> {
    verdict: &'static str,
    results: Vec<Entry<'a>>,
    #[serde(skip)]
    objects: usize,
}

#[derive(Serialize)]
struct Entry<'a> {
    file: &'a str,
    object: &'a str,
    step: Step,
    #[serde(flatten)]
    report: Report<'a>,
    /// Pointers to what the patch adds, and the apiserver would drop.
    unknown: &'a [String],
    denial: Option<&'a Denial>,
}

impl<'a> Summary<'a> {
    /// `None` if no call was made.
    pub fn new(outcomes: &'a [(&Source, Vec<Outcome>)], expects_patch: bool) -> Option<Self> {
        let all = || outcomes.iter().flat_map(|(source, steps)| steps.iter().map(|outcome| (*source, outcome)));
        let mut results: Vec<_> = all().map(|(source, outcome)| Entry::new(source, outcome)).collect();
        let is_idle = !all().any(|(_, outcome)| outcome.has_changed_object || outcome.assessment.fault().is_some());
        let first = results.first_mut()?;
        if expects_patch && is_idle {
            first.report.lacks_patch();
        }
        let has_fault = results.iter().any(|entry| entry.report.is_fault());
        Some(Self { verdict: if has_fault { "fault" } else { "good" }, results, objects: outcomes.len() })
    }

    pub fn has_fault(&self) -> bool {
        self.verdict == "fault"
    }

    /// Only the steps that have something to say, with those that say the same together.
    pub fn lines(&self) -> Vec<String> {
        let mut groups: Vec<(Vec<String>, Vec<&Entry<'_>>)> = Vec::new();
        for entry in self.results.iter().filter(|entry| entry.report.has_remarks() || !entry.unknown.is_empty()) {
            let identity = entry.identity();
            match groups.iter_mut().find(|(other, _)| *other == identity) {
                Some((_, alike)) => alike.push(entry),
                None => groups.push((identity, vec![entry])),
            }
        }
        let mut lines = Vec::new();
        for (_, alike) in groups {
            let mut places = alike.chunk_by(|a, b| (a.file, a.object) == (b.file, b.object)).filter_map(place);
            let Some((first, place)) = alike.first().zip(places.next()) else { continue };
            lines.push(format!("{place}: {}", first.report.heading()));
            lines.extend(first.details());
            lines.extend(places.map(|place| row("also in", &place)).chain([String::new()]));
        }
        let count = |is_it: fn(&Report<'_>) -> bool| self.results.iter().filter(|entry| is_it(&entry.report)).count();
        let (faults, denials) = (count(|it| it.is_fault()), count(|it| it.reason() == Reason::Denied.label()));
        let (objects, calls) = (self.objects, self.results.len());
        lines.push(format!("objects: {objects}, calls: {calls}, faults: {faults}, denials: {denials}"));
        lines
    }
}

/// The file, the object and the steps of one object's entries.
fn place(entries: &[&Entry<'_>]) -> Option<String> {
    let steps: Vec<_> = entries.iter().map(|entry| word(entry.step)).collect();
    entries.first().map(|Entry { file, object, .. }| format!("{file}: {object}: {}", steps.join(", ")))
}

impl<'a> Entry<'a> {
    fn new(Source { file, name, .. }: &'a Source, outcome: &'a Outcome) -> Self {
        let Outcome { step, choice, assessment, unknown, changed_again, denial, .. } = outcome;
        let mut report = Report::new(assessment, choice);
        if let Some(pointer) = changed_again {
            report.changes_again(pointer);
        }
        Self { file, object: name, step: *step, report, unknown, denial: denial.as_ref() }
    }

    fn details(&self) -> Vec<String> {
        let unknown = self.unknown.iter().map(|it| row("unknown", &format!("{it}, which the apiserver would drop")));
        let code = self.denial.and_then(|denial| denial.code).map(|code| row("code", &code.to_string()));
        let message = self.denial.filter(|it| !it.message.is_empty()).map(|denial| row("message", &denial.message));
        self.report.details().into_iter().chain(code).chain(message).chain(unknown).collect()
    }

    /// What makes two entries say the same. The indices of operations and of list items differ from step to step.
    fn identity(&self) -> Vec<String> {
        let is_index = |word: &&str| word.parse::<usize>().is_ok();
        let without_indices = |line: &String| line.split('/').filter(|it| !is_index(it)).collect::<Vec<_>>().join("/");
        let details = self.details();
        let details = details.iter().filter(|line| !line.starts_with(&row("operation", "")));
        details.map(without_indices).chain([self.report.heading()]).collect()
    }
}
