//! PEM files and folders to keys and certificates.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{CipherSuite, NamedGroup, RootCertStore};
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA};
use x509_parser::public_key::PublicKey;
use x509_parser::time::ASN1Time;

/// A certificate chain with the key that belongs to it.
#[derive(Clone)]
pub(crate) struct Identity {
    pub(super) key: Arc<CertifiedKey>,
    pub(super) private: Arc<PrivateKeyDer<'static>>,
    pub validity: Validity,
    pub(super) is_ca: bool,
    /// It is no CA, and not for clients alone.
    pub(super) is_server_leaf: bool,
}

/// In seconds since the epoch. A newer one is greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Validity {
    pub from: i64,
    pub until: i64,
}

impl Identity {
    pub fn from_pem(cert: &[u8], key: &[u8]) -> Result<Self, String> {
        let (chain, key) = (certificates(cert)?, PrivateKeyDer::from_pem_slice(without_bom(key)));
        Self::new(chain, key.map_err(|_| "the key file holds no unencrypted PEM key")?)
    }

    pub(super) fn new(chain: Vec<CertificateDer<'static>>, private: PrivateKeyDer<'static>) -> Result<Self, String> {
        let key = provider().key_provider.load_private_key(private.clone_key());
        let key = key.map_err(|_| "the key is not RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519")?;
        // rustls can compare the two itself, but refuses the version 1 certificates that some scripts make.
        let leaf = chain.first().and_then(|leaf| parse(leaf)).ok_or("the certificate is damaged")?;
        if key.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
            return Err("the key does not belong to the certificate".to_owned());
        }
        let (validity, is_ca) = (Validity::of(&leaf), leaf.is_ca());
        let is_server_leaf = !is_ca && may_serve(&leaf);
        Ok(Self { validity, is_ca, is_server_leaf, key: CertifiedKey::new(chain, key).into(), private: private.into() })
    }

    pub fn leaf(&self) -> Option<&CertificateDer<'static>> {
        self.key.cert.first()
    }

    /// The same leaf, with the intermediates of `chain`.
    pub(super) fn with_issuers_of(&self, chain: &[CertificateDer<'static>]) -> Arc<Self> {
        let chain = self.leaf().into_iter().chain(chain.iter().skip(1)).cloned().collect();
        Arc::new(Self { key: CertifiedKey::new(chain, self.key.key.clone()).into(), ..self.clone() })
    }
}

impl Validity {
    pub(super) fn of(certificate: &X509Certificate<'_>) -> Self {
        let validity = certificate.validity();
        Self { from: validity.not_before.timestamp(), until: validity.not_after.timestamp() }
    }
}

/// Whether its extended key usage, if it has one, lets a server present it.
pub(super) fn may_serve(certificate: &X509Certificate<'_>) -> bool {
    certificate.extended_key_usage().ok().flatten().is_none_or(|usage| usage.value.server_auth || usage.value.any)
}

pub(super) fn has_short_key(certificate: &X509Certificate<'_>) -> bool {
    const MIN_RSA_BITS: usize = 2048;
    matches!(certificate.public_key().parsed(), Ok(PublicKey::RSA(key)) if key.key_size() < MIN_RSA_BITS)
}

pub(super) fn is_signed_with_sha1(certificate: &X509Certificate<'_>) -> bool {
    const ECDSA_WITH_SHA1: &str = "1.2.840.10045.4.1";
    let algorithm = &certificate.signature_algorithm.algorithm;
    [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(algorithm) || algorithm.to_id_string() == ECDSA_WITH_SHA1
}

/// Seconds since the epoch.
pub(crate) fn now() -> i64 {
    ASN1Time::now().timestamp()
}

/// Certificates to trust.
#[derive(Clone, Debug)]
pub(crate) struct Authority {
    pub(super) certificates: Vec<CertificateDer<'static>>,
    pub(super) roots: Arc<RootCertStore>,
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

pub(crate) fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    x509_parser::parse_x509_certificate(der).ok().map(|(_, certificate)| certificate)
}

pub(super) fn has_name(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    ParsedCertificate::try_from(leaf).is_ok_and(|leaf| verify_server_name(&leaf, name).is_ok())
}

pub(super) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(without_bom(pem))
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| "the PEM is damaged or cut off")?;
    if found.is_empty() { Err("the file holds no PEM certificate".to_owned()) } else { Ok(found) }
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

// A folder of PEM files under any names, whose certificates are paired with keys by their public key.

/// A Secret holds no more than this.
const MAX_FILE: u64 = 1 << 20;

/// The contents of the folder's files, in the order of their names. The kubelet's own entries are folders.
pub(super) fn read(folder: &Path) -> std::io::Result<Vec<Vec<u8>>> {
    let mut paths: Vec<_> = std::fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path())).collect();
    paths.retain(|path| path.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_FILE));
    paths.sort();
    let (files, errors): (Vec<_>, Vec<_>) = paths.iter().map(std::fs::read).partition(Result::is_ok);
    // A file that is not ours to read matters only if it is the one that we need.
    let files: Vec<_> = files.into_iter().flatten().collect();
    errors.into_iter().find_map(Result::err).filter(|_| keys(&files).is_empty()).map_or(Ok(files), Err)
}

/// Each certificate that has its key here, with those that follow it in its file as its chain.
pub(super) fn pairs(files: &[Vec<u8>]) -> Vec<Identity> {
    let (keys, mut pairs) = (keys(files), Vec::new());
    for file in files {
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(without_bom(file)).flatten().collect();
        for chain in (0..certificates.len()).filter_map(|start| certificates.get(start..)) {
            pairs.extend(keys.iter().find_map(|key| Identity::new(chain.to_vec(), key.clone_key()).ok()));
        }
    }
    pairs
}

fn keys(files: &[Vec<u8>]) -> Vec<PrivateKeyDer<'static>> {
    files.iter().flat_map(|file| PrivateKeyDer::pem_slice_iter(without_bom(file)).flatten()).collect()
}

// The one cryptography provider.

/// Prefers AES-128 and X25519, as Go does.
pub(super) fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.kx_groups.sort_by_key(|group| group.name() == NamedGroup::secp384r1);
    Arc::new(provider)
}
