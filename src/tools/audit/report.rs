//! What an audit comes to. These are the fields of `--output json`.

use serde::Serialize;

use crate::tools::inject::Condition;

#[derive(Default, Serialize)]
pub(crate) struct Audit {
    pub hooks: Vec<Row>,
    /// Ordered by severity, with errors first.
    pub findings: Vec<Finding>,
    /// Findings that the input can neither show nor rule out.
    pub unknowns: Vec<Finding>,
    /// What is too slight to be a finding.
    pub notes: Vec<Finding>,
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
    pub severity: Severity,
    /// Empty if it is about no one hook.
    pub hook: String,
    pub message: String,
}

/// Ordered so that sorting puts the worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Id {
    SelfLock,
    MutualLock,
    NoBackend,
    ExpiredCa,
    UntrustedCertificate,
    ExpiringCertificate,
    ControlPlane,
    AllPods,
    TimeoutsAddUp,
    SingleReplica,
    Opened,
    CoverEnded,
    Uncovered,
    NotSwitched,
    WatchOnly,
    /// Something in a live cluster that could not be read.
    Unread,
}

/// Ordered from the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Severity {
    Error,
    Warning,
    Note,
    Unknown,
}

/// What one check says of one hook.
pub(super) enum Conclusion {
    Found(String),
    Note(String),
    Unknown(String),
}

impl Audit {
    /// Whether there is a finding that is at least this bad.
    pub fn reaches(&self, severity: Severity) -> bool {
        self.findings.iter().any(|finding| finding.severity <= severity)
    }

    pub(super) fn add(&mut self, id: Id, hook: &str, conclusion: Option<Conclusion>) {
        let (list, severity, message) = match conclusion {
            None => return,
            Some(Conclusion::Found(message)) if id <= Id::UntrustedCertificate => {
                (&mut self.findings, Severity::Error, message)
            }
            Some(Conclusion::Found(message)) => (&mut self.findings, Severity::Warning, message),
            Some(Conclusion::Note(message)) => (&mut self.notes, Severity::Note, message),
            Some(Conclusion::Unknown(message)) => (&mut self.unknowns, Severity::Unknown, message),
        };
        list.push(Finding { id, severity, hook: hook.to_owned(), message });
    }
}
