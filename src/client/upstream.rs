//! Opens connections to the webhook, and works out whose fault it is when that fails.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hyper::StatusCode;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::rustls::pki_types::ServerName;

use super::connection::{Connection, Sendable};
use super::dial::{self, Secured};
use super::error::{Blame, CallError};
use super::health::{Health, Refusal};
use super::socket::SHORTAGE_PAUSE;
use crate::config::Settings;
use crate::config::values::Origin;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::tls::{Name, Presented, Store};
use crate::verdict::Reason;

pub(crate) struct Upstream {
    pub health: Health,
    pub origin: Origin,
    pub certificates: Arc<Store>,
    name: ServerName<'static>,
    sends_callers_name: bool,
    has_client_certificate: bool,
    unseen: Mutex<Option<Name>>,
}

/// A connection to the webhook.
pub(crate) struct Link<B> {
    pub connection: Connection<B>,
    /// The caller's, which may have chosen the webhook's certificate or its virtual host.
    pub name: Name,
    pub opened: Instant,
    asked_for_certificate: bool,
}

impl<B> Link<B> {
    pub fn new(connection: Connection<B>, name: Name, asked_for_certificate: bool) -> Self {
        Self { connection, name, opened: Instant::now(), asked_for_certificate }
    }
}

impl Upstream {
    pub fn new(settings: &Settings, certificates: Arc<Store>) -> Self {
        Self {
            health: Health::default(),
            origin: settings.upstream.clone(),
            certificates,
            name: settings.tls.upstream_name.clone(),
            sends_callers_name: !settings.tls.sends_upstream_name,
            has_client_certificate: settings.tls.upstream_pair.is_some(),
            unseen: Mutex::new(Some(None)),
        }
    }

    /// Connects, and waits out a shortage of our own. `delayed` says meanwhile whether a delay is ours.
    pub async fn tcp(&self, delayed: &AtomicBool, free_descriptors: impl Fn()) -> Result<TcpStream, CallError> {
        let (started, mut was_short) = (Instant::now(), delayed.load(Relaxed));
        loop {
            delayed.store(true, Relaxed);
            let addresses = dial::resolve(&self.origin).await;
            delayed.store(was_short, Relaxed);
            match async { dial::tcp(addresses?).await }.await {
                Err(error) if error.blame == Blame::Shortage && started.elapsed() < LONGEST_TIMEOUT => was_short = true,
                result => return result.inspect_err(|error| self.note(&None, error)),
            }
            delayed.store(true, Relaxed);
            free_descriptors();
            sleep(SHORTAGE_PAUSE).await;
        }
    }

    pub async fn open<B: Sendable>(
        &self,
        name: &Name,
        delayed: &AtomicBool,
        free_descriptors: impl Fn(),
    ) -> Result<Link<B>, CallError> {
        let stream = self.tcp(delayed, free_descriptors).await?;
        let (connection, asked_for_certificate) = if self.origin.tls {
            let secured = self.secure(stream, name).await;
            let Secured { stream, asked_for_certificate } = secured.inspect_err(|error| self.note(name, error))?;
            (Connection::over(stream).await?, asked_for_certificate)
        } else {
            (Connection::over(stream).await?, false)
        };
        Ok(Link::new(connection, name.clone(), asked_for_certificate))
    }

    /// In TLS 1.3, a server rejects a client's certificate after the handshake, and its alert is often lost to a reset.
    /// That looks like a hang-up, until it happens to a connection that has sent no request.
    pub async fn explain<B: Sendable>(&self, link: Link<B>, mut error: CallError) -> CallError {
        if error.blame == Blame::Webhook && link.asked_for_certificate && !link.connection.has_heard() {
            error = self.probe(&link.name).await.err().unwrap_or(error);
        }
        if error.blame == Blame::Tls {
            self.note(&link.name, &error);
        }
        error
    }

    /// Some servers let a client without a certificate finish its handshake, and then turn its requests away.
    pub fn note_answer<B>(&self, link: &Link<B>, is_post: bool, status: StatusCode) -> Result<(), CallError> {
        self.health.note_reachable(is_post && status.is_success());
        let lacks_certificate = link.asked_for_certificate && !self.has_client_certificate && !self.health.has_served();
        if is_post && lacks_certificate && matches!(status.as_u16(), 400 | 401 | 403) {
            self.health.note_refusal(Refusal { name: link.name.clone(), is_by_status: true });
            return Err(CallError::tls_refused(format!("it asks for a client certificate, and answered {status}")));
        }
        Ok(())
    }

