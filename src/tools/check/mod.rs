//! What `failopen check` judges: reviews from files, and those that an apiserver would send for an object.

mod client;
mod cluster;
mod definitions;
mod encode;
pub(crate) mod files;
mod fill;
pub(crate) mod objects;
mod pods;
mod review;
mod samples;
mod sequence;
mod service_account;
mod stages;

pub(crate) use client::WebhookClient;
pub(crate) use cluster::{Assumed, OnDemand};
pub(crate) use definitions::Definitions;
pub(crate) use pods::pod_of;
pub(crate) use samples::samples;
pub(crate) use sequence::{Denial, Outcome, Sequence, Step};
