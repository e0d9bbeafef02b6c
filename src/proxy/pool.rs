//! The bottom of the stack: calls the webhook, over a pool of HTTP/1.1 connections.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::{Method, Response};
use tokio::time::{Instant, sleep, timeout};
use tower::Service;

use super::body::Body;
use super::call::{Call, Pending};
use super::headers;
use crate::client::{self, Blame, CallError, Upstream};
use crate::tls::Name;

type Link = client::Link<Body>;

/// A Service balances connections and not requests, so new replicas get traffic only as old connections go.
const MAX_AGE: Duration = Duration::from_secs(30);

/// How long a caller's handshake waits for the webhook's. It comes out of the margin, which is a quarter of a second
/// at least.
const CALLER_WAITS: Duration = Duration::from_millis(150);

#[derive(Clone)]
pub(super) struct Pool {
    upstream: Arc<Upstream>,
    pub idle: Arc<Idle>,
}

/// The most recently used come last, and are taken first, so that spare ones age out.
#[derive(Default)]
pub(super) struct Idle(Mutex<Vec<Link>>);

/// An answer's body, which gives its connection back at its end. Dropping it sooner cancels the call.
struct Returning {
    body: Incoming,
    link: Option<Link>,
    idle: Arc<Idle>,
}

impl Idle {
    /// Keeps closing the idle connections that are too old.
    pub async fn sweep(&self) -> ! {
        loop {
            sleep(Duration::from_secs(1)).await;
            self.lock().retain(is_usable);
        }
    }

    /// Closes every idle connection, for its descriptor.
    pub fn clear(&self) {
        self.lock().clear();
    }

    pub fn put(&self, link: Link) {
        if is_usable(&link) {
            self.lock().push(link);
        }
    }

    fn take(&self, name: &Name) -> Option<Link> {
        let mut idle = self.lock();
        let found = idle.iter().rposition(|link| link.connection.is_ready() && link.name == *name)?;
        Some(idle.remove(found))
    }

    /// Closes the oldest idle connection if there are more than `spare`, so that dialling does not grow the pool.
    fn make_room(&self, spare: usize) {
        let mut idle = self.lock();
        if idle.len() > spare {
            idle.remove(0);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Link>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pool {
    pub fn new(upstream: Arc<Upstream>) -> Self {
        Self { upstream, idle: Arc::default() }
    }

    /// Opens a connection for a new caller, which shows what the webhook presents. The pool keeps one for each caller.
    pub async fn prepare(&self, name: &Name, other_callers: usize) {
        self.idle.make_room(other_callers);
        match timeout(CALLER_WAITS, self.upstream.open(name, &AtomicBool::new(false), || ())).await {
            Ok(Ok(link)) => self.idle.put(link),
            _ => self.upstream.note_unseen(name),
        }
    }

    async fn send(
        self,
        Call { request, exchange, needs_new_connection, .. }: Call,
    ) -> Result<Response<Body>, CallError> {
        let (upstream, is_post) = (&self.upstream, request.method() == Method::POST);
        // A pooled connection can close under a request, so only a request that can be sent again gets one.
        let may_reuse = !needs_new_connection && request.body().held().is_some();
        let (mut link, is_reused) = match may_reuse.then(|| self.idle.take(&exchange.server_name)).flatten() {
            Some(link) => (link, true),
            None => {
                self.idle.make_room(0);
                // Boxed, since a handshake is large and most calls need none.
                (
                    Box::pin(upstream.open(&exchange.server_name, &exchange.delayed_by_us, || self.idle.clear()))
                        .await?,
                    false,
                )
            }
        };
        let mut response = match link.connection.send(request).await {
            Ok(response) => response,
            Err(error) if is_reused && !link.connection.has_heard() => {
                return Err(CallError { blame: Blame::StaleConnection, ..error });
            }
            Err(error) => return Err(Box::pin(upstream.explain(link, error)).await),
        };
        upstream.note_answer(&link, is_post, response.status())?;
        headers::remove_hop_by_hop(response.headers_mut());
        Ok(response.map(|body| {
            let mut returning = Returning { body, link: Some(link), idle: self.idle };
            returning.give_back_if(hyper::body::Body::is_end_stream(&returning.body));
            Body::arriving(returning)
        }))
    }
}

fn is_usable(link: &Link) -> bool {
    !link.connection.is_closed() && link.opened + MAX_AGE > Instant::now()
}

impl Service<Call> for Pool {
    type Response = Response<Body>;
    type Error = CallError;
    type Future = Pending<Result<Response<Body>, CallError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Call) -> Self::Future {
        Box::pin(self.clone().send(call))
    }
}

impl Returning {
    fn give_back_if(&mut self, has_ended: bool) {
        if let Some(link) = self.link.take_if(|_| has_ended) {
            self.idle.put(link);
        }
    }
}

impl hyper::body::Body for Returning {
    type Data = Bytes;
    type Error = CallError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, CallError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose();
        let frame = frame.map_err(|error| CallError::of_http(&error))?;
        let has_ended = frame.is_none() || self.body.is_end_stream();
        self.give_back_if(has_ended);
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
