//! PEM bytes to rustls configurations, for the listener, the webhook and the apiserver.

mod verify;

use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{ClientHello, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{CipherSuite, ClientConfig, NamedGroup, RootCertStore, ServerConfig};
use x509_parser::parse_x509_certificate;

use verify::Verifier;

/// A certificate chain with the key that belongs to it.
pub(crate) struct Identity {
    key: CertifiedKey,
    /// Seconds since the epoch.
    pub expires: i64,
}

impl Identity {
    pub fn from_pem(cert: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = certificates(cert)?;
        let key = PrivateKeyDer::from_pem_slice(without_mark(key))
            .map_err(|_| "the key file holds no unencrypted PEM key")?;
        let key = provider().key_provider.load_private_key(key);
        let key = key.map_err(|_| "the key is not RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519")?;
        // rustls can compare the two itself, but refuses the version 1 certificates that some scripts make.
        let (_, leaf) =
            chain.first().and_then(|leaf| parse_x509_certificate(leaf).ok()).ok_or("the certificate is damaged")?;
        if key.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
            return Err("the key does not belong to the certificate".to_owned());
        }
        let expires = leaf.validity().not_after.timestamp();
        Ok(Self { key: CertifiedKey::new(chain, key), expires })
    }
}

/// Certificates to trust.
pub(crate) struct Authority {
    certificates: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
}

impl Authority {
    pub fn from_pem(pem: &[u8]) -> Result<Self, String> {
        let certificates = certificates(pem)?;
        let mut roots = RootCertStore::empty();
        match roots.add_parsable_certificates(certificates.iter().cloned()) {
            (0, _) => Err("the file holds no usable certificate".to_owned()),
            _ => Ok(Self { certificates, roots: Arc::new(roots) }),
        }
    }
}

/// How to accept a connection.
///
/// rustls picks P-384 whenever a caller offers it, which costs Go before 1.24 and OpenSSL a second round trip, and
/// both sides much time. So that group is kept for a caller that has no other.
pub(crate) struct Serving {
    without_p384: Arc<ServerConfig>,
    with_p384: Arc<ServerConfig>,
}

impl Serving {
    pub fn new(identity: Identity, clients: Option<Authority>) -> Result<Self, String> {
        let verifier = match clients {
            Some(clients) => WebPkiClientVerifier::builder_with_provider(clients.roots, provider()).build(),
            None => Ok(WebPkiClientVerifier::no_client_auth()),
        };
        let verifier = verifier.map_err(|error| error.to_string())?;
        let key = Arc::new(SingleCertAndKey::from(identity.key));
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
        Ok(Self { without_p384: config(narrow.into())?, with_p384: config(provider())? })
    }

    /// An h2 connection holds three times the memory, so where that is short, HTTP/1.1 goes first.
    pub fn config(&self, hello: &ClientHello<'_>, prefer_http1: bool) -> Arc<ServerConfig> {
        let is_quick = |group: &NamedGroup| matches!(group, NamedGroup::X25519 | NamedGroup::secp256r1);
        let has_quick_group = hello.named_groups().unwrap_or_default().iter().any(is_quick);
        let mut config = if has_quick_group { self.without_p384.clone() } else { self.with_p384.clone() };
        if prefer_http1 {
            Arc::make_mut(&mut config).alpn_protocols.reverse();
        }
        config
    }
}

/// With no `authority`, the server is not verified.
pub(crate) fn client_config(
    authority: Option<Authority>,
    identity: Option<Identity>,
) -> Result<Arc<ClientConfig>, String> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(authority, provider())?));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.key))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(without_mark(pem))
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| "the PEM is damaged or cut off")?;
    if found.is_empty() { Err("the file holds no PEM certificate".to_owned()) } else { Ok(found) }
}

/// Prefers AES-128 and X25519, as Go does.
fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.kx_groups.sort_by_key(|group| group.name() == NamedGroup::secp384r1);
    Arc::new(provider)
}

fn without_mark(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}
