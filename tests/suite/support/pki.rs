//! Throwaway certificates.

use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SigningKey};
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::crypto::{CryptoProvider, SupportedKxGroup};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ALL_VERSIONS, ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion};

pub static CA: LazyLock<Authority> = LazyLock::new(|| Authority::new("test CA"));
pub static LEAF: LazyLock<Pair> = LazyLock::new(|| CA.issue(|_| {}));
pub static CLIENT: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| CA.client(None));

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

#[derive(Clone)]
pub struct Pair {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        Self::below(None, name, |_| {})
    }

    /// It signs itself if it has no `parent`.
    pub fn below(parent: Option<&Self>, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        adjust(&mut params);
        let key = KeyPair::generate().unwrap();
        Self(match parent {
            Some(parent) => CertifiedIssuer::signed_by(params, key, &parent.0).unwrap(),
            None => CertifiedIssuer::self_signed(params, key).unwrap(),
        })
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn key(&self) -> String {
        self.0.key().serialize_pem()
    }

    pub fn issue(&self, adjust: impl FnOnce(&mut CertificateParams)) -> Pair {
        self.issue_for(KeyPair::generate().unwrap(), adjust)
    }

    /// For this host name alone.
    pub fn issue_to(&self, host: &str) -> Pair {
        self.issue(|params| params.subject_alt_names = vec![rcgen::SanType::DnsName(host.try_into().unwrap())])
    }

    pub fn issue_for(&self, key: KeyPair, adjust: impl FnOnce(&mut CertificateParams)) -> Pair {
        let mut params =
            CertificateParams::new(["localhost", "hook.default.svc", "127.0.0.1"].map(String::from)).unwrap();
        adjust(&mut params);
        Pair { cert: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }

    /// A certificate of X.509 version 1, as `openssl x509 -req` makes, and rcgen cannot.
    pub fn issue_version_1(&self) -> Pair {
        let pair = self.issue(|params| params.subject_alt_names.clear());
        let chain = pair.chain();
        let parts = der_elements(der_content(&chain[0]).0);
        let fields = der_elements(der_content(parts[0]).0);
        let signed = der(0x30, &fields[1..7].concat());
        let signature = der(0x03, &[&[0], &self.0.key().sign(&signed).unwrap()[..]].concat());
        let body = BASE64_STANDARD.encode(der(0x30, &[&signed, parts[1], &signature].concat()));
        Pair { cert: format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n"), ..pair }
    }

    pub fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        roots
    }

    pub fn client_offering(&self, kx_groups: Vec<&'static dyn SupportedKxGroup>) -> Arc<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(CryptoProvider { kx_groups, ..default_provider() }.into());
        builder
            .with_protocol_versions(ALL_VERSIONS)
            .unwrap()
            .with_root_certificates(self.roots())
            .with_no_client_auth()
            .into()
    }

    pub fn client(&self, identity: Option<&Pair>) -> Arc<ClientConfig> {
        let builder =
            ClientConfig::builder_with_provider(default_provider().into()).with_protocol_versions(ALL_VERSIONS);
        let builder = builder.unwrap().with_root_certificates(self.roots());
        let mut config = match identity {
            Some(pair) => builder.with_client_cert_resolver(pair.resolver()),
            None => builder.with_no_client_auth(),
        };
        // A resumed session would hide which certificate is being served.
        config.resumption = tokio_rustls::rustls::client::Resumption::disabled();
        Arc::new(config)
    }
}

impl Pair {
    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        CertificateDer::pem_slice_iter(self.cert.as_bytes()).map(Result::unwrap).collect()
    }

    pub fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap()
    }

    /// Presents the pair without looking at it.
    pub fn resolver(&self) -> Arc<SingleCertAndKey> {
        let key = default_provider().key_provider.load_private_key(self.private_key()).unwrap();
        Arc::new(CertifiedKey::new(self.chain(), key).into())
    }

    pub fn server(
        &self,
        versions: &[&'static SupportedProtocolVersion],
        clients: Option<&Authority>,
    ) -> Arc<ServerConfig> {
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
            WebPkiClientVerifier::builder_with_provider(authority.roots().into(), default_provider().into())
                .build()
                .unwrap()
        });
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_protocol_versions(versions).unwrap();
        Arc::new(builder.with_client_cert_verifier(verifier).with_cert_resolver(self.resolver()))
    }
}

/// The content of the first element, and what follows that element.
pub fn der_content(der: &[u8]) -> (&[u8], &[u8]) {
    let (extra, short) = if der[1] < 0x80 { (0, usize::from(der[1])) } else { (usize::from(der[1] & 0x7f), 0) };
    let length = der[2..2 + extra].iter().fold(short, |sum, byte| sum << 8 | usize::from(*byte));
    der[2 + extra..].split_at(length)
}

pub fn der_elements(mut der: &[u8]) -> Vec<&[u8]> {
    let next = || der.split_off(..(!der.is_empty()).then(|| der.len() - der_content(der).1.len())?);
    std::iter::from_fn(next).collect()
}

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, low @ ..0x80] => vec![low],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [&[tag], &*length, content].concat()
}
