//! PEM files to rustls configurations, for the listener and for the webhook.

mod calling;
mod pem;
mod provider;
mod serving;
mod store;
mod verify;

pub(crate) use calling::Calling;
pub(crate) use pem::{Authority, Identity};
pub(crate) use serving::Serving;
pub(crate) use store::Store;
