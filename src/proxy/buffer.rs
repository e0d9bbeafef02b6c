//! A body on its way in, held whole while the limits allow.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::time::{Instant, timeout_at};

use super::budget::{Budget, SMALL, Share};
use super::pages::Pages;
use crate::verdict::{Fault, Reason};

/// When the budget is tight, a body that takes longer than this to arrive gives up its share.
const PATIENCE: Duration = Duration::from_secs(1);

/// A body as it arrives. It holds a share of the budget until the last copy of its bytes is dropped.
pub(super) struct Buffer {
    share: Share,
    store: Store,
}

enum Store {
    /// Most bodies arrive in one piece, which need not be copied.
    Piece(Bytes),
    Small(Vec<u8>),
    Large(Pages),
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
        Self { share: Share::new(budget), store: Store::Small(Vec::new()) }
    }

    /// Reads to the end of a body. If the future is dropped, what came so far is still here.
    pub async fn fill(&mut self, body: &mut Incoming) -> Result<(), Unfinished> {
        let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        if declared.is_some_and(|length| length > self.share.budget.max_body) {
            return Err(Unfinished::Overflow(Limit::Body, Bytes::new()));
        }
        let mut review_at = None;
        while !body.is_end_stream() {
            let frame = match self.share.bytes() {
                0 => Ok(body.frame().await),
                _ => timeout_at(*review_at.get_or_insert_with(|| Instant::now() + PATIENCE), body.frame()).await,
            };
            match frame {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    self.push(frame.map_err(|_| Unfinished::Broken)?.into_data().unwrap_or_default(), declared)?
                }
                Err(_) if self.share.budget.is_tight() => {
                    return Err(Unfinished::Overflow(Limit::Buffered, Bytes::new()));
                }
                Err(_) => review_at = Some(Instant::now() + PATIENCE / 4),
            }
        }
        Ok(())
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn push(&mut self, chunk: Bytes, declared: Option<usize>) -> Result<(), Unfinished> {
        let length = self.as_ref().len() + chunk.len();
        if length > self.share.budget.max_body {
            return Err(Unfinished::Overflow(Limit::Body, chunk));
        }
        // Keeping hyper's piece keeps its whole buffer, and has it take another. Under pressure a copy is smaller.
        let is_whole = declared == Some(chunk.len()) && self.share.budget.is_roomy();
        if !self.grow_share(length, declared) {
            return Err(Unfinished::Overflow(Limit::Buffered, chunk));
        }
        if is_whole {
            self.store = Store::Piece(chunk);
            return Ok(());
        }
        self.append(&chunk, declared).ok_or(Unfinished::Overflow(Limit::Buffered, chunk))
    }

    /// The share follows what has arrived, and not what was promised: a promise costs a stalled sender nothing.
    fn grow_share(&mut self, length: usize, declared: Option<usize>) -> bool {
        let wanted = match declared {
            _ if length <= self.share.bytes() => return true,
            Some(declared) if declared <= 2 * length => declared.max(length),
            _ if self.share.bytes() == 0 => length,
            Some(declared) if declared / 16 <= length => declared,
            Some(_) => length * 4,
            None => (length * 2).min(self.share.budget.max_body),
        };
        self.share.grow_to(wanted) || (declared.is_none() && self.share.grow_to(length))
    }

    fn append(&mut self, chunk: &[u8], declared: Option<usize>) -> Option<()> {
        match &mut self.store {
            Store::Large(pages) => return pages.extend(chunk),
            Store::Small(bytes) if self.share.bytes() <= SMALL => {
                bytes.reserve_exact(self.share.bytes() - bytes.len());
                bytes.extend_from_slice(chunk);
            }
            _ => {
                let budget = &self.share.budget;
                let mut pages = budget.spares.take(declared.unwrap_or(budget.max_body))?;
                self.share.grow_to(pages.resident).then_some(())?;
                pages.extend(self.as_ref()).and_then(|()| pages.extend(chunk))?;
                self.store = Store::Large(pages);
            }
        }
        Some(())
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        match &self.store {
            Store::Piece(bytes) => bytes,
            Store::Small(bytes) => bytes,
            Store::Large(pages) => pages.bytes(),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Store::Large(pages) = std::mem::replace(&mut self.store, Store::Small(Vec::new())) {
            self.share.give_back();
            self.share.budget.recycle(pages);
        }
    }
}
