//! One caller's connection, from its accept: read the hello, dial the webhook, and then terminate TLS or splice.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_util::sync::CancellationToken;
use tower::service_fn;

use super::budget::{ConnectionPermit, SPLICE_BYTES};
use super::drain::Drain;
use super::handover::{Spares, Unused};
use super::route::{self, Callers, Route, Situation};
use super::send::Paired;
use super::socket::{Activity, ReadAhead};
use super::stack::Stack;
use super::{http, splice};
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::sidecar::client::{CURRENT, Caller, Source, Upstream, despite_shortage, socket};
use crate::sidecar::telemetry::{Cause, Occasional, Telemetry};
use crate::sidecar::tls::{self, Handshake, Hello, MissingCertificate, Offer, ServerHandshake, Store};

/// How long a caller's handshake waits for the webhook's. It comes out of the margin, which is a quarter of a second
/// at least.
const DIAL_WAIT: Duration = Duration::from_millis(150);
/// While a caller is spliced for what the webhook's handshake showed, how often we shake hands again.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

/// What all sessions share.
pub(super) struct Proxy {
    pub stack: Stack,
    pub may_splice: bool,
    pub long_heads: Arc<Semaphore>,
    pub callers: Callers,
    pub spares: Spares,
    pub upstream: Arc<Upstream>,
    pub certificates: Arc<Store>,
    pub drain: Arc<Drain>,
    pub telemetry: Telemetry,
    pub refusal_warning: Occasional,
}

pub(super) struct Session {
    pub proxy: Arc<Proxy>,
    pub address: IpAddr,
    pub activity: Arc<Activity>,
    /// Its share of `MAX_CONNECTIONS`, if there was room.
    pub permit: Option<ConnectionPermit>,
}

impl Session {
    /// The stages are boxed, so that an open connection holds no room for those that it is past.
    pub async fn run(mut self, stream: TcpStream) {
        let proxy = self.proxy.clone();
        let (budget, closing) = (&proxy.stack.budget, proxy.drain.closing());
        let counted = proxy.telemetry.metrics.count_connection();
        let without_permit = self.permit.is_none().then(|| budget.reserve(SPLICE_BYTES));
        socket::tune(&stream);
        let (source, mut hello) = tokio::select! {
            biased;
            hello = Hello::peek(&stream) => match hello.and_then(|hello| Ok((stream.local_addr()?, hello))) {
                Ok((reached, hello)) => (Source::new(self.address, reached), hello),
                Err(error) => return self.note_failed_handshake(&error),
            },
            _ = timeout(LONGEST_TIMEOUT, closing.cancelled()) => {
                return self.note_failed_handshake(&io::ErrorKind::TimedOut.into());
            }
        };
        proxy.drain.activity.note();
        self.activity.note();
        // h2's buffers are as large again, so the connection counts twice.
        let second_permit = self.permit.as_ref().filter(|_| hello.needs_h2).and_then(|_| budget.try_connection());
        self.permit.take_if(|_| hello.needs_h2 && second_permit.is_none() && proxy.may_splice);
        let caller = Caller { name: hello.name.take(), source: Some(source) };
        let paired = Box::pin(self.dial(&caller, &hello, &closing)).await;
        let (mut situation, offer) = self.assess(&caller, self.permit.is_some());
        let offer = offer.ok().filter(|_| situation.has_room);
        let handshake = offer.as_ref().and_then(|it| it.answer(&mut hello, situation.webhook_asks_for_certificate));
        situation.is_hello_unusable = if offer.is_some() { handshake.is_none() } else { !hello.is_readable() };
        drop(hello);

        match (route::decide(situation), paired, handshake) {
            (Route::Terminate, Some(paired), Some(handshake)) => {
                let offered = offer.and_then(|offer| offer.identity.leaf().cloned());
                let unused = Box::pin(self.terminate(stream, handshake, offered, paired, &caller, closing)).await;
                drop((counted, second_permit));
                if let Some(unused) = unused {
                    Box::pin(proxy.spares.offer(caller, unused, self.permit)).await;
                }
            }
            (Route::Splice(cause), paired, handshake) => {
                // A splice holds no buffer, and so gives back its permit.
                drop((handshake, offer, second_permit));
                let _memory = without_permit.unwrap_or_else(|| budget.reserve(SPLICE_BYTES));
                let dialling = finish_dial(paired, self.permit.take());
                let splicing = self.splice(stream, &caller, cause, situation.is_hello_unusable);
                Box::pin(futures_util::future::join(dialling, splicing)).await;
            }
            _ => self.note_failed_handshake(&io::Error::other("there is no certificate yet, or the hello is unusable")),
        }
    }

    /// Takes over a connection to the webhook, or dials, for a caller that we may terminate. The handshake shows which
    /// certificate to serve, and whether to ask for the caller's, so that is waited for, briefly, unless another
    /// connection has just had one.
    async fn dial(&self, caller: &Caller, hello: &Hello, closing: &CancellationToken) -> Option<Paired> {
        let Proxy { upstream, spares, telemetry, .. } = &*self.proxy;
        self.permit.as_ref().filter(|_| hello.is_readable())?;
        let target = Arc::new((upstream.clone(), caller.clone(), closing.clone()));
        let dial = move || {
            let target = target.clone();
            Box::pin(async move { target.0.dial(&target.1, target.2.clone()).await }) as _
        };
        let mut paired = Paired::new(dial, spares.take(upstream, caller, closing), telemetry.metrics.redials.clone());
        if upstream.origin.tls && upstream.handshakes.within(caller.name.as_ref(), CURRENT).is_none() {
            let _ = timeout(DIAL_WAIT, paired.wait_for_dial()).await;
        }
        Some(paired)
    }

