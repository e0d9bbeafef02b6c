//! HTTP on one inbound connection, from its handshake to its close.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::graceful::GracefulConnection;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_rustls::server::TlsStream;
use tower::ServiceExt;

use super::activity::Activity;
use super::body::Body;
use super::call::{Call, Next};
use super::headers;
use super::limit::{Limit, Permit};
use crate::client::{Blame, CallError, socket};
use crate::config::values::Origin;
use crate::tls::Name;
use crate::verdict::Reason;

/// The apiserver does not retry a POST, so it must be the one to close an idle connection, which it does at 90 s.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// What a Go server takes by default: the bytes of a head, and the calls on one h2 connection.
const MAX_HEAD: usize = (1 << 20) + 4096;
const MAX_STREAMS: u32 = 250;
const MAX_HEADERS: usize = 1024;
/// hyper doubles its buffer whenever a read fills it, so reads stop one byte short of its first size.
const MAX_READ: usize = 8192 - 1;

/// What the requests of one connection share.
pub(super) struct Caller {
    name: Name,
    origin: Origin,
    limit: Arc<Limit>,
    should_leave: Box<dyn Fn() -> bool + Send + Sync>,
    activity: Arc<Activity>,
    /// h2 has no `Connection: close`.
    go_away: Notify,
}

impl Caller {
    pub fn new(
        name: Name,
        origin: Origin,
        limit: Arc<Limit>,
        should_leave: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (should_leave, activity, go_away) = (Box::new(should_leave), Arc::default(), Notify::new());
        Arc::new(Self { name, origin, limit, should_leave, activity, go_away })
    }

    fn call<S: Next<Response<Body>, Infallible>>(
        self: &Arc<Self>,
        mut stack: S,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Body>, Infallible>> + use<S> {
        let stream = (request.version() == Version::HTTP_2).then(|| self.limit.overdraw());
        let (this, busy) = (self.clone(), self.activity.begin());
        let cut_off = |_| CallError::new(Blame::Us, Reason::Cancelled, "the request did not arrive whole");
        let request = headers::for_webhook(request, &self.origin).map(|body| Body::arriving(body.map_err(cut_off)));
        let is_past_connection_limit = stream.as_ref().is_some_and(Permit::is_overdrawn);
        let call = Box::new(Call { is_past_connection_limit, ..Call::new(request, self.name.clone()) });
        // Boxed, or hyper would keep room for it on every idle connection.
        Box::pin(async move {
            let _held = (busy, stream);
            let mut response = stack.ready().await?.call(*call).await?;
            if (this.should_leave)() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                this.go_away.notify_one();
            }
            Ok(response)
        })
    }

    async fn drive(&self, connection: impl GracefulConnection, is_h2: bool, patience: impl Fn() -> Duration) {
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = self.go_away.notified(), if is_h2 => {}
            () = self.activity.idle(&patience) => {}
        }
        connection.as_mut().graceful_shutdown();
        // hyper waits for the rest of a head that has begun, and for an h2 peer to acknowledge.
        tokio::select! {
            biased;
            _ = connection => {}
            () = self.activity.idle(&patience) => {}
        }
    }
}

/// `patience` says how long the connection may stay idle.
pub(super) async fn serve(
    mut stream: Box<TlsStream<TcpStream>>,
    stack: impl Next<Response<Body>, Infallible>,
    caller: Arc<Caller>,
    patience: impl Fn() -> Duration,
) {
    let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    stream.get_mut().1.set_buffer_limit(Some(socket::TLS_RECORD));
    let stream = TokioIo::new(Inbound { stream, activity: caller.activity.clone() });
    let service = service_fn(|request| caller.call(stack.clone(), request));
    if is_h2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        // The connection's window has room for every stream's, so that a stalled call holds up no other.
        builder
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(socket::TLS_RECORD as u32)
            .initial_connection_window_size(MAX_STREAMS * socket::TLS_RECORD as u32)
            .max_header_list_size(MAX_HEAD as u32);
        Box::pin(caller.drive(builder.serve_connection(stream, service), true, patience)).await;
    } else {
        let mut builder = http1::Builder::new();
        builder.auto_date_header(false).header_read_timeout(None).max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS);
        caller.drive(builder.serve_connection(stream, service), false, patience).await;
    }
}

/// A stream that is read in small pieces, and counts as active whenever bytes move.
struct Inbound<S> {
    stream: S,
    activity: Arc<Activity>,
}

impl<S: AsyncBufRead + Unpin> AsyncRead for Inbound<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let ready = std::task::ready!(Pin::new(&mut self.stream).poll_fill_buf(context))?;
        let length = ready.len().min(MAX_READ).min(out.remaining());
        out.put_slice(ready.split_at(length).0);
        Pin::new(&mut self.stream).consume(length);
        self.note();
        Poll::Ready(Ok(()))
    }
}

impl<S> Inbound<S> {
    fn note(&self) {
        self.activity.note();
    }
}

socket::forward_writes!(Inbound, note);
