//! Which running pods lack what the webhooks would give them now.
//!
//! Pods that came from one template share a dry run. A pod has missed a change if the dry run differs from the template
//! in some field, and the pod still has what the template has there. The caller reads the cluster, and makes the dry runs.

mod compare;
mod cure;
mod fields;
mod groups;
mod hooks;
mod owners;
mod plugins;
mod report;

pub(crate) use compare::{DryRun, compare};
pub(crate) use cure::Replicated;
pub(crate) use groups::Groups;
pub(crate) use hooks::PodHooks;
pub(crate) use owners::{OwnerName, Owners};
pub(crate) use plugins::Plugins;
pub(crate) use report::{Missed, Unknown, WorkloadRow};
