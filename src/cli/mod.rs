//! Arguments and exit codes.

mod check;
mod inject;
mod input;
mod serve;
mod status;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::table;

/// Keeps an admission webhook's bad patches and hangs from blocking requests. With no command, serves.
#[derive(Parser)]
#[command(name = "failopen", version, after_help = table::help())]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print the settings and the last faults of the failopen that listens on FAILOPEN_ADMIN_ADDR
    Status,
    /// Judge an answer or a patch offline. Exits 0 if it is good, 1 for a fault, 2 for unusable input
    Check(check::Arguments),
    /// Add failopen to the webhooks in a stream of manifests. Exits 1, with no output, if it cannot
    Inject(inject::Arguments),
    /// Take failopen out of manifests again
    Uninject(inject::Manifest),
}

/// Why a command did not succeed.
enum Failure {
    /// Exit 1: the input was understood, and the job could not be done.
    Failed(Vec<String>),
    /// Exit 2: arguments, settings or input are unusable.
    Unusable(Vec<String>),
}

impl Failure {
    fn unusable(problem: impl Into<String>) -> Self {
        Self::Unusable(vec![problem.into()])
    }

    fn failed(problem: impl Into<String>) -> Self {
        Self::Failed(vec![problem.into()])
    }
}

/// Runs the `failopen` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        None => serve::run(),
        Some(Command::Status) => status::run(),
        Some(Command::Check(arguments)) => check::run(&arguments),
        Some(Command::Inject(arguments)) => inject::run(arguments),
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

fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Kubernetes sets `FAILOPEN_PORT` and the like for any Service called failopen, so these are never errors.
fn unknown_variables() -> Vec<String> {
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let warning = |name: String| {
        let short = name.strip_prefix(table::PREFIX).filter(|short| !table::is_known(short))?;
        Some(format!(
            "{} is not a setting, and is ignored; the nearest is {}",
            name.escape_debug(),
            table::nearest(short)
        ))
    };
    names.filter_map(warning).collect()
}

fn runtime(workers: usize) -> Result<tokio::runtime::Runtime, Failure> {
    let mut builder = if workers == 1 {
        tokio::runtime::Builder::new_current_thread()
    } else {
        tokio::runtime::Builder::new_multi_thread()
    };
    // The checks recurse as deep as their limits allow. Pages that are never reached cost nothing.
    builder.worker_threads(workers).thread_stack_size(8 << 20).max_blocking_threads(32).enable_all();
    builder.build().map_err(|error| Failure::failed(format!("cannot start: {error}")))
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no failure.
fn print(bytes: &[u8]) -> Result<(), Failure> {
    let mut out = std::io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::unusable(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes one line to standard error. Parts of it come from files, so a terminal gets no control character.
fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", line.replace(char::is_control, "?"));
}
