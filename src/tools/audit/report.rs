//! What an audit comes to. These are the fields of `--output json`.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::tools::calls::Calls;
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
    /// `None` for a URL outside the cluster.
    #[serde(skip)]
    pub service: Option<String>,
    pub covered: bool,
    /// failopen's.
    pub image: Option<String>,
    /// failopen's policy on the hook's path, where no rule for particular requests applies.
    pub policy: Option<&'static str>,
    /// What that cover depends on, as `inject` reported it.
    pub conditions: Vec<Condition>,
    pub calls: Option<Calls>,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub id: Id,
    pub severity: Severity,
    #[serde(flatten)]
    pub subject: Subject,
    #[serde(rename = "message")]
    pub statement: Statement,
}

/// What a finding is about. It is empty if that is no one hook.
#[derive(Default, Serialize)]
pub(crate) struct Subject {
    pub hook: String,
    pub configuration: Option<String>,
    pub workload: Option<String>,
    #[serde(skip)]
    pub service: Option<String>,
    #[serde(skip)]
    pub(super) ignores: bool,
    #[serde(flatten)]
    pub opening: BreakGlass,
}

/// For a Fail hook that is refusing requests: the command that opens just that hook, and the one that closes it.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BreakGlass {
    pub break_glass: Option<String>,
    pub undo: Option<String>,
}

/// A finding's message, in parts. Many hooks share a problem and its cure, which the text then states once.
#[derive(Default)]
pub(crate) struct Statement {
    /// A sentence, with no full stop.
    pub problem: String,
    /// What is particular to this hook.
    pub fact: Option<String>,
    /// The same, where the list of hooks in the text says enough without it.
    pub detail: Option<String>,
    /// A sentence too.
    pub cure: Option<String>,
    /// What ends the cure.
    pub command: Option<String>,
}

/// Ordered so that sorting puts the worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Id {
    SelfLock,
    MutualLock,
    NoBackend,
    Unreachable,
    StrayBackend,
    ExpiredCa,
    UntrustedCertificate,
    Blocking,
    FailedCalls,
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
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Severity {
    Error,
    Warning,
    Note,
    Unknown,
}

/// What one check says of one hook.
pub(super) enum Conclusion {
    Found(Statement),
    Note(Statement),
    Unknown(Statement),
}

impl Audit {
    /// Whether there is a finding that is at least this bad.
    pub fn reaches(&self, severity: Severity) -> bool {
        self.findings.iter().any(|finding| finding.severity <= severity)
    }

    pub(super) fn add(&mut self, id: Id, subject: Subject, conclusion: Conclusion) {
        let (list, severity, statement) = match conclusion {
            Conclusion::Found(statement) => (&mut self.findings, id.severity(subject.ignores), statement),
            Conclusion::Note(statement) => (&mut self.notes, Severity::Note, statement),
            Conclusion::Unknown(statement) => (&mut self.unknowns, Severity::Unknown, statement),
        };
        list.push(Finding { id, severity, subject, statement });
    }
}

impl Id {
    fn severity(self, ignores: bool) -> Severity {
        match self {
            Self::SelfLock | Self::MutualLock | Self::ExpiredCa | Self::UntrustedCertificate => Severity::Error,
            Self::NoBackend | Self::Unreachable | Self::StrayBackend if !ignores => Severity::Error,
            _ => Severity::Warning,
        }
    }

    /// Whether it means that calls to the hook fail, as things stand.
    pub(super) fn fails_calls(self) -> bool {
        use Id::{ExpiredCa, FailedCalls, NoBackend, StrayBackend, Unreachable, UntrustedCertificate};
        matches!(self, NoBackend | Unreachable | StrayBackend | ExpiredCa | UntrustedCertificate | FailedCalls)
    }
}

impl Statement {
    pub(super) fn new(problem: impl Into<String>) -> Self {
        Self { problem: problem.into(), ..Self::default() }
    }

    pub(super) fn with_fact(self, fact: impl Into<String>) -> Self {
        Self { fact: Some(fact.into()), ..self }
    }

    pub(super) fn with_detail(self, detail: String) -> Self {
        Self { detail: Some(detail), ..self }
    }

    pub(super) fn with_cure(self, cure: impl Into<String>) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }

    pub(super) fn with_command(self, cure: impl Into<String>, command: String) -> Self {
        Self { command: Some(command), ..self.with_cure(cure) }
    }
}

impl fmt::Display for Statement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, fact, detail, cure, command } = self;
        out.write_str(problem)?;
        fact.iter().chain(detail).try_for_each(|fact| write!(out, " ({fact})"))?;
        cure.iter().try_for_each(|cure| write!(out, ". {cure}"))?;
        match command {
            Some(command) => write!(out, ": {command}"),
            None => out.write_str("."),
        }
    }
}

impl Serialize for Statement {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
