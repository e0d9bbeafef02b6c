//! The log, on standard error.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::Span;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use super::redact::shorten_tokens;
use crate::verdict::printable;
use crate::verdict::review::Head;

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

/// Dropping the guard flushes the log.
pub(crate) fn start(filter: Targets, as_json: bool) -> WorkerGuard {
    // If nobody reads the log, lose lines and not requests.
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(1024).finish(std::io::stderr());
    let _ = DROPPED.set(writer.error_counter());
    let lines = fmt::layer().with_writer(writer).with_target(false);
    let lines = if as_json { lines.json().flatten_event(true).with_span_list(false).boxed() } else { lines.boxed() };
    // The apiserver's client logs each error that it also returns, and we report those ourselves.
    let filter = filter.with_targets([("kube", LevelFilter::OFF), ("tower_http", LevelFilter::OFF)]);
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
    // A panic's message can quote the text that was being read.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(location = panic.location().map(ToString::to_string), "a bug in failopen caused a panic");
    }));
    guard
}

/// What every line about one review carries. Make it only to log, since most reviews log nothing.
pub(crate) fn review_span(path: &str, request: &[u8]) -> Span {
    let uid = Head::read(request).map(|head| printable(&head.uid, 253));
    tracing::error_span!("review", uid, path = printable(&shorten_tokens(path), 200))
}

/// Lines that were lost because nobody read the log.
pub(super) fn dropped_lines() -> u64 {
    DROPPED.get().map_or(0, |dropped| dropped.dropped_lines() as u64)
}

/// Paces a warning about a condition that may last.
#[derive(Default)]
pub(crate) struct Occasional(Mutex<Option<Instant>>);

impl Occasional {
    /// True at most once a minute.
    pub fn is_due(&self) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= Duration::from_secs(60));
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
