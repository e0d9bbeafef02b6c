//! The reviews that an apiserver would send for an object, made with no cluster.

mod client;
mod definitions;
mod encode;
mod fill;
mod pods;
mod review;
mod samples;
mod sequence;
mod service_account;
mod stages;

pub(crate) use client::WebhookClient;
pub(crate) use definitions::Definitions;
pub(crate) use pods::pod_of;
pub(crate) use review::{Attributes, is_built_in, of_objects, of_patch};
pub(crate) use samples::samples;
pub(crate) use sequence::{Denial, Outcome, Sequence, Step};
