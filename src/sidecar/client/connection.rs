//! One HTTP/1.1 connection to a server.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tower::BoxError;

use super::error::CallError;
use super::head::{self, Rewriter};
use super::socket;

/// A server that closes every connection, or rejects our part of a TLS 1.3 handshake, has done so within this time.
pub(crate) const SETTLED: Duration = Duration::from_millis(250);

pub(crate) trait RequestBody: Body<Data: Send, Error: Into<BoxError>> + Send + 'static {}
impl<B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static> RequestBody for B {}

/// Dropping it closes the connection, even under an answer that is still arriving.
pub(crate) struct Connection<B> {
    /// The server asked for a client certificate, and we had none.
    pub lacks_certificate: bool,
    sender: SendRequest<B>,
    /// Some byte has come since the last request was sent.
    has_read: Arc<AtomicBool>,
    closed: Arc<Mutex<CancellationToken>>,
    _task: AbortOnDropHandle<()>,
}

pub(crate) struct SendError<B> {
    pub error: CallError,
    /// The request, if the connection closed before any of it was written.
    pub unsent: Option<Box<Request<B>>>,
}

impl<B: RequestBody> Connection<B> {
    /// Cancels `closed` when the server closes the connection, unless that is how it refuses our lack of a certificate.
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        lacks_certificate: bool,
        closed: CancellationToken,
    ) -> Result<Self, CallError> {
        let (has_read, opened) = (Arc::new(AtomicBool::new(false)), Instant::now());
        let stream =
            Answers { stream: Box::new(stream), has_read: has_read.clone(), head: None, rewritten: Bytes::new() };
        let mut builder = Builder::new();
        builder.max_buf_size(head::MAX_BYTES).writev(true);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(CallError::of_http)?;
        let (connection, has_answered) = (Box::pin(connection), has_read.clone());
        let closed = Arc::new(Mutex::new(closed));
        let on_close = closed.clone();
        let task = tokio::spawn(async move {
            let _ = connection.await;
            if !lacks_certificate || has_answered.load(Relaxed) || opened.elapsed() > SETTLED {
                on_close.lock().cancel();
            }
        });
        Ok(Self { lacks_certificate, sender, has_read, closed, _task: AbortOnDropHandle::new(task) })
    }

    pub async fn send(&mut self, request: Request<B>) -> Result<Response<Incoming>, SendError<B>> {
        if let Err(error) = self.sender.ready().await {
            return Err(SendError { error: CallError::of_http(error), unsent: Some(request.into()) });
        }
        self.has_read.store(false, Relaxed);
        self.sender.try_send_request(request).await.map_err(|mut failure| SendError {
            unsent: failure.take_message().map(Box::new),
            error: CallError::of_http(failure.into_error()),
        })
    }

    /// Gives the connection another token to cancel when it closes. Says whether it is open and between two calls: the
    /// last request has been written whole, and its answer read to the end.
    pub fn hand_over(&self, closed: CancellationToken) -> bool {
        let mut current = self.closed.lock();
        let is_idle = self.sender.is_ready() && !current.is_cancelled();
        if is_idle {
            *current = closed;
        }
        is_idle
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

/// The server's side of a stream, with each head rewritten.
struct Answers<S> {
    stream: S,
    /// The first byte after a request starts a head.
    has_read: Arc<AtomicBool>,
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
            if !self.has_read.swap(true, Relaxed) {
                self.head = Some(Rewriter::default());
            }
            let Some(head) = &mut self.head else { return Poll::Ready(Ok(())) };
            if let Some(rewritten) = head.push(read)? {
                (self.head, self.rewritten) = (None, rewritten.into());
            }
            out.set_filled(start);
        }
        socket::move_into(&mut self.rewritten, out);
        Poll::Ready(Ok(()))
    }
}

socket::forward_writes!(Answers, map_result: leave_errors_to_the_reader);

/// A server may answer and close before it has read the whole request. hyper would report the failed write, and lose
/// the answer that is waiting in the socket. Reading finds that answer, or else the same error.
fn leave_errors_to_the_reader<T>(result: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
    if matches!(result, Poll::Ready(Err(_))) { Poll::Pending } else { result }
}

// Asks a failopen's admin port.

pub(crate) type AdminError = Box<dyn Error + Send + Sync>;

pub(crate) async fn get(address: SocketAddr, path: &str) -> Result<(StatusCode, Bytes), AdminError> {
    let mut connection = Connection::over(TcpStream::connect(address).await?, false, Default::default()).await?;
    let request = Request::get(path).header("host", address.to_string()).body(String::new())?;
    let (head, body) = connection.send(request).await.map_err(|failure| failure.error)?.into_parts();
    Ok((head.status, Limited::new(body, 4 << 20).collect().await?.to_bytes()))
}
