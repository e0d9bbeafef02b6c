//! When connections should close: while draining, while the webhook is dead, and while descriptors are short.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// While shedding, a busy connection is closed safely by its next answer. Only one this idle is closed outright.
pub(super) const SHED_AFTER: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct State {
    pub draining: bool,
    /// The drain is over: nothing more is accepted.
    pub closing: bool,
    pub unreachable: bool,
    pub crowded: bool,
}

impl State {
    /// The apiserver stays on a kept-alive connection whatever it gets there. Only a close makes it dial a
    /// replica that can do better.
    pub fn sheds(self) -> bool {
        self.draining || self.unreachable || self.crowded
    }
}

pub(super) struct Lifecycle {
    state: watch::Sender<State>,
    /// Rises with any traffic.
    activity: AtomicU64,
}

impl Lifecycle {
    pub fn new() -> Self {
        Self { state: watch::Sender::new(State::default()), activity: AtomicU64::new(0) }
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    /// Returns whether anything changed.
    pub fn update(&self, change: impl Fn(&mut State)) -> bool {
        let changes = |state: &mut State| {
            let before = *state;
            change(state);
            before != *state
        };
        // Nearly every call changes nothing, and needs no write lock.
        changes(&mut self.state()) && self.state.send_if_modified(changes)
    }

    pub async fn until(&self, holds: impl Fn(State) -> bool) {
        // The sender lives as long as `self`.
        let _ = self.state.subscribe().wait_for(|state| holds(*state)).await;
    }

    pub fn note_activity(&self) {
        self.activity.fetch_add(1, Relaxed);
    }

    /// Starts the drain, and returns once nothing has happened for `quiet`.
    pub async fn drain(&self, quiet: Duration, in_flight: &Gauge) {
        self.update(|state| state.draining = true);
        let (mut seen, mut since) = (self.activity.load(Relaxed), Instant::now());
        loop {
            let activity = self.activity.load(Relaxed);
            if activity != seen || in_flight.get() > 0 {
                (seen, since) = (activity, Instant::now());
            } else if since.elapsed() >= quiet {
                return;
            }
            sleep(POLL).await;
        }
    }

    /// Returns once every connection has written its last answer.
    pub async fn close(&self, connections: &Gauge) {
        self.update(|state| state.closing = true);
        while connections.get() > 0 {
            sleep(POLL).await;
        }
    }
}

/// Adds one to a gauge for as long as it lives.
pub(super) struct Counted(Gauge);

impl Counted {
    pub fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn traffic_restarts_the_quiet_time() {
        let (lifecycle, in_flight, start) = (Lifecycle::new(), Gauge::default(), Instant::now());
        let request = async {
            sleep(Duration::from_secs(4)).await;
            let _request = Counted::new(&in_flight);
            sleep(Duration::from_secs(7)).await;
        };
        tokio::join!(lifecycle.drain(Duration::from_secs(5), &in_flight), request);
        assert_eq!(start.elapsed().as_secs_f64().round(), 16.0);
    }
}
