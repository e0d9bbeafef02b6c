//! One line on a terminal that says how far a command has got.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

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
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn.get().is_some() {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
    }
}
