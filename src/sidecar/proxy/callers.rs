//! The two facts that outlive a connection. They are kept by the caller's address, so that no other pod can change
//! how the apiserver is treated.

use std::net::IpAddr;
use std::num::NonZero;

use lru::LruCache;
use parking_lot::Mutex;
use tokio_rustls::rustls::pki_types::CertificateDer;

/// A cluster has a few apiservers, and each new connection makes its address the last to be evicted.
const MAX_ADDRESSES: NonZero<usize> = NonZero::new(256).unwrap();

#[derive(Clone, Default)]
pub(super) struct CallerFacts {
    /// It showed a client certificate, and the webhook then refused us for lacking one.
    pub has_wanted_certificate: bool,
    /// The serving certificate that it last refused.
    pub refused: Option<CertificateDer<'static>>,
}

pub(super) struct Callers(Mutex<LruCache<IpAddr, CallerFacts>>);

impl Callers {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(MAX_ADDRESSES)))
    }

    pub fn get(&self, address: IpAddr) -> CallerFacts {
        self.0.lock().get(&address).cloned().unwrap_or_default()
    }

    pub fn update(&self, address: IpAddr, change: impl FnOnce(&mut CallerFacts)) {
        change(self.0.lock().get_or_insert_mut(address, CallerFacts::default));
    }
}
