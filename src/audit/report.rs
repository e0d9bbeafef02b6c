//! What an audit comes to. These are the fields of `--output json`.

use serde::Serialize;

use crate::inject::Condition;

#[derive(Default, Serialize)]
pub(crate) struct Audit {
    pub hooks: Vec<Row>,
    /// Ordered by severity, with errors first.
    pub findings: Vec<Finding>,
    /// Findings that the input can neither show nor rule out.
    pub unknowns: Vec<Finding>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Row {
    pub name: String,
    pub configuration: String,
    pub kind: &'static str,
    pub failure_policy: &'static str,
    pub timeout_seconds: u64,
    pub workloads: Vec<String>,
    pub covered: bool,
    /// failopen's policy on the hook's path, where no rule for particular requests applies.
    pub policy: Option<&'static str>,
    /// What that cover depends on, as `inject` reported it.
    pub conditions: Vec<Condition>,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub id: Id,
    pub severity: &'static str,
    pub hook: String,
    pub message: String,
}

/// Ordered so that sorting puts the worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&'static str")]
pub(crate) enum Id {
    SelfLock,
    NoBackend,
    ExpiredCa,
    ControlPlane,
    TimeoutsAddUp,
    SingleReplica,
    Uncovered,
    NotSwitched,
}

impl From<Id> for &'static str {
    fn from(id: Id) -> Self {
        match id {
            Id::SelfLock => "self-lock",
            Id::NoBackend => "no-backend",
            Id::ExpiredCa => "expired-ca",
            Id::ControlPlane => "control-plane",
            Id::TimeoutsAddUp => "timeouts-add-up",
            Id::SingleReplica => "single-replica",
            Id::Uncovered => "uncovered",
            Id::NotSwitched => "not-switched",
        }
    }
}

/// What one check says of one hook.
pub(super) enum Conclusion {
    Found(String),
    Unknown(String),
}

impl Audit {
    pub fn has_error(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == "error")
    }

    pub(super) fn add(&mut self, id: Id, hook: &str, verdict: Conclusion) {
        let (list, severity, message) = match verdict {
            Conclusion::Found(message) => {
                (&mut self.findings, if id <= Id::ExpiredCa { "error" } else { "warning" }, message)
            }
            Conclusion::Unknown(message) => (&mut self.unknowns, "unknown", message),
        };
        list.push(Finding { id, severity, hook: hook.to_owned(), message });
    }
}
