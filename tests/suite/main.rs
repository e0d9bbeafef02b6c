//! Whole-program tests. Those under `cluster` need a real control plane, and run with `--ignored`.

mod answers;
mod check;
mod cluster;
mod connections;
mod crowds;
mod hostile;
mod inject;
mod layout;
mod limits;
mod policies;
mod properties;
mod settings;
mod support;
mod telemetry;
mod tls;
mod upstream;
