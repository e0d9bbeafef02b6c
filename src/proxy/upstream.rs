//! Calls the webhook, over a pool of HTTP/1.1 connections.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Request, Response};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::body::Body;
use super::dial::{self, Connection};
use super::lifecycle::Counted;
use super::{Proxy, headers, socket};
use crate::verdict::{Fault, Reason, printable};

/// A Service balances connections and not requests, so new replicas get traffic only as old connections go.
const MAX_AGE: Duration = Duration::from_secs(30);
const MAX_IDLE: usize = 256;
/// Each call costs a connection's buffers. Three apiservers have this many writes in flight at most, by default.
const MAX_CALLS: usize = 600;

pub(super) struct Upstream {
    idle: Arc<Idle>,
    /// For reviews, whose deadline bounds how long they hold one.
    pub turns: Semaphore,
    open: Gauge,
    answers: AtomicU64,
}

#[derive(Default)]
struct Idle(Mutex<Vec<Connection>>);

/// A connection in use. Dropping it cancels the call.
pub(super) struct Pooled {
    connection: Connection,
    idle: Arc<Idle>,
}

/// Why there is no answer.
pub(super) enum CallError {
    Webhook(Fault),
    /// We could not make the call, or could not read what may be a good answer.
    Ours(Fault),
}

impl Pooled {
    /// Call this once the answer has been read to its end.
    pub fn release(self) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE && is_usable(&self.connection) {
            idle.push(self.connection);
        }
    }
}

impl Idle {
    fn lock(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The most recently used connection, so that spare ones age out.
    fn take(&self) -> Option<Connection> {
        let mut idle = self.lock();
        let ready = idle.iter().rposition(|connection| connection.sender.is_ready())?;
        Some(idle.remove(ready))
    }
}

impl Upstream {
    pub fn new() -> Self {
        Self {
            idle: Arc::default(),
            turns: Semaphore::new(MAX_CALLS),
            open: Gauge::default(),
            answers: AtomicU64::new(0),
        }
    }

    /// A number that changes whenever the webhook answers anyone.
    pub fn answers(&self) -> u64 {
        self.answers.load(Relaxed)
    }

    /// Whether a review would have to wait for its turn.
    pub fn is_backlogged(&self) -> bool {
        self.turns.available_permits() == 0
    }

    pub fn sweep(&self) {
        self.idle.lock().retain(is_usable);
    }
}

fn is_usable(connection: &Connection) -> bool {
    !connection.sender.is_closed() && connection.opened.elapsed() < MAX_AGE
}

/// `wait` is how long the caller will give the whole call.
pub(super) async fn call(
    proxy: &Proxy,
    request: Request<Body>,
    wait: Duration,
) -> Result<(Response<Incoming>, Pooled), CallError> {
    let (head, body) = request.into_parts();
    // A pooled connection can close under a request, so only a request that can be sent again gets one.
    if let Some(copy) = body.replay()
        && let Some(connection) = proxy.upstream.idle.take()
    {
        let heard = connection.heard.clone();
        match send(proxy, connection, Request::from_parts(head.clone(), copy)).await {
            Err(_) if !heard.load(Relaxed) => drop(proxy.metrics.stale_retries.inc()),
            result => return result,
        }
    }
    // Boxed, since a handshake is large and most calls need none.
    let connection = Box::pin(open(proxy, wait)).await?;
    send(proxy, connection, Request::from_parts(head, body)).await
}

async fn send(
    proxy: &Proxy,
    mut connection: Connection,
    request: Request<Body>,
) -> Result<(Response<Incoming>, Pooled), CallError> {
    connection.heard.store(false, Relaxed);
    let mut response = connection.sender.send_request(request).await.map_err(|error| match error {
        _ if error.is_parse_too_large() => {
            CallError::Ours(Fault::plain(Reason::TooLarge, "the answer's headers are too large"))
        }
        _ if error.is_parse() => CallError::Webhook(Fault::plain(Reason::Hangup, "the webhook's answer is not HTTP")),
        _ => CallError::Webhook(Fault::plain(Reason::Hangup, "the webhook closed the connection without answering")),
    })?;
    proxy.upstream.answers.fetch_add(1, Relaxed);
    if proxy.lifecycle.update(|state| state.unreachable = false) {
        tracing::info!("the webhook answers again");
    }
    headers::remove_hop_by_hop(response.headers_mut());
    Ok((response, Pooled { connection, idle: proxy.upstream.idle.clone() }))
}

async fn open(proxy: &Proxy, wait: Duration) -> Result<Connection, CallError> {
    // At least one repeat of a lost SYN fits in, and at most a third of a long wait is lost on a dead address.
    let patience = (wait / 3).clamp(Duration::from_millis(1250), Duration::from_secs(3));
    let mut starved = Duration::ZERO;
    let error = loop {
        if proxy.upstream.open.get() < socket::connection_limit() as i64 {
            match connect(proxy, patience).await {
                Ok(connection) => return Ok(connection),
                Err(error) if socket::is_exhaustion(&error) => {}
                Err(error) => break error,
            }
        }
        // Having no descriptor is our fault, and must not buy an allow: wait for one, and fail ahead of the deadline.
        if starved > wait * 3 / 4 {
            return Err(CallError::Ours(Fault::plain(Reason::Internal, "out of file descriptors")));
        }
        let paused = tokio::time::Instant::now();
        drop(proxy.upstream.idle.take());
        sleep(Duration::from_millis(5)).await;
        starved += paused.elapsed();
    };
    if proxy.lifecycle.update(|state| state.unreachable = true) {
        tracing::warn!("the webhook is unreachable: closing connections, so that callers try another replica");
    }
    let problem = format!("the webhook is unreachable: {}", printable(&error.to_string(), 140));
    Err(CallError::Webhook(Fault::plain(Reason::Unreachable, problem)))
}

/// A webhook that is slow to accept while it answers others is busy and not dead, and may yet deny.
async fn connect(proxy: &Proxy, patience: Duration) -> std::io::Result<Connection> {
    let mut connecting = pin!(dial::connect(proxy, Counted::new(&proxy.upstream.open)));
    let answers = proxy.upstream.answers();
    match timeout(patience, connecting.as_mut()).await {
        Ok(result) => result,
        Err(_) if proxy.upstream.answers() != answers => connecting.await,
        Err(_) => Err(std::io::Error::new(std::io::ErrorKind::TimedOut, "connecting timed out")),
    }
}
