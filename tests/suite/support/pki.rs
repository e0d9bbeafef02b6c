//! Throwaway certificates.

use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::crypto::{CryptoProvider, SupportedKxGroup};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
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
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, adjust: impl FnOnce(&mut CertificateParams)) -> Pair {
        self.issue_for(KeyPair::generate().unwrap(), adjust)
    }

    pub fn issue_for(&self, key: KeyPair, adjust: impl FnOnce(&mut CertificateParams)) -> Pair {
        let mut params =
            CertificateParams::new(["localhost", "hook.default.svc", "127.0.0.1"].map(String::from)).unwrap();
        adjust(&mut params);
        Pair { cert: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }

    fn roots(&self) -> RootCertStore {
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
            Some(pair) => builder.with_client_auth_cert(pair.chain(), pair.private_key()).unwrap(),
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
        Arc::new(
            builder.with_client_cert_verifier(verifier).with_single_cert(self.chain(), self.private_key()).unwrap(),
        )
    }
}
