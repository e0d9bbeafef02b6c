//! All that runs beside the webhook's key.

pub(crate) mod client;
pub(crate) mod cluster;
pub(crate) mod config;
pub(crate) mod proxy;
pub(crate) mod server;
pub(crate) mod telemetry;
pub(crate) mod tls;
