//! What on-call sees: metrics, the log, the last faults, and the admin port that serves them.

pub(crate) mod admin;
mod faults;
pub(crate) mod log;
mod metrics;
mod splices;

pub(crate) use faults::{Faults, Incident};
pub(crate) use log::Occasional;
pub(crate) use metrics::Metrics;
pub(crate) use splices::{Cause, Splices, Splicing};
