//! The reviews that an apiserver would send for an object, made with no cluster.

mod client;
mod encode;
mod fill;
mod review;
mod samples;
mod sequence;
mod stages;

pub(crate) use client::WebhookClient;
pub(crate) use review::{Attributes, is_built_in, of_objects, of_patch};
pub(crate) use samples::samples;
pub(crate) use sequence::{Outcome, Sequence, Step};
