//! Manifests in, findings out: which webhooks can take the cluster down, and which are covered. No network.

mod availability;
mod backend;
mod certificates;
mod context;
mod control_plane;
mod cover;
mod hook;
mod locks;
mod pods;
mod report;
mod sidecar;
mod timeouts;

use std::collections::HashMap;
use std::rc::Rc;

use crate::tools::inject;
use crate::tools::manifest::{Hook, Kind, Manifests, Topology};
use backend::Backend;
use context::Context;
pub(crate) use context::Live;
use hook::AuditedHook;
pub(crate) use report::{Audit, Finding, Row, Severity, Statement};
use report::{Conclusion, Id, Subject};

/// `now` is in seconds since the epoch. `live` is `None` for a file.
pub(crate) fn audit(mut manifests: Manifests, now: i64, live: Option<&Live>) -> Result<Audit, String> {
    manifests.check_usable()?;
    manifests.check_names()?;
    inject::assume_recorded_labels(&mut manifests)?;
    manifests.assume_labels_of_pods();
    let pods = pods::assume(&mut manifests);
    let topology = &Topology::of(&manifests);
    let autoscalers = topology.within("", Kind::Autoscaler).into_iter().map(|id| topology.object(id));
    let autoscalers = autoscalers.map(|it| (it.scale_target(), it)).collect();
    let mut names = HashMap::new();
    topology.hooks.iter().for_each(|hook| *names.entry((hook.name(), hook.kind())).or_default() += 1);
    let context = &Context { topology, autoscalers, names, pods, live, now };
    let admitting = follow(context, topology.hooks.iter().copied());
    let converting = follow(context, topology.conversion_hooks());

    let mut audit = Audit { hooks: admitting.iter().map(AuditedHook::row).collect(), ..Audit::default() };
    for message in live.into_iter().flat_map(|live| &live.unread) {
        let unread = Statement::new("Something could not be read").with_fact(message.clone());
        audit.add(Id::Unread, Subject::default(), Conclusion::Unknown(unread));
    }
    for audited in admitting.iter().chain(&converting) {
        availability::check(audited, &mut audit);
        certificates::check(audited, &mut audit);
    }
    for audited in &admitting {
        audited.report(&mut audit, Id::ControlPlane, control_plane::check(audited));
        audited.report(&mut audit, Id::SingleReplica, availability::single_replica(audited));
        cover::check(audited, &mut audit);
    }
    locks::check(&admitting, &mut audit);
    timeouts::check(context, &admitting, &mut audit);
    for list in [&mut audit.findings, &mut audit.notes, &mut audit.unknowns] {
        list.sort_by_key(|finding| (finding.severity, finding.id));
    }
    Ok(audit)
}

/// Hooks that call the same port of a Service share what is found behind it.
fn follow<'m>(context: &'m Context<'m>, hooks: impl Iterator<Item = Hook<'m>>) -> Vec<AuditedHook<'m>> {
    let mut backends = HashMap::new();
    let audited = |hook: Hook<'m>| {
        let called = (hook.service().map(|it| it.to_string()), hook.called_service().is_some());
        let backend = backends.entry(called).or_insert_with(|| Rc::new(Backend::new(context, hook)));
        AuditedHook::new(context, hook, backend.clone())
    };
    hooks.map(audited).collect()
}
