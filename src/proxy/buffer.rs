//! A body on its way in, held whole while the limits allow.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, timeout_at};

use crate::verdict::{Fault, Reason};

/// Larger bodies leave an eighth of the budget to smaller ones.
const SMALL: usize = 64 * 1024;
/// When the budget is tight, a body that takes longer than this to arrive gives up its share.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Budget {
    max_body: usize,
    total: usize,
    held: Gauge,
}

impl Budget {
    pub fn new(max_body: usize, total: usize, held: Gauge) -> Self {
        Self { max_body, total, held }
    }

    fn is_tight(&self) -> bool {
        self.held.get() as usize > self.total / 2
    }
}

/// A body as it arrives. It holds a share of the budget until the last copy of its bytes is dropped.
pub(super) struct Buffer {
    budget: Arc<Budget>,
    share: usize,
    /// Most bodies arrive in one piece, which is never copied.
    only: Bytes,
    joined: Vec<u8>,
}

/// Why a body is not whole.
pub(super) enum Unfinished {
    /// Past a limit. The rest is still to be read, after this chunk.
    Overflow(Limit, Bytes),
    Broken,
}

#[derive(Clone, Copy)]
pub(super) enum Limit {
    Body,
    Buffered,
}

impl Limit {
    /// `what` is the request or the answer.
    pub fn fault(self, what: &str) -> Fault {
        let (reason, setting) = match self {
            Self::Body => (Reason::TooLarge, "FAILOPEN_MAX_BODY"),
            Self::Buffered => (Reason::BufferFull, "FAILOPEN_MAX_BUFFERED"),
        };
        Fault::plain(reason, format!("the {what} passed {setting}, and was streamed unjudged"))
    }
}

impl Buffer {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), share: 0, only: Bytes::new(), joined: Vec::new() }
    }

    /// Reads to the end of a body. If the future is dropped, what came so far is still here.
    pub async fn fill(&mut self, body: &mut Incoming) -> Result<(), Unfinished> {
        let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        if declared.is_some_and(|length| length > self.budget.max_body) {
            return Err(Unfinished::Overflow(Limit::Body, Bytes::new()));
        }
        let mut review_at = None;
        while !body.is_end_stream() {
            let frame = match self.share {
                0 => Ok(body.frame().await),
                _ => timeout_at(*review_at.get_or_insert_with(|| Instant::now() + PATIENCE), body.frame()).await,
            };
            match frame {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    self.push(frame.map_err(|_| Unfinished::Broken)?.into_data().unwrap_or_default(), declared)?
                }
                Err(_) if self.budget.is_tight() => return Err(Unfinished::Overflow(Limit::Buffered, Bytes::new())),
                Err(_) => review_at = Some(Instant::now() + PATIENCE / 4),
            }
        }
        Ok(())
    }

    fn push(&mut self, chunk: Bytes, declared: Option<usize>) -> Result<(), Unfinished> {
        let length = self.as_ref().len() + chunk.len();
        if length > self.budget.max_body {
            return Err(Unfinished::Overflow(Limit::Body, chunk));
        }
        let is_first = length == chunk.len();
        let is_only = is_first && declared == Some(length);
        // The share follows what has arrived, and not what was promised: a promise costs a stalled sender nothing.
        let wanted = match declared {
            Some(declared) if declared <= 2 * length => declared.max(length),
            _ if is_first => length,
            Some(declared) if declared / 16 <= length => declared,
            Some(_) => length * 4,
            None => (length * 2).min(self.budget.max_body),
        };
        if length > self.share && !self.grow(wanted) && !(declared.is_none() && self.grow(length)) {
            return Err(Unfinished::Overflow(Limit::Buffered, chunk));
        }
        if is_only {
            self.only = chunk;
        } else {
            self.joined.reserve_exact(self.share - self.joined.len());
            self.joined.extend_from_slice(&chunk);
        }
        Ok(())
    }

    fn grow(&mut self, share: usize) -> bool {
        let Budget { total, held, .. } = &*self.budget;
        let more = share - self.share;
        let others = held.inc_by(more as i64) as usize - self.share;
        let fits = others + share <= if share > SMALL && others > 0 { total - total / 8 } else { *total };
        if fits {
            self.share = share;
        } else {
            held.dec_by(more as i64);
        }
        fits
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        if self.joined.is_empty() { &self.only } else { &self.joined }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.budget.held.dec_by(self.share as i64);
    }
}
