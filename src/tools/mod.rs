//! What an operator runs, and the manifests and the live cluster that those commands read.

pub(crate) mod audit;
pub(crate) mod calls;
pub(crate) mod check;
pub(crate) mod inject;
pub(crate) mod input;
pub(crate) mod live;
pub(crate) mod manifest;
pub(crate) mod missed;
pub(crate) mod shell;
pub(crate) mod status;
pub(crate) mod yaml;
