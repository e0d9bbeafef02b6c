//! Manifests in, findings out: which webhooks can take the cluster down, and which are covered. No network.

mod backend;
mod checks;
mod matching;
mod report;
mod sidecar;
mod timeouts;

use crate::inject;
use crate::manifest::Manifests;
use backend::Backend;
use checks::Subject;
use matching::Namespaces;
pub(crate) use report::{Audit, Finding, Row};

/// `now` is in seconds since the epoch.
pub(crate) fn audit(mut manifests: Manifests, now: i64) -> Result<Audit, String> {
    manifests.check_usable()?;
    inject::assume_recorded_labels(&mut manifests)?;
    let (namespaces, hooks, scalers) =
        (Namespaces::of(&manifests), manifests.hooks(), backend::autoscalers(&manifests));
    let subject = |(webhook, hook)| Subject {
        webhook,
        hook,
        backend: Backend::of(&manifests, &scalers, hook),
        namespaces: &namespaces,
    };
    let subjects: Vec<_> = manifests.webhooks().zip(&hooks).map(subject).collect();

    let mut audit = Audit::default();
    for subject in &subjects {
        audit.hooks.push(subject.row());
        checks::run(subject, now, &mut audit);
    }
    timeouts::check(&subjects, &mut audit);
    audit.findings.sort_by_key(|finding| finding.id);
    Ok(audit)
}
