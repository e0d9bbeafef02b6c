//! Which running pods lack what the webhooks would give them now.
//!
//! Pods that came from one template share a dry run. What the apiserver adds in it is looked for in each of them. The
//! caller reads the cluster, and makes the dry runs.

mod compare;
mod cure;
mod groups;
mod hooks;
mod parts;
mod report;

pub(crate) use compare::{DryRun, compare};
pub(crate) use groups::{Groups, Owners};
pub(crate) use hooks::{FailedCalls, FailingHooks};
pub(crate) use report::{Missed, Unknown, WorkloadRow};
