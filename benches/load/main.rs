//! The release binary under load and faults. It fails if a promise or a bound in `docs/reliability.md` is broken.
//!
//! `SOAK` sets the number of requests in the soak.

mod neighbours;
mod overload;
#[allow(dead_code, reason = "shared with the other benchmark")]
#[path = "../process.rs"]
mod process;
mod soak;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/suite/support/mod.rs"]
mod support;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn main() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    soak::run(support::count("SOAK", 100_000));
    overload::run();
    neighbours::run();
}
