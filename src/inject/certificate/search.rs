//! The certificate that failopen takes with no flag.

use super::server::WebhookServer;
use super::source::{Certificate, Unusable};
use super::{candidates, own, secret};
use crate::inject::options::Options;
use crate::inject::secrets::Secrets;
use crate::manifest::Volume;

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
        Ok(own) if own.is_stated && own.doubt.is_none() && !own.is_optional() => Ok(own),
        _ => Ok(secret::mount(webhook, options, &Secrets { tls_secret: Some(named), ca_secret: None }, is_apart)),
    }
}
