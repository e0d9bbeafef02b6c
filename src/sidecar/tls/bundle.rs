//! A hook's `caBundle`, and which certificates the apiserver would accept by it.

use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use x509_parser::prelude::{GeneralName, X509Certificate};

use super::pem::{Authority, Validity, certificates, has_name, parse};
use super::verify::ServerVerifier;

pub(crate) struct CaBundle {
    authority: Authority,
    verifier: ServerVerifier,
    host: ServerName<'static>,
}

/// The certificates of each of several files, such as a Secret's values.
pub(crate) struct Chains(pub(super) Vec<Vec<CertificateDer<'static>>>);

impl Chains {
    /// Whatever else the files hold is passed over.
    pub fn read(files: impl Iterator<Item = Vec<u8>>) -> Self {
        Self(files.filter_map(|pem| certificates(&pem).ok()).collect())
    }

    /// The DNS names of the first certificate in each file.
    pub fn hosts(&self) -> Vec<String> {
        let leaves = self.0.iter().filter_map(|chain| parse(chain.first()?));
        let of_leaf = |leaf: X509Certificate<'_>| {
            let names = leaf.subject_alternative_name().ok().flatten().map(|it| &it.value.general_names);
            let dns = |name: &GeneralName<'_>| {
                if let GeneralName::DNSName(it) = name { Some((*it).to_owned()) } else { None }
            };
            names.into_iter().flatten().filter_map(dns).collect::<Vec<_>>()
        };
        leaves.flat_map(of_leaf).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl CaBundle {
    /// `host` is the name that the hook is called by. `None` if the bundle has no certificate yet.
    pub fn new(pem: &[u8], host: String) -> Option<Self> {
        let (authority, host) = (Authority::from_pem(pem).ok()?, ServerName::try_from(host).ok()?);
        Some(Self { verifier: ServerVerifier::new(Some(authority.clone()), host.clone()).ok()?, authority, host })
    }

    /// Of the chains that a server may present now, the latest time at which a leaf began to be valid.
    pub fn accepted_since(&self, chains: &Chains) -> Option<i64> {
        let since = |chain: &Vec<CertificateDer<'_>>| {
            // The name costs far less to check than the signature, and rules out most.
            let (leaf, intermediates) = chain.split_first().filter(|(leaf, _)| has_name(leaf, &self.host))?;
            self.verifier.verify_server_cert(leaf, intermediates, &self.host, &[], UnixTime::now()).ok()?;
            Some(Validity::of(&parse(leaf)?).from)
        };
        chains.0.iter().filter_map(since).max()
    }

    /// Whether they have one of the bundle's CAs, and no leaf that a key beside them could belong to.
    pub fn has_signer_in(&self, chains: &Chains) -> bool {
        let all = || chains.0.iter().flatten();
        all().any(|it| self.authority.certificates.contains(it))
            && all().all(|it| parse(it).is_some_and(|it| it.is_ca()))
    }
}