    /// Forgets each refusal that has ended. A webhook that is down refuses nothing, and its callers can be rescued.
    pub async fn review_refusals(&self) {
        for Refusal { name, is_by_status } in self.health.refusals() {
            match timeout(LONGEST_TIMEOUT, self.probe(&name)).await {
                Ok(Ok(asked_for_certificate)) if !(is_by_status && asked_for_certificate) => {
                    self.health.forget_refusal(&name);
                }
                Ok(Err(error)) if error.blame == Blame::Webhook && !is_by_status => self.health.forget_refusal(&name),
                _ => {}
            }
        }
    }

    /// What the webhook presents to this name could not be seen in time, and may have changed.
    pub fn note_unseen(&self, name: &Name) {
        *self.unseen() = Some(name.clone());
    }

    /// Looks with no caller waiting. One that is served the wrong certificate never gets as far as a call.
    pub async fn look_at_unseen(&self) {
        let Some(name) = self.unseen().clone() else { return };
        let look = async { self.handshake(self.connect().await?, &name).await };
        let _ = timeout(LONGEST_TIMEOUT, look).await;
    }

    pub fn follows_certificate(&self) -> bool {
        self.origin.tls && self.certificates.follows_webhook()
    }

    fn unseen(&self) -> MutexGuard<'_, Option<Name>> {
        self.unseen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens a connection and sends nothing. Says whether the webhook asked for a certificate.
    async fn probe(&self, name: &Name) -> Result<bool, CallError> {
        let mut secured = self.secure(self.connect().await?, name).await?;
        if secured.asked_for_certificate && !dial::stays_open(&mut secured.stream).await {
            return Err(CallError::tls_refused("it asks for a client certificate, and closes the connection"));
        }
        Ok(secured.asked_for_certificate)
    }

    /// Shakes hands, and tries once more after a hang-up. A webhook that is dying closes any connection. One that waits
    /// for our hello, and then hangs up again, is refusing it without an alert.
    async fn secure(&self, stream: TcpStream, name: &Name) -> Result<Secured, CallError> {
        let first = match self.handshake(stream, name).await {
            Err(error) if error.blame == Blame::Webhook => error,
            result => return result,
        };
        let mut stream = self.connect().await?;
        if !dial::stays_open(&mut stream).await {
            return Err(first);
        }
        self.handshake(stream, name).await.map_err(|error| match error.blame {
            Blame::Webhook => CallError::tls_refused("it hangs up on our hello"),
            _ => error,
        })
    }

    async fn connect(&self) -> Result<TcpStream, CallError> {
        dial::tcp(dial::resolve(&self.origin).await?).await
    }

    async fn handshake(&self, stream: TcpStream, name: &Name) -> Result<Secured, CallError> {
        let unusable = || CallError::new(Blame::Us, Reason::Internal, "the TLS files for the webhook are unusable");
        let sent = name.as_deref().filter(|_| self.sends_callers_name).unwrap_or(&self.name);
        let secured = dial::handshake(stream, &*self.certificates.calling().ok_or_else(unusable)?, sent.clone()).await;
        let presented = match &secured {
            _ if !self.certificates.follows_webhook() => None,
            Ok(secured) => secured.stream.get_ref().1.peer_certificates().map(|chain| Presented::Chain(chain.into())),
            Err(error) => (error.blame == Blame::Untrusted).then_some(Presented::Untrusted),
        };
        if let Some(presented) = presented {
            self.certificates.note_presented(name, presented);
            self.unseen().take_if(|unseen| unseen == name);
        }
        secured
    }

    fn note(&self, name: &Name, error: &CallError) {
        match error.blame {
            Blame::Tls => self.health.note_refusal(Refusal { name: name.clone(), is_by_status: false }),
            _ if error.fault.reason == Reason::Unreachable => self.health.note_unreachable(),
            _ => {}
        }
    }
}
