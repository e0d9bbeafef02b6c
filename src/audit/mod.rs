//! Manifests in, findings out: which webhooks can take the cluster down, and which are covered. No network.

mod backend;
mod checks;
mod report;
mod sidecar;
mod timeouts;

use crate::inject;
use crate::manifest::{Manifests, Namespaces};
use backend::Backend;
use checks::AuditedHook;
pub(crate) use report::{Audit, Finding, Row};

/// `now` is in seconds since the epoch.
pub(crate) fn audit(mut manifests: Manifests, now: i64) -> Result<Audit, String> {
    manifests.check_usable()?;
    inject::assume_recorded_labels(&mut manifests).map_err(|refusal| refusal.reasons.join("; "))?;
    let (namespaces, hooks, scalers) =
        (Namespaces::of(&manifests), manifests.hooks(), backend::autoscalers(&manifests));
    let audited = |(webhook, hook)| AuditedHook {
        webhook,
        hook,
        backend: Backend::of(&manifests, &scalers, hook),
        namespaces: &namespaces,
    };
    let audited_hooks: Vec<_> = manifests.webhooks().zip(&hooks).map(audited).collect();

    let mut audit = Audit::default();
    for audited in &audited_hooks {
        audit.hooks.push(audited.row());
        checks::run(audited, now, &mut audit);
    }
    timeouts::check(&audited_hooks, &mut audit);
    audit.findings.sort_by_key(|finding| finding.id);
    Ok(audit)
}
