//! `MAX_BUFFERED`: one semaphore of bytes, which every body that is held whole draws on.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Body as _;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::body::Body;
use crate::client::CallError;
use crate::verdict::{Fault, Reason};

/// A sender that takes longer than this may not keep more than half of the budget from the others.
const SLOW_SENDER: Duration = Duration::from_secs(1);

pub(super) struct Budget {
    max_body: usize,
    total: usize,
    free: Semaphore,
    held: Gauge,
}

/// A body as it arrives. It keeps its permits until the last copy of its bytes is dropped.
pub(super) struct Held {
    budget: Arc<Budget>,
    permits: usize,
    bytes: Vec<u8>,
}

/// Why a body is not held whole.
pub(super) enum Unfinished {
    /// What was read is back in the body, which is to be streamed.
    PastLimit(BodyLimit),
    Broken(CallError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BodyLimit {
    Body,
    Buffered,
}

impl Budget {
    pub fn new(max_body: usize, total: usize, held: Gauge) -> Arc<Self> {
        let total = total.min(Semaphore::MAX_PERMITS);
        Arc::new(Self { max_body, total, free: Semaphore::new(total), held })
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
                        break (BodyLimit::Buffered, Bytes::new());
                    }
                    continue;
                }
            };
            let Some(chunk) = chunk else { return Ok(()) };
            match self.reserve(declared.unwrap_or(0).max(self.bytes.len() + chunk.len()), declared.is_some()) {
                Ok(()) => self.bytes.extend_from_slice(&chunk),
                // It came in one read, so streaming it would save nothing.
                Err(BodyLimit::Buffered)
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

    fn reserve(&mut self, length: usize, is_final: bool) -> Result<(), BodyLimit> {
        if length > self.budget.max_body {
            return Err(BodyLimit::Body);
        }
        // A body of unknown length doubles, so that it is not copied for each chunk.
        let roomy = if is_final { length } else { length.max(2 * self.permits).min(self.budget.max_body) };
        if length > self.permits && !self.grow_to(roomy) && !self.grow_to(length) {
            return Err(BodyLimit::Buffered);
        }
        self.bytes.reserve_exact(self.permits - self.bytes.len());
        Ok(())
    }

    fn grow_to(&mut self, permits: usize) -> bool {
        let more = u32::try_from(permits - self.permits).ok();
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

impl BodyLimit {
    /// `what` is the request or the answer.
    pub fn fault(self, what: &str) -> Box<Fault> {
        let (reason, setting) = match self {
            Self::Body => (Reason::TooLarge, "FAILOPEN_MAX_BODY"),
            Self::Buffered => (Reason::BufferFull, "FAILOPEN_MAX_BUFFERED"),
        };
        Fault::plain(reason, format!("the {what} passed {setting}, and was streamed unjudged")).into()
    }
}
