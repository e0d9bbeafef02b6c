//! Bodies: held whole while the limits allow, and streamed once they do not.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, timeout_at};

use super::upstream::Pooled;
use crate::verdict::Reason;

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
    Overflow(Reason, Bytes),
    Broken,
}

impl Buffer {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), share: 0, only: Bytes::new(), joined: Vec::new() }
    }

    /// Reads to the end of a body. If the future is dropped, what came so far is still here.
    pub async fn fill(&mut self, body: &mut Incoming) -> Result<(), Unfinished> {
        let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        if declared.is_some_and(|length| length > self.budget.max_body) {
            return Err(Unfinished::Overflow(Reason::TooLarge, Bytes::new()));
        }
        let mut review_at = Instant::now() + PATIENCE;
        while !body.is_end_stream() {
            let frame = match self.share {
                0 => Ok(body.frame().await),
                _ => timeout_at(review_at, body.frame()).await,
            };
            match frame {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    self.push(frame.map_err(|_| Unfinished::Broken)?.into_data().unwrap_or_default(), declared)?
                }
                Err(_) if self.budget.is_tight() => return Err(Unfinished::Overflow(Reason::BufferFull, Bytes::new())),
                Err(_) => review_at = Instant::now() + PATIENCE / 4,
            }
        }
        Ok(())
    }

    fn push(&mut self, chunk: Bytes, declared: Option<usize>) -> Result<(), Unfinished> {
        let length = self.as_ref().len() + chunk.len();
        if length > self.budget.max_body {
            return Err(Unfinished::Overflow(Reason::TooLarge, chunk));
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
            return Err(Unfinished::Overflow(Reason::BufferFull, chunk));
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

/// A body on its way out: what has been read of it, and then whatever is still to come.
#[derive(Default)]
pub(super) struct Body {
    read: [Bytes; 2],
    rest: Option<Incoming>,
    /// The connection that `rest` comes over, to be pooled again at its end.
    connection: Option<Box<Pooled>>,
}

impl Body {
    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        Self { read: [bytes.into(), Bytes::new()], ..Self::default() }
    }

    pub fn streamed(read: [Bytes; 2], rest: Incoming, connection: Option<Pooled>) -> Self {
        let mut body = Self { read, rest: Some(rest), connection: connection.map(Box::new) };
        body.settle(false);
        body
    }

    /// The same body again, if all of it is here.
    pub fn replay(&self) -> Option<Self> {
        self.rest.is_none().then(|| Self { read: self.read.clone(), ..Self::default() })
    }

    fn settle(&mut self, ended: bool) {
        if self.rest.take_if(|rest| ended || rest.is_end_stream()).is_some() {
            self.connection.take().into_iter().for_each(|connection| connection.release());
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(chunk) = self.read.iter_mut().find(|chunk| !chunk.is_empty()) {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(chunk)))));
        }
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(rest).poll_frame(context));
        if !matches!(frame, Some(Err(_))) {
            self.settle(frame.is_none());
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_none() && self.read.iter().all(Bytes::is_empty)
    }

    fn size_hint(&self) -> SizeHint {
        let read: u64 = self.read.iter().map(|chunk| chunk.len() as u64).sum();
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(read + rest))
    }
}
