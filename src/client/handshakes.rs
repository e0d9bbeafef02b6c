//! What the last full TLS handshake with the webhook showed, for each server name that was sent to it.

use std::num::NonZero;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::tls::{Chain, Presented};

/// Another dial's result that is no older than this is as good as that of a new dial.
pub(crate) const RECENT: Duration = Duration::from_millis(100);
/// A caller chooses the name, and a Service has four.
const MAX_NAMES: NonZero<usize> = NonZero::new(16).unwrap();

#[derive(Clone)]
pub(crate) enum Handshake {
    Accepted {
        chain: Chain,
        asks_for_certificate: bool,
    },
    /// The webhook is up, and will not speak TLS with us.
    Refused,
    /// `UPSTREAM_CA` does not vouch for the webhook's certificate.
    Untrusted,
}

/// Each has its time, unless the webhook has been down since.
pub(super) struct Handshakes(Mutex<LruCache<ServerName<'static>, (Handshake, Option<Instant>)>>);

impl Handshake {
    pub fn presented(&self) -> Option<Presented> {
        match self {
            Self::Accepted { chain, .. } => Some(Presented::Chain(chain.clone())),
            Self::Refused => None,
            Self::Untrusted => Some(Presented::Untrusted),
        }
    }

    pub fn asks_for_certificate(&self) -> bool {
        matches!(self, Self::Accepted { asks_for_certificate: true, .. })
    }
}

impl Handshakes {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(MAX_NAMES)))
    }

    pub fn last(&self, name: &ServerName<'static>) -> Option<Handshake> {
        self.0.lock().get(name).map(|(handshake, _)| handshake.clone())
    }

    pub fn within(&self, name: &ServerName<'static>, max_age: Duration) -> Option<Handshake> {
        let mut all = self.0.lock();
        let (handshake, at) = all.get(name)?;
        (at.as_ref()?.elapsed() < max_age).then(|| handshake.clone())
    }

    /// For whichever name was last used.
    pub fn latest(&self) -> Option<(ServerName<'static>, Handshake)> {
        self.0.lock().peek_mru().map(|(name, (handshake, _))| (name.clone(), handshake.clone()))
    }

    pub fn record(&self, name: &ServerName<'static>, handshake: Handshake) {
        self.0.lock().put(name.clone(), (handshake, Some(Instant::now())));
    }

    /// A webhook that is down refuses nothing and asks for nothing, so its callers can be served with its certificate.
    pub fn record_outage(&self, name: &ServerName<'static>) {
        let mut all = self.0.lock();
        if let Some((Handshake::Accepted { chain, .. }, _)) = all.pop(name) {
            all.put(name.clone(), (Handshake::Accepted { chain, asks_for_certificate: false }, None));
        }
    }
}
