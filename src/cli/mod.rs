//! Arguments and exit codes.

mod audit;
mod audit_text;
mod check;
mod inject;
mod live;
mod missed;
mod output;
mod process;
#[cfg(test)]
mod reference;
mod serve;
pub(crate) mod status;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::sidecar::config::table;
use crate::tools::shell;
use process::{Failure, print, tell};

/// Keeps an admission webhook's bad patches and hangs from blocking requests. With no command, serves.
#[derive(Parser)]
#[command(name = "failopen", bin_name = shell::program(), version, after_long_help = table::help())]
// Nobody serves from kubectl, so there the bare command shows its help.
#[command(arg_required_else_help = shell::is_plugin())]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Say which webhooks can take a cluster down, and which are covered
    ///
    /// It exits 1 for an error, and 2 for unusable input.
    Audit(audit::Arguments),
    /// Add failopen to the webhooks in manifests, or in a cluster
    ///
    /// It exits 1, with no output, if it cannot.
    Inject(Box<inject::Arguments>),
    /// Take failopen out of manifests again
    Uninject(inject::Manifest),
    /// Find the running pods that lack what a webhook would give them now
    ///
    /// It exits 1 for any, and otherwise 2 if it cannot tell.
    Missed(missed::Arguments),
    /// Judge an answer, a patch or a running webhook, with no cluster
    ///
    /// It exits 1 for a fault, and 2 for unusable input.
    Check(Box<check::Arguments>),
    /// Print the faults and the settings of the failopen in this container
    ///
    /// It asks the one that listens on FAILOPEN_ADMIN_ADDR.
    Status(status::Arguments),
    /// Make the failopen in this container drain and exit, as SIGTERM does
    ///
    /// A native sidecar's preStop runs this.
    Drain,
    /// Print a script that completes commands and flags in a shell
    Completion {
        /// The shell
        #[arg(ignore_case = true)]
        shell: Shell,
    },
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
        Some(Command::Completion { shell }) => completion(shell),
    };
    let (code, problems) = match result {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Failed(problems)) => (1, problems),
        Err(Failure::Unusable(problems)) => (2, problems),
    };
    problems.iter().for_each(|problem| tell(&format!("failopen: {problem}")));
    ExitCode::from(code)
}

/// The script is always for `failopen`: a shell goes by a command's first word, which for a plugin is `kubectl`.
fn completion(language: Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(language, &mut Arguments::command(), "failopen", &mut script);
    print(&script)
}
