//! A sidecar between the Kubernetes apiserver and an admission webhook, which keeps the webhook's bad patches and
//! hangs from blocking requests. The product is the binary; `docs/architecture.md` has a map of the modules.

// What comes off the wire must not be able to cause a panic.
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing)]

mod cli;
#[doc(hidden)]
pub mod harness;
mod policy;
mod sidecar;
mod tools;
mod verdict;

pub use cli::main;
