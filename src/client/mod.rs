//! The HTTP client. It reads what the apiserver's client reads, and its errors say whose fault they are.

mod caller;
mod connection;
mod dial;
mod error;
mod head;
mod health;
pub(crate) mod socket;
mod upstream;

pub(crate) use caller::Caller;
pub(crate) use connection::Connection;
pub(crate) use error::{Blame, CallError};
pub(crate) use upstream::{Link, Upstream};
