//! The log, on standard error.

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

/// Dropping the guard flushes the log.
pub(crate) fn start(filter: Targets, as_json: bool) -> WorkerGuard {
    // If nobody reads the log, lose lines and not requests.
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(1024).finish(std::io::stderr());
    let lines = fmt::layer().with_writer(writer).with_target(false);
    let lines = if as_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
    // A panic's message can quote the text that was being read.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(location = panic.location().map(ToString::to_string), "a bug in failopen caused a panic");
    }));
    guard
}
