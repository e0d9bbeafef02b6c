//! What on-call sees: metrics, the log, the last faults, and the admin port that serves them.

pub(crate) mod admin;
mod faults;
pub(crate) mod log;
mod metrics;
mod splices;

use std::sync::Arc;

pub(crate) use faults::{Faults, Incident};
pub(crate) use log::Occasional;
pub(crate) use metrics::Metrics;
pub(crate) use splices::{Cause, Splices, Splicing};

/// Everything that the proxy reports to, and that the admin port reads.
#[derive(Clone)]
pub(crate) struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub faults: Arc<Faults>,
    pub splices: Arc<Splices>,
}

impl Telemetry {
    pub fn new() -> Self {
        let metrics = Arc::new(Metrics::new());
        Self { faults: Faults::new(&metrics).into(), splices: Splices::new(&metrics).into(), metrics }
    }
}
