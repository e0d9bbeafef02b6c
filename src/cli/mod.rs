//! Arguments and exit codes.

mod audit;
mod audit_text;
mod check;
mod inject;
mod live;
mod missed;
mod output;
mod process;
mod serve;
pub(crate) mod status;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::sidecar::config::table;
use process::{Failure, tell};

/// Keeps an admission webhook's bad patches and hangs from blocking requests. With no command, serves.
#[derive(Parser)]
#[command(name = "failopen", version, after_help = table::help())]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print the workloads with faults, the settings and the last faults of the failopen that listens on FAILOPEN_ADMIN_ADDR
    Status(status::Arguments),
    /// Make the failopen in this container drain and exit, as SIGTERM does. A native sidecar's preStop runs this
    Drain,
    /// Say which webhooks can take a cluster down, and which are covered. Exits 1 for an error, 2 for unusable input
    Audit(audit::Arguments),
    /// Find the running pods that lack what the webhooks would give them now, and with --restart replace them. Exits 1 for any, else 2 if it cannot tell
    Missed(missed::Arguments),
    /// Judge an answer, a patch or a running webhook, with no cluster. Exits 0 if it is good, 1 for a fault, 2 for unusable input
    Check(Box<check::Arguments>),
    /// Add failopen to the webhooks in a stream of manifests, or in a cluster. Exits 1, with no output, if it cannot
    Inject(Box<inject::Arguments>),
    /// Take failopen out of manifests again
    Uninject(inject::Manifest),
}

/// Runs the `failopen` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        None => serve::run(),
        Some(Command::Status(arguments)) => status::run(&arguments),
        Some(Command::Drain) => status::drain(),
        Some(Command::Audit(arguments)) => audit::run(&arguments),
        Some(Command::Missed(arguments)) => missed::run(&arguments),
        Some(Command::Check(arguments)) => check::run(&arguments),
        Some(Command::Inject(arguments)) => inject::run(&arguments),
        Some(Command::Uninject(manifest)) => inject::undo(&manifest),
    };
    let (code, problems) = match result {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Failed(problems)) => (1, problems),
        Err(Failure::Unusable(problems)) => (2, problems),
    };
    problems.iter().for_each(|problem| tell(&format!("failopen: {problem}")));
    ExitCode::from(code)
}
