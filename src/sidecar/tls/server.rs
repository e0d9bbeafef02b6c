//! The server's side of TLS.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{NoClientAuth, NoServerSessionStorage};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{AlertDescription, Error, NamedGroup, ServerConfig, ServerConnection};
use tokio_rustls::server::TlsStream;

use super::hello::Hello;
use super::pem::Identity;
use super::provider::provider;
use super::verify::ClientVerifier;

/// What to serve a caller with.
pub(crate) struct Offer {
    pub identity: Arc<Identity>,
    pub(super) configs: Arc<Configs>,
}

/// Builds rustls configurations, and keeps the last: nearly every caller needs the same one.
pub(super) struct Configs {
    /// Verifies callers' certificates, if `CLIENT_CA` is set.
    clients: Option<Arc<ClientVerifier>>,
    last: Mutex<Option<(Needs, Arc<ServerConfig>)>>,
}

/// What differs from one handshake to another.
struct Needs {
    key: Arc<CertifiedKey>,
    asks_for_certificate: bool,
    has_quick_group: bool,
}

/// A handshake whose answer to the hello is ready. Nothing has been written yet, so the caller can still be spliced.
pub(crate) struct ServerHandshake {
    config: Arc<ServerConfig>,
    session: ServerConnection,
    hello_length: usize,
}

impl Offer {
    /// `None` if we have no version, cipher, group, signature scheme or protocol in common with the caller.
    pub fn answer(&self, hello: &mut Hello, asks_for_certificate: bool) -> Option<Box<ServerHandshake>> {
        let (accepted, hello_length) = *hello.parsed.take()?;
        let is_quick = |group: &NamedGroup| matches!(group, NamedGroup::X25519 | NamedGroup::secp256r1);
        let has_quick_group = accepted.client_hello().named_groups().unwrap_or_default().iter().any(is_quick);
        let config =
            self.configs.get(Needs { key: self.identity.key.clone(), asks_for_certificate, has_quick_group })?;
        let session = accepted.into_connection(config.clone()).ok()?;
        Some(Box::new(ServerHandshake { config, session, hello_length }))
    }
}

impl Configs {
    pub fn new(clients: Option<ClientVerifier>) -> Arc<Self> {
        Arc::new(Self { clients: clients.map(Arc::new), last: Mutex::default() })
    }

    fn get(&self, needs: Needs) -> Option<Arc<ServerConfig>> {
        let mut last = self.last.lock();
        if last.as_ref().is_none_or(|(met, _)| *met != needs) {
            *last = self.build(&needs).map(|config| (needs, config.into()));
        }
        last.as_ref().map(|(_, config)| config.clone())
    }

    fn build(&self, needs: &Needs) -> Option<ServerConfig> {
        // rustls picks P-384 whenever a caller offers it, which costs Go before 1.24 and OpenSSL a second round trip,
        // and both sides much time. So that group is kept for a caller that has no other.
        let mut provider = Arc::unwrap_or_clone(provider());
        provider.kx_groups.retain(|group| !needs.has_quick_group || group.name() != NamedGroup::secp384r1);
        let verifier: Arc<dyn ClientCertVerifier> = match &self.clients {
            Some(clients) => clients.clone(),
            None if needs.asks_for_certificate => Arc::new(ClientVerifier::OPTIONAL),
            None => Arc::new(NoClientAuth),
        };
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .ok()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(needs.key.clone())));
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec()];
        // The apiserver never resumes a session.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Some(config)
    }
}

impl PartialEq for Needs {
    fn eq(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
            && self.asks_for_certificate == other.asks_for_certificate
            && self.has_quick_group == other.has_quick_group
    }
}

impl ServerHandshake {
    pub async fn finish<S: AsyncRead + AsyncWrite + Unpin>(self, mut stream: S) -> io::Result<TlsStream<S>> {
        stream.read_exact(&mut vec![0; self.hello_length]).await?;
        TlsAcceptor::from(self.config).accept_with(stream, |session| *session = self.session).await
    }
}

/// Whether a handshake ended because the caller does not trust what we serve.
pub(crate) fn is_refusal_of_certificate(error: &io::Error) -> bool {
    use AlertDescription as Alert;
    let Some(Error::AlertReceived(alert)) = error.get_ref().and_then(|error| error.downcast_ref()) else {
        return false;
    };
    let about_the_chain = [Alert::UnknownCA, Alert::DecryptError, Alert::CertificateUnknown];
    let about_the_leaf = [Alert::BadCertificate, Alert::CertificateExpired, Alert::UnsupportedCertificate];
    about_the_chain.contains(alert) || about_the_leaf.contains(alert)
}
