//! The certificate that failopen takes with no flag.

use super::contents::Contents;
use super::server::WebhookServer;
use super::source::{Certificate, Unusable};
use super::trusted::Trust;
use super::{candidates, own, secret};
use crate::tools::inject::options::Options;
use crate::tools::inject::secrets::Secrets;
use crate::tools::manifest::Volume;

/// The webhook's own volume, or the Secret that an argument or a variable names.
///
/// The Secret goes before a volume that is only a guess, and before a copy at run time, whose mode and owner cannot
/// be known.
pub(super) fn unasked(webhook: &WebhookServer<'_>, options: &Options, is_apart: bool) -> Result<Certificate, Unusable> {
    let own = own::mount(webhook, options).and_then(|certificate| {
        let is_shareable = certificate.volumes.iter().all(|volume| Volume(volume).default_mode().is_some());
        let problem = "its certificate is in a volume that other pods cannot share";
        if is_apart && !is_shareable { Err(Unusable::new(problem, None)) } else { Ok(certificate) }
    });
    let Some(named) = candidates::named(webhook).filter(|_| !options.names_tls_files()) else { return own };
    let is_named = |volume| Volume(volume).secrets().any(|secret| secret.name() == named.name);
    match own {
        Ok(own) if own.volumes.iter().any(is_named) => Ok(Certificate { doubt: None, ..own }),
        Ok(own) if own.is_sure() => Ok(own),
        _ => Ok(secret::mount(webhook, options, &Secrets { tls_secret: Some(named), ca_secret: None }, is_apart)),
    }
}

/// The Secret that the hook's `caBundle` trusts, unless what was `found` has it too, or is surely the webhook's.
///
/// The choice is recorded as a flag's would be, since a later run may not see the cluster.
pub(super) fn or_trusted(
    found: Result<Certificate, Unusable>,
    webhook: &WebhookServer<'_>,
    options: &Options,
    is_apart: bool,
) -> Result<Certificate, Unusable> {
    let Trust { leaves, .. } = Trust::of(webhook);
    let is_trusted = |volume| Volume(volume).secrets().any(|secret| leaves.contains(&secret.name()));
    let stands = found.as_ref().is_ok_and(|it| it.is_sure() || it.volumes.iter().any(is_trusted));
    let trusted = leaves.iter().find_map(|name| candidates::mountable(&Contents::of(webhook, name), name));
    if stands || trusted.is_none() || options.names_tls_files() {
        return found;
    }
    let secrets = Secrets { tls_secret: trusted, ca_secret: None };
    let certificate = secret::mount(webhook, options, &secrets, is_apart);
    Ok(Certificate { secrets, ..certificate })
}
