//! The bottom of the stack: the one connection to the webhook that is paired with a caller's.
//!
//! A request that has not been written may go out on a new connection. One that has been is never sent again.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::call::{Body, Outbound, Pending, Unauthenticated};
use super::handover::Unused;
use super::headers;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::sidecar::client::{Blame, CallError, Connection, SETTLED, SendError, despite_shortage};

/// A dial that failed no longer ago than this stands for a new one.
const RECENT: Duration = Duration::from_millis(100);

pub(super) type Dialled = Result<Connection<Body>, CallError>;
type Sent = Result<Response<Body>, CallError>;

pub(super) struct Paired {
    dial: Box<dyn Fn() -> Pending<Dialled> + Send + Sync>,
    /// A caller's connection carries one call at a time, so nothing waits for this lock.
    state: Mutex<State>,
    redials: Counter,
    /// Set if the caller showed a client certificate, and called if the webhook then refuses us for lacking one.
    pub on_refused: Option<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Default)]
struct State {
    dialling: Option<AbortOnDropHandle<(Dialled, Instant)>>,
    /// With when the dial ended, or the last call did.
    dialled: Option<(Dialled, Instant)>,
}

impl Paired {
    /// Starts to dial, unless it is given a `spare` connection.
    pub fn new(
        dial: impl Fn() -> Pending<Dialled> + Send + Sync + 'static,
        spare: Option<Unused>,
        redials: Counter,
    ) -> Self {
        let dialled = spare.map(|(connection, last_used)| (Ok(connection), last_used));
        let first = dialled.is_none().then(&dial);
        let dialling = first.map(|first| AbortOnDropHandle::new(tokio::spawn(async { (first.await, Instant::now()) })));
        Self { dial: Box::new(dial), state: State { dialling, dialled }.into(), redials, on_refused: None }
    }

    /// The connection, once the caller has left. The apiserver closes many that it has never used.
    pub fn into_unused(mut self) -> Option<Unused> {
        self.wait_for_dial().now_or_never()?;
        let (dialled, last_used) = self.state.into_inner().dialled?;
        Some((dialled.ok()?, last_used))
    }

    pub async fn wait_for_dial(&mut self) {
        self.state.get_mut().wait_for_dial().await;
    }

    pub async fn send(self: Arc<Self>, Outbound { mut request, expires }: Outbound) -> Sent {
        let mut state = self.state.lock().await;
        headers::for_webhook(&mut request);
        state.wait_for_dial().await;
        match &mut state.dialled {
            Some((Ok(connection), last_used)) => match connection.send(*request).await {
                Err(SendError { unsent: Some(unsent), .. }) => {
                    self.redials.inc();
                    request = unsent;
                }
                sent => {
                    *last_used = Instant::now();
                    return self.pass_up(sent, connection.lacks_certificate).await;
                }
            },
            // An older failure says nothing about now: the apiserver keeps connections that it has not used yet.
            Some((Err(error), at)) if at.elapsed() < RECENT && error.blame != Blame::Shortage => {
                return Err(error.clone());
            }
            _ => {}
        }
        // Boxed, since few calls need it.
        Box::pin(self.redial_and_send(&mut state, request, expires)).await
    }

    async fn redial_and_send(&self, state: &mut State, request: Box<Request<Body>>, expires: Option<Instant>) -> Sent {
        let send = async |mut connection: Connection<Body>| {
            let (sent, lacks_certificate) = (connection.send(*request).await, connection.lacks_certificate);
            state.dialled = Some((Ok(connection), Instant::now()));
            self.pass_up(sent, lacks_certificate).await
        };
        match (self.dial)().await {
            // The webhook does not get its whole time, so running out of time is then our fault.
            Err(shortage) if shortage.blame == Blame::Shortage => {
                let later = async { send(despite_shortage(&self.dial).await?).await };
                timeout_at(expires.unwrap_or(Instant::now() + LONGEST_TIMEOUT), later).await.unwrap_or(Err(shortage))
            }
            dialled => send(dialled?).await,
        }
    }

    /// Some servers let a client with no certificate finish its handshake, and then turn its requests away.
    async fn pass_up(&self, sent: Result<Response<Incoming>, SendError<Body>>, lacks_certificate: bool) -> Sent {
        let mut response = match sent {
            Err(failure) if lacks_certificate => return Err(Box::pin(self.explain(failure.error)).await),
            sent => sent.map_err(|failure| failure.error)?,
        };
        let status = response.status();
        headers::for_caller(&mut response);
        if lacks_certificate && matches!(status.as_u16(), 400 | 401 | 403) {
            if let Some(on_refused) = &self.on_refused {
                on_refused();
                return Err(CallError::tls_refused(format!("it asks for a client certificate, and answered {status}")));
            }
            // If the dial was slow, this caller was never asked for its certificate. Its next connection will be.
            headers::close(&mut response);
            response.extensions_mut().insert(Unauthenticated);
        }
        Ok(response.map(|body| Body::arriving(body.map_err(CallError::of_http))))
    }

    /// In TLS 1.3, a server rejects a client with no certificate after the handshake, and its alert is often lost to a
    /// reset. That looks like a hang-up, until it also happens to a connection that sends no request.
    async fn explain(&self, mut error: CallError) -> CallError {
        if error.blame == Blame::Webhook
            && let Ok(unused) = (self.dial)().await
        {
            sleep(SETTLED).await;
            if unused.is_closed() {
                error = CallError::tls_refused("it asks for a client certificate, and closes the connection");
            }
        }
        self.on_refused.iter().filter(|_| error.blame == Blame::Tls).for_each(|on_refused| on_refused());
        error
    }
}

impl State {
    async fn wait_for_dial(&mut self) {
        if let Some(dialling) = &mut self.dialling {
            (self.dialled, self.dialling) = (dialling.await.ok(), None);
        }
    }
}
