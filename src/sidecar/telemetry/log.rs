//! The log, on standard error, and what must be kept out of it.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::Span;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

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

// Some webhooks take a secret token in their path, which must not reach a label, the status or the log.

/// A path's segment that is shorter than this is not taken for a secret token.
const SHORTEST: usize = 16;
/// How many characters of a token are shown, which is enough to tell two paths apart.
const KEPT: usize = 4;

/// Cuts short each segment that looks like a token, in a path or in text that has paths in it.
pub(crate) fn shorten_tokens(text: &str) -> Cow<'_, str> {
    let segment =
        |piece: &str| piece.find(|c: char| !c.is_ascii_alphanumeric() && !"-_=+.%".contains(c)).unwrap_or(piece.len());
    let has_token = |piece: &str| is_token(piece.split_at(segment(piece)).0);
    if !text.split('/').any(has_token) {
        return text.into();
    }
    let shorten = |piece: &str| match piece.split_at(segment(piece)) {
        (token, rest) if is_token(token) => format!("{}...{rest}", token.split_at(KEPT).0),
        _ => piece.to_owned(),
    };
    text.split('/').map(shorten).collect::<Vec<_>>().join("/").into()
}

/// Generated paths are long too, as `mutate-apps-example-io-v1alpha1-widget` is, but they are made of words.
fn is_token(segment: &str) -> bool {
    let is_hexadecimal =
        |text: &str| text.len() >= SHORTEST && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let is_jumbled = |text: &str| {
        let is_change = |[a, b]: &[u8; 2]| {
            a.is_ascii_alphanumeric()
                && b.is_ascii_alphanumeric()
                && (a.is_ascii_digit() != b.is_ascii_digit() || (a.is_ascii_lowercase() && b.is_ascii_uppercase()))
        };
        let changes = text.as_bytes().array_windows().filter(|pair| is_change(pair)).count();
        text.len() >= SHORTEST && changes >= 5 && changes * 5 >= text.len()
    };
    let has_capitals = segment.bytes().any(|byte| byte.is_ascii_uppercase());
    is_hexadecimal(segment)
        || (has_capitals && is_jumbled(segment))
        || segment.split(['-', '_', '.']).any(|word| is_hexadecimal(word) || is_jumbled(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_cut_and_words_are_not() {
        for token in [
            &*"9f86d081".repeat(8),
            "123e4567-e89b-12d3-a456-426614174000",
            "dGhpcy1pc19hLXRva2Vu-Zq9_x",
            "k3j9x0q2m7w1z8p4r6t5",
        ] {
            assert_eq!(shorten_tokens(&format!("[/mutate/{token}, /b]")), format!("[/mutate/{}..., /b]", &token[..4]));
        }
        for path in [
            "/mutate-k8s-io-v1alpha1-s3",
            "/v1alpha1clusterpolicy",
            "/mutatePodsAndDeployments",
            "/validatingwebhookconfigurations",
        ] {
            assert_eq!(shorten_tokens(path), path);
        }
    }
}
