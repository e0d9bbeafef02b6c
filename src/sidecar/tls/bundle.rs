//! A hook's `caBundle`: which certificates the apiserver would accept by it, and why it would refuse the others.

use std::cmp::Reverse;

use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use x509_parser::error::X509Error;
use x509_parser::prelude::{GeneralName, X509Certificate};
use x509_parser::x509::X509Version;

use super::pem::{Authority, Validity, certificates, has_name, has_short_key, is_signed_with_sha1, may_serve, parse};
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

// Why the apiserver would refuse a webhook's certificate. This follows Go's rules and guards no connection, so unlike
// our own verifier it takes short keys, and minds when a CA expires.

/// The certificates of a `caBundle`.
pub(crate) struct Roots(Vec<CertificateDer<'static>>);

/// What the apiserver would make of one chain.
pub(crate) struct Diagnosis {
    pub flaw: Option<Flaw>,
    /// The leaf was made for the Service, going by the first label of any of its names.
    pub is_for_service: bool,
    pub leaf: Validity,
    /// From the leaf's issuer to a CA of the bundle. `None` if the chain does not lead there.
    pub issuers: Option<Vec<Validity>>,
}

/// Times are in seconds since the epoch.
#[derive(Clone, Copy)]
pub(crate) enum Flaw {
    UnknownAuthority,
    Expired(i64),
    NotYetValid(i64),
    IssuerExpired(i64),
    WrongName,
    Sha1,
    NotForServers,
}

impl Roots {
    /// What is no certificate is passed over, as Go passes over it.
    pub fn read(pem: &[u8]) -> Self {
        Self(CertificateDer::pem_slice_iter(pem).flatten().collect())
    }

    /// The validity that ends last. `None` if there is no certificate.
    pub fn longest(&self) -> Option<Validity> {
        self.0.iter().filter_map(|der| Some(Validity::of(&parse(der)?))).max_by_key(|validity| validity.until)
    }

    /// One for each chain that a server could present. `host` is `NAME.NAMESPACE.svc`.
    pub fn diagnose(&self, chains: &Chains, host: &str, now: i64) -> Vec<Diagnosis> {
        chains.0.iter().filter_map(|chain| self.diagnose_chain(chain, host, now)).collect()
    }

    fn diagnose_chain(&self, chain: &[CertificateDer<'_>], host: &str, now: i64) -> Option<Diagnosis> {
        let (der, intermediates) = chain.split_first()?;
        let leaf = parse(der)?;
        let common_name = leaf.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let alternatives = leaf.subject_alternative_name().ok().flatten();
        let names: Vec<_> = (alternatives.iter().flat_map(|it| &it.value.general_names))
            .filter_map(|name| if let GeneralName::DNSName(name) = name { Some(*name) } else { None })
            .collect();
        let is_for_service = names.iter().chain(&common_name).any(|it| it.split('.').next() == host.split('.').next());
        let is_for_servers = may_serve(&leaf);
        // A self-signed server certificate is often marked as a CA, and then its names tell it from one that signs.
        let only_signs = leaf.is_ca() && names.is_empty() && common_name != Some(host);
        if only_signs || !(is_for_servers || names.contains(&host)) {
            return None;
        }
        let path = if self.0.contains(der) { Some(Vec::new()) } else { self.issuers(&leaf, intermediates) };
        let issuers: Option<Vec<_>> = path.as_ref().map(|path| path.iter().map(Validity::of).collect());
        let validity = Validity::of(&leaf);
        let ended = issuers.iter().flatten().map(|issuer| issuer.until).find(|&until| until < now);
        // The signature on the bundle's own certificate is never looked at.
        let mut signed = [&leaf].into_iter().chain(path.iter().flatten()).take(path.as_ref().map_or(0, Vec::len));
        let is_named = ServerName::try_from(host).is_ok_and(|host| has_name(der, &host));
        let flaws = [
            (validity.until < now).then_some(Flaw::Expired(validity.until)),
            (validity.from > now).then_some(Flaw::NotYetValid(validity.from)),
            path.is_none().then_some(Flaw::UnknownAuthority),
            ended.map(Flaw::IssuerExpired),
            (!is_named).then_some(Flaw::WrongName),
            signed.any(is_signed_with_sha1).then_some(Flaw::Sha1),
            (!is_for_servers).then_some(Flaw::NotForServers),
        ];
        let flaw = flaws.into_iter().flatten().next();
        Some(Diagnosis { flaw, is_for_service: is_for_service || is_named, leaf: validity, issuers })
    }

    /// The certificates above a leaf, up to one of the bundle. A renewed CA often keeps its key, so of several that
    /// signed a certificate, this takes the one that lasts longest.
    fn issuers<'c>(
        &'c self,
        leaf: &X509Certificate<'c>,
        intermediates: &'c [CertificateDer<'_>],
    ) -> Option<Vec<X509Certificate<'c>>> {
        let sorted = |all: &'c [CertificateDer<'_>]| {
            let mut all: Vec<_> = all.iter().filter_map(|der| parse(der)).collect();
            all.sort_by_key(|it| Reverse(Validity::of(it).until));
            all
        };
        let (roots, mut unused, mut path) = (sorted(&self.0), sorted(intermediates), Vec::new());
        loop {
            let child = path.last().unwrap_or(leaf);
            if let Some(root) = roots.iter().find(|root| has_signed(root, child)) {
                path.push(root.clone());
                return Some(path);
            }
            let next = unused.iter().position(|issuer| has_signed(issuer, child))?;
            path.push(unused.remove(next));
        }
    }
}

/// A signature that we cannot check, for its algorithm or its short key, counts as good and so raises no false alarm.
fn has_signed(issuer: &X509Certificate<'_>, child: &X509Certificate<'_>) -> bool {
    let may_be_good = || match child.verify_signature(Some(issuer.public_key())) {
        Ok(()) | Err(X509Error::SignatureUnsupportedAlgorithm) => true,
        Err(_) => has_short_key(issuer),
    };
    (issuer.is_ca() || issuer.version() == X509Version::V1)
        && issuer.subject().as_raw() == child.issuer().as_raw()
        && may_be_good()
}
