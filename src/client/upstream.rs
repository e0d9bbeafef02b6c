//! Opens connections to the webhook, and works out whose fault it is when that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::HandshakeKind;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::sync::CancellationToken;

use super::addresses::Addresses;
use super::connection::{Connection, RequestBody, SETTLED};
use super::error::{Blame, CallError};
use super::handshakes::{Handshake, Handshakes, RECENT};
use super::socket::{SHORTAGE_PAUSE, TLS_RECORD};
use crate::config::Settings;
use crate::config::values::Origin;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::tls::{ClientTls, Secured};
use crate::verdict::Reason;

/// The server name that a caller asked us for.
type CallersName<'a> = Option<&'a ServerName<'static>>;

pub(crate) struct Upstream {
    pub origin: Origin,
    addresses: Addresses,
    tls: Arc<ArcSwapOption<ClientTls>>,
    name: ServerName<'static>,
    sends_callers_name: bool,
    has_client_certificate: bool,
    handshakes: Handshakes,
    is_unreachable: AtomicBool,
    probing: Mutex<()>,
}

impl Upstream {
    pub fn new(origin: Origin, name: ServerName<'static>, tls: Arc<ArcSwapOption<ClientTls>>) -> Self {
        let (addresses, handshakes) = (Addresses::new(&origin), Handshakes::new());
        let (sends_callers_name, has_client_certificate, is_unreachable, probing) = Default::default();
        Self {
            origin,
            addresses,
            tls,
            name,
            sends_callers_name,
            has_client_certificate,
            handshakes,
            is_unreachable,
            probing,
        }
    }

    pub fn for_proxy(settings: &Settings, tls: Arc<ArcSwapOption<ClientTls>>) -> Self {
        Self {
            sends_callers_name: !settings.tls.sends_upstream_name,
            has_client_certificate: settings.tls.upstream_pair.is_some(),
            ..Self::new(settings.upstream.clone(), settings.tls.upstream_name.clone(), tls)
        }
    }

    /// Looks the webhook's name up. No dial does that.
    pub async fn resolve(&self) {
        self.addresses.refresh().await;
    }

    /// A stream to splice a caller to.
    pub async fn connect(&self) -> Result<TcpStream, CallError> {
        self.note_result(self.addresses.connect().await)
    }

    /// `closed` is cancelled when the webhook closes the connection.
    pub async fn dial<B: RequestBody>(
        &self,
        name: CallersName<'_>,
        closed: CancellationToken,
    ) -> Result<Connection<B>, CallError> {
        if !self.origin.tls {
            return Connection::over(self.connect().await?, false, closed).await;
        }
        let Secured { mut stream, was_asked_for_certificate } = self.note_result(self.secure(name).await)?;
        stream.get_mut().1.set_buffer_limit(Some(TLS_RECORD));
        Connection::over(stream, was_asked_for_certificate && !self.has_client_certificate, closed).await
    }

    /// Whether the last dial failed by the webhook's fault.
    pub fn is_unreachable(&self) -> bool {
        self.is_unreachable.load(Relaxed)
    }

    /// For a name that has had none, the last that succeeded under the webhook's own name.
    pub fn last_handshake(&self, name: CallersName<'_>) -> Option<Handshake> {
        let under_own_name = || self.handshakes.last(&self.name).filter(|it| matches!(it, Handshake::Accepted { .. }));
        self.handshakes.last(self.name_to_send(name)).or_else(under_own_name)
    }

    /// Under whichever name was last used.
    pub fn latest_handshake(&self) -> Option<(ServerName<'static>, Handshake)> {
        self.handshakes.latest()
    }

    pub fn has_handshake_within(&self, name: CallersName<'_>, max_age: Duration) -> bool {
        self.handshakes.within(self.name_to_send(name), max_age).is_some()
    }

