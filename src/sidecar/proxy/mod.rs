//! The [`listener`] accepts a connection, [`route`] says whether to splice it, and [`stack`] is the path of each request.

mod budget;
mod buffer;
mod call;
mod classify;
mod deadline;
mod drain;
mod fail_open;
mod handover;
mod headers;
mod http;
mod listener;
mod observe;
mod route;
mod send;
mod session;
mod socket;
mod splice;
mod stack;
#[cfg(test)]
mod tests;
mod worker;

pub(crate) use drain::Drain;
pub(crate) use listener::serve;
