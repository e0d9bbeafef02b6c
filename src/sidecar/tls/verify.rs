//! Verifies a peer as Go does. Unlike webpki, Go accepts a leaf that is itself trusted, is marked `CA:true`, or has
//! X.509 version 1.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::ExtendedKeyUsage;
use x509_parser::x509::X509Version;

use super::pem::{Authority, has_short_key, is_signed_with_sha1, parse, provider};

type Verified = Result<HandshakeSignatureValid, Error>;
type Verify = fn(&[u8], &CertificateDer<'_>, &DigitallySignedStruct, &WebPkiSupportedAlgorithms) -> Verified;

#[derive(Debug)]
pub(super) struct ServerVerifier {
    /// `None` accepts any server.
    trust: Option<(Arc<WebPkiServerVerifier>, Authority)>,
    name: ServerName<'static>,
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    /// `None` asks for a certificate only to learn whether the caller has one, and accepts any or none.
    trust: Option<(Arc<dyn ClientCertVerifier>, Authority)>,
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

    fn verify_tls12_signature(&self, text: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Verified {
        verify_signature(self.trust.is_some().then_some(crypto::verify_tls12_signature), text, leaf, by)
    }

    fn verify_tls13_signature(&self, text: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Verified {
        verify_signature(self.trust.is_some().then_some(crypto::verify_tls13_signature), text, leaf, by)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

impl ClientVerifier {
    pub const OPTIONAL: Self = Self { trust: None };

    pub fn new(authority: Authority) -> Result<Self, String> {
        let webpki = WebPkiClientVerifier::builder_with_provider(authority.roots.clone(), provider()).build();
        Ok(Self { trust: Some((webpki.map_err(|error| error.to_string())?, authority)) })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.trust.is_some()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.trust.as_ref().map_or(&[], |(webpki, _)| webpki.root_hint_subjects())
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Some((webpki, authority)) = &self.trust else { return Ok(ClientCertVerified::assertion()) };
        webpki.verify_client_cert(leaf, intermediates, now).or_else(|error| {
            let is_trusted = only_go_trusts(authority, leaf, intermediates, |usage| usage.client_auth);
            is_trusted.then(ClientCertVerified::assertion).ok_or(error)
        })
    }

    fn verify_tls12_signature(&self, text: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Verified {
        verify_signature(self.trust.is_some().then_some(crypto::verify_tls12_signature), text, leaf, by)
    }

    fn verify_tls13_signature(&self, text: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Verified {
        verify_signature(self.trust.is_some().then_some(crypto::verify_tls13_signature), text, leaf, by)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

/// Checks a handshake's signature `with` a function of rustls, or not at all for a peer that we do not verify.
fn verify_signature(
    with: Option<Verify>,
    text: &[u8],
    leaf: &CertificateDer<'_>,
    by: &DigitallySignedStruct,
) -> Verified {
    let Some(verify) = with else { return Ok(HandshakeSignatureValid::assertion()) };
    let known = provider().signature_verification_algorithms;
    // webpki does not parse a version 1 certificate even for its key.
    let Some(leaf) = parse(leaf).filter(|leaf| leaf.version() == X509Version::V1) else {
        return verify(text, leaf, by, &known);
    };
    let key = &leaf.public_key().subject_public_key.data;
    let is_valid = (known.mapping.iter().filter(|(scheme, _)| *scheme == by.scheme))
        .flat_map(|(_, algorithms)| *algorithms)
        .any(|algorithm| algorithm.verify_signature(key, text, by.signature()).is_ok());
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

/// x509-parser accepts SHA-1 and short RSA keys. webpki accepts neither, and this path must be no weaker.
fn is_strongly_signed(child: &X509Certificate<'_>, ca: &X509Certificate<'_>) -> bool {
    !has_short_key(ca) && !is_signed_with_sha1(child) && child.verify_signature(Some(ca.public_key())).is_ok()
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
                && is_strongly_signed(&child, ca)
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each file has a leaf that is marked `CA:true`, as `openssl req -x509` makes them, and then its CA.
    #[test]
    fn a_leaf_that_only_go_reads_still_needs_a_strong_signature() {
        for (pem, is_trusted) in [
            (include_str!("../../../tests/certificates/sha256.pem"), true),
            (include_str!("../../../tests/certificates/sha1.pem"), false),
            (include_str!("../../../tests/certificates/rsa1024.pem"), false),
        ] {
            let mut authority = Authority::from_pem(pem.as_bytes()).unwrap();
            let leaf = authority.certificates.remove(0);
            assert_eq!(only_go_trusts(&authority, &leaf, &[], |_| true), is_trusted);
        }
    }
}
