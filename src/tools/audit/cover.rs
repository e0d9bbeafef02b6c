//! Whether failopen is in front of a hook, and does there what its `failurePolicy` asks.

use super::hook::{AuditedHook, Reach};
use super::report::{Audit, Conclusion, Id};
use super::sidecar::PolicyCover;
use crate::policy::Policy;

pub(super) fn check(audited: &AuditedHook<'_>, audit: &mut Audit) {
    let conclusions = [
        (Id::Opened, opened(audited)),
        (Id::CoverEnded, cover_ended(audited)),
        (Id::Uncovered, uncovered(audited)),
        (Id::NotSwitched, not_switched(audited)),
        (Id::WatchOnly, watch_only(audited)),
    ];
    conclusions.into_iter().for_each(|(id, conclusion)| audit.add(id, audited.hook.name(), conclusion));
}

fn opened(audited @ AuditedHook { hook, .. }: &AuditedHook<'_>) -> Option<Conclusion> {
    let policies = audited.sidecar.as_ref()?.policies();
    let which = if policies.iter().all(|&it| it == Policy::Ignore) { "its path" } else { "some requests on its path" };
    (!hook.ignores() && policies.contains(&Policy::Ignore)).then(|| {
        Conclusion::Found(format!(
            "It is Fail, and failopen's policy for {which} is Ignore, so what the webhook fails on is admitted. If that \
             is not meant, take Ignore out of failopen's policy and rules. With inject's --cluster, it opens a hook only \
             while that is Ignore."
        ))
    })
}

fn watch_only(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let sidecar = audited.sidecar.as_ref().filter(|it| it.policies().iter().all(|&it| it == Policy::Fail))?;
    let cure = if sidecar.watches_by_default() {
        audited.inject_with(&["--policy", "Inherit"])
    } else {
        "take out the rule that says so.".to_owned()
    };
    Some(Conclusion::Found(format!(
        "failopen is there under the policy Watch, which changes no answer: a bad patch or a hang still blocks the \
         request. When you have read its faults, {cure}"
    )))
}

fn cover_ended(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let (id, cover) = audited.policy_cover?;
    let who = audited.context.topology.object(id);
    match cover {
        PolicyCover::Unseen => {
            Some(Conclusion::Unknown(format!("{who} has an admission policy, and only its pods show what that does")))
        }
        PolicyCover::Ended => Some(Conclusion::Found(format!(
            "The admission policy for {who} no longer gives its new pods the sidecar, as happens when an upgrade changes \
             what the policy relies on. To cover them, {}",
            audited.inject_with(&[])
        ))),
        PolicyCover::Covered | PolicyCover::NeedsRestart => None,
    }
}

fn uncovered(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { hook, .. } = audited;
    let is_explained = audited.policy_cover.is_some_and(|(_, cover)| cover != PolicyCover::Covered);
    match &audited.reach {
        _ if !hook.is_mutating() || !hook.ignores() || is_explained => None,
        Reach::Unknown(why) | Reach::Missing(why) => Some(Conclusion::Unknown(why.clone())),
        Reach::Covered | Reach::NotSwitched => None,
        Reach::Direct => Some(Conclusion::Found(format!(
            "It is Ignore, which covers only a failed call: a bad patch still blocks the request. To cover it, {}",
            audited.inject_with(&[])
        ))),
    }
}

fn not_switched(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { context, .. } = audited;
    if let Some((id, PolicyCover::NeedsRestart)) = audited.policy_cover {
        let who = context.topology.object(id);
        let restart = context.kubectl(&audited.namespace, &["rollout", "restart", &who.reference()]);
        return Some(Conclusion::Found(format!(
            "An admission policy gives failopen to the new pods of {who}, and older ones still take calls: {restart}"
        )));
    }
    (audited.reach == Reach::NotSwitched).then(|| {
        let cure = audited.inject_with(&["--switch-service"]);
        Conclusion::Found(format!(
            "failopen is there, and the Service sends calls past it. Once its pods are ready, {cure}"
        ))
    })
}
