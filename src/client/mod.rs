//! The HTTP client. It reads what the apiserver's client reads, and its errors say whose fault they are.

mod connection;
mod dial;
mod error;
mod head;
pub(crate) mod socket;

pub(crate) use connection::Connection;
pub(crate) use dial::{Secured, handshake, resolve, stays_open, tcp};
pub(crate) use error::{Blame, CallError};
