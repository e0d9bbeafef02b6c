//! What on-call sees: metrics, the log, the last faults, Events, and the admin port that serves them.

pub(crate) mod admin;
pub(crate) mod captures;
mod events;
mod fair_map;
mod faults;
mod incident;
pub(crate) mod log;
mod metrics;
mod recent;
mod splices;

use std::sync::Arc;

pub(crate) use events::{Event, Events};
pub(crate) use faults::{Faults, Group, Key, Tally, Workloads};
pub(crate) use incident::{About, Incident};
pub(crate) use log::{Occasional, review_span, shorten_tokens};
pub(crate) use metrics::{Counted, Metrics};
pub(crate) use recent::{FAILED_CALLS, RecentCalls};
pub(crate) use splices::{Cause, Splices, Splicing};

/// Everything that the proxy reports to, and that the admin port reads.
#[derive(Clone)]
pub(crate) struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub faults: Arc<Faults>,
    pub splices: Arc<Splices>,
    pub events: Option<Arc<Events>>,
}

impl Telemetry {
    pub fn new(has_events: bool) -> Self {
        let metrics = Arc::new(Metrics::new());
        let events = has_events.then(|| Events::new(&metrics).into());
        Self { faults: Faults::new(&metrics).into(), splices: Splices::new(&metrics).into(), events, metrics }
    }
}
