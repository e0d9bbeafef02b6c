//! Verifies a peer as Go does. Unlike webpki, Go accepts a leaf that is itself trusted, is marked `CA:true`, or has
//! X.509 version 1.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::WebPkiSupportedAlgorithms;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::ExtendedKeyUsage;
use x509_parser::x509::X509Version;

use super::pem::{Authority, parse};
use super::provider::provider;

type Signed = Result<HandshakeSignatureValid, Error>;

#[derive(Debug)]
pub(super) struct ServerVerifier {
    /// `None` accepts any server.
    trust: Option<(Arc<WebPkiServerVerifier>, Authority)>,
    name: ServerName<'static>,
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    webpki: Arc<dyn ClientCertVerifier>,
    authority: Authority,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerVerifier {
    pub fn new(authority: Option<Authority>, name: ServerName<'static>) -> Result<Self, String> {
        let trust = authority.map(|authority| {
            let webpki = WebPkiServerVerifier::builder_with_provider(authority.roots.clone(), provider()).build();
            webpki.map(|webpki| (webpki, authority)).map_err(|error| error.to_string())
        });
        Ok(Self { trust: trust.transpose()?, name })
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _sent: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some((webpki, authority)) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        match webpki.verify_server_cert(leaf, intermediates, &self.name, ocsp, now) {
            Err(_) if only_go_trusts(authority, leaf, intermediates, |usage| usage.server_auth) => {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, &self.name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(&self, message: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        let verify = |(webpki, _): &(Arc<WebPkiServerVerifier>, _)| webpki.verify_tls12_signature(message, leaf, by);
        self.trust.as_ref().map_or(Ok(HandshakeSignatureValid::assertion()), verify)
    }

    fn verify_tls13_signature(&self, message: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        let verify = |(webpki, _): &(Arc<WebPkiServerVerifier>, _)| webpki.verify_tls13_signature(message, leaf, by);
        self.trust.as_ref().map_or(Ok(HandshakeSignatureValid::assertion()), verify)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

impl ClientVerifier {
    pub fn new(authority: Authority) -> Result<Self, String> {
        let webpki = WebPkiClientVerifier::builder_with_provider(authority.roots.clone(), provider()).build();
        let algorithms = provider().signature_verification_algorithms;
        Ok(Self { webpki: webpki.map_err(|error| error.to_string())?, authority, algorithms })
    }

    /// webpki does not parse a version 1 certificate even for its key.
    fn verify_version_1(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        by: &DigitallySignedStruct,
    ) -> Option<Signed> {
        let leaf = parse(leaf).filter(|leaf| leaf.version() == X509Version::V1)?;
        let key = &leaf.public_key().subject_public_key.data;
        let is_valid = (self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == by.scheme))
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| algorithm.verify_signature(key, message, by.signature()).is_ok());
        Some(is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into()))
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.webpki.verify_client_cert(leaf, intermediates, now).or_else(|error| {
            let is_trusted = only_go_trusts(&self.authority, leaf, intermediates, |usage| usage.client_auth);
            is_trusted.then(ClientCertVerified::assertion).ok_or(error)
        })
    }

    fn verify_tls12_signature(&self, message: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        self.verify_version_1(message, leaf, by)
            .unwrap_or_else(|| self.webpki.verify_tls12_signature(message, leaf, by))
    }

    fn verify_tls13_signature(&self, message: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        self.verify_version_1(message, leaf, by)
            .unwrap_or_else(|| self.webpki.verify_tls13_signature(message, leaf, by))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

/// Whether a leaf is itself trusted, or is of a kind that webpki refuses and leads to a trusted CA.
///
/// Name constraints are webpki's to check, so a CA that has them vouches for nothing here.
fn only_go_trusts(
    authority: &Authority,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    is_for_this: fn(&ExtendedKeyUsage<'_>) -> bool,
) -> bool {
    let is_usable = |certificate: &X509Certificate<'_>| {
        let usage = certificate.extended_key_usage();
        certificate.validity().is_valid()
            && usage.is_ok_and(|usage| usage.is_none_or(|usage| usage.value.any || is_for_this(usage.value)))
    };
    let Some(mut child) = parse(leaf).filter(is_usable) else { return false };
    if authority.certificates.contains(leaf) {
        return true;
    }
    if !child.is_ca() && child.version() != X509Version::V1 {
        return false;
    }
    let mut intermediates = intermediates.iter();
    for below in 0.. {
        let signed = |ca: &X509Certificate<'_>| {
            let depth = ca.basic_constraints().ok().flatten().and_then(|found| found.value.path_len_constraint);
            is_usable(ca)
                && depth.is_none_or(|depth| below <= depth)
                && ca.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
                && matches!(ca.name_constraints(), Ok(None))
                && ca.subject() == child.issuer()
                && child.verify_signature(Some(ca.public_key())).is_ok()
        };
        let mut roots = authority.certificates.iter().filter_map(|root| parse(root));
        if roots.any(|root| (root.is_ca() || root.version() == X509Version::V1) && signed(&root)) {
            return true;
        }
        match intermediates.next().and_then(|next| parse(next)).filter(|next| next.is_ca() && signed(next)) {
            Some(issuer) => child = issuer,
            None => break,
        }
    }
    false
}
