//! Which certificate to serve. Without a sidecar the caller would get the webhook's, so that one comes first.

use std::net::IpAddr;
use std::num::NonZero;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, KeyUsagePurpose, SanType};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;
use x509_parser::oid_registry::OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER;
use x509_parser::time::ASN1Time;

use super::client::Handshake;
use super::pem::{self, Identity, Validity, now, parse};

/// The webhook's replicas may each have a certificate of their own.
const CACHED_PAIRS: NonZero<usize> = NonZero::new(16).unwrap();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MissingCertificate {
    NoCertificate,
    /// The webhook presents one that we do not have.
    NewerCertificate,
}

pub(super) struct Keyring {
    /// The one pair was named by `TLS_CERT` and `TLS_KEY`, and need not be the webhook's.
    pub is_pinned: bool,
    /// Where a connection cannot be spliced, a pair is served even if it does not match the webhook's certificate.
    pub may_splice: bool,
    pub pairs: Vec<Arc<Identity>>,
    pub issuers: Vec<Arc<Identity>>,
    /// What to sign for until the webhook's certificate has been seen.
    pub upstream_name: Option<ServerName<'static>>,
    pub cache: Arc<Cache>,
}

/// Pairs that the files once had, and leaves that we signed. It outlives a reload, since a webhook may go on presenting
/// a certificate that has left its files. Each entry has the time at which to sign it again.
pub(super) struct Cache(Mutex<LruCache<CacheKey, (Arc<Identity>, i64)>>);

#[derive(PartialEq, Eq, Hash)]
enum CacheKey {
    /// What to serve while the webhook presents this leaf.
    Leaf(CertificateDer<'static>),
    /// What this CA signed for `upstream_name`.
    Issuer(CertificateDer<'static>),
}

impl Keyring {
    pub fn has_only_a_ca(&self) -> bool {
        self.leaves().next().is_none() && self.issuers.is_empty()
    }

    /// `refused` is the certificate that this caller last refused.
    pub fn choose(
        &self,
        name: Option<&ServerName<'_>>,
        webhook: Option<&Handshake>,
        refused: Option<&CertificateDer<'_>>,
    ) -> Result<Arc<Identity>, MissingCertificate> {
        let is_refused = |pair: &Identity| pair.leaf() == refused;
        let has_name = |pair: &Identity| name.is_some_and(|name| is_for(pair, name));
        let must_serve = self.is_pinned || !self.may_splice;
        let chosen = match webhook {
            Some(Handshake::Accepted { chain, .. }) => chain.first().and_then(|leaf| parse(leaf)).and_then(|theirs| {
                let (same, validity) = (self.same_as(chain), Validity::of(&theirs));
                // A caller that dials an address sends no name.
                let fits = |pair: &Identity| if name.is_some() { has_name(pair) } else { shares_a_name(pair, &theirs) };
                let newer = self.newest(|pair| self.is_pinned || (pair.validity > validity && fits(pair)));
                let is_ruled_out =
                    validity.until <= now() || chain.first() == refused || same.as_deref().is_some_and(is_refused);
                // A pinned pair is what the operator asked for, and a caBundle that trusts its CA trusts it.
                let is_better = |pair: &Identity| is_ruled_out || (self.is_pinned && shares_the_issuer(pair, &theirs));
                let better = newer.clone().filter(|pair| is_better(pair) && !is_refused(pair));
                better.or(same).or(newer.filter(|_| must_serve))
            }),
            Some(Handshake::Untrusted) if !must_serve => None,
            _ => (self.newest(|pair| has_name(pair) && !is_refused(pair)).or_else(|| self.newest(has_name)))
                .or_else(|| self.newest(|_| true))
                .or_else(|| self.signed_for_upstream_name()),
        };
        chosen.ok_or_else(|| match self.leaves().next() {
            Some(_) => MissingCertificate::NewerCertificate,
            None => MissingCertificate::NoCertificate,
        })
    }

    fn leaves(&self) -> impl Iterator<Item = &Arc<Identity>> {
        self.pairs.iter().filter(|pair| self.is_pinned || pair.is_server_leaf)
    }

    fn newest(&self, fits: impl Fn(&Identity) -> bool) -> Option<Arc<Identity>> {
        let now = now();
        self.leaves().filter(|pair| fits(pair)).max_by_key(|pair| (pair.validity.until > now, pair.validity)).cloned()
    }

    /// The webhook's own pair with the intermediates that it presents, or else a leaf of ours from the same CA.
    fn same_as(&self, chain: &[CertificateDer<'static>]) -> Option<Arc<Identity>> {
        let leaf = chain.first()?;
        let reissue = || self.issuers.iter().find_map(|ca| reissue(ca, chain));
        let own = self.pairs.iter().find(|pair| pair.leaf() == Some(leaf)).cloned();
        Some(own.or_else(|| self.cache.get_or_sign(CacheKey::Leaf(leaf.clone()), reissue))?.with_issuers_of(chain))
    }

    fn signed_for_upstream_name(&self) -> Option<Arc<Identity>> {
        let (name, ca) =
            self.upstream_name.as_ref().zip(self.issuers.iter().max_by_key(|ca| (ca.is_ca, ca.validity)))?;
        self.cache.get_or_sign(CacheKey::Issuer(ca.leaf()?.clone()), || for_name(ca, name))
    }
}

impl Cache {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(LruCache::new(CACHED_PAIRS))))
    }

