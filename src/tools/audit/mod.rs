//! Manifests in, findings out: which webhooks can take the cluster down, and which are covered. No network.

mod admission_policy;
mod availability;
mod backend;
mod certificates;
mod context;
mod control_plane;
mod cover;
mod hook;
mod locks;
mod report;
mod sidecar;
mod timeouts;

use crate::tools::inject;
use crate::tools::manifest::{Manifests, Namespaces};
pub(crate) use admission_policy::policy_for;
use backend::Backend;
use context::Context;
pub(crate) use context::Live;
use hook::AuditedHook;
pub(crate) use report::{Audit, Finding, Row, Severity};
use report::{Conclusion, Id};

/// `now` is in seconds since the epoch. `live` is `None` for a file.
pub(crate) fn audit(mut manifests: Manifests, now: i64, live: Option<&Live>) -> Result<Audit, String> {
    manifests.check_usable()?;
    inject::assume_recorded_labels(&mut manifests).map_err(|refusal| refusal.reasons.join("; "))?;
    manifests.assume_labels_of_pods();
    let policy_covers = admission_policy::assume_pods(&mut manifests);
    let manifests = &manifests;
    let (hooks, converters) = (manifests.hooks(), manifests.hooks_of(manifests.conversion_webhooks()));
    let (namespaces, autoscalers) = (Namespaces::of(manifests), context::autoscalers(manifests));
    let context = &Context { manifests, hooks: &hooks, namespaces, autoscalers, policy_covers, live, now };
    let audited =
        |(webhook, hook)| AuditedHook { webhook, hook, backend: Backend::of(context, webhook, hook), context };
    let admitting: Vec<_> = manifests.webhooks().zip(&hooks).map(audited).collect();
    let converting: Vec<_> = manifests.conversion_webhooks().zip(&converters).map(audited).collect();

    let mut audit = Audit { hooks: admitting.iter().map(AuditedHook::row).collect(), ..Audit::default() };
    for message in live.into_iter().flat_map(|live| &live.unread) {
        audit.add(Id::Unread, "", Some(Conclusion::Unknown(message.clone())));
    }
    for audited in admitting.iter().chain(&converting) {
        audit.add(Id::NoBackend, &audited.hook.name, availability::no_backend(audited));
        certificates::check(audited, &mut audit);
    }
    for audited in &admitting {
        audit.add(Id::ControlPlane, &audited.hook.name, control_plane::check(audited));
        audit.add(Id::SingleReplica, &audited.hook.name, availability::single_replica(audited));
        cover::check(audited, &mut audit);
    }
    locks::check(&admitting, &mut audit);
    timeouts::check(&admitting, &mut audit);
    audit.findings.sort_by_key(|finding| finding.id);
    audit.unknowns.sort_by_key(|unknown| unknown.id);
    Ok(audit)
}
