//! Tells when something has been idle, without reading a clock for each request.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

#[derive(Default)]
pub(super) struct Activity {
    events: AtomicUsize,
    calls: TaskTracker,
}

impl Activity {
    pub fn note(&self) {
        self.events.fetch_add(1, Relaxed);
    }

    /// The call is in flight until the token is dropped.
    pub fn begin_call(&self) -> TaskTrackerToken {
        self.note();
        self.calls.token()
    }

    /// A count that grows with each event.
    pub fn events(&self) -> usize {
        self.events.load(Relaxed)
    }

    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    /// Returns once there has been no event and no call for `limit`, give or take a tenth.
    pub async fn idle_for(&self, limit: Duration) {
        let (mut seen, mut since) = (self.events(), Instant::now());
        loop {
            sleep((limit / 10).max(Duration::from_millis(10))).await;
            let events = self.events();
            if events != seen || self.calls() > 0 {
                (seen, since) = (events, Instant::now());
            } else if since.elapsed() >= limit {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_restarts_the_idle_time() {
        let (activity, start) = (Activity::default(), Instant::now());
        let call = async {
            sleep(Duration::from_secs(4)).await;
            let _in_flight = activity.begin_call();
            sleep(Duration::from_millis(7100)).await;
        };
        tokio::join!(activity.idle_for(Duration::from_secs(5)), call);
        assert_eq!(start.elapsed().as_secs(), 16);
    }
}
