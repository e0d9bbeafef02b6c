//! Manifests in, findings out: which webhooks can take the cluster down, and which are covered. No network.

mod availability;
mod certificates;
mod control_plane;
mod cover;
mod hook;
mod locks;
mod report;
mod sidecar;
mod timeouts;

use crate::tools::inject;
use crate::tools::manifest::{Kind, Manifests, Topology};
pub(crate) use hook::Live;
use hook::{AuditedHook, Context};
pub(crate) use report::{Audit, Finding, Row, Severity};
use report::{Conclusion, Id};

/// `now` is in seconds since the epoch. `live` is `None` for a file.
pub(crate) fn audit(mut manifests: Manifests, now: i64, live: Option<&Live>) -> Result<Audit, String> {
    manifests.check_usable()?;
    manifests.check_names()?;
    inject::assume_recorded_labels(&mut manifests)?;
    manifests.assume_labels_of_pods();
    let policy_covers = sidecar::assume_pods(&mut manifests);
    let topology = &Topology::of(&manifests);
    let autoscalers = topology.within("", Kind::Autoscaler).into_iter().map(|id| topology.object(id));
    let autoscalers = autoscalers.map(|it| (it.scale_target(), it)).collect();
    let context = &Context { topology, autoscalers, policy_covers, live, now };
    let admitting: Vec<_> = topology.hooks.iter().map(|&hook| AuditedHook::new(context, hook)).collect();
    let converting: Vec<_> = topology.conversion_hooks().map(|hook| AuditedHook::new(context, hook)).collect();

    let mut audit = Audit { hooks: admitting.iter().map(AuditedHook::row).collect(), ..Audit::default() };
    for message in live.into_iter().flat_map(|live| &live.unread) {
        audit.add(Id::Unread, "", Some(Conclusion::Unknown(message.clone())));
    }
    for audited in admitting.iter().chain(&converting) {
        audit.add(Id::NoBackend, audited.hook.name(), availability::no_backend(audited));
        certificates::check(audited, &mut audit);
    }
    for audited in &admitting {
        audit.add(Id::ControlPlane, audited.hook.name(), control_plane::check(audited));
        audit.add(Id::SingleReplica, audited.hook.name(), availability::single_replica(audited));
        cover::check(audited, &mut audit);
    }
    locks::check(&admitting, &mut audit);
    timeouts::check(&admitting, &mut audit);
    audit.findings.sort_by_key(|finding| finding.id);
    audit.unknowns.sort_by_key(|unknown| unknown.id);
    Ok(audit)
}
