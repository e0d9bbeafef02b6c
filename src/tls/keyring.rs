//! `TLS_DIR` and `TLS_CA_DIR`: which certificate to serve, going by what the webhook presents.

use std::sync::{Arc, Mutex, PoisonError};

use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::server::ParsedCertificate;
use x509_parser::extensions::GeneralName;

use super::hello::Name;
use super::pem::{Authority, Identity, Validity, now, parse};
use super::serving::Serving;
use super::sign;

/// One for each certificate that the webhook has presented of late. Its replicas may each have their own.
const KEPT_MATCHES: usize = 16;

pub(super) type Chain = Arc<[CertificateDer<'static>]>;

/// Why there is nothing to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lack {
    NoCertificate,
    /// The webhook presents one that we do not have.
    NewerCertificate,
}

/// What the webhook last showed in a handshake.
#[derive(Clone)]
pub(crate) enum Presented {
    Chain(Chain),
    /// One that `UPSTREAM_CA` does not vouch for, or not yet.
    Untrusted,
}

pub(super) struct Keyring {
    pairs: Vec<Identity>,
    /// Those pairs that are no CA and no client's.
    leaves: Vec<(Identity, Arc<Serving>)>,
    issuers: Vec<Identity>,
    clients: Option<Authority>,
    matches: Mutex<Vec<Match>>,
}

struct Match {
    presented: Chain,
    serving: Option<Arc<Serving>>,
    /// Seconds since the epoch.
    renew_at: i64,
}

impl Keyring {
    pub fn new(pairs: Vec<Identity>, issuers: Vec<Identity>, clients: Option<Authority>) -> Result<Self, String> {
        let leaf = |pair: &Identity| Ok((pair.clone(), Arc::new(Serving::new(pair, clients.clone())?)));
        let leaves = pairs.iter().filter(|pair| is_server_leaf(pair)).map(leaf).collect::<Result<_, String>>()?;
        Ok(Self { pairs, leaves, issuers, clients, matches: Mutex::default() })
    }

    pub fn has_only_a_ca(&self) -> bool {
        self.leaves.is_empty() && self.issuers.is_empty()
    }

    pub fn choose(&self, name: &Name, presented: Option<&Presented>) -> Result<Arc<Serving>, Lack> {
        let lack = if self.leaves.is_empty() { Lack::NoCertificate } else { Lack::NewerCertificate };
        let has_name = |leaf: &Identity| name.as_deref().is_some_and(|name| is_for(leaf, name));
        let chain = match presented {
            None => return self.newest(has_name).or_else(|| self.newest(|_| true)).ok_or(lack),
            Some(Presented::Untrusted) => return Err(lack),
            Some(Presented::Chain(chain)) => chain,
        };
        // Some webhooks never read their files again.
        let newer = || {
            let theirs = parse(chain.first()?)?;
            let names = theirs.subject_alternative_name().ok().flatten();
            // A caller that dials an address sends no name.
            let has_their_name = |leaf: &Identity| {
                let is_shared =
                    |name: &GeneralName<'_>| names.iter().any(|names| names.value.general_names.contains(name));
                let ours = leaf.leaf().and_then(|leaf| parse(leaf));
                ours.is_some_and(|ours| {
                    ours.subject_alternative_name()
                        .ok()
                        .flatten()
                        .is_some_and(|it| it.value.general_names.iter().any(is_shared))
                })
            };
            let fits = |leaf: &Identity| if name.is_some() { has_name(leaf) } else { has_their_name(leaf) };
            self.newest(|leaf| leaf.validity > Validity::of(&theirs) && fits(leaf))
        };
        self.matching(chain).or_else(newer).ok_or(lack)
    }

    fn newest(&self, fits: impl Fn(&Identity) -> bool) -> Option<Arc<Serving>> {
        let (now, fitting) = (now(), self.leaves.iter().filter(|(leaf, _)| fits(leaf)));
        let best = fitting.max_by_key(|(leaf, _)| (leaf.validity.until > now, leaf.validity));
        best.map(|(_, serving)| serving.clone())
    }

    /// The webhook's own pair, or else a twin of it.
    fn matching(&self, presented: &Chain) -> Option<Arc<Serving>> {
        let (mut matches, now) = (self.matches.lock().unwrap_or_else(PoisonError::into_inner), now());
        matches.retain(|known| known.renew_at > now);
        if let Some(known) = matches.iter().find(|known| known.presented == *presented) {
            return known.serving.clone();
        }
        let own =
            self.pairs.iter().find(|pair| pair.leaf() == presented.first()).map(|pair| pair.with_chain(presented));
        let twin = own.is_none().then(|| self.issuers.iter().find_map(|ca| sign::twin(ca, presented))).flatten();
        let renew_at = twin.as_ref().map_or(i64::MAX, |twin| twin.validity.from.midpoint(twin.validity.until));
        let serving =
            own.or(twin).and_then(|identity| Serving::new(&identity, self.clients.clone()).ok()).map(Arc::new);
        if matches.len() == KEPT_MATCHES {
            matches.remove(0);
        }
        matches.push(Match { presented: presented.clone(), serving: serving.clone(), renew_at });
        serving
    }
}

fn is_server_leaf(pair: &Identity) -> bool {
    pair.leaf().and_then(|leaf| parse(leaf)).is_some_and(|leaf| {
        let usage = leaf.extended_key_usage().ok().flatten();
        !leaf.is_ca() && usage.is_none_or(|usage| usage.value.server_auth || usage.value.any)
    })
}

fn is_for(pair: &Identity, name: &ServerName<'_>) -> bool {
    let leaf = pair.leaf().and_then(|leaf| ParsedCertificate::try_from(leaf).ok());
    leaf.is_some_and(|leaf| verify_server_name(&leaf, name).is_ok())
}
