//! The limits on memory. Connections, bodies that are held whole and large checks all draw on what the memory formula
//! allows, and what finds no room there is spliced, streamed or forwarded unjudged.

use std::ffi::c_long;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Body as _;
use mimalloc::sys::mi_option_purge_delay;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, sleep_until};

use super::call::Body;
use crate::sidecar::client::CallError;
use crate::sidecar::config::CONNECTION_BYTES;
use crate::verdict::{Fault, Reason};

/// A sender that takes longer than this may not keep more than half of `MAX_BUFFERED` from the others.
const SLOW_SENDER: Duration = Duration::from_secs(1);

/// What a pair of connections takes at most, which is while a long body moves through its buffers. That cannot be
/// refused, so each reserves this much from the start.
const BUSY_CONNECTION_BYTES: usize = 128 << 10;
/// What a connection takes that is not terminated: its task and its two sockets.
pub(super) const SPLICE_BYTES: usize = 4 << 10;

/// mimalloc's default for how long it keeps freed pages.
const PURGE_DELAY_MS: c_long = 1000;

pub(super) struct Budget {
    max_body: usize,
    max_buffered: usize,
    max_connections: usize,
    /// The memory formula, less its base.
    total: usize,
    used: Mutex<Used>,
    held: Gauge,
}

#[derive(Default)]
struct Used {
    connections: usize,
    body_bytes: usize,
    /// Bodies included.
    bytes: usize,
}

/// Memory that is counted until this is dropped.
pub(super) struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

/// A share of `MAX_CONNECTIONS`, with its memory.
pub(super) struct ConnectionPermit(Reservation);

/// A body as it arrives. It is counted until the last copy of its bytes is dropped.
pub(super) struct Held {
    budget: Arc<Budget>,
    reserved: usize,
    bytes: Vec<u8>,
}

/// Why a body is not held whole.
pub(super) enum Unfinished {
    /// `TooLarge` or `BufferFull`. What was read is back in the body, which is to be streamed.
    PastLimit(Reason),
    Broken(CallError),
}

impl Budget {
    pub fn new(max_body: usize, max_buffered: usize, max_connections: usize, held: Gauge) -> Arc<Self> {
        let total = max_buffered.saturating_add(BUSY_CONNECTION_BYTES.max(CONNECTION_BYTES * max_connections));
        // Connections leave bodies a quarter of `MAX_BUFFERED`, as they do with the default limits.
        let max_connections = max_connections.min((total - max_buffered / 4) / BUSY_CONNECTION_BYTES);
        Arc::new(Self { max_body, max_buffered, max_connections, total, used: Mutex::default(), held })
    }

    pub fn has_room_for_connection(&self) -> bool {
        self.fits_connection(&self.used.lock())
    }

    pub fn try_connection(self: &Arc<Self>) -> Option<ConnectionPermit> {
        let mut used = self.used.lock();
        self.fits_connection(&used).then(|| {
            used.connections += 1;
            ConnectionPermit(self.count(&mut used, BUSY_CONNECTION_BYTES))
        })
    }

    pub fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        let mut used = self.used.lock();
        (bytes <= self.free(&used)).then(|| self.count(&mut used, bytes))
    }

    /// For what cannot be refused. It leaves less room for all else.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        self.count(&mut self.used.lock(), bytes)
    }

    /// Counts a body of our own, which takes the place of the webhook's.
    pub fn hold(self: &Arc<Self>, bytes: Vec<u8>) -> Bytes {
        let mut held = Held { budget: self.clone(), reserved: 0, bytes };
        held.count(&mut self.used.lock(), held.bytes.capacity());
        held.freeze()
    }

    fn count(self: &Arc<Self>, used: &mut Used, bytes: usize) -> Reservation {
        self.set_bytes(used, used.bytes + bytes);
        Reservation { budget: self.clone(), bytes }
    }

    /// The allocator keeps freed pages for a while, which saves page faults. With bodies that grow, those pages can be
    /// more than the memory in use, so it may keep them only while two thirds of the total are free.
    fn set_bytes(&self, used: &mut Used, bytes: usize) {
        match [used.bytes, bytes].map(|bytes| bytes > self.total / 3) {
            [false, true] => {
                mimalloc::collect(true);
                mimalloc::option_set(mi_option_purge_delay, 0);
            }
            [true, false] => mimalloc::option_set(mi_option_purge_delay, PURGE_DELAY_MS),
            _ => {}
        }
        used.bytes = bytes;
    }

    fn fits_connection(&self, used: &Used) -> bool {
        used.connections < self.max_connections && BUSY_CONNECTION_BYTES <= self.free(used)
    }

    fn free(&self, used: &Used) -> usize {
        self.total.saturating_sub(used.bytes)
    }

    fn free_for_bodies(&self, used: &Used) -> usize {
        self.free(used).min(self.max_buffered.saturating_sub(used.body_bytes))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let used = &mut *self.budget.used.lock();
        self.budget.set_bytes(used, used.bytes - self.bytes);
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.budget.used.lock().connections -= 1;
    }
}

impl Held {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, reserved: 0, bytes: Vec::new() }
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
                    if self.reserved > 0 && self.budget.used.lock().body_bytes > self.budget.max_buffered / 2 {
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
                    if self.bytes.is_empty() && body.held().is_some() && chunk.len() <= self.budget.max_buffered =>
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
        let roomy = if is_final { length } else { length.max(2 * self.reserved).min(self.budget.max_body) };
        if length > self.reserved && !self.grow_to(roomy) && !self.grow_to(length) {
            return Err(Reason::BufferFull);
        }
        self.bytes.reserve_exact(self.reserved - self.bytes.len());
        Ok(())
    }

    fn grow_to(&mut self, bytes: usize) -> bool {
        let (budget, more) = (self.budget.clone(), bytes - self.reserved);
        let mut used = budget.used.lock();
        (more <= budget.free_for_bodies(&used)).then(|| self.count(&mut used, more)).is_some()
    }

    fn count(&mut self, used: &mut Used, more: usize) {
        self.budget.set_bytes(used, used.bytes + more);
        used.body_bytes += more;
        self.budget.held.inc_by(more as i64);
        self.reserved += more;
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.bytes = Vec::new();
        let used = &mut *self.budget.used.lock();
        self.budget.set_bytes(used, used.bytes - self.reserved);
        used.body_bytes -= self.reserved;
        self.budget.held.dec_by(self.reserved as i64);
    }
}

/// `reason` is one of [`Unfinished::PastLimit`], and `what` is the request or the answer.
pub(super) fn past_limit(reason: Reason, what: &str) -> Box<Fault> {
    let setting = if reason == Reason::TooLarge { "FAILOPEN_MAX_BODY" } else { "FAILOPEN_MAX_BUFFERED" };
    Fault::plain(reason, format!("the {what} passed {setting}, and was streamed unjudged")).into()
}
