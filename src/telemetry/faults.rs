//! One rate-limited log line per fault, and the last few faults for `/status`.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use serde::{Deserialize, Serialize};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use super::metrics::Metrics;
use crate::policy::{Action, Choice};
use crate::verdict::review::Review;
use crate::verdict::{Fault, Reason, Removed, json, printable};

/// The apiserver writes what names a review before its object, so this much is enough, and quick to read.
const DESCRIBED_FROM: usize = 128 * 1024;
const KEPT: usize = 50;
/// Per reason, so that a flood of one does not hide another.
const LINES_PER_SECOND: u32 = 10;

/// One fault. Every text in it is printable and of bounded length.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Incident {
    pub time: String,
    pub path: String,
    pub outcome: String,
    pub reason: String,
    pub policy: String,
    /// The index in `FAILOPEN_RULES` of the rule that chose the policy.
    pub rule: Option<usize>,
    pub uid: String,
    pub operation: String,
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub message: String,
}

impl Incident {
    /// `request` is the review, or as much of its start as there is.
    pub fn new(path: &str, request: &[u8], choice: &Choice, action: Action, fault: &Fault) -> Self {
        let text = json::lossy(request.get(..DESCRIBED_FROM).unwrap_or(request));
        let review = Review::read_start(&text);
        let field = |name| printable(&review.field(name).text(), 253);
        Self {
            time: String::new(),
            path: printable(path, 200),
            outcome: action.outcome().to_owned(),
            reason: fault.reason.label().to_owned(),
            policy: choice.policy.name().to_owned(),
            rule: choice.rule,
            uid: field("uid"),
            operation: field("operation"),
            resource: printable(&review.resource(), 253),
            namespace: field("namespace"),
            name: field("name"),
            message: fault.to_string(),
        }
    }
}

pub(crate) struct Faults {
    state: Mutex<State>,
    suppressed: Counter,
}

#[derive(Default)]
struct State {
    last: VecDeque<Incident>,
    windows: HashMap<Reason, Window>,
}

struct Window {
    opened: Instant,
    lines: u32,
    suppressed: u64,
}

impl Faults {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            state: Mutex::default(),
            suppressed: metrics.dropped_lines.get_or_create_owned(&[("cause", "rate_limit")]),
        }
    }

    pub fn report(&self, reason: Reason, mut incident: Incident) {
        let _ = SystemTime.format_time(&mut Writer::new(&mut incident.time));
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(suppressed) = state.admit(reason) {
            let Incident {
                path,
                outcome,
                reason,
                policy,
                rule,
                uid,
                operation,
                resource,
                namespace,
                name,
                message,
                ..
            } = &incident;
            let suppressed = (suppressed > 0).then_some(suppressed);
            tracing::warn!(
                uid,
                operation,
                resource,
                namespace,
                name,
                reason,
                outcome,
                path,
                policy,
                rule,
                suppressed,
                "{message}"
            );
        } else {
            self.suppressed.inc();
        }
        if state.last.len() == KEPT {
            state.last.pop_front();
        }
        state.last.push_back(incident);
    }

    /// No fault, since the patch is forwarded. But the object has lost something, and nobody else will say so.
    pub fn report_removed(&self, path: &str, request: &[u8], removed: &[Removed]) {
        let Some(suppressed) = self.state.lock().unwrap_or_else(PoisonError::into_inner).admit(Reason::Ok) else {
            self.suppressed.inc();
            return;
        };
        let pointers: Vec<_> = removed.iter().map(|removed| removed.pointer.as_str()).collect();
        let fault = Fault::plain(Reason::Ok, "");
        let Incident { uid, operation, resource, namespace, name, path, .. } =
            Incident::new(path, request, &Choice::FORWARD, Action::Forward, &fault);
        let (removed, suppressed) = (pointers.join(", "), (suppressed > 0).then_some(suppressed));
        tracing::warn!(
            uid,
            operation,
            resource,
            namespace,
            name,
            path,
            removed,
            suppressed,
            "the webhook's patch removes fields"
        );
    }

    /// Oldest first.
    pub fn last(&self) -> Vec<Incident> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).last.iter().cloned().collect()
    }
}

impl State {
    fn admit(&mut self, reason: Reason) -> Option<u64> {
        self.windows.entry(reason).or_insert_with(|| Window { opened: Instant::now(), lines: 0, suppressed: 0 }).admit()
    }
}

impl Window {
    /// If a line may be written now, how many were held back before it.
    fn admit(&mut self) -> Option<u64> {
        if self.opened.elapsed() >= Duration::from_secs(1) {
            (self.opened, self.lines) = (Instant::now(), 0);
        }
        if self.lines == LINES_PER_SECOND {
            self.suppressed += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.suppressed))
    }
}
