//! The release binary under load and faults. It fails if a promise or a bound in `docs/reliability.md` is broken.
//!
//! `SOAK` sets the number of requests in the soak, and `ONLY` picks the overloads whose name has that text.
//! With `KEEP_GOING`, one that takes too much memory does not end the run.

mod events;
mod h2;
mod neighbours;
mod overload;
#[allow(dead_code, reason = "shared with the other benchmark")]
#[path = "../process.rs"]
mod process;
mod soak;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/suite/support/mod.rs"]
mod support;

fn main() {
    support::raise_descriptor_limit();
    soak::run(support::count("SOAK", 100_000));
    overload::run();
    neighbours::run();
    events::run();
}
