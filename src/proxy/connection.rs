//! One inbound connection, from its handshake to its close.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulConnection;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::server::Acceptor;
use tokio_rustls::server::TlsStream;
use tower::ServiceBuilder;

use super::body::Body;
use super::gate::{Gate, Waited};
use super::lifecycle::{Counted, SHED_AFTER, State};
use super::read_ahead::ReadAhead;
use super::{Proxy, exchange, headers, socket, splice};
use crate::tls::Serving;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The apiserver does not retry a POST, so it must be the one to close an idle connection, which it does at 90 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A connection in a throng keeps hyper's first buffer. It holds the apiserver's head many times over.
const SMALL_BUFFER: usize = 8192;

pub(super) async fn serve(stream: TcpStream, _open: Counted, proxy: Arc<Proxy>) {
    socket::tune(&stream);
    // The stages are boxed, so that an open connection holds no room for those that it is past.
    match proxy.certificates.current() {
        Some(serving) => {
            if let Some(stream) = Box::pin(handshake(stream, serving, &proxy)).await {
                speak_http(stream, proxy).await;
            }
        }
        None if proxy.certificates.may_splice => Box::pin(splice::splice(stream, &proxy)).await,
        None => tracing::debug!("closed a connection: there is no certificate yet"),
    }
}

async fn handshake(stream: TcpStream, serving: Arc<Serving>, proxy: &Proxy) -> Option<Box<TlsStream<ReadAhead>>> {
    let accept = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), ReadAhead::new(stream)).await?;
        let config = serving.config(&start.client_hello(), proxy.is_thronged());
        start.into_stream(config).await
    };
    let finished = tokio::select! {
        done = timeout(HANDSHAKE_TIMEOUT, accept) => done.ok(),
        () = give_way(proxy) => None,
    };
    if let Some(Ok(stream)) = finished {
        return Some(Box::new(stream));
    }
    // TCP probes and an apiserver that gave up on a call both end here, all day long.
    proxy.metrics.handshake_failures.inc();
    let error = finished.and_then(Result::err).map(|error| error.to_string());
    tracing::debug!(error, "a handshake did not finish");
    None
}

async fn speak_http(stream: Box<TlsStream<ReadAhead>>, proxy: Arc<Proxy>) {
    let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let link = Arc::new(Link { proxy, is_h2, requests: AtomicU64::new(0), waited: Waited::default() });
    let (inbound, outbound, inner) = (link.clone(), link.clone(), link.clone());
    let service = ServiceBuilder::new()
        .map_request(move |request| inbound.receive(request))
        .map_response(move |response| outbound.send(response))
        .service_fn(move |request| {
            let (proxy, arrived) = (inner.proxy.clone(), Instant::now() - inner.waited.replace(Duration::ZERO));
            // Boxed, or hyper would keep room for it on every idle connection.
            Box::pin(async move { Ok::<_, Infallible>(exchange::handle(&proxy, request, arrived).await) })
        });
    let service = TowerToHyperService::new(service);
    if is_h2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .keep_alive_interval(IDLE_TIMEOUT)
            .initial_stream_window_size(socket::HTTP_BUFFER as u32)
            .max_header_list_size(socket::HTTP_BUFFER as u32);
        Box::pin(link.drive(builder.serve_connection(TokioIo::new(stream), service))).await;
    } else {
        let mut builder = http1::Builder::new();
        let buffer = if link.proxy.is_thronged() { SMALL_BUFFER } else { socket::HTTP_BUFFER };
        builder.timer(TokioTimer::new()).auto_date_header(false).header_read_timeout(IDLE_TIMEOUT).max_buf_size(buffer);
        let gate = Gate::new(stream, link.proxy.clone(), link.waited.clone());
        link.drive(builder.serve_connection(TokioIo::new(gate), service)).await;
    }
}

/// Returns when a handshake that has not finished should make room.
async fn give_way(proxy: &Proxy) {
    tokio::select! {
        () = proxy.lifecycle.until(|state| state.closing) => {}
        () = async { sleep(2 * SHED_AFTER).await; proxy.lifecycle.until(|state| state.crowded).await } => {}
    }
}

/// What the requests of one connection share.
struct Link {
    proxy: Arc<Proxy>,
    is_h2: bool,
    requests: AtomicU64,
    waited: Waited,
}

impl Link {
    fn receive(&self, mut request: Request<Incoming>) -> Request<Incoming> {
        self.requests.fetch_add(1, Relaxed);
        self.proxy.lifecycle.note_activity();
        if self.proxy.is_busy() {
            headers::detach(&mut request);
        }
        headers::for_webhook(request, &self.proxy.settings.upstream)
    }

    fn send(&self, mut response: Response<Body>) -> Response<Body> {
        if !self.is_h2 && self.proxy.lifecycle.state().sheds() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn drive(&self, connection: impl GracefulConnection) {
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = self.should_close() => connection.as_mut().graceful_shutdown(),
        }
        // hyper waits for the rest of a head that has begun, and for an h2 peer to acknowledge.
        let stalled = async {
            loop {
                give_way(&self.proxy).await;
                sleep(SHED_AFTER).await;
                if self.requests.load(Relaxed) == 0 {
                    return;
                }
            }
        };
        tokio::select! {
            _ = connection => {}
            () = stalled => {}
        }
    }

    async fn should_close(&self) {
        loop {
            self.proxy.lifecycle.until(State::sheds).await;
            let seen = self.requests.load(Relaxed);
            let closing = timeout(SHED_AFTER, self.proxy.lifecycle.until(|state| state.closing)).await.is_ok();
            // A GOAWAY is safe at any time.
            let is_safe = self.is_h2 || self.requests.load(Relaxed) == seen;
            if closing || (is_safe && self.proxy.lifecycle.state().sheds()) {
                return;
            }
        }
    }
}
