//! Hooks whose calls fail because they reach no webhook, and hooks that have too little to answer them.

use serde_json::json;

use super::backend::Reach;
use super::hook::AuditedHook;
use super::report::{Audit, Conclusion, Id, Statement};
use crate::tools::manifest::value::at;
use crate::tools::manifest::{self, Hook, Kind, NetworkPolicy, PodPort, PortRef, Target};
use crate::tools::shell::{abbreviate, program};

pub(super) fn check(audited: &AuditedHook<'_>, audit: &mut Audit) {
    let causes = [
        (Id::NoBackend, no_backend(audited)),
        (Id::Unreachable, audited.targets.iter().find_map(|target| unreachable(audited, target))),
        (Id::StrayBackend, stray_backend(audited)),
    ];
    let is_explained = causes.iter().any(|(_, it)| matches!(it, Some(Conclusion::Found(_))));
    causes.into_iter().for_each(|(id, conclusion)| audited.report(audit, id, conclusion));
    audited.report(audit, Id::FailedCalls, failed_calls(audited).filter(|_| !is_explained));
}

/// What becomes of a request whose call fails.
pub(super) fn effect(hook: Hook<'_>) -> &'static str {
    match hook.ignores() {
        _ if hook.is_conversion() => "objects cannot be converted, which can also stall the deletion of namespaces",
        true => "requests are admitted unseen",
        _ => "requests are refused",
    }
}

fn no_backend(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { hook, .. } = audited;
    // A standalone failopen still answers, and lets requests in if its policy says so.
    let effect = if audited.standalone.is_empty() { effect(*hook) } else { "failopen's policy decides each request" };
    let problem = |fact: &str| Statement::new(format!("No webhook answers it, so {effect}")).with_fact(fact);
    Some(Conclusion::Found(match (&audited.reach, audited.workloads.first()) {
        (Reach::Missing(what), _) => restore_or_remove(audited, problem(what)),
        (_, Some(&id)) if audited.replicas() == Some(0) => scale(audited, id, problem("it is scaled to zero")),
        _ if audited.is_ready == Some(false) => {
            problem("its Service has no ready endpoint").with_cure("See why its pods are not ready")
        }
        (Reach::Unknown(why), _) if !hook.ignores() && hook.service().is_some() && audited.is_ready.is_none() => {
            return Some(Conclusion::Unknown(Statement::new("It is not known what answers it").with_fact(why)));
        }
        _ => return None,
    }))
}

fn restore_or_remove(AuditedHook { hook, context, .. }: &AuditedHook<'_>, problem: Statement) -> Statement {
    let (configuration, lead) = (hook.configuration, "Restore what is absent. If the webhook has been uninstalled");
    if hook.is_conversion() {
        // Deleting the definition would delete its objects.
        problem.with_cure(format!("{lead}, serve only the version in which the objects are stored"))
    } else if Hook::all_in(configuration).all(|other| other.service() == hook.service()) {
        let kind = configuration.kind_name().to_lowercase();
        problem.with_command(lead, context.kubectl("", &["delete", &kind, configuration.name()]))
    } else {
        problem.with_cure(format!("{lead}, take the hook out of its configuration, which has others"))
    }
}

/// A NetworkPolicy sees the pod's port, and never the Service's.
fn unreachable(audited: &AuditedHook<'_>, target: &Target) -> Option<Conclusion> {
    let (topology, live) = (audited.context.topology, audited.context.live);
    let policies = topology.selecting(target.workload, Kind::NetworkPolicy).map(|id| topology.object(id));
    let policies: Vec<_> = policies.filter(|it| NetworkPolicy(it.0).limits_ingress()).collect();
    let declared = topology.container(target).and_then(|it| it.tcp_port(PortRef::Number(target.port)));
    let port = PodPort { number: target.port, name: declared.map(|it| it.name()) };
    let is_admitted = policies.iter().flat_map(|it| NetworkPolicy(it.0).ingress()).any(|rule| rule.admits(port));
    // Policies do not apply to a pod on the host's network.
    if policies.is_empty() || is_admitted || topology.workload(target.workload).pod().is_on_host_network() {
        return None;
    }
    let fact = format!("port {} is closed by {}", target.port, abbreviate(policies.iter().map(ToString::to_string)));
    let foreign = topology.beside(target.workload, Kind::ForeignPolicy).into_iter().map(|id| topology.object(id));
    let doubt = if audited.calls().is_some_and(|calls| calls.total > 0 && calls.failed == 0) {
        Some("no call has failed, so the cluster may not enforce them")
    } else {
        let has_foreign = foreign.into_iter().any(|it| it.kind_name().ends_with("NetworkPolicy"));
        (has_foreign || live.is_some_and(|it| !it.has_foreign_policies)).then_some("a network plugin's own policy may")
    };
    let problem = "No NetworkPolicy over its pods admits the port that is called";
    Some(match doubt {
        Some(doubt) => Conclusion::Unknown(Statement::new(format!("{problem}, but {doubt}")).with_fact(fact)),
        None => Conclusion::Found(
            Statement::new(format!("{problem}, so {}", effect(audited.hook)))
                .with_fact(fact)
                .with_cure("Admit the pod's port, which is the Service's targetPort"),
        ),
    })
}

fn stray_backend(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let topology = audited.context.topology;
    let has_other_ports = |&&id: &&manifest::Id| {
        let workload = topology.workload(id);
        workload.replicas() != Some(0) && workload.pod().containers().any(|it| it.ports().next().is_some())
    };
    let strays = audited.service_ports.iter().flat_map(|&it| topology.strays(it)).filter(has_other_ports);
    let names = Some(abbreviate(strays.map(|&id| topology.object(id).to_string()))).filter(|it| !it.is_empty())?;
    let problem = "Its Service also sends calls to a workload that does not have the port. Those fail, so some";
    Some(Conclusion::Found(
        Statement::new(format!("{problem} {}", effect(audited.hook)))
            .with_fact(format!("it also selects {names}"))
            .with_cure("Have the Service select a label that only the webhook's pods have, or name its targetPort"),
    ))
}

/// The counts do not say when the calls failed, so this is only a note.
fn failed_calls(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let calls = audited.calls().filter(|calls| calls.failed > 0)?;
    let statement = Statement::new("The apiserver has counted failed calls since it started")
        .with_fact(audited.share_of_calls(calls.failed));
    Some(Conclusion::Note(statement.with_cure(if audited.hook.ignores() {
        format!("Those requests went on without the webhook, and {} missed finds the pods among them", program())
    } else {
        "Those requests were refused. If the count still rises, the hook can be opened until the webhook is mended"
            .to_owned()
    })))
}

pub(super) fn single_replica(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { hook, context, .. } = audited;
    let only = audited.workloads.iter().find(|&&id| context.topology.workload(id).replicas() == Some(1));
    let &only = only.filter(|_| !hook.ignores() && audited.replicas() == Some(1))?;
    if hook.matches_only_custom_resources() {
        return Some(Conclusion::Note(Statement::new("It has one replica, and guards only custom resources")));
    }
    let problem = Statement::new("It is Fail with one replica, so each restart or lost node refuses requests");
    Some(Conclusion::Found(scale(audited, only, problem)))
}

/// Adds how to get two replicas, in a way that nothing undoes.
fn scale(audited @ AuditedHook { context, .. }: &AuditedHook<'_>, id: manifest::Id, problem: Statement) -> Statement {
    let workload = context.topology.object(id);
    // An autoscaler leaves a workload at zero alone.
    let autoscaler =
        context.autoscaler_of(id, &audited.namespace).filter(|_| context.topology.workload(id).replicas() != Some(0));
    match (autoscaler.unwrap_or(workload).controller(), autoscaler) {
        (Some(controller), _) => {
            problem.with_cure(format!("Have {controller}, which owns {}, keep two", autoscaler.unwrap_or(workload)))
        }
        (None, Some(autoscaler)) => {
            let most = at(autoscaler.0, "/spec/maxReplicas").as_u64().unwrap_or(0).max(2);
            let patch = json!({"spec": {"minReplicas": 2, "maxReplicas": most}}).to_string();
            let command = context.kubectl(&audited.namespace, &["patch", &autoscaler.reference(), "-p", &patch]);
            problem.with_command("Set its autoscaler's minReplicas to 2", command)
        }
        (None, None) => {
            let command = context.kubectl("", &["scale", "-n", &audited.namespace, &workload.reference()]);
            problem.with_command("Set replicas to 2", format!("{command} --replicas=2"))
        }
    }
}
