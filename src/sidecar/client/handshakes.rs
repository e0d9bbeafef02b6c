//! What the last full TLS handshake with the webhook showed, for each server name that was sent to it.

use std::num::NonZero;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::sidecar::tls::Handshake;

/// A full handshake that is no older than this stands for a new one. A change in the webhook's certificate must be seen
/// within a second, and this leaves half of that to the handshake that shows it.
pub(crate) const CURRENT: Duration = Duration::from_millis(500);
/// A caller chooses the name, and a Service has four.
const MAX_NAMES: NonZero<usize> = NonZero::new(16).unwrap();

/// The server name that a caller asked us for, if any.
pub(super) type CallersName<'a> = Option<&'a ServerName<'static>>;

pub(crate) struct Handshakes {
    own_name: ServerName<'static>,
    sends_callers_name: bool,
    /// Each has its time, unless the webhook has been down since.
    by_name: Mutex<LruCache<ServerName<'static>, (Handshake, Option<Instant>)>>,
}

impl Handshakes {
    pub(super) fn new(own_name: ServerName<'static>, sends_callers_name: bool) -> Self {
        Self { own_name, sends_callers_name, by_name: Mutex::new(LruCache::new(MAX_NAMES)) }
    }

    pub(super) fn name_to_send<'a>(&'a self, name: CallersName<'a>) -> &'a ServerName<'static> {
        name.filter(|_| self.sends_callers_name).unwrap_or(&self.own_name)
    }

    /// For a name that has had none, the last that succeeded under the webhook's own name.
    pub fn last(&self, name: CallersName<'_>) -> Option<Handshake> {
        let last = |name| self.by_name.lock().get(self.name_to_send(name)).map(|(handshake, _)| handshake.clone());
        last(name).or_else(|| last(None).filter(|handshake| matches!(handshake, Handshake::Accepted { .. })))
    }

    pub fn within(&self, name: CallersName<'_>, max_age: Duration) -> Option<Handshake> {
        let (handshake, at) = self.by_name.lock().get(self.name_to_send(name))?.clone();
        (at?.elapsed() < max_age).then_some(handshake)
    }

    /// For whichever name was last used.
    pub fn latest(&self) -> Option<(ServerName<'static>, Handshake)> {
        self.by_name.lock().peek_mru().map(|(name, (handshake, _))| (name.clone(), handshake.clone()))
    }

    pub(super) fn record(&self, name: CallersName<'_>, handshake: Handshake) {
        self.by_name.lock().put(self.name_to_send(name).clone(), (handshake, Some(Instant::now())));
    }

    /// A webhook that is down refuses nothing and asks for nothing, so its callers can be served with its certificate.
    pub(super) fn record_outage(&self, name: CallersName<'_>) {
        let mut by_name = self.by_name.lock();
        if let Some((name, (Handshake::Accepted { chain, .. }, _))) = by_name.pop_entry(self.name_to_send(name)) {
            by_name.put(name, (Handshake::Accepted { chain, wants_certificate: false }, None));
        }
    }
}
