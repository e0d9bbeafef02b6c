//! The client's side of TLS.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::{
    ClientSessionStore, ResolvesClientCert, Resumption, Tls12ClientSessionValue, Tls13ClientSessionValue,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{ClientConfig, HandshakeKind, NamedGroup, SignatureScheme};

use super::pem::{Authority, Identity, provider};
use super::verify::ServerVerifier;

/// A ticket serves one handshake, so this bounds how many can be resumed at once. rustls's own store keeps eight.
const MAX_TICKETS: usize = 256;

// rustls resumes a session only under the configuration that made it, so these cannot be part of a configuration.
tokio::task_local! {
    static MAY_RESUME: bool;
    static LACKED_CERTIFICATE: Cell<bool>;
}

pub(crate) struct ClientTls(TlsConnector);

/// What a full handshake with a server showed.
#[derive(Clone)]
pub(crate) enum Handshake {
    /// `wants_certificate` if it asked for a client certificate, and we had none.
    Accepted { chain: Arc<[CertificateDer<'static>]>, wants_certificate: bool },
    /// It is up, and will not speak TLS with us.
    Refused,
    /// `UPSTREAM_CA` does not vouch for its certificate.
    Untrusted,
}

impl Handshake {
    pub fn wants_certificate(&self) -> bool {
        matches!(self, Self::Accepted { wants_certificate: true, .. })
    }
}

impl ClientTls {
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
            .with_client_cert_resolver(Arc::new(ClientCertificate(identity.map(|identity| identity.key))));
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        // Some servers that verify clients fail a handshake that tries to resume.
        let has_certificate = config.client_auth_cert_resolver.has_certs();
        config.resumption =
            if has_certificate { Resumption::disabled() } else { Resumption::store(Arc::new(Tickets::default())) };
        Ok(Self(Arc::new(config).into()))
    }

    /// A resumed session is cheaper, and shows neither the server's present certificate nor whether it wants ours.
    pub async fn connect(
        &self,
        stream: TcpStream,
        name: ServerName<'static>,
        may_resume: bool,
    ) -> io::Result<(TlsStream<TcpStream>, Option<Handshake>)> {
        let handshake = async {
            let stream = self.0.connect(name, stream).await?;
            let (session, wants_certificate) = (stream.get_ref().1, LACKED_CERTIFICATE.with(Cell::get));
            let chain =
                session.peer_certificates().filter(|_| session.handshake_kind() != Some(HandshakeKind::Resumed));
            let shown = chain.map(|chain| Handshake::Accepted { chain: chain.into(), wants_certificate });
            Ok((stream, shown))
        };
        MAY_RESUME.scope(may_resume, LACKED_CERTIFICATE.scope(Cell::new(false), handshake)).await
    }
}

#[derive(Debug)]
struct ClientCertificate(Option<Arc<CertifiedKey>>);

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let _ = LACKED_CERTIFICATE.try_with(|lacked| lacked.set(self.0.is_none()));
        self.0.clone()
    }

    fn has_certs(&self) -> bool {
        self.0.is_some()
    }
}

/// TLS 1.3 session tickets, the newest first.
#[derive(Debug, Default)]
struct Tickets(Mutex<VecDeque<(ServerName<'static>, Tls13ClientSessionValue)>>);

impl ClientSessionStore for Tickets {
    fn insert_tls13_ticket(&self, name: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        let mut tickets = self.0.lock();
        tickets.truncate(MAX_TICKETS - 1);
        tickets.push_front((name, ticket));
    }

    fn take_tls13_ticket(&self, name: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        let mut tickets = MAY_RESUME.try_with(|may| *may).ok()?.then(|| self.0.lock())?;
        let index = tickets.iter().position(|(known, _)| known == name)?;
        tickets.remove(index).map(|(_, ticket)| ticket)
    }

    fn set_kx_hint(&self, _: ServerName<'static>, _: NamedGroup) {}

    fn kx_hint(&self, _: &ServerName<'_>) -> Option<NamedGroup> {
        None
    }

    fn set_tls12_session(&self, _: ServerName<'static>, _: Tls12ClientSessionValue) {}

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {}
}
