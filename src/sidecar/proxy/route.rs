//! Whether to splice a connection. Copying TCP to the webhook is exactly "no sidecar", so it is the one fallback.

use std::net::IpAddr;
use std::num::NonZero;

use lru::LruCache;
use parking_lot::Mutex;
use tokio_rustls::rustls::pki_types::CertificateDer;

use crate::sidecar::telemetry::Cause;
use crate::sidecar::tls::MissingCertificate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Terminate,
    Splice(Cause),
    Close,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    /// `CLIENT_CA` and an `http` webhook rule a splice out.
    pub may_splice: bool,
    /// The connection is within `MAX_CONNECTIONS`.
    pub has_room: bool,
    pub missing_certificate: Option<MissingCertificate>,
    /// We cannot read the caller's hello, or have nothing in common with it.
    pub is_hello_unusable: bool,
    /// The webhook is up, and will not finish a handshake with us. One that is down or slow refuses nothing.
    pub webhook_refuses_us: bool,
    pub webhook_asks_for_certificate: bool,
    /// The webhook has refused us before, on behalf of this address, which had shown a client certificate.
    pub caller_has_wanted_certificate: bool,
}

pub(super) fn decide(it: Situation) -> Route {
    let needs_callers_certificate = it.webhook_asks_for_certificate && it.caller_has_wanted_certificate;
    match it.missing_certificate {
        Some(_) if !it.may_splice => Route::Close,
        None if !it.may_splice && it.is_hello_unusable => Route::Close,
        None if !it.may_splice => Route::Terminate,
        Some(MissingCertificate::NoCertificate) => Route::Splice(Cause::NoCertificate),
        Some(MissingCertificate::NewerCertificate) => Route::Splice(Cause::NewerCertificate),
        None if it.is_hello_unusable || it.webhook_refuses_us || needs_callers_certificate => {
            Route::Splice(Cause::TlsRefused)
        }
        None if !it.has_room => Route::Splice(Cause::ConnectionLimit),
        None => Route::Terminate,
    }
}

// The two facts that outlive a connection. They are kept by the caller's address, so that no other pod can change
// how the apiserver is treated.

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

#[cfg(test)]
mod tests {
    use MissingCertificate::{NewerCertificate, NoCertificate};
    use Route::{Close, Splice, Terminate};

    use super::*;

    const USUAL: Situation = Situation {
        may_splice: true,
        has_room: true,
        missing_certificate: None,
        is_hello_unusable: false,
        webhook_refuses_us: false,
        webhook_asks_for_certificate: false,
        caller_has_wanted_certificate: false,
    };

    #[test]
    fn each_situation_has_its_route_with_a_splice_and_without() {
        let (refused, asks) = (Splice(Cause::TlsRefused), Situation { webhook_asks_for_certificate: true, ..USUAL });
        let (full, lacks) = (Situation { has_room: false, ..USUAL }, Some(NewerCertificate));
        for (situation, with_splice, without) in [
            (USUAL, Terminate, Terminate),
            (full, Splice(Cause::ConnectionLimit), Terminate),
            (Situation { missing_certificate: Some(NoCertificate), ..USUAL }, Splice(Cause::NoCertificate), Close),
            (Situation { missing_certificate: lacks, ..USUAL }, Splice(Cause::NewerCertificate), Close),
            (Situation { is_hello_unusable: true, ..USUAL }, refused, Close),
            (Situation { webhook_refuses_us: true, ..USUAL }, refused, Terminate),
            // Asking is not requiring, and an address is spliced only for as long as the webhook asks.
            (asks, Terminate, Terminate),
            (Situation { caller_has_wanted_certificate: true, ..asks }, refused, Terminate),
            (Situation { caller_has_wanted_certificate: true, ..USUAL }, Terminate, Terminate),
            // More room would not help these, so the other cause is the one to report.
            (Situation { missing_certificate: lacks, ..full }, Splice(Cause::NewerCertificate), Close),
            (Situation { webhook_refuses_us: true, ..full }, refused, Terminate),
        ] {
            assert_eq!(decide(situation), with_splice, "{situation:?}");
            assert_eq!(decide(Situation { may_splice: false, ..situation }), without, "{situation:?}");
        }
    }
}
