//! Accepts connections, and for each chooses between terminating TLS and splicing.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hyper::Response;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::server::StartHandshake;

use super::activity::{Activity, Busy, QUIET};
use super::body::Body;
use super::call::Next;
use super::connection::{self, Caller};
use super::drain::Drain;
use super::limit::{Limit, Permit};
use super::pool::Pool;
use super::{splice, stack};
use crate::client::{Upstream, socket};
use crate::config::Settings;
use crate::policy::Judge;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::telemetry::{Cause, Occasional, Telemetry};
use crate::tls::{self, Hello, Name, Serving};

struct Listener<S> {
    stack: S,
    may_splice: bool,
    upstream: Arc<Upstream>,
    pool: Pool,
    limit: Arc<Limit>,
    drain: Arc<Drain>,
    telemetry: Telemetry,
    refusal_warning: Occasional,
}

/// Serves until the drain has gone quiet, and every connection has closed.
pub(crate) async fn serve(
    socket: TcpListener,
    settings: &Settings,
    judge: Arc<Judge>,
    upstream: Arc<Upstream>,
    drain: Arc<Drain>,
    telemetry: Telemetry,
) {
    let (pool, may_splice) = (Pool::new(upstream.clone()), settings.may_splice());
    let stack = stack::build(settings, judge, pool.clone(), drain.clone(), &telemetry);
    let limit = Arc::new(Limit::new(settings.max_connections, may_splice));
    let listener = Arc::new(Listener {
        stack,
        may_splice,
        upstream,
        pool,
        limit,
        drain,
        telemetry,
        refusal_warning: Occasional::default(),
    });
    tokio::select! {
        () = listener.accept(socket) => {}
        _ = listener.pool.idle.sweep() => {}
        () = listener.drain.quiet_for(settings.shutdown_delay) => listener.limit.emptied().await,
    }
}

impl<S: Next<Response<Body>, Infallible> + Sync> Listener<S> {
    async fn accept(self: &Arc<Self>, socket: TcpListener) {
        let warning = Occasional::default();
        let on_backlog = || {
            self.pool.idle.clear();
            if warning.is_due() {
                tracing::warn!(
                    "out of file descriptors, or at FAILOPEN_MAX_CONNECTIONS with no splice: \
                     closing idle connections, and queueing new ones"
                );
            }
        };
        loop {
            match socket.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().serve(stream, self.limit.admit(on_backlog).await))),
                Err(error) if socket::is_shortage(&error) => {
                    self.limit.wait_with_backlog().await;
                    on_backlog();
                }
                Err(_) => tokio::task::yield_now().await,
            }
        }
    }

    /// The stages are boxed, so that an open connection holds no room for those that it is past.
    async fn serve(self: Arc<Self>, mut stream: TcpStream, _accepted: Busy) {
        let _counted = self.telemetry.metrics.count_connection();
        socket::tune(&stream);
        let silence = Activity::default();
        let hello = tokio::select! {
            biased;
            hello = Box::pin(Hello::read(&mut stream)) => hello.map(Box::new),
            () = silence.idle(|| self.patience(LONGEST_TIMEOUT)) => Err(io::ErrorKind::TimedOut.into()),
        };
        let Ok(hello) = hello.map_err(|error| self.note_failed_handshake(&error)) else { return };
        let name = hello.name();
        match self.route(&name).await {
            Ok((serving, _permit)) => {
                // Its buffers are as large again.
                let _h2 = hello.offers_h2().then(|| self.limit.overdraw());
                Box::pin(self.terminate(stream, hello, &serving, name)).await;
            }
            Err(cause) if self.may_splice => Box::pin(self.splice(stream, hello, cause, name)).await,
            Err(_) => tracing::debug!("closed a connection: there is no certificate yet"),
        }
    }

    /// What to terminate TLS with, or why not to.
    async fn route(&self, name: &Name) -> Result<(Arc<Serving>, Permit), Cause> {
        let permit = self.limit.try_acquire();
        if permit.is_some() && self.upstream.follows_certificate() && !self.is_refused(name) {
            Box::pin(self.pool.prepare(name, self.limit.terminated().saturating_sub(1))).await;
        }
        let serving = self.upstream.certificates.serving(name)?;
        if self.is_refused(name) {
            return Err(Cause::TlsRefused);
        }
        Ok((serving, permit.ok_or(Cause::ConnectionLimit)?))
    }

    fn holds(&self, cause: Cause, name: &Name) -> bool {
        match cause {
            Cause::NoCertificate | Cause::NewerCertificate => self.upstream.certificates.serving(name).is_err(),
            Cause::TlsRefused => self.is_refused(name),
            Cause::ConnectionLimit => !self.limit.has_room(),
        }
    }

    async fn terminate(self: &Arc<Self>, stream: TcpStream, hello: Box<Hello>, serving: &Serving, name: Name) {
        let handshake = async {
            let accepted = hello.accepted?;
            drop(hello.bytes);
            let config = serving.config(&accepted.client_hello());
            timeout(LONGEST_TIMEOUT, StartHandshake::from_parts(accepted, stream).into_stream(config))
                .await?
                .map(Box::new)
        };
        let Ok(stream) = Box::pin(handshake).await.map_err(|error| self.note_failed_handshake(&error)) else { return };
        let (this, asked) = (self.clone(), name.clone());
        let should_leave = move || this.should_leave(&asked) || this.limit.has_backlog();
        let caller = Caller::new(name.clone(), self.upstream.origin.clone(), self.limit.clone(), should_leave);
        let patience = || if self.should_leave(&name) { QUIET } else { self.patience(connection::IDLE_TIMEOUT) };
        connection::serve(stream, self.stack.clone(), caller, patience).await;
    }

    async fn splice(&self, stream: TcpStream, hello: Box<Hello>, cause: Cause, name: Name) {
        let _open = self.telemetry.splices.open(cause);
        let (is_multiplexed, Hello { bytes, .. }) = (hello.offers_h2(), *hello);
        let delayed = AtomicBool::new(false);
        let Ok(Ok(webhook)) = timeout(LONGEST_TIMEOUT, self.upstream.tcp(&delayed, || self.pool.idle.clear())).await
        else {
            return tracing::debug!("closed a connection: the webhook cannot be reached to splice it");
        };
        let should_end = || !self.holds(cause, &name) || self.drain.has_started() || self.limit.has_backlog();
        splice::run(stream, webhook, bytes, is_multiplexed, &self.drain.activity, should_end).await;
    }

    /// Whether the caller would do better on a new connection: to another replica, or spliced.
    fn should_leave(&self, name: &Name) -> bool {
        self.drain.has_started() || self.upstream.health.is_unreachable() || self.is_refused(name)
    }

    fn is_refused(&self, name: &Name) -> bool {
        self.may_splice && self.upstream.health.refuses(name)
    }

    /// How long a connection may stay silent.
    fn patience(&self, usual: Duration) -> Duration {
        if self.limit.is_contended() || self.drain.has_started() { QUIET } else { usual }
    }

    /// TCP probes and an apiserver that gave up on a call both end here, all day long.
    fn note_failed_handshake(&self, error: &io::Error) {
        self.telemetry.metrics.handshake_failures.inc();
        if !tls::is_refusal_of_certificate(error) {
            return tracing::debug!(%error, "a handshake did not finish");
        }
        self.telemetry.metrics.certificate_refusals.inc();
        if self.refusal_warning.is_due() {
            tracing::warn!(%error, "a caller refused our certificate: the hook's caBundle must have its CA, and it must have the Service's name");
        }
    }
}
