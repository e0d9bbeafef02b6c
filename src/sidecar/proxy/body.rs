//! A request's or an answer's body: what has been read of it, and then whatever is still to come.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::{Frame, SizeHint};
use tokio::sync::oneshot;

use crate::sidecar::client::CallError;

#[derive(Default)]
pub(super) struct Body {
    read: [Bytes; 2],
    rest: Option<BoxBody<Bytes, CallError>>,
    /// Closes when the last chunk has been written. hyper would queue sixteen for a peer that is slow to read.
    written: Option<oneshot::Receiver<()>>,
}

/// A chunk that tells when it is dropped.
struct TrackedChunk {
    bytes: Bytes,
    _written: oneshot::Sender<()>,
}

impl Body {
    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        Self { read: [bytes.into(), Bytes::new()], ..Self::default() }
    }

    pub fn arriving(body: impl hyper::body::Body<Data = Bytes, Error = CallError> + Send + Sync + 'static) -> Self {
        Self { rest: (!body.is_end_stream()).then(|| body.boxed()), ..Self::default() }
    }

    /// All of it, if it is held whole.
    pub fn held(&self) -> Option<&Bytes> {
        let [start, next] = &self.read;
        (self.rest.is_none() && next.is_empty()).then_some(start)
    }

    /// The first bytes that have been read of it.
    pub fn start(&self) -> &[u8] {
        self.read.iter().find(|chunk| !chunk.is_empty()).map_or(&[], |chunk| chunk)
    }

    /// The next piece of what is still to come.
    pub async fn next_chunk(&mut self) -> Option<Result<Bytes, CallError>> {
        let frame = std::future::poll_fn(|context| self.poll_rest(context)).await?;
        Some(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Puts back what `next_chunk` gave.
    pub fn unread(&mut self, read: [Bytes; 2]) {
        self.read = read;
    }

    fn poll_rest(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, CallError>>> {
        use hyper::body::Body as _;
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(rest).poll_frame(context));
        self.rest.take_if(|rest| frame.is_none() || rest.is_end_stream());
        Poll::Ready(frame)
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = CallError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, CallError>>> {
        if let Some(chunk) = self.read.iter_mut().find(|chunk| !chunk.is_empty()) {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(chunk)))));
        }
        if let Some(written) = &mut self.written {
            let _ = ready!(Pin::new(written).poll(context));
            self.written = None;
        }
        let frame = ready!(self.poll_rest(context));
        let watch = |bytes| {
            let (_written, written) = oneshot::channel();
            self.written = Some(written);
            Bytes::from_owner(TrackedChunk { bytes, _written })
        };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(watch))))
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

impl AsRef<[u8]> for TrackedChunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
