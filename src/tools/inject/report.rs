//! What a run of `inject` has to say. These are the fields of `--report`.

use std::fmt;

use serde::Serialize;

#[derive(Default, Serialize)]
pub(crate) struct Report {
    pub services: Vec<Coverage>,
    #[serde(flatten)]
    pub notes: Notes,
}

/// The hooks of one Service that share an outcome.
#[derive(Serialize)]
pub(crate) struct Coverage {
    /// `NAMESPACE/NAME`, or the name alone. `None` for hooks that are called by URL.
    pub service: Option<String>,
    pub hooks: Vec<CoveredHook>,
    #[serde(flatten)]
    pub state: State,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CoveredHook {
    pub name: String,
    pub path: String,
    pub kind: &'static str,
    pub failure_policy: &'static str,
}

#[derive(Clone, PartialEq, Serialize)]
pub(crate) struct State {
    pub outcome: Cover,
    /// Why the hooks are pending or skipped.
    pub reason: Option<String>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Cover {
    Covered,
    CoveredIf,
    /// Another step will cover the hooks.
    Pending,
    Skipped,
}

/// Something that the cover depends on, and that the manifest cannot show.
#[derive(Clone, PartialEq, Serialize)]
pub(crate) struct Condition {
    pub id: &'static str,
    /// Completes the words "covered if".
    pub condition: String,
    /// How to check it, or to do without it.
    pub advice: &'static str,
}

#[derive(Default, Serialize)]
pub(crate) struct Notes {
    pub notes: Vec<Note>,
    pub warnings: Vec<Note>,
}

/// A message, said once for all the objects, hooks or paths that it is about.
#[derive(Serialize)]
pub(crate) struct Note {
    pub subjects: Vec<String>,
    pub message: String,
}

impl Notes {
    /// `subject` may be empty.
    pub(super) fn add(&mut self, subject: impl ToString, message: impl Into<String>) {
        merge(&mut self.notes, subject.to_string(), message.into());
    }

    pub fn warn(&mut self, subject: impl ToString, message: impl Into<String>) {
        merge(&mut self.warnings, subject.to_string(), message.into());
    }
}

fn merge(notes: &mut Vec<Note>, subject: String, message: String) {
    let subject = Some(subject).filter(|subject| !subject.is_empty());
    match notes.iter_mut().find(|note| note.message == message) {
        Some(note) => note.subjects.extend(subject.filter(|subject| !note.subjects.contains(subject))),
        None => notes.push(Note { subjects: subject.into_iter().collect(), message }),
    }
}

impl State {
    pub(super) fn skipped(reason: impl Into<String>) -> Self {
        Self { outcome: Cover::Skipped, reason: Some(reason.into()), conditions: Vec::new() }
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
            Cover::Covered => write!(out, "covered"),
            Cover::CoveredIf => write!(out, "covered if {conditions}"),
            Cover::Pending if conditions.is_empty() => write!(out, "pending: {reason}"),
            Cover::Pending => write!(out, "pending: {reason}. After that, covered if {conditions}"),
            Cover::Skipped => write!(out, "skipped: {reason}"),
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.subjects.is_empty() { "" } else { ": " };
        write!(out, "{}{colon}{}", abbreviate(&self.subjects), self.message)
    }
}

/// The first few different names, and how many more there are.
pub(super) fn abbreviate(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 4;
    let mut seen = std::collections::HashSet::new();
    let names: Vec<_> =
        names.into_iter().map(|name| name.as_ref().to_owned()).filter(|name| seen.insert(name.clone())).collect();
    match names.split_at_checked(SHOWN - 1).filter(|_| names.len() > SHOWN) {
        Some((shown, rest)) => format!("{} and {} more", shown.join(", "), rest.len()),
        None => names.join(", "),
    }
}
