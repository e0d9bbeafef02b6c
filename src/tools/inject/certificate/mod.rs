//! Finds the certificate and key that a webhook serves with, and a user that can read them.

mod advice;
mod assign;
mod candidates;
mod contents;
mod guess;
mod mounted;
mod names;
mod naming;
mod own;
mod search;
mod secret;
mod server;
mod source;
mod trusted;

use super::options::Options;
use super::plan::Plan;
use super::refusal::Result;
use super::secrets::Secrets;
pub(super) use assign::assign_unscoped;
use mounted::Mounted;
pub(super) use server::WebhookServer;
pub(super) use source::Certificate;

/// The certificate for one webhook. Secrets that this run gives for it replace both of the `earlier` ones.
pub(super) fn find(
    plan: &Plan<'_>,
    webhook: &WebhookServer<'_>,
    options: &Options,
    earlier: &Secrets,
    is_apart: bool,
) -> Result<Certificate> {
    let given = assign::given_for(plan, webhook);
    let secrets = if given.is_empty() { earlier.clone() } else { assign::merge(&given)? };
    let service = webhook.service_ports.first().filter(|_| plan.has_several);
    let scope = service.map(|&it| format!("{}=", plan.manifests.name_of(it))).unwrap_or_default();
    if secrets.is_empty() {
        let found = search::unasked(webhook, options, is_apart);
        let found = search::or_trusted(found, webhook, options, is_apart);
        return found.map_err(|lack| advice::refusal(webhook, lack, &scope, plan.request.is_live));
    }
    secret::refuse_the_wrong_one(webhook, &secrets, &given, &scope)?;
    let certificate = secret::mount(webhook, options, &secrets, is_apart);
    Ok(Certificate { secrets, is_kept: given.is_empty(), ..certificate })
}

/// What must hold for the certificate that failopen was given to be the webhook's, if the manifest does not show it.
pub(super) fn doubt(webhook: &WebhookServer<'_>, options: &Options, secrets: &Secrets) -> Option<String> {
    if secrets.is_empty() {
        return search::unasked(webhook, options, false).ok()?.doubt;
    }
    secret::doubt(webhook, secrets)
}

/// Whether the webhook's container has more than one certificate that it might serve.
pub(super) fn has_several(webhook: &WebhookServer<'_>) -> bool {
    let namings = naming::of(webhook);
    guess::count_likely(webhook.container, &Mounted::all_of(webhook)) > 1
        || namings.iter().filter(|it| it.is_sure && !it.is_ca).count() > 1
}