    /// All that bears on the route but the hello, as it is now.
    fn assess(&self, Caller { name, .. }: &Caller, has_room: bool) -> (Situation, Result<Offer, MissingCertificate>) {
        let Proxy { upstream, certificates, callers, may_splice, .. } = &*self.proxy;
        let (webhook, caller) = (upstream.handshakes.last(name.as_ref()), callers.get(self.address));
        let offer = certificates.offer(name.as_ref(), webhook.as_ref(), caller.refused.as_ref());
        let situation = Situation {
            may_splice: *may_splice,
            has_room,
            missing_certificate: offer.as_ref().err().copied(),
            is_hello_unusable: false,
            webhook_refuses_us: matches!(webhook, Some(Handshake::Refused)),
            webhook_asks_for_certificate: webhook.as_ref().is_some_and(Handshake::wants_certificate),
            caller_has_wanted_certificate: caller.has_wanted_certificate,
        };
        (situation, offer)
    }

    /// Serves the caller. If it then hangs up between calls, gives the connection to the webhook, for the next caller.
    async fn terminate(
        &mut self,
        stream: TcpStream,
        handshake: Box<ServerHandshake>,
        offered: Option<CertificateDer<'static>>,
        mut paired: Paired,
        caller: &Caller,
        closing: CancellationToken,
    ) -> Option<Unused> {
        let (proxy, address) = (self.proxy.clone(), self.address);
        let finish = async { timeout(LONGEST_TIMEOUT, handshake.finish(ReadAhead::new(stream))).await?.map(Box::new) };
        let mut stream = match Box::pin(finish).await {
            Ok(stream) => stream,
            Err(error) if tls::is_refusal_of_certificate(&error) => {
                self.note_refusal(&error, offered);
                finish_dial(Some(paired), self.permit.take()).await;
                return None;
            }
            Err(error) => {
                self.note_failed_handshake(&error);
                return None;
            }
        };
        if stream.get_ref().1.peer_certificates().is_some() {
            let remember = move || proxy.callers.update(address, |facts| facts.has_wanted_certificate = true);
            paired.on_refused = Some(Box::new(remember));
        }
        let (paired, Proxy { stack, drain, long_heads, upstream, .. }) = (Arc::new(paired), &*self.proxy);
        let (sender, server_name) = (paired.clone(), caller.name.as_ref().map(|name| name.to_str().into_owned()));
        let stack = stack.over(service_fn(move |outbound| sender.clone().send(outbound)), server_name);
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        stream.get_mut().1.set_buffer_limit(Some(socket::TLS_RECORD));
        let connection = http::Inbound::new(drain.clone(), closing.clone(), self.activity.clone(), &upstream.origin);
        connection.serve(stream, is_h2, stack, long_heads.clone()).await;
        // A call that is still running has the other reference. One that failed or said `Connection: close` has
        // cancelled `closing`.
        Arc::into_inner(paired).filter(|_| !closing.is_cancelled() && !drain.has_started())?.into_unused()
    }

    async fn splice(&self, stream: TcpStream, caller: &Caller, cause: Cause, is_hello_unusable: bool) {
        let (Proxy { upstream, drain, stack, telemetry, callers, .. }, name) = (&*self.proxy, &caller.name);
        // For all that we can see, it always has a call in flight.
        let _open = (telemetry.splices.open(cause), self.activity.begin_call());
        let connect = Box::pin(timeout(LONGEST_TIMEOUT, despite_shortage(|| upstream.connect(caller))));
        let Ok(Ok(webhook)) = connect.await else {
            return tracing::debug!("closed a connection: the webhook cannot be reached to splice it");
        };
        let is_still_needed = || {
            let situation =
                Situation { is_hello_unusable, ..self.assess(caller, stack.budget.has_room_for_connection()).0 };
            let route = route::decide(situation);
            let rests_on_handshake = matches!(route, Route::Splice(Cause::NewerCertificate | Cause::TlsRefused));
            let is_stale = || upstream.handshakes.within(name.as_ref(), PROBE_INTERVAL).is_none();
            if rests_on_handshake && !is_hello_unusable && is_stale() {
                upstream.probe_in_background(name.clone());
            }
            route != Route::Terminate
        };
        let has_refused = splice::run(stream, webhook, drain, is_still_needed).await;
        if has_refused && let Some(Handshake::Accepted { chain, .. }) = upstream.handshakes.last(name.as_ref()) {
            callers.update(self.address, |facts| facts.refused = chain.first().cloned());
        }
    }

    /// TCP probes and an apiserver that gave up on a call both end here, all day long.
    fn note_failed_handshake(&self, error: &io::Error) {
        self.proxy.telemetry.metrics.handshake_failures.inc();
        tracing::debug!(%error, "a handshake did not finish");
    }

    fn note_refusal(&self, error: &io::Error, offered: Option<CertificateDer<'static>>) {
        self.proxy.callers.update(self.address, |facts| facts.refused = offered);
        self.proxy.telemetry.metrics.certificate_refusals.inc();
        self.note_failed_handshake(error);
        if self.proxy.refusal_warning.is_due() {
            tracing::warn!(%error, "a caller refused our certificate: the hook's caBundle must have its CA, and it must have the Service's name");
        }
    }
}

/// Lets a dial that will carry no call run to its end, so that the next caller knows what a slow webhook presents.
async fn finish_dial(paired: Option<Paired>, _permit: Option<ConnectionPermit>) {
    if let Some(mut paired) = paired {
        let _ = timeout(LONGEST_TIMEOUT, paired.wait_for_dial()).await;
    }
}
