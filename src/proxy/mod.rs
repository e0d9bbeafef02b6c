//! The [`listener`] splices a connection or terminates it, and [`stack`] is the path of each request.

mod activity;
mod body;
mod budget;
mod buffer;
mod call;
mod checks;
mod connection;
mod deadline;
mod drain;
mod fail_open;
mod headers;
mod limit;
mod listener;
mod observe;
mod pool;
mod retry;
mod splice;
mod stack;
#[cfg(test)]
mod tests;

pub(crate) use drain::Drain;
pub(crate) use listener::serve;
