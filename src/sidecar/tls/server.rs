//! The server's side of TLS.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{Accepted, Acceptor, NoClientAuth, NoServerSessionStorage};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{AlertDescription, Error, NamedGroup, ServerConfig, ServerConnection};
use tokio_rustls::server::TlsStream;

use super::pem::{Identity, provider};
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

// Reads a caller's ClientHello, and leaves it in the socket in case the connection is spliced.

/// One TLS record with its header. A real hello has under 2 KiB.
const MAX_HELLO: usize = 16 * 1024 + 5;

#[derive(Default)]
pub(crate) struct Hello {
    /// The server name that the caller asks for. One that dials an address sends none.
    pub name: Option<ServerName<'static>>,
    /// It offers h2 and not HTTP/1.1, which the apiserver never does.
    pub needs_h2: bool,
    /// With its length in bytes. `None` if rustls cannot read it; the webhook may yet be able to.
    pub(super) parsed: Option<Box<(Accepted, usize)>>,
}

impl Hello {
    /// Fails if the caller leaves first, as a TCP probe does. An unfinished hello takes none of our memory.
    pub async fn peek(stream: &TcpStream) -> io::Result<Self> {
        loop {
            let has_closed = stream.ready(Interest::READABLE).await?.is_read_closed();
            let incomplete = if has_closed { io::ErrorKind::UnexpectedEof } else { io::ErrorKind::WouldBlock };
            let peek = || {
                let mut space = [0; MAX_HELLO];
                let (length, _) = recv(stream, &mut space, RecvFlags::PEEK)?;
                Self::parse(space.get(..length).unwrap_or_default()).ok_or_else(|| incomplete.into())
            };
            match stream.try_io(Interest::READABLE, peek) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
    }

    pub fn is_readable(&self) -> bool {
        self.parsed.is_some()
    }

    /// `None` if there is more to come.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
        while !rest.is_empty() && acceptor.read_tls(&mut rest).is_ok_and(|read| read > 0) {}
        let accepted = match acceptor.accept() {
            Ok(Some(accepted)) => accepted,
            Ok(None) if bytes.len() < MAX_HELLO => return None,
            _ => return Some(Self::default()),
        };
        let hello = accepted.client_hello();
        let offers = |protocol: &[u8]| hello.alpn().into_iter().flatten().any(|offered| offered == protocol);
        Some(Self {
            name: hello.server_name().and_then(|name| name.to_owned().try_into().ok()),
            needs_h2: offers(b"h2") && !offers(b"http/1.1"),
            parsed: Some(Box::new((accepted, bytes.len() - rest.len()))),
        })
    }
}
