//! What on-call sees: metrics, the log, the last faults, and the admin port that serves them.

pub(crate) mod admin;
mod faults;
pub(crate) mod log;
mod metrics;

pub(crate) use faults::{Faults, Incident};
pub(crate) use metrics::Metrics;
