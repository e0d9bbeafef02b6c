//! PEM files to rustls configurations, and what can be told of TLS without terminating it.

mod calling;
mod folder;
mod hello;
mod keyring;
mod pem;
mod provider;
mod serving;
mod sign;
mod store;
mod turns;
mod verify;

pub(crate) use calling::Calling;
pub(crate) use hello::{Hello, Name};
pub(crate) use keyring::{Lack, Presented};
pub(crate) use pem::{Authority, expiries, now};
pub(crate) use serving::{Serving, is_refusal_of_certificate};
pub(crate) use store::Store;
pub(crate) use turns::Turns;
