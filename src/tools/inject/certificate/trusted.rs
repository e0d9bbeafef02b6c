//! What the hooks' `caBundle` says of the Secrets in a webhook's namespace.
//!
//! Only objects from a cluster count. In a rendered chart, both are often placeholders that are replaced at run time.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::naming;
use super::server::WebhookServer;
use crate::sidecar::config::ServiceName;
use crate::sidecar::tls::CaBundle;
use crate::tools::manifest::{Kind, Object, Secret, Webhook};

#[derive(Default)]
pub(super) struct Trust<'m> {
    /// The Secrets with a key and a certificate that the apiserver would accept, the likeliest first.
    pub leaves: Vec<&'m str>,
    /// Those with a CA of the bundle, and a key.
    pub signers: Vec<&'m str>,
    /// Those that have certificates, and are neither.
    pub ruled_out: BTreeSet<&'m str>,
}

impl<'m> Trust<'m> {
    pub fn of(webhook: &WebhookServer<'m>) -> Self {
        let (all, bundles) = (webhook.manifests, bundles(webhook));
        let (mut this, mut leaves) = (Self::default(), Vec::new());
        let secrets = if bundles.is_empty() { Vec::new() } else { all.beside(webhook.workload, Kind::Secret) };
        for object in secrets.into_iter().map(|id| all.object(id)).filter(|object| object.is_live()) {
            let (chains, has_key) = (Secret(object.0).certificates(), Secret(object.0).has_private_key());
            match bundles.iter().filter_map(|it| it.accepted_since(&chains)).max() {
                Some(since) if has_key => leaves.push((Reverse((is_used_by(webhook, object), since)), object.name())),
                _ if has_key && bundles.iter().any(|it| it.has_signer_in(&chains)) => this.signers.push(object.name()),
                _ if chains.is_empty() => {}
                _ => drop(this.ruled_out.insert(object.name())),
            }
        }
        leaves.sort_unstable();
        Self { leaves: leaves.into_iter().map(|(_, name)| name).collect(), ..this }
    }

    /// Whether this is the only Secret that could serve the webhook.
    pub fn singles_out(&self, name: &str) -> bool {
        self.leaves == [name] || (self.leaves.is_empty() && self.signers == [name])
    }
}

fn bundles(webhook: &WebhookServer<'_>) -> Vec<CaBundle> {
    let all = webhook.manifests;
    let is_ours = |called: ServiceName| {
        let services = all.services_named(&called);
        webhook.service_ports.iter().any(|it| services.contains(&it.service) && called.port == Some(it.port))
    };
    Webhook::ca_bundles(
        all.webhooks().filter(|hook| hook.configuration.is_live() && hook.service().is_some_and(is_ours)),
    )
}

fn is_used_by(webhook: &WebhookServer<'_>, secret: Object<'_>) -> bool {
    webhook.pod().volumes().flat_map(|volume| volume.secrets()).any(|it| it.name() == secret.name())
        || naming::of(webhook).iter().any(|it| it.secret == secret.name())
}
