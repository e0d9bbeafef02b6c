//! HTTP on a caller's connection: hands each request to the stack, and ends the connection when its pair ends.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::{Either, select};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::graceful::GracefulConnection;
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SetOnce};
use tokio::task::yield_now;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::call::{Body, Call, Next, Pending};
use super::drain::Drain;
use super::headers;
use super::socket::{Activity, CallerStream, HeadLength, MAX_HEAD};
use crate::sidecar::client::socket::TLS_RECORD;
use crate::sidecar::client::{CallError, SETTLED};
use crate::sidecar::config::values::Origin;

/// The apiserver does not retry a POST, so it must be the one to close an idle connection, which it does at 90 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(105);
const MAX_HEADERS: usize = 1024;

pub(super) struct Inbound {
    drain: Arc<Drain>,
    /// Once it is cancelled, the connection closes as soon as it has no call in flight.
    closing: CancellationToken,
    first_call: SetOnce<()>,
    activity: Arc<Activity>,
    head: HeadLength,
    /// For a request that names no host.
    default_host: Option<HeaderValue>,
}

impl Inbound {
    pub fn new(drain: Arc<Drain>, closing: CancellationToken, activity: Arc<Activity>, webhook: &Origin) -> Arc<Self> {
        let (first_call, head) = Default::default();
        Arc::new(Self { drain, closing, first_call, activity, head, default_host: webhook.authority().try_into().ok() })
    }

    pub async fn serve(
        self: Arc<Self>,
        stream: impl AsyncBufRead + AsyncWrite + Unpin + Send + 'static,
        is_h2: bool,
        stack: impl Next<Call, Response<Body>, Infallible>,
        long_heads: Arc<Semaphore>,
    ) {
        let stream = TokioIo::new(CallerStream::new(stream, self.activity.clone(), self.head.clone(), long_heads));
        let this = self.clone();
        let service = service_fn(move |request| this.call(stack.clone(), request));
        if is_h2 {
            // One call at a time, as in HTTP/1.1, so that the one connection to the webhook is enough.
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.auto_date_header(false).max_concurrent_streams(1).max_header_list_size(MAX_HEAD as u32);
            builder.initial_stream_window_size(TLS_RECORD as u32);
            Box::pin(self.drive(builder.serve_connection(stream, service))).await;
        } else {
            let mut builder = http1::Builder::new();
            builder.auto_date_header(false).header_read_timeout(None).max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS);
            self.drive(builder.serve_connection(stream, service)).await;
        }
    }

    async fn drive(&self, connection: impl GracefulConnection) {
        let mut connection = pin!(connection);
        let serve = async {
            if matches!(select(connection.as_mut(), pin!(self.time_to_close())).await, Either::Right(_)) {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        };
        select(pin!(serve), pin!(self.activity.idle_for(IDLE_TIMEOUT))).await;
    }

    /// Returns when the connection is to close. The apiserver does not send a request again, so this first waits for
    /// one that is known to be coming.
    async fn time_to_close(&self) {
        // A caller dials because it has a call to make. If the webhook hangs up at once, that call gets an answer.
        let _ = timeout(SETTLED, self.first_call.wait()).await;
        self.closing.cancelled().await;
        // The runtime polls its sockets meanwhile, and so finds a request that has already arrived.
        yield_now().await;
    }

    fn call(
        self: &Arc<Self>,
        stack: impl Next<Call, Response<Body>, Infallible>,
        request: Request<Incoming>,
    ) -> InFlight {
        let (this, tokens) = (self.clone(), (self.activity.begin_call(), self.drain.activity.begin_call()));
        let _ = self.first_call.set(());
        let head = self.head.clone();
        let mut request = request
            .map(|body| Body::arriving(body.inspect_frame(move |_| head.reset()).map_err(|_| CallError::cancelled())));
        headers::ensure_host(&mut request, self.default_host.as_ref());
        let hung_up = CancellationToken::new();
        let call = Call::new(request, hung_up.clone());
        let replying = Box::pin(async move {
            let (_tokens, mut response) = (tokens, stack.oneshot(call).await?);
            if this.drain.has_started() || this.closing.is_cancelled() || headers::closes(&response) {
                headers::close(&mut response);
                // h2 has no such header.
                this.closing.cancel();
            }
            Ok(response)
        });
        InFlight { replying: Some(replying), hung_up }
    }
}

/// hyper drops this when the caller hangs up. The call is then told so, and runs to its end to be counted.
struct InFlight {
    replying: Option<Pending<Result<Response<Body>, Infallible>>>,
    hung_up: CancellationToken,
}

impl Future for InFlight {
    type Output = Result<Response<Body>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(replying) = &mut self.replying else { return Poll::Pending };
        let response = ready!(replying.as_mut().poll(context));
        self.replying = None;
        Poll::Ready(response)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        // A call that panicked cannot be polled again.
        if let Some(replying) = self.replying.take().filter(|_| !std::thread::panicking()) {
            self.hung_up.cancel();
            let _ = Handle::try_current().map(|runtime| runtime.spawn(replying));
        }
    }
}
