//! What `failopen check` judges: reviews from files, and those that an apiserver would send for an object.

mod definitions;
mod encode;
mod fill;
pub(crate) mod objects;
pub(crate) mod review;
mod sequence;
mod stages;

pub(crate) use definitions::{Assumed, Definitions, OnDemand};
pub(crate) use objects::pod_of;
pub(crate) use sequence::{Denial, Outcome, Sequence, Step, WebhookClient};
