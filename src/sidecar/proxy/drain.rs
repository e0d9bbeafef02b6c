//! The drain at shutdown.
//!
//! The apiserver stays on a kept-alive connection whatever it gets there. Only a close makes it dial another replica.

use std::time::Duration;

use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::socket::Activity;

#[derive(Default)]
pub(crate) struct Drain {
    started: SetOnce<()>,
    /// Cancelled once the callers have gone quiet. Idle connections close then, and not before.
    quiet: CancellationToken,
    /// The activity of all callers, spliced ones included.
    pub(super) activity: Activity,
}

impl Drain {
    pub fn start(&self) {
        let _ = self.started.set(());
    }

    pub fn has_started(&self) -> bool {
        self.started.initialized()
    }

    pub fn calls(&self) -> usize {
        self.activity.calls()
    }

    /// Tells a new connection when to close. One that comes while the last ones are closing is served all the same.
    pub(super) fn closing(&self) -> CancellationToken {
        if self.quiet.is_cancelled() { CancellationToken::new() } else { self.quiet.child_token() }
    }

    /// Returns once the drain has started, and nothing has happened for `delay`.
    pub(super) async fn wait_for_quiet(&self, delay: Duration) {
        self.started.wait().await;
        self.activity.idle_for(delay).await;
        self.quiet.cancel();
    }
}
