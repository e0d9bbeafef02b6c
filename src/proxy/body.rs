//! A body on its way out.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};

use super::upstream::Pooled;

/// What has been read of it, and then whatever is still to come.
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
        if self.rest.take_if(|rest| ended || rest.is_end_stream()).is_some()
            && let Some(connection) = self.connection.take()
        {
            connection.release();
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