    /// Dials with no call to make, to learn whether the webhook is up and what its handshake shows. One probe runs at
    /// a time, and its failure is not logged, since no call was lost to it.
    pub async fn probe(&self, name: CallersName<'_>) {
        let Ok(_probing) = self.probing.try_lock() else { return };
        let dial = async {
            if self.origin.tls { self.secure(name).await.map(drop) } else { self.addresses.connect().await.map(drop) }
        };
        match timeout(LONGEST_TIMEOUT, dial).await {
            Ok(Err(CallError { blame: Blame::Webhook, .. })) | Err(_) => {}
            Ok(result) => drop(self.note_result(result)),
        }
    }

    fn name_to_send<'a>(&'a self, name: CallersName<'a>) -> &'a ServerName<'static> {
        name.filter(|_| self.sends_callers_name).unwrap_or(&self.name)
    }

    /// Connects, shakes hands, and records what that showed.
    async fn secure(&self, name: CallersName<'_>) -> Result<Secured, CallError> {
        let name = self.name_to_send(name);
        let secured = self.handshake(name).await;
        match secured.as_ref().map_err(|error| error.blame) {
            Ok(Secured { stream, .. }) if stream.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed) => {}
            Ok(Secured { stream, was_asked_for_certificate }) => {
                let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
                let asks_for_certificate = *was_asked_for_certificate;
                self.handshakes.record(name, Handshake::Accepted { chain, asks_for_certificate });
            }
            Err(Blame::Tls) => self.handshakes.record(name, Handshake::Refused),
            Err(Blame::Untrusted) => self.handshakes.record(name, Handshake::Untrusted),
            Err(Blame::Webhook) => self.handshakes.record_outage(name),
            Err(Blame::Shortage | Blame::Us) => {}
        }
        secured
    }

    /// Tries once more after a hang-up. A webhook that is dying closes any connection. One that waits for our hello,
    /// and then hangs up again, is refusing it without an alert.
    async fn handshake(&self, name: &ServerName<'static>) -> Result<Secured, CallError> {
        let unusable = || CallError::new(Blame::Us, Reason::Internal, "the TLS files for the webhook are unusable");
        let (tls, recent) = (self.tls.load_full().ok_or_else(unusable)?, self.handshakes.within(name, RECENT));
        let may_resume = matches!(recent, Some(Handshake::Accepted { asks_for_certificate: false, .. }));
        let stream = self.addresses.connect().await?;
        let first = match Box::pin(tls.connect(stream, name.clone(), may_resume)).await.map_err(CallError::of_handshake)
        {
            Err(error) if error.blame == Blame::Webhook => error,
            result => return result,
        };
        let mut stream = self.addresses.connect().await?;
        if timeout(SETTLED, stream.read_u8()).await.is_ok() {
            return Err(first);
        }
        match Box::pin(tls.connect(stream, name.clone(), false)).await.map_err(CallError::of_handshake) {
            Err(error) if error.blame == Blame::Webhook => Err(CallError::tls_refused("it hangs up on our hello")),
            result => result,
        }
    }

    /// Logs each change between reachable and unreachable. A webhook that refuses us, or that we do not trust, is up.
    fn note_result<T>(&self, result: Result<T, CallError>) -> Result<T, CallError> {
        match &result {
            Err(CallError { blame: Blame::Shortage | Blame::Us, .. }) => {}
            Err(error @ CallError { blame: Blame::Webhook, .. }) if !self.is_unreachable.swap(true, Relaxed) => {
                tracing::warn!(%error, "the webhook is unreachable: closing connections, so that callers try another replica");
            }
            Err(CallError { blame: Blame::Webhook, .. }) => {}
            _ if self.is_unreachable.swap(false, Relaxed) => tracing::info!("the webhook answers again"),
            _ => {}
        }
        result
    }
}

/// Dials again for as long as that fails for a shortage of our own. The caller sets the time limit.
pub(crate) async fn despite_shortage<T, F: Future<Output = Result<T, CallError>>>(dial: impl Fn() -> F) -> F::Output {
    loop {
        match dial().await {
            Err(error) if error.blame == Blame::Shortage => sleep(SHORTAGE_PAUSE).await,
            result => return result,
        }
    }
}
