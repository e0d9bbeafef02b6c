//! The client's side of TLS.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio_rustls::rustls::client::{ResolvesClientCert, Resumption};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{ClientConfig, SignatureScheme};

use super::pem::{Authority, Identity};
use super::provider::provider;
use super::verify::ServerVerifier;

/// How to open a connection.
pub(crate) struct Calling {
    config: ClientConfig,
    key: Option<Arc<CertifiedKey>>,
}

/// Answers a server's request for a client certificate, and remembers that there was one.
#[derive(Debug)]
pub(crate) struct CertificateRequest {
    key: Option<Arc<CertifiedKey>>,
    was_made: AtomicBool,
}

impl Calling {
    /// The server must have `name`, whichever name is sent to it. With no `authority`, it is not verified.
    pub fn new(
        authority: Option<Authority>,
        name: ServerName<'static>,
        identity: Option<Identity>,
    ) -> Result<Self, String> {
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(ServerVerifier::new(authority, name)?))
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        // A resumed session shows neither the server's present certificate nor whether it wants ours.
        config.resumption = Resumption::disabled();
        Ok(Self { config, key: identity.map(|identity| Arc::new(identity.key)) })
    }

    pub fn for_one_connection(&self) -> (Arc<ClientConfig>, Arc<CertificateRequest>) {
        let request = Arc::new(CertificateRequest { key: self.key.clone(), was_made: AtomicBool::new(false) });
        let mut config = self.config.clone();
        config.client_auth_cert_resolver = request.clone();
        (Arc::new(config), request)
    }
}

impl CertificateRequest {
    pub fn was_made(&self) -> bool {
        self.was_made.load(Relaxed)
    }
}

impl ResolvesClientCert for CertificateRequest {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_made.store(true, Relaxed);
        self.key.clone()
    }

    fn has_certs(&self) -> bool {
        self.key.is_some()
    }
}
