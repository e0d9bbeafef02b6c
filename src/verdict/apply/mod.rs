//! Dry-applies a patch in the apiserver's dialect, which is `evanphx/json-patch` v4 and not RFC 6902.
//!
//! [`dialect`] gives each operation its meaning there; [`document`] has the json-patch crate carry it out.

mod dialect;
mod document;
mod patch;
mod repair;

pub(crate) use dialect::COPY_LIMIT;
pub(super) use dialect::apply;
pub(super) use patch::{blame, read};
pub(super) use repair::mend;
