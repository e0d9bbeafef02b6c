//! What `failopen check --url` prints.

use serde::Serialize;

use super::report::{Report, row};
use crate::cli::output::word;
use crate::tools::check::objects::Source;
use crate::tools::check::{Denial, Outcome, Step};
use crate::verdict::Reason;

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
