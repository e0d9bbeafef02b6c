//! What a run of `inject` has to say. These are the fields of `--report`.

use std::fmt;

use indexmap::{IndexMap, IndexSet};
use serde::{Serialize, Serializer};

use crate::tools::shell::abbreviate;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    /// Whether the output was written.
    pub written: bool,
    pub services: Vec<Coverage>,
    #[serde(flatten)]
    pub notes: Notes,
    /// Why it was not, and what else stands between this command and the next.
    pub problems: Vec<String>,
    /// For admission policies: the commands that put them into effect once they are applied, and those that undo them.
    pub activate: Vec<String>,
    pub undo: Vec<String>,
    /// Commands that must succeed before the next one.
    pub checks: Vec<String>,
    pub next_command: Option<String>,
    /// The next command is a second step, and so must wait until this output has been applied.
    #[serde(skip)]
    pub is_second_step: bool,
}

/// The hooks of one Service that share an outcome.
#[derive(Serialize)]
pub(crate) struct Coverage {
    /// `NAMESPACE/NAME`, or the name alone. `None` for hooks that are called by URL.
    pub service: Option<String>,
    pub hooks: Vec<HookRow>,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HookRow {
    pub name: String,
    pub path: String,
    pub kind: &'static str,
    pub failure_policy: &'static str,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct State {
    pub outcome: Outcome,
    /// Why the hooks are pending or skipped.
    pub reason: Option<String>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Outcome {
    Covered,
    CoveredIf,
    /// Another step will cover the hooks.
    Pending,
    Skipped,
}

/// Something that the cover depends on, and that the manifest cannot show.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Condition {
    pub id: &'static str,
    /// Completes the words "covered if".
    pub condition: String,
    /// How to check it, or to do without it.
    pub advice: &'static str,
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct Notes {
    pub notes: Messages,
    pub warnings: Messages,
}

/// Each message once, with all the objects, hooks or paths that it is about.
#[derive(Clone, Default)]
pub(crate) struct Messages(IndexMap<String, IndexSet<String>>);

impl Notes {
    /// `subject` may be empty.
    pub(super) fn add(&mut self, subject: impl ToString, message: impl Into<String>) {
        self.notes.add(subject.to_string(), message.into());
    }

    pub(super) fn extend(&mut self, other: &Self) {
        self.notes.0.extend(other.notes.0.clone());
        self.warnings.0.extend(other.warnings.0.clone());
    }

    pub(super) fn warn(&mut self, subject: impl ToString, message: impl Into<String>) {
        self.warnings.add(subject.to_string(), message.into());
    }
}

impl Messages {
    fn add(&mut self, subject: String, message: String) {
        self.0.entry(message).or_default().extend(Some(subject).filter(|subject| !subject.is_empty()));
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let colon = |subjects: &IndexSet<String>| if subjects.is_empty() { "" } else { ": " };
        self.0.iter().map(move |(message, subjects)| format!("{}{}{message}", abbreviate(subjects), colon(subjects)))
    }
}

impl Serialize for Messages {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let entry = |(message, subjects)| serde_json::json!({"subjects": Vec::from_iter(subjects), "message": message});
        out.collect_seq(self.0.iter().map(entry))
    }
}

impl State {
    pub(super) fn skipped(reason: String) -> Self {
        Self { outcome: Outcome::Skipped, reason: Some(reason), conditions: Vec::new() }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let State { outcome, reason, conditions } = &self.state;
        let hooks = abbreviate(self.hooks.iter().map(|hook| &hook.name));
        match &self.service {
            Some(service) if hooks.is_empty() => write!(out, "Service {service}: ")?,
            Some(service) => write!(out, "Service {service} ({hooks}): ")?,
            None => write!(out, "{hooks}: ")?,
        }
        let reason = reason.as_deref().unwrap_or_default();
        let conditions = conditions.iter().map(|it| it.condition.as_str()).collect::<Vec<_>>().join("; and if ");
        match outcome {
            Outcome::Covered => write!(out, "covered"),
            Outcome::CoveredIf => write!(out, "covered if {conditions}"),
            Outcome::Pending if conditions.is_empty() => write!(out, "pending: {reason}"),
            Outcome::Pending => write!(out, "pending: {reason}. After that, covered if {conditions}"),
            Outcome::Skipped => write!(out, "skipped: {reason}"),
        }
    }
}
