//! The Secrets that a container's arguments and variables name for its serving certificate.

use super::names::{is_for_other_servers, is_named_as_ca, suggests_ca};
use super::server::WebhookServer;
use crate::tools::manifest::{Container, Object, Setting, suggests_tls, suggests_webhook, words};
use crate::verdict::names::is_dns_subdomain;

/// A setting with any other word in its name, such as `--database-tls-secret`, may be about another connection.
#[rustfmt::skip]
const NEUTRAL_WORDS: [&str; 16] = [
    "certificates", "certificate", "certs", "cert", "tls", "ssl", "https", "secret", "name", "webhooks", "webhook",
    "admission", "server", "serving", "controller", "ca",
];

pub(super) struct Naming<'v> {
    pub secret: &'v str,
    pub is_ca: bool,
    /// The setting, or its value, says that this is about TLS or about the webhook. `--secret-name` alone does not.
    pub is_sure: bool,
}

pub(super) fn of<'m>(webhook: &WebhookServer<'m>) -> Vec<Naming<'m>> {
    all_in(webhook.manifests.object(webhook.workload), webhook.container)
}

/// `owner` is the workload or the Job that has the container.
pub(super) fn all_in<'v>(owner: Object<'_>, container: Container<'v>) -> Vec<Naming<'v>> {
    let settings = container.settings();
    let is_here = |namespace: &str| {
        namespace.is_empty() || namespace.contains("$(") || ["", namespace].contains(&owner.namespace())
    };
    let naming = |setting: &Setting<'v>| {
        let name = words(setting.spelling).concat();
        let stem = name.strip_suffix("name").unwrap_or(&name);
        let value = container.resolve(setting.value);
        let (namespace, secret) = value.split_once('/').unwrap_or(("", value));
        let namespaces = settings.iter().filter(|it| words(it.spelling).concat() == format!("{stem}namespace"));
        let is_mountable = is_dns_subdomain(secret)
            && !value.starts_with('/')
            && !matches!(secret, "true" | "false")
            && namespaces.map(|it| container.resolve(it.value)).chain([namespace]).all(is_here);
        let is_ca = suggests_ca(setting.spelling) || is_named_as_ca(secret, owner.name());
        // A value that speaks neither of TLS nor of a name may be the secret itself, as with WEBHOOK_SECRET.
        let says_tls = is_ca || suggests_tls(&name) || suggests_tls(secret);
        let is_sure = says_tls || suggests_webhook(&name) || suggests_webhook(secret);
        let is_naming = stem.ends_with("secret") && (says_tls || stem != name) && is_mountable;
        (is_naming && is_about_serving(owner, container, setting)).then_some(Naming { secret, is_ca, is_sure })
    };
    settings.iter().filter_map(naming).collect()
}

fn is_about_serving(owner: Object<'_>, container: Container<'_>, Setting { spelling, name, .. }: &Setting<'_>) -> bool {
    let is_neutral =
        |word: &String| NEUTRAL_WORDS.iter().fold(word.clone(), |rest, it| rest.replace(it, "")).is_empty();
    // A program's variables often start with its own name.
    let own_words = words(&format!("{} {} {}", owner.name(), container.name(), container.image()));
    let words = words(spelling);
    let has_prefix = !spelling.starts_with('-') && words.first().is_some_and(|first| own_words.contains(first));
    let says_both =
        (suggests_webhook(name) || name.contains("serving")) && (suggests_tls(name) || suggests_ca(spelling));
    !is_for_other_servers(name) && (says_both || words.iter().skip(has_prefix.into()).all(is_neutral))
}
