//! Opens connections to the webhook, and works out whose fault it is when that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::StatusCode;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::rustls::pki_types::ServerName;

use super::body::Body;
use super::call::Name;
use super::health::{Health, Refusal};
use crate::client::{self, Blame, CallError, Connection, Secured};
use crate::config::Settings;
use crate::config::values::Origin;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::tls::Store;
use crate::verdict::Reason;

/// How soon to look for a free descriptor again.
pub(super) const SHORTAGE_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Upstream {
    pub health: Health,
    origin: Origin,
    certificates: Arc<Store>,
    name: ServerName<'static>,
    sends_callers_name: bool,
    has_client_certificate: bool,
}

/// A connection to the webhook.
pub(super) struct Link {
    pub connection: Connection<Body>,
    /// The caller's, which may have chosen the webhook's certificate or its virtual host.
    pub name: Name,
    pub opened: Instant,
    asked_for_certificate: bool,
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
        }
    }

    /// Connects, and waits out a shortage of our own. `delayed` says meanwhile whether a delay is ours.
    pub async fn tcp(&self, delayed: &AtomicBool, free_descriptors: impl Fn()) -> Result<TcpStream, CallError> {
        let (started, mut was_short) = (Instant::now(), delayed.load(Relaxed));
        loop {
            delayed.store(true, Relaxed);
            let addresses = client::resolve(&self.origin).await;
            delayed.store(was_short, Relaxed);
            match async { client::tcp(addresses?).await }.await {
                Err(error) if error.blame == Blame::Shortage && started.elapsed() < LONGEST_TIMEOUT => was_short = true,
                result => return result.inspect_err(|error| self.note(&None, error)),
            }
            delayed.store(true, Relaxed);
            free_descriptors();
            sleep(SHORTAGE_PAUSE).await;
        }
    }

    pub async fn open(
        &self,
        name: &Name,
        delayed: &AtomicBool,
        free_descriptors: impl Fn(),
    ) -> Result<Link, CallError> {
        let stream = self.tcp(delayed, free_descriptors).await?;
        let (connection, asked_for_certificate) = if self.origin.tls {
            let secured = match self.handshake(stream, name).await {
                Err(error) if error.blame == Blame::Webhook => self.handshake_again(name, error).await,
                result => result,
            };
            let Secured { stream, asked_for_certificate } = secured.inspect_err(|error| self.note(name, error))?;
            (Connection::over(stream).await?, asked_for_certificate)
        } else {
            (Connection::over(stream).await?, false)
        };
        Ok(Link { connection, name: name.clone(), opened: Instant::now(), asked_for_certificate })
    }

    /// In TLS 1.3, a server rejects a client's certificate after the handshake, and its alert is often lost to a reset.
    /// That looks like a hang-up, until it happens to a connection that has sent no request.
    pub async fn explain(&self, link: Link, mut error: CallError) -> CallError {
        if error.blame == Blame::Webhook && link.asked_for_certificate && !link.connection.has_heard() {
            error = self.probe(&link.name).await.err().unwrap_or(error);
        }
        if error.blame == Blame::Tls {
            self.note(&link.name, &error);
        }
        error
    }

    /// Some servers let a client without a certificate finish its handshake, and then turn its requests away.
    pub fn note_answer(&self, link: &Link, is_post: bool, status: StatusCode) -> Result<(), CallError> {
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

    /// Opens a connection and sends nothing. Says whether the webhook asked for a certificate.
    async fn probe(&self, name: &Name) -> Result<bool, CallError> {
        let mut secured = match self.handshake(self.connect().await?, name).await {
            Err(error) if error.blame == Blame::Webhook => self.handshake_again(name, error).await,
            result => result,
        }?;
        if secured.asked_for_certificate && !client::stays_open(&mut secured.stream).await {
            return Err(CallError::tls_refused("it asks for a client certificate, and closes the connection"));
        }
        Ok(secured.asked_for_certificate)
    }

    /// After a hang-up in a handshake. A webhook that is dying closes any connection. One that waits for our hello, and
    /// then hangs up again, is refusing it without an alert.
    async fn handshake_again(&self, name: &Name, first: CallError) -> Result<Secured, CallError> {
        let mut stream = self.connect().await?;
        if !client::stays_open(&mut stream).await {
            return Err(first);
        }
        self.handshake(stream, name).await.map_err(|error| match error.blame {
            Blame::Webhook => CallError::tls_refused("it hangs up on our hello"),
            _ => error,
        })
    }

    async fn connect(&self) -> Result<TcpStream, CallError> {
        client::tcp(client::resolve(&self.origin).await?).await
    }

    async fn handshake(&self, stream: TcpStream, name: &Name) -> Result<Secured, CallError> {
        let unusable = || CallError::new(Blame::Us, Reason::Internal, "the TLS files for the webhook are unusable");
        let name = name.as_deref().filter(|_| self.sends_callers_name).unwrap_or(&self.name);
        client::handshake(stream, &*self.certificates.calling().ok_or_else(unusable)?, name.clone()).await
    }

    fn note(&self, name: &Name, error: &CallError) {
        match error.blame {
            Blame::Tls => self.health.note_refusal(Refusal { name: name.clone(), is_by_status: false }),
            _ if error.fault.reason == Reason::Unreachable => self.health.note_unreachable(),
            _ => {}
        }
    }
}
