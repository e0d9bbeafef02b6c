//! The server. The [`listener`] splices a connection or terminates it, and [`stack`] is the path of each request.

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
mod health;
mod hello;
mod limit;
mod listener;
mod observe;
mod pool;
mod reply;
mod retry;
mod server;
mod socket;
mod splice;
mod stack;
#[cfg(test)]
mod tests;
mod turns;
mod upstream;

pub(crate) use server::{Server, StartError};
