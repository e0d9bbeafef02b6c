//! One rate-limited log line per fault, and the last few faults for `/status`.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::verdict::Reason;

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

#[derive(Default)]
pub(crate) struct Faults(Mutex<State>);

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
    pub fn report(&self, reason: Reason, mut incident: Incident) {
        let _ = SystemTime.format_time(&mut Writer::new(&mut incident.time));
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let window =
            state.windows.entry(reason).or_insert_with(|| Window { opened: Instant::now(), lines: 0, suppressed: 0 });
        if let Some(suppressed) = window.admit() {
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
        }
        if state.last.len() == KEPT {
            state.last.pop_front();
        }
        state.last.push_back(incident);
    }

    /// Oldest first.
    pub fn last(&self) -> Vec<Incident> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).last.iter().cloned().collect()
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
