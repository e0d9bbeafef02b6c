//! One HTTP/1.1 connection to a server.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tower::BoxError;

use super::error::CallError;
use super::head::{self, Rewriter};
use super::socket;

/// A request's body.
pub(crate) trait Sendable: Body<Data: Send, Error: Into<BoxError>> + Send + 'static {}
impl<B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static> Sendable for B {}

pub(crate) struct Connection<B> {
    sender: SendRequest<B>,
    heard: Arc<AtomicBool>,
}

impl<B: Sendable> Connection<B> {
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Self, CallError> {
        let heard = Arc::new(AtomicBool::new(false));
        let stream = Answers { stream: Box::new(stream), heard: heard.clone(), head: None, rewritten: Bytes::new() };
        let mut builder = Builder::new();
        builder.max_buf_size(head::MAX_BYTES).writev(true);
        let opened = builder.handshake(TokioIo::new(stream)).await;
        let (sender, connection) = opened.map_err(|error| CallError::of_http(&error))?;
        tokio::spawn(connection);
        Ok(Self { sender, heard })
    }

    pub async fn send(&mut self, request: Request<B>) -> Result<Response<Incoming>, CallError> {
        self.heard.store(false, Relaxed);
        self.sender.send_request(request).await.map_err(|error| CallError::of_http(&error))
    }

    /// Whether any byte has come since the last request was sent.
    pub fn has_heard(&self) -> bool {
        self.heard.load(Relaxed)
    }

    pub fn is_ready(&self) -> bool {
        self.sender.is_ready()
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

/// The server's side of a stream, with each head rewritten.
struct Answers<S> {
    stream: S,
    /// The first byte after a request starts a head.
    heard: Arc<AtomicBool>,
    head: Option<Rewriter>,
    /// What hyper has yet to read of a rewritten head.
    rewritten: Bytes,
}

impl<S: AsyncRead + Unpin> AsyncRead for Answers<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = out.filled().len();
        while self.rewritten.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_read(context, out)) {
                // Many servers end an answer that has no length by closing without a TLS goodbye, and Go accepts that.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                result => result?,
            }
            let Some(read) = out.filled().get(start..).filter(|read| !read.is_empty()) else {
                return Poll::Ready(Ok(()));
            };
            if !self.heard.swap(true, Relaxed) {
                self.head = Some(Rewriter::default());
            }
            let Some(head) = &mut self.head else { return Poll::Ready(Ok(())) };
            if let Some(rewritten) = head.push(read)? {
                (self.head, self.rewritten) = (None, rewritten.into());
            }
            out.set_filled(start);
        }
        let mut rewritten = std::mem::take(&mut self.rewritten);
        let length = rewritten.len().min(out.remaining());
        out.put_slice(rewritten.get(..length).unwrap_or_default());
        rewritten.advance(length);
        if !rewritten.is_empty() {
            self.rewritten = rewritten;
        }
        Poll::Ready(Ok(()))
    }
}

socket::forward_writes!(Answers);
