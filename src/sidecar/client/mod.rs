//! The HTTP client. It reads what the apiserver's client reads, and its errors say whose fault they are.

mod addresses;
pub(crate) mod connection;
mod error;
mod handshakes;
mod head;
pub(crate) mod socket;
mod upstream;

pub(crate) use addresses::Source;
pub(crate) use connection::{Connection, SETTLED, SendError};
pub(crate) use error::{Blame, CallError};
pub(crate) use handshakes::CURRENT;
pub(crate) use upstream::{Caller, Upstream, despite_shortage};
