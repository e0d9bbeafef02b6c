//! Whether failopen is in front of a hook, and does there what its `failurePolicy` asks.

use super::backend::Reach;
use super::hook::AuditedHook;
use super::pods::PolicyCover;
use super::report::{Audit, Conclusion, Id, Statement};
use crate::policy::Policy;
use crate::tools::manifest::Kind;
use crate::tools::shell::program;

pub(super) fn check(audited: &AuditedHook<'_>, audit: &mut Audit) {
    let conclusions = [
        (Id::Blocking, blocking(audited)),
        (Id::Opened, opened(audited)),
        (Id::CoverEnded, cover_ended(audited)),
        (Id::Uncovered, uncovered(audited)),
        (Id::NotSwitched, not_switched(audited)),
        (Id::WatchOnly, watch_only(audited)),
    ];
    conclusions.into_iter().for_each(|(id, conclusion)| audited.report(audit, id, conclusion));
}

fn blocking(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let calls = audited.calls().filter(|it| it.blocked > 0 && audited.reach != Reach::Covered)?;
    Some(Conclusion::Found(
        Statement::new("The apiserver has refused requests because it could not apply the webhook's patch")
            .with_fact(audited.share_of_calls(calls.blocked))
            .with_cure(format!(
                "{0} check --url shows the webhook's author why, and {0} inject covers the hook",
                program()
            )),
    ))
}

fn opened(audited @ AuditedHook { hook, .. }: &AuditedHook<'_>) -> Option<Conclusion> {
    let policies = audited.policies().filter(|it| !hook.ignores() && it.contains(&Policy::Ignore))?;
    let which = if policies.iter().all(|&it| it == Policy::Ignore) { "its path" } else { "some requests on its path" };
    let problem =
        format!("It is Fail, and failopen's policy for {which} is Ignore, so what the webhook fails on is admitted");
    Some(Conclusion::Found(Statement::new(problem).with_cure(
        "If that is not meant, take Ignore out of failopen's policy and rules. With inject's --cluster, it opens a hook \
         only while that is Ignore",
    )))
}

fn watch_only(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    audited.policies().filter(|policies| policies.iter().all(|&it| it == Policy::Fail))?;
    let problem = Statement::new(
        "failopen is there under the policy Watch, which changes no answer: a bad patch or a hang still blocks the request",
    );
    let lead = "When you have read its faults";
    Some(Conclusion::Found(if audited.sidecar.as_ref()?.watches_by_default() {
        audited.inject_with(problem, lead, &["--policy", "Inherit"])
    } else {
        problem.with_cure(format!("{lead}, take out the rule that says so"))
    }))
}

fn cover_ended(audited @ AuditedHook { context, .. }: &AuditedHook<'_>) -> Option<Conclusion> {
    let Some((id, cover)) = audited.policy_cover else {
        let is_ending = audited.workloads.iter().any(|id| context.pods.get(id).is_some_and(|it| it.is_only_in_pods));
        let problem = "Its pods have failopen and its template does not, so the next ones may lack it";
        return is_ending.then(|| Conclusion::Note(Statement::new(problem)));
    };
    let about =
        |problem: &str| Statement::new(problem).with_fact(format!("the policy for {}", context.topology.object(id)));
    match cover {
        PolicyCover::Unseen => Some(Conclusion::Unknown(about("Only its pods show what its admission policy does"))),
        PolicyCover::Ended => {
            let problem = about(
                "Its admission policy no longer gives new pods the sidecar, as happens when an upgrade changes what the \
                 policy relies on",
            );
            Some(Conclusion::Found(audited.inject_with(problem, "To cover them", &[])))
        }
        PolicyCover::Covered | PolicyCover::NeedsRestart => None,
    }
}

fn uncovered(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { hook, .. } = audited;
    let is_explained = audited.policy_cover.is_some_and(|(_, cover)| cover != PolicyCover::Covered);
    let problem = Statement::new("It is Ignore, which covers only a failed call: a bad patch still blocks the request");
    match &audited.reach {
        _ if !hook.is_mutating() || !hook.ignores() || is_explained => None,
        Reach::Direct => Some(Conclusion::Found(audited.inject_with(problem, "To cover it", &[]))),
        Reach::Unknown(why) => Some(match unselected_workload(audited) {
            Some(name) => {
                let lead = "To cover pods that give themselves their Service's label, as a leader does";
                Conclusion::Found(audited.inject_with(problem.with_fact(why), lead, &["--workload", &name]))
            }
            None => Conclusion::Unknown(Statement::new("It is not known whether failopen covers it").with_fact(why)),
        }),
        Reach::Covered | Reach::NotSwitched | Reach::OldPods(_) | Reach::Missing(_) => None,
    }
}

/// For a Service that selects no template: what to give `--workload`, if whatever it comes to select has no failopen.
fn unselected_workload(audited: &AuditedHook<'_>) -> Option<String> {
    let (topology, &service_port) = (audited.context.topology, audited.service_ports.first()?);
    topology
        .service(service_port.service)
        .selector()
        .filter(|_| topology.selected_by(service_port.service).is_empty())?;
    let likely = topology.likely_workload(service_port);
    let candidates = likely.map_or_else(|| topology.beside(service_port.service, Kind::Workload), |only| vec![only]);
    let is_uncovered = |&id: &_| !topology.workload(id).pod().has_failopen() && topology.policy_for(id).is_none();
    match candidates[..] {
        _ if !candidates.iter().all(is_uncovered) => None,
        [] => None,
        [only] => Some(topology.object(only).name().to_owned()),
        _ => Some("NAME".to_owned()),
    }
}

fn not_switched(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { context, .. } = audited;
    let rollout =
        |verb, id| context.kubectl(&audited.namespace, &["rollout", verb, &context.topology.object(id).reference()]);
    Some(Conclusion::Found(match (audited.policy_cover, &audited.reach) {
        (Some((id, PolicyCover::NeedsRestart)), _) => {
            let stops_all = context.topology.workload(id).rolls_with_downtime();
            let cure = if stops_all { "Replace them, which means downtime for the webhook" } else { "Replace them" };
            Statement::new("An admission policy gives failopen to its new pods, and older ones still take calls")
                .with_command(cure, rollout("restart", id))
        }
        (_, &Reach::OldPods(id)) => Statement::new("Its template has failopen, and pods without it still take calls")
            .with_command("See why the rollout has not finished", rollout("status", id)),
        (_, Reach::NotSwitched) => {
            let problem = Statement::new("failopen is there, and the Service sends calls past it");
            audited.inject_with(problem, "Once its pods are ready", &["--switch-service"])
        }
        _ => return None,
    }))
}
