//! Whole-program tests. Those under `cluster` need a real control plane, and run with `--ignored`.

mod answers;
mod audit;
mod authors;
mod check;
mod cluster;
mod connections;
mod coverage;
mod crowds;
mod folders;
mod forwarding;
mod hostile;
mod inject;
mod layout;
mod limits;
mod on_call;
mod pods;
mod policies;
mod properties;
mod removals;
mod settings;
mod shutdown;
mod support;
mod telemetry;
mod tls;
mod upstream;
