//! PEM files to rustls configurations, and what can be told of TLS without terminating it.

mod calling;
mod hello;
mod pem;
mod provider;
mod serving;
mod store;
mod turns;
mod verify;

pub(crate) use calling::Calling;
pub(crate) use hello::{Hello, Name};
pub(crate) use pem::{Authority, Identity};
pub(crate) use serving::Serving;
pub(crate) use store::Store;
pub(crate) use turns::Turns;
