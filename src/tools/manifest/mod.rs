//! Typed views of hooks, Services and workloads, and the graph that leads from one to the next.
//!
//! A view borrows a JSON value, and assumes nothing of its shape: what is absent or of another type reads as empty.

mod container;
mod hook;
mod matching;
mod network;
mod object;
mod rbac;
mod secret;
mod set;
mod topology;
mod usable;
pub(crate) mod value;
mod workload;

pub(crate) use crate::verdict::hook_rules::Resource;
pub(crate) use container::*;
pub(crate) use hook::*;
pub(crate) use matching::*;
pub(crate) use network::*;
pub(crate) use object::*;
pub(crate) use secret::*;
pub(crate) use set::*;
pub(crate) use topology::*;
pub(crate) use workload::*;
