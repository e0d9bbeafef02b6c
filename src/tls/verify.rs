//! Verifies a server as Go does, which unlike webpki accepts a leaf that is itself trusted, or marked `CA:true`.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{DigitallySignedStruct, Error, SignatureScheme};
use x509_parser::parse_x509_certificate;

use super::Authority;

#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` accepts any server.
    webpki: Option<Arc<WebPkiServerVerifier>>,
    trusted: Vec<CertificateDer<'static>>,
    schemes: Vec<SignatureScheme>,
}

impl Verifier {
    pub fn new(authority: Option<Authority>, provider: Arc<CryptoProvider>) -> Result<Self, String> {
        let schemes = provider.signature_verification_algorithms.supported_schemes();
        let Some(Authority { certificates, roots }) = authority else {
            return Ok(Self { webpki: None, trusted: Vec::new(), schemes });
        };
        let webpki =
            WebPkiServerVerifier::builder_with_provider(roots, provider).build().map_err(|error| error.to_string())?;
        Ok(Self { webpki: Some(webpki), trusted: certificates, schemes })
    }

    /// Whether a current leaf is itself trusted, or is `CA:true` and signed directly by an unconstrained trusted CA.
    fn trusts_as_go_does(&self, leaf: &CertificateDer<'_>) -> bool {
        let Ok((_, parsed)) = parse_x509_certificate(leaf) else { return false };
        let serves = parsed
            .extended_key_usage()
            .is_ok_and(|usage| usage.is_none_or(|usage| usage.value.server_auth || usage.value.any));
        let vouches = |trusted: &CertificateDer<'_>| {
            trusted == leaf
                || parse_x509_certificate(trusted).is_ok_and(|(_, ca)| {
                    parsed.is_ca()
                        && ca.is_ca()
                        && matches!(ca.name_constraints(), Ok(None))
                        && ca.subject() == parsed.issuer()
                        && parsed.verify_signature(Some(ca.public_key())).is_ok()
                })
        };
        parsed.validity().is_valid() && serves && self.trusted.iter().any(vouches)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(webpki) = &self.webpki else { return Ok(ServerCertVerified::assertion()) };
        match webpki.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            Err(_) if self.trusts_as_go_does(leaf) => {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.as_ref().map_or(Ok(HandshakeSignatureValid::assertion()), |webpki| {
            webpki.verify_tls12_signature(message, leaf, signed)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.as_ref().map_or(Ok(HandshakeSignatureValid::assertion()), |webpki| {
            webpki.verify_tls13_signature(message, leaf, signed)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.schemes.clone()
    }
}
