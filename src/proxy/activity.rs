//! Tells when something has been idle, without reading a clock for each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// A caller that has said nothing for this long is unlikely to be about to, so closing its connection is safe.
pub(super) const QUIET: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Activity {
    events: AtomicUsize,
    calls: AtomicUsize,
}

/// A call in flight.
pub(super) struct Busy(Arc<Activity>);

impl Activity {
    pub fn note(&self) {
        self.events.fetch_add(1, Relaxed);
    }

    pub fn begin(self: &Arc<Self>) -> Busy {
        self.calls.fetch_add(1, Relaxed);
        Busy(self.clone())
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    /// Returns once there has been no event and no call for as long as `limit` then says.
    pub async fn idle(&self, limit: impl Fn() -> Duration) {
        let (mut seen, mut since) = (self.events.load(Relaxed), Instant::now());
        loop {
            sleep(TICK).await;
            let (events, limit) = (self.events.load(Relaxed), limit());
            if events != seen || self.calls() > 0 {
                (seen, since) = (events, Instant::now());
            } else if since.elapsed() >= limit {
                return;
            }
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.note();
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_restarts_the_quiet_time() {
        let (activity, start) = (Arc::new(Activity::default()), Instant::now());
        let call = async {
            sleep(Duration::from_secs(4)).await;
            let _busy = activity.begin();
            sleep(Duration::from_secs(7)).await;
        };
        tokio::join!(activity.idle(|| Duration::from_secs(5)), call);
        assert_eq!(start.elapsed().as_secs(), 16);
    }
}
