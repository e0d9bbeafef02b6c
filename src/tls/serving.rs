//! The server's side of TLS.

use std::sync::Arc;

use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{ClientHello, NoClientAuth};
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{AlertDescription, Error, NamedGroup, ServerConfig};

use super::pem::{Authority, Identity, Validity};
use super::provider::provider;
use super::verify::ClientVerifier;

/// How to accept a connection.
///
/// rustls picks P-384 whenever a caller offers it, which costs Go before 1.24 and OpenSSL a second round trip, and
/// both sides much time. So that group is kept for a caller that has no other.
pub(crate) struct Serving {
    without_p384: Arc<ServerConfig>,
    with_p384: Arc<ServerConfig>,
    pub validity: Validity,
}

impl Serving {
    pub fn new(identity: &Identity, clients: Option<Authority>) -> Result<Self, String> {
        let verifier: Arc<dyn ClientCertVerifier> = match clients {
            Some(clients) => Arc::new(ClientVerifier::new(clients)?),
            None => Arc::new(NoClientAuth),
        };
        let key = Arc::new(SingleCertAndKey::from(identity.key.clone()));
        let config = |provider| {
            let mut config = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .map_err(|error| error.to_string())?
                .with_client_cert_verifier(verifier.clone())
                .with_cert_resolver(key.clone());
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            Ok::<_, String>(Arc::new(config))
        };
        let mut narrow = Arc::unwrap_or_clone(provider());
        narrow.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        Ok(Self { without_p384: config(narrow.into())?, with_p384: config(provider())?, validity: identity.validity })
    }

    pub fn config(&self, hello: &ClientHello<'_>) -> Arc<ServerConfig> {
        let is_quick = |group: &NamedGroup| matches!(group, NamedGroup::X25519 | NamedGroup::secp256r1);
        let has_quick_group = hello.named_groups().unwrap_or_default().iter().any(is_quick);
        if has_quick_group { self.without_p384.clone() } else { self.with_p384.clone() }
    }
}

/// Whether a handshake ended because the caller does not trust what we serve.
pub(crate) fn is_refusal_of_certificate(error: &std::io::Error) -> bool {
    use AlertDescription::{
        BadCertificate, CertificateExpired, CertificateUnknown, DecryptError, UnknownCA, UnsupportedCertificate,
    };
    matches!(
        error.get_ref().and_then(|error| error.downcast_ref()),
        Some(Error::AlertReceived(
            BadCertificate
                | CertificateExpired
                | CertificateUnknown
                | DecryptError
                | UnknownCA
                | UnsupportedCertificate
        ))
    )
}
