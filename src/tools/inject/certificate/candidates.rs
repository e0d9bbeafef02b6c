//! Which Secret holds a webhook's certificate, or its CA, where no volume of its own will do.

use super::contents::Contents;
use super::names::{is_for_other_servers, is_named_as_ca, suggests_ca};
use super::naming;
use super::server::WebhookServer;
use super::trusted::Trust;
use crate::tools::inject::secrets::TlsSecret;
use crate::tools::manifest::{IssuedCertificate, Kind, Pod, suggests_tls, suggests_webhook, words};

pub(super) struct Candidate {
    pub secret: TlsSecret,
    pub is_ca: bool,
    likelihood: Likelihood,
    /// How many words of its name are also in the name of the Service or of the workload.
    affinity: usize,
}

/// From the least likely to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Likelihood {
    SomeCa,
    SomeLeaf,
    StatedCa,
    LeafNamedForAWebhook,
    StatedLeaf,
}

/// The one Secret that an argument or a variable names as the webhook's own certificate.
pub(super) fn named(webhook: &WebhookServer<'_>) -> Option<TlsSecret> {
    let namings = naming::of(webhook);
    let mut leaves: Vec<_> = namings.iter().filter(|it| it.is_sure && !it.is_ca).map(|it| it.secret).collect();
    leaves.dedup();
    let [only] = leaves[..] else { return None };
    // A choice of keys must be given as a flag, to be recorded: a later run may not see what else the Secret holds.
    mountable(&Contents::of(webhook, only), only).filter(|secret| secret.keys.is_none())
}

/// The Secrets that look most like the webhook's. There are several only if nothing tells them apart.
pub(super) fn likeliest(webhook: &WebhookServer<'_>) -> Vec<Candidate> {
    let trust = Trust::of(webhook);
    let mut names = mentioned(webhook, &trust);
    names.sort_unstable();
    names.dedup();
    let mut all: Vec<_> = names.into_iter().filter_map(|name| candidate(webhook, &trust, name)).collect();
    let best = all.iter().map(|it| (it.likelihood, it.affinity)).max();
    all.retain(|it| Some((it.likelihood, it.affinity)) == best);
    all
}

/// Whether the input says that this Secret is the webhook's: by a setting, a Certificate or the hook's `caBundle`.
pub(super) fn is_stated(webhook: &WebhookServer<'_>, trust: &Trust<'_>, name: &str) -> bool {
    let namings = naming::of(webhook);
    namings.iter().any(|it| it.secret == name && it.is_sure)
        || Contents::of(webhook, name).issued.is_some_and(|issued| is_for(webhook, issued))
        || trust.singles_out(name)
}

pub(super) fn is_ca(webhook: &WebhookServer<'_>, trust: &Trust<'_>, name: &str) -> bool {
    if trust.leaves.contains(&name) {
        return false;
    }
    trust.signers.contains(&name)
        || is_named_as_ca(name, webhook.manifests.object(webhook.workload).name())
        || webhook.container.settings().iter().any(|it| it.value == name && suggests_ca(it.spelling))
        || Contents::of(webhook, name).issued.is_some_and(|issued| issued.is_ca() && !is_for(webhook, issued))
}

pub(super) fn affinity(webhook: &WebhookServer<'_>, name: &str) -> usize {
    let own_names = webhook.service_names().chain([webhook.manifests.object(webhook.workload).name()]);
    let own_words: Vec<_> = own_names.flat_map(words).collect();
    words(name).iter().filter(|word| own_words.contains(word)).count()
}

/// The whole Secret; or only its pair, if it also holds a credential. `None` if it can have no certificate.
pub(super) fn mountable(contents: &Contents<'_>, name: &str) -> Option<TlsSecret> {
    let keys = if contents.credential().is_some() { Some(contents.pair()?) } else { None };
    (!contents.lacks_certificate()).then(|| TlsSecret { name: name.to_owned(), keys })
}

fn is_for(webhook: &WebhookServer<'_>, issued: IssuedCertificate<'_>) -> bool {
    webhook.service_names().any(|service| issued.hosts().any(|host| host == service))
}

/// Every Secret that the input makes or speaks of, in the webhook's namespace.
fn mentioned<'m>(webhook: &WebhookServer<'m>, trust: &Trust<'_>) -> Vec<&'m str> {
    let (all, workload) = (webhook.manifests, webhook.workload);
    let beside = |kind| all.beside(workload, kind).into_iter();
    let mut names: Vec<_> = beside(Kind::Secret).map(|id| all.object(id).name()).collect();
    names.extend(beside(Kind::Certificate).map(|id| IssuedCertificate(all.object(id).0).secret()));
    // A chart's Job often makes the certificate.
    for owner in beside(Kind::Job).chain([workload]) {
        let containers = all.workload(owner).pod().containers();
        names.extend(containers.flat_map(|it| naming::all_in(all.object(owner), it)).map(|it| it.secret));
    }
    names.extend(all.secrets_granted_by_name(workload));
    names.extend(required_secrets(webhook.pod()));
    names.retain(|name| !trust.ruled_out.contains(name));
    // What only another workload mounts is that one's.
    let others =
        beside(Kind::Workload).filter(|&other| other != workload && all.kind(workload) == Some(Kind::Workload));
    let elsewhere: Vec<_> = others.flat_map(|other| required_secrets(all.workload(other).pod())).collect();
    let is_own = |name: &str| required_secrets(webhook.pod()).any(|it| it == name) || is_stated(webhook, trust, name);
    names.retain(|name| !elsewhere.contains(name) || is_own(name));
    names
}

fn required_secrets(pod: Pod<'_>) -> impl Iterator<Item = &str> {
    pod.volumes().flat_map(|volume| volume.secrets()).filter(|it| !it.is_optional()).map(|it| it.name())
}

fn candidate(webhook: &WebhookServer<'_>, trust: &Trust<'_>, name: &str) -> Option<Candidate> {
    let (contents, is_ca) = (Contents::of(webhook, name), is_ca(webhook, trust, name));
    let (secret, affinity) = (mountable(&contents, name)?, affinity(webhook, name));
    let is_for_others = contents.issued.is_some_and(|it| it.hosts().next().is_some()) || is_for_other_servers(name);
    let namings = naming::of(webhook);
    let is_likely = suggests_tls(name) || contents.pair().is_some() || namings.iter().any(|it| it.secret == name);
    let likelihood = match (is_stated(webhook, trust, name), is_ca) {
        _ if contents.lacks_private_key() || (is_ca && secret.keys.is_some()) => return None,
        (true, false) => Likelihood::StatedLeaf,
        (true, true) => Likelihood::StatedCa,
        _ if is_for_others => return None,
        (_, false) if suggests_webhook(name) && (is_likely || !name.contains("secret")) => {
            Likelihood::LeafNamedForAWebhook
        }
        (_, false) if is_likely => Likelihood::SomeLeaf,
        (_, true) if affinity > 0 || suggests_webhook(name) => Likelihood::SomeCa,
        _ => return None,
    };
    Some(Candidate { secret, is_ca, likelihood, affinity })
}
