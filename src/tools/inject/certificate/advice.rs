//! What to tell an operator whose webhook has no certificate that failopen can take unasked.

use super::candidates;
use super::contents::Contents;
use super::server::WebhookServer;
use super::source::Unusable;
use crate::tools::inject::refusal::{Change, Refusal};
use crate::tools::inject::report::abbreviate;
use crate::tools::manifest::{Setting, suggests_tls, words};

/// `scope` is what the value of a flag must start with to be for this webhook alone: `SERVICE=`, or nothing.
pub(super) fn refusal(
    webhook: &WebhookServer<'_>,
    Unusable { problem, secret }: Unusable,
    scope: &str,
    has_read_cluster: bool,
) -> Refusal {
    let suggest = |flag: &str, secret: String, advice: String| {
        Refusal::from(format!("{problem}. {advice}")).cured_by([Change::add_with(flag, format!("{scope}{secret}"))])
    };
    if let Some(secret) = secret.and_then(|name| candidates::mountable(&Contents::of(webhook, &name), &name)) {
        let advice = format!("If its certificate is in the Secret {}, failopen can mount that for itself", secret.name);
        return suggest("tls-secret", secret.to_string(), advice);
    }
    match &candidates::likeliest(webhook)[..] {
        [only] if only.is_ca => {
            let name = &only.secret.name;
            let advice = format!(
                "It seems to sign one from the CA in the Secret {name}. --ca-secret hands failopen that CA's key"
            );
            suggest("ca-secret", name.clone(), advice)
        }
        [only] => {
            let advice = format!("The Secret {} is the likeliest to hold it", only.secret.name);
            suggest("tls-secret", only.secret.to_string(), advice)
        }
        alike => {
            let names = abbreviate(alike.iter().map(|it| &it.secret.name));
            let among = if alike.is_empty() { String::new() } else { format!(" of {names}") };
            let flags = format!("give --tls-secret {scope}NAME, or for a CA --ca-secret {scope}NAME");
            let in_a_secret = if has_read_cluster {
                format!(
                    "No Secret that was read has a certificate that its hook's caBundle trusts. If one{among} will, {flags}"
                )
            } else {
                format!(
                    "If its key is in a Secret, only the cluster knows which{among}: {flags}. Or have --live read the cluster"
                )
            };
            let in_memory = "A key that is only in memory is out of failopen's reach: have the chart mount a \
                             certificate from a Secret";
            let reason = match makes_its_own(webhook).filter(|_| alike.is_empty()) {
                Some(setting) => {
                    format!("{problem}, and {setting} suggests that it makes its own. {in_memory}. {in_a_secret}")
                }
                None if alike.is_empty() => format!("{problem}. {in_a_secret}. {in_memory}"),
                None => format!("{problem}. {in_a_secret}"),
            };
            reason.into()
        }
    }
}

/// A setting which suggests that the webhook makes its certificate when it starts.
fn makes_its_own<'m>(webhook: &WebhookServer<'m>) -> Option<&'m str> {
    let says_so = |word: &String| ["auto", "generate", "selfsigned", "signed"].contains(&word.as_str());
    let mut settings = webhook.container.settings().into_iter().filter(Setting::is_on);
    settings.find(|it| suggests_tls(&it.name) && words(it.spelling).iter().any(says_so)).map(|it| it.spelling)
}