    pub fn keep(&self, pairs: &[Arc<Identity>]) {
        for (leaf, pair) in pairs.iter().filter_map(|pair| Some((pair.leaf()?.clone(), pair.clone()))) {
            self.0.lock().put(CacheKey::Leaf(leaf), (pair, i64::MAX));
        }
    }

    fn get_or_sign(&self, key: CacheKey, sign: impl FnOnce() -> Option<Identity>) -> Option<Arc<Identity>> {
        let mut entries = self.0.lock();
        if let Some((pair, _)) = entries.get(&key).filter(|(_, renew_at)| *renew_at > now()) {
            return Some(pair.clone());
        }
        let pair = Arc::new(sign()?);
        entries.put(key, (pair.clone(), pair.validity.from.midpoint(pair.validity.until)));
        Some(pair)
    }
}

fn is_for(pair: &Identity, name: &ServerName<'_>) -> bool {
    pair.leaf().is_some_and(|leaf| pem::has_name(leaf, name))
}

fn shares_a_name(pair: &Identity, theirs: &X509Certificate<'_>) -> bool {
    let ours = pair.leaf().and_then(|leaf| parse(leaf));
    let [ours, theirs] = [ours.as_ref(), Some(theirs)].map(|it| it?.subject_alternative_name().ok()?);
    ours.zip(theirs).is_some_and(|(ours, theirs)| {
        ours.value.general_names.iter().any(|name| theirs.value.general_names.contains(name))
    })
}

/// A CA that is made again keeps its name, so the identifier of its key counts too.
fn shares_the_issuer(pair: &Identity, theirs: &X509Certificate<'_>) -> bool {
    let key = |it: &X509Certificate<'_>| {
        Some(it.get_extension_unique(&OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER).ok()??.value.to_vec())
    };
    let ours = pair.leaf().and_then(|leaf| parse(leaf));
    ours.is_some_and(|ours| ours.issuer() == theirs.issuer() && key(&ours) == key(theirs))
}

// `TLS_CA_DIR`: a leaf of our own, for a webhook that signs its own in memory.

const LIFETIME: i64 = 24 * 3600;
/// For an apiserver whose clock is behind.
const BACKDATING: i64 = 3600;

/// A leaf with the names of the one that the webhook presents. `None` unless `ca` signed that one.
fn reissue(ca: &Identity, presented: &[CertificateDer<'static>]) -> Option<Identity> {
    let theirs = parse(presented.first()?)?;
    theirs.verify_signature(Some(parse(ca.leaf()?)?.public_key())).ok()?;
    let mut params = CertificateParams::default();
    params.subject_alt_names =
        theirs.subject_alternative_name().ok()??.value.general_names.iter().filter_map(host).collect();
    sign(ca, params)
}

fn for_name(ca: &Identity, name: &ServerName<'_>) -> Option<Identity> {
    sign(ca, CertificateParams::new([name.to_str().into_owned()]).ok()?)
}

fn sign(ca: &Identity, mut params: CertificateParams) -> Option<Identity> {
    params.distinguished_name.push(DnType::CommonName, "failopen");
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let time = |offset| ASN1Time::from_timestamp(now() + offset).ok().map(|time| time.to_datetime());
    (params.not_before, params.not_after) = (time(-BACKDATING)?, time(LIFETIME)?);

    let issuer = Issuer::from_ca_cert_der(ca.leaf()?, KeyPair::try_from(&*ca.private).ok()?).ok()?;
    // The default is P-256, which every apiserver takes.
    let key = KeyPair::generate().ok()?;
    let ours = params.signed_by(&key, &issuer).ok()?.der().clone();
    // Go finds the issuer by the bytes of its name, and rcgen cannot write every name back as it was.
    let authority = parse(ca.leaf()?)?;
    parse(&ours).filter(|ours| ours.issuer().as_raw() == authority.subject().as_raw())?;
    let chain = [ours].into_iter().chain(ca.key.cert.iter().cloned()).collect();
    Identity::new(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into()).ok()
}

/// A URI is a workload's identity in a mesh, and no name that the apiserver asks for.
fn host(name: &GeneralName<'_>) -> Option<SanType> {
    match name {
        GeneralName::DNSName(name) => Some(SanType::DnsName((*name).try_into().ok()?)),
        GeneralName::IPAddress(bytes) => {
            let address =
                <[u8; 4]>::try_from(*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from));
            address.ok().map(SanType::IpAddress)
        }
        _ => None,
    }
}
