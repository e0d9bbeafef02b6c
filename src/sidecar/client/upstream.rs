//! Opens connections to the webhook, and works out whose fault it is when that fails.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::sync::CancellationToken;

use super::addresses::{Addresses, Source};
use super::connection::{Connection, RequestBody, SETTLED};
use super::error::{Blame, CallError};
use super::handshakes::{CURRENT, CallersName, Handshakes};
use super::socket::{SHORTAGE_PAUSE, TLS_RECORD};
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::sidecar::config::values::Origin;
use crate::sidecar::tls::{ClientTls, Handshake};
use crate::verdict::Reason;

/// Long enough for a lost SYN to be sent again, and less than `failopen status` waits.
const TEST_DIAL_TIMEOUT: Duration = Duration::from_secs(3);

type Secured = (TlsStream<TcpStream>, Option<Handshake>);

/// All that a dial takes from the caller for whom it is made.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Caller {
    /// The server name that it asked for.
    pub name: Option<ServerName<'static>>,
    pub source: Option<Source>,
}

pub(crate) struct Upstream {
    pub origin: Origin,
    pub addresses: Addresses,
    pub handshakes: Handshakes,
    tls: Arc<ArcSwapOption<ClientTls>>,
    is_unreachable: AtomicBool,
    probing: Mutex<()>,
}

impl Upstream {
    /// The webhook is sent `name`, unless `sends_callers_name` and the caller has asked for one.
    pub fn new(
        origin: Origin,
        name: ServerName<'static>,
        sends_callers_name: bool,
        tls: Arc<ArcSwapOption<ClientTls>>,
    ) -> Self {
        let (addresses, handshakes) = (Addresses::new(&origin), Handshakes::new(name, sends_callers_name));
        Self { origin, addresses, handshakes, tls, is_unreachable: false.into(), probing: Mutex::new(()) }
    }

    /// A stream to splice a caller to.
    pub async fn connect(&self, caller: &Caller) -> Result<TcpStream, CallError> {
        self.note_result(self.addresses.connect(caller.source).await)
    }

    /// `closed` is cancelled when the webhook closes the connection.
    pub async fn dial<B: RequestBody>(
        &self,
        caller: &Caller,
        closed: CancellationToken,
    ) -> Result<Connection<B>, CallError> {
        if !self.origin.tls {
            return Connection::over(self.connect(caller).await?, false, closed).await;
        }
        let (mut stream, shown) = self.note_result(self.secure(caller.name.as_ref(), caller.source).await)?;
        stream.get_mut().1.set_buffer_limit(Some(TLS_RECORD));
        Connection::over(stream, shown.is_some_and(|shown| shown.wants_certificate()), closed).await
    }

    /// Whether the last dial failed by the webhook's fault.
    pub fn is_unreachable(&self) -> bool {
        self.is_unreachable.load(Relaxed)
    }

    /// Dials with no call to make, to learn whether the webhook is up and what its handshake shows. One probe runs at
    /// a time, and its failure is not logged, since no call was lost to it.
    pub async fn probe(&self, name: CallersName<'_>) {
        let Ok(_probing) = self.probing.try_lock() else { return };
        match timeout(LONGEST_TIMEOUT, self.dial_and_hang_up(name)).await {
            Ok(Err(CallError { blame: Blame::Webhook, .. })) | Err(_) => {}
            Ok(result) => drop(self.note_result(result)),
        }
    }

    pub fn probe_in_background(self: &Arc<Self>, name: Option<ServerName<'static>>) {
        let this = self.clone();
        tokio::spawn(async move { this.probe(name.as_ref()).await });
    }

    /// A probe that someone waits for. Anyone may ask for one, so it takes its turn with the others.
    pub async fn test_dial(&self) -> Result<(), CallError> {
        let dial = async {
            let _probing = self.probing.lock().await;
            self.dial_and_hang_up(self.handshakes.latest().map(|(name, _)| name).as_ref()).await
        };
        timeout(TEST_DIAL_TIMEOUT, dial).await.unwrap_or_else(|_| Err(CallError::timed_out(TEST_DIAL_TIMEOUT)))
    }

    async fn dial_and_hang_up(&self, name: CallersName<'_>) -> Result<(), CallError> {
        if self.origin.tls {
            self.secure(name, None).await.map(drop)
        } else {
            self.addresses.connect(None).await.map(drop)
        }
    }

    /// Connects, shakes hands, and records what that showed.
    async fn secure(&self, name: CallersName<'_>, source: Option<Source>) -> Result<Secured, CallError> {
        let secured = self.handshake(name, source).await;
        match secured.as_ref().map_err(|error| error.blame) {
            Ok((_, Some(shown))) => self.handshakes.record(name, shown.clone()),
            Err(Blame::Tls) => self.handshakes.record(name, Handshake::Refused),
            Err(Blame::Untrusted) => self.handshakes.record(name, Handshake::Untrusted),
            Err(Blame::Webhook) => self.handshakes.record_outage(name),
            Ok((_, None)) | Err(Blame::Shortage | Blame::Us) => {}
        }
        secured
    }

    /// Tries once more after a hang-up. A webhook that is dying closes any connection. One that waits for our hello,
    /// and then hangs up again, is refusing it without an alert.
    async fn handshake(&self, name: CallersName<'_>, source: Option<Source>) -> Result<Secured, CallError> {
        let unusable = || CallError::new(Blame::Us, Reason::Internal, "the TLS files for the webhook are unusable");
        let (tls, recent) = (self.tls.load_full().ok_or_else(unusable)?, self.handshakes.within(name, CURRENT));
        let may_resume = matches!(recent, Some(Handshake::Accepted { wants_certificate: false, .. }));
        let connect = |stream| Box::pin(tls.connect(stream, self.handshakes.name_to_send(name).clone(), may_resume));
        let first = match connect(self.addresses.connect(source).await?).await.map_err(CallError::of_handshake) {
            Err(error) if error.blame == Blame::Webhook => error,
            result => return result,
        };
        let mut stream = self.addresses.connect(source).await?;
        if timeout(SETTLED, stream.read_u8()).await.is_ok() {
            return Err(first);
        }
        match connect(stream).await.map_err(CallError::of_handshake) {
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
