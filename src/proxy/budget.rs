//! The limits on memory: a semaphore of connections, and one of bytes, which every body that is held whole draws on.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Body as _;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::body::Body;
use crate::client::CallError;
use crate::config::CONNECTION_BYTES;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::verdict::{Fault, Reason};

/// A sender that takes longer than this may not keep more than half of the budget from the others.
const SLOW_SENDER: Duration = Duration::from_secs(1);

/// What a pair of connections takes at most, which is while a long body moves through its buffers.
const BUSY_CONNECTION_BYTES: usize = 128 << 10;

pub(super) struct Budget {
    max_body: usize,
    total: usize,
    free: Semaphore,
    held: Gauge,
    /// `MAX_CONNECTIONS`: a permit for each connection that we terminate.
    pub connections: Arc<Semaphore>,
    max_connections: usize,
    /// The most connections that have been open of late, and when.
    recent_peak: Mutex<(usize, Instant)>,
}

/// A body as it arrives. It keeps its permits until the last copy of its bytes is dropped.
pub(super) struct Held {
    budget: Arc<Budget>,
    permits: usize,
    bytes: Vec<u8>,
}

/// Why a body is not held whole.
pub(super) enum Unfinished {
    /// `TooLarge` or `BufferFull`. What was read is back in the body, which is to be streamed.
    PastLimit(Reason),
    Broken(CallError),
}

impl Budget {
    pub fn new(max_body: usize, total: usize, max_connections: usize, held: Gauge) -> Arc<Self> {
        let total = total.min(Semaphore::MAX_PERMITS);
        let recent_peak = Mutex::new((0, Instant::now()));
        let (free, connections) = (Semaphore::new(total), Semaphore::new(max_connections).into());
        Arc::new(Self { max_body, total, free, held, connections, max_connections, recent_peak })
    }

    /// What bodies may still take. The memory formula has room for every connection at rest, but not for all to be
    /// busy at once. So near `MAX_CONNECTIONS`, bodies leave the difference free, up to the three quarters of their
    /// budget that it comes to with the default limits.
    fn available(&self) -> usize {
        let (open, now) = (self.max_connections - self.connections.available_permits(), Instant::now());
        // Until a burst's calls have all ended, what its closed connections have freed is in pieces too small for a body.
        let mut peak = self.recent_peak.lock();
        if open >= peak.0 || now > peak.1 + LONGEST_TIMEOUT {
            *peak = (open, now);
        }
        let excess = (peak.0 * BUSY_CONNECTION_BYTES).saturating_sub(self.max_connections * CONNECTION_BYTES);
        self.free.available_permits().saturating_sub(excess.min(self.total / 4 * 3))
    }
}

impl Held {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, permits: 0, bytes: Vec::new() }
    }

    /// Reads to the end of a body. If that fails, or the future is dropped, what came so far is still here.
    pub async fn fill(&mut self, body: &mut Body) -> Result<(), Unfinished> {
        let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let mut slow_at = Instant::now() + SLOW_SENDER;
        let (limit, last) = loop {
            let chunk = tokio::select! {
                biased;
                chunk = body.next_chunk() => chunk.transpose().map_err(Unfinished::Broken)?,
                () = async { sleep_until(slow_at).await } => {
                    slow_at += SLOW_SENDER;
                    if self.permits > 0 && self.budget.free.available_permits() < self.budget.total / 2 {
                        break (Reason::BufferFull, Bytes::new());
                    }
                    continue;
                }
            };
            let Some(chunk) = chunk else { return Ok(()) };
            match self.reserve(declared.unwrap_or(0).max(self.bytes.len() + chunk.len()), declared.is_some()) {
                Ok(()) => self.bytes.extend_from_slice(&chunk),
                // It came in one read, so streaming it would save nothing.
                Err(Reason::BufferFull)
                    if self.bytes.is_empty() && body.held().is_some() && chunk.len() <= self.budget.total =>
                {
                    self.bytes.extend_from_slice(&chunk);
                }
                Err(limit) => break (limit, chunk),
            }
        };
        body.unread([std::mem::replace(self, Self::new(self.budget.clone())).freeze(), last]);
        Err(Unfinished::PastLimit(limit))
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn reserve(&mut self, length: usize, is_final: bool) -> Result<(), Reason> {
        if length > self.budget.max_body {
            return Err(Reason::TooLarge);
        }
        // A body of unknown length doubles, so that it is not copied for each chunk.
        let roomy = if is_final { length } else { length.max(2 * self.permits).min(self.budget.max_body) };
        if length > self.permits && !self.grow_to(roomy) && !self.grow_to(length) {
            return Err(Reason::BufferFull);
        }
        self.bytes.reserve_exact(self.permits - self.bytes.len());
        Ok(())
    }

    fn grow_to(&mut self, permits: usize) -> bool {
        let more = u32::try_from(permits - self.permits).ok().filter(|&more| more as usize <= self.budget.available());
        let Some(taken) = more.and_then(|more| self.budget.free.try_acquire_many(more).ok()) else { return false };
        self.budget.held.inc_by(taken.num_permits() as i64);
        taken.forget();
        self.permits = permits;
        true
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.budget.free.add_permits(self.permits);
        self.budget.held.dec_by(self.permits as i64);
    }
}

/// `reason` is one of [`Unfinished::PastLimit`], and `what` is the request or the answer.
pub(super) fn past_limit(reason: Reason, what: &str) -> Box<Fault> {
    let setting = if reason == Reason::TooLarge { "FAILOPEN_MAX_BODY" } else { "FAILOPEN_MAX_BUFFERED" };
    Fault::plain(reason, format!("the {what} passed {setting}, and was streamed unjudged")).into()
}
