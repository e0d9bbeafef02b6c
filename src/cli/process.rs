//! What every command has of its process: the environment, the output streams, a runtime and a way to fail.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::sidecar::config::table;
use crate::tools::shell::is_hidden;

/// Why a command did not succeed.
pub(super) enum Failure {
    /// Exit 1: the input was understood, and the job could not be done.
    Failed(Vec<String>),
    /// Exit 2: arguments, settings or input are unusable, or do not give an answer.
    Unusable(Vec<String>),
}

impl Failure {
    pub fn unusable(problem: impl Into<String>) -> Self {
        Self::Unusable(vec![problem.into()])
    }

    pub fn failed(problem: impl Into<String>) -> Self {
        Self::Failed(vec![problem.into()])
    }
}

/// The tools give a text where their input is unusable.
impl From<String> for Failure {
    fn from(problem: String) -> Self {
        Self::unusable(problem)
    }
}

pub(super) fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Kubernetes sets `FAILOPEN_PORT` and the like for any Service called failopen, so these are never errors.
pub(super) fn unknown_variables() -> Vec<String> {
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

pub(super) fn runtime(workers: usize) -> Result<tokio::runtime::Runtime, Failure> {
    let mut builder = if workers == 1 {
        tokio::runtime::Builder::new_current_thread()
    } else {
        tokio::runtime::Builder::new_multi_thread()
    };
    // The checks recurse as deep as their limits allow. Pages that are never reached cost nothing.
    builder.worker_threads(workers).thread_stack_size(8 << 20).max_blocking_threads(32).enable_all();
    builder.build().map_err(|error| Failure::failed(format!("cannot start: {error}")))
}

/// From now on this signal does not end the process. Call this inside a runtime.
pub(super) fn listen(kind: SignalKind) -> Result<Signal, Failure> {
    signal(kind).map_err(|error| Failure::failed(format!("cannot handle signals: {error}")))
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no failure.
pub(super) fn print(bytes: &[u8]) -> Result<(), Failure> {
    let mut out = std::io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::unusable(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn warn(warning: &str) {
    tell(&format!("failopen: warning: {warning}"));
}

/// Writes one line to standard error. Parts of it come from files, so a terminal gets nothing that it would act on.
pub(super) fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", line.replace(is_hidden, "?"));
}

// One line on a terminal that says how far a command has got.

const REDRAW_EVERY: Duration = Duration::from_millis(100);
const CLEAR_LINE: &str = "\r\x1b[K";

/// The line goes when this is dropped.
pub(super) struct Progress {
    is_terminal: bool,
    drawn: Cell<Option<Instant>>,
}

impl Progress {
    pub fn new() -> Self {
        Self { is_terminal: stderr().is_terminal(), drawn: Cell::default() }
    }

    pub fn show(&self, line: impl Display) {
        if self.is_terminal && self.drawn.get().is_none_or(|drawn| drawn.elapsed() >= REDRAW_EVERY) {
            self.drawn.set(Some(Instant::now()));
            let _ = write!(stderr(), "{CLEAR_LINE}{line}");
        }
    }

    pub fn clear(&self) {
        if self.drawn.take().is_some() {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
