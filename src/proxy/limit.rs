//! `MAX_CONNECTIONS`, and the descriptors that there are for connections.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::process::{Resource, getrlimit};
use tokio::time::{Instant, sleep};

use super::activity::{Activity, Busy, QUIET};
use crate::client::socket::SHORTAGE_PAUSE;

/// For the admin port, the TLS files, DNS and the runtime.
const RESERVED_DESCRIPTORS: u64 = 24;

pub(super) struct Limit {
    max: usize,
    may_splice: bool,
    /// Every accepted connection, spliced ones included.
    accepted: Arc<Activity>,
    terminated: AtomicUsize,
    /// When a caller last found no room.
    full_at: Mutex<Option<Instant>>,
    /// Callers are waiting in the kernel's queue.
    has_backlog: AtomicBool,
}

/// One of `MAX_CONNECTIONS`.
pub(super) struct Permit(Arc<Limit>);

impl Limit {
    pub fn new(max: usize, may_splice: bool) -> Self {
        let (full_at, has_backlog) = Default::default();
        Self { max, may_splice, accepted: Arc::default(), terminated: AtomicUsize::new(0), full_at, has_backlog }
    }

    /// Waits until one more connection can be served or spliced. Call it with a connection in hand.
    pub async fn admit(&self, on_backlog: impl Fn()) -> Busy {
        let most = || if self.may_splice { max_callers() } else { max_callers().min(self.max) };
        while self.accepted.calls() >= most() {
            self.wait_with_backlog().await;
            on_backlog();
        }
        self.has_backlog.store(false, Relaxed);
        self.accepted.begin()
    }

    pub async fn wait_with_backlog(&self) {
        self.has_backlog.store(true, Relaxed);
        self.note_full();
        sleep(SHORTAGE_PAUSE).await;
        self.has_backlog.store(false, Relaxed);
    }

    /// Where there is no splice, `admit` has already made the caller wait.
    pub fn try_acquire(self: &Arc<Self>) -> Option<Permit> {
        let is_free = |used| (used < self.max || !self.may_splice).then_some(used + 1);
        let taken = self.terminated.fetch_update(Relaxed, Relaxed, is_free);
        taken.map(|_| Permit(self.clone())).map_err(|_| self.note_full()).ok()
    }

    /// For what cannot be spliced, such as a call on an h2 connection, which needs a connection to the webhook.
    pub fn overdraw(self: &Arc<Self>) -> Permit {
        self.terminated.fetch_add(1, Relaxed);
        Permit(self.clone())
    }

    /// For a caller that was spliced, and still wants room.
    pub fn has_room(&self) -> bool {
        let has_room = self.terminated.load(Relaxed) < self.max;
        if !has_room {
            self.note_full();
        }
        has_room
    }

    pub fn terminated(&self) -> usize {
        self.terminated.load(Relaxed)
    }

    /// Whether idle connections should make way.
    pub fn is_contended(&self) -> bool {
        self.full_at.lock().unwrap_or_else(PoisonError::into_inner).is_some_and(|at| at.elapsed() < 2 * QUIET)
    }

    pub fn has_backlog(&self) -> bool {
        self.has_backlog.load(Relaxed)
    }

    /// Returns once every connection has closed.
    pub async fn emptied(&self) {
        while self.accepted.calls() > 0 {
            sleep(SHORTAGE_PAUSE).await;
        }
    }

    fn note_full(&self) {
        *self.full_at.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }
}

impl Permit {
    pub fn is_overdrawn(&self) -> bool {
        self.0.terminated.load(Relaxed) > self.0.max
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.terminated.fetch_sub(1, Relaxed);
    }
}

/// How many callers there are descriptors for, since each needs a connection to the webhook too.
fn max_callers() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2).clamp(1, 1 << 20) as usize
}
