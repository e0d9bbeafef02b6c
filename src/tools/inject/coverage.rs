//! Whether each webhook's calls will reach failopen, going by the output itself, and what is left to do.

use super::installed::Installed;
use super::plan::Plan;
use super::refusal::{Change, Refusal};
use super::report::{Cover, Coverage, CoveredHook, State, abbreviate};
use super::route::{NO_WORKLOAD, Route};
use super::{signs, suggest};
use crate::sidecar::config::ServiceName;
use crate::tools::manifest::{Hook, Id, Kind, ServicePortId};
use crate::tools::shell;

pub(super) struct Assessment {
    pub services: Vec<Coverage>,
    /// What `--strict` refuses: a mutating webhook is skipped, or there is nothing to cover.
    pub gap: Option<Refusal>,
    pub pending: Option<SecondStep>,
}

/// What follows once the output has been applied.
pub(crate) struct SecondStep {
    /// Commands, each as its words, that must succeed first.
    pub checks: Vec<Vec<String>>,
    pub changes: Vec<Change>,
}

pub(super) fn assess(plan: &mut Plan<'_>, routes: &[Route]) -> Assessment {
    let services = group(plan, routes);
    let is_idle = plan.records.is_empty();
    let is_needed = |it: &&Coverage| is_idle || it.hooks.iter().any(|hook| hook.kind == "mutating");
    let skipped = services.iter().filter(|it| it.state.outcome == Cover::Skipped).filter(is_needed);
    let mut reasons: Vec<_> = skipped.map(Coverage::to_string).collect();
    if is_idle {
        let why = why_idle(plan);
        plan.notes.warn("", &why);
        reasons.push(why);
    }
    let gap = (!reasons.is_empty()).then(|| Refusal { reasons, cure: suggest::for_gaps(plan), services: Vec::new() });
    let pending = services.iter().any(|it| it.state.outcome == Cover::Pending).then(|| second_step(plan, routes));
    Assessment { services, gap, pending }
}

fn group(plan: &Plan<'_>, routes: &[Route]) -> Vec<Coverage> {
    let mut groups: Vec<Coverage> = Vec::new();
    let mut add = |service: Option<String>, state: State, hook: Option<CoveredHook>| {
        match groups.iter_mut().find(|group| group.service == service && group.state == state) {
            Some(group) => group.hooks.extend(hook),
            None => groups.push(Coverage { service, hooks: hook.into_iter().collect(), state }),
        };
    };
    // Many hooks share a Service's port, which is looked at only once.
    let mut states = std::collections::HashMap::new();
    let mut state_of =
        |it: ServicePortId| states.entry(it).or_insert_with(|| of_service_port(plan, routes, it)).clone();
    for hook in &plan.hooks {
        let state = hook.service_ports.iter().find_map(|&service_port| state_of(service_port));
        let service = hook.service.as_ref().map(|name| qualified(&name.namespace, &name.name));
        let (name, path, kind, failure_policy) = (hook.name.clone(), hook.path.clone(), hook.kind(), hook.policy());
        add(
            service,
            state.unwrap_or_else(|| skipped(plan, hook)),
            Some(CoveredHook { name, path, kind, failure_policy }),
        );
    }
    for &Route { service_port, .. } in routes {
        let is_hooked = plan.hooks.iter().any(|hook| hook.service_ports.contains(&service_port));
        if let Some(state) = state_of(service_port).filter(|_| !is_hooked) {
            let service = plan.manifests.object(service_port.service);
            add(Some(qualified(service.namespace(), service.name())), state, None);
        }
    }
    groups
}

fn qualified(namespace: &str, name: &str) -> String {
    ServiceName { namespace: namespace.to_owned(), name: name.to_owned(), port: None }.to_string()
}

fn skipped(plan: &Plan<'_>, hook: &Hook) -> State {
    if let Some(refusal) = hook.service_ports.iter().find_map(|it| plan.refused.get(&it.service)) {
        return State::skipped(refusal.reasons.join("; "));
    }
    State::skipped(match (&hook.service, hook.service_ports.is_empty()) {
        (None, _) => "it is called by URL, and not through a Service".to_owned(),
        // The Service of a validating hook is not read from a cluster unless it is asked for.
        (Some(name), _) if !hook.is_mutating && plan.request.is_live => {
            format!("a validating webhook needs --service {}", qualified(&name.namespace, &name.name))
        }
        (Some(name), true) => {
            format!("{} has no such Service with port {}", plan.request.source(), name.port.unwrap_or(443))
        }
        (Some(name), _) if !hook.is_mutating => format!("a validating webhook needs --service {}", name.name),
        _ => format!("it {NO_WORKLOAD}"),
    })
}

/// A Service that targets a port by name follows that name to the sidecar, whether it is a route or not.
fn of_service_port(plan: &Plan<'_>, routes: &[Route], service_port: ServicePortId) -> Option<State> {
    let is_switched = plan.manifests.reaches_failopen(service_port);
    if !is_switched && !routes.iter().any(|route| route.service_port == service_port) {
        return None;
    }
    let installed = Installed::all_for(&plan.manifests, service_port);
    let obstacle = installed.iter().find_map(|it| plan.obstacles.get(&it.workload)).map(String::as_str);
    let switch = (!is_switched).then_some(if installed.iter().any(Installed::is_standalone) {
        "it is switched in a second step, once failopen's pods can reach the webhook"
    } else {
        "it is switched in a second step, since the webhook's port has no name that old and new pods share"
    });
    let reason = Some(Vec::from_iter(obstacle.into_iter().chain(switch)).join("; ")).filter(|it| !it.is_empty());
    let mut conditions = signs::find_in(&installed);
    conditions.retain(|condition| !signs::is_settled(condition, plan.request));
    let outcome = match reason {
        Some(_) => Cover::Pending,
        None if conditions.is_empty() => Cover::Covered,
        None => Cover::CoveredIf,
    };
    Some(State { outcome, reason, conditions })
}

fn why_idle(plan: &Plan<'_>) -> String {
    let all = &plan.manifests;
    let names = abbreviate(all.within("", Kind::Service).into_iter().map(|service| all.object(service).name()));
    let why = if plan.request.is_live && plan.hooks.is_empty() {
        ": no webhook configuration calls a Service there".to_owned()
    } else if all.has_any(Kind::ClusterServiceVersion) {
        ": OLM makes this operator's workload, and would undo a change to it. That needs --live and \
         --output admission-policy"
            .to_owned()
    } else if !plan.hooks.is_empty() {
        String::new()
    } else if names.is_empty() {
        ": the input has no webhook configuration, and no Service".to_owned()
    } else {
        format!(
            ": the input has no webhook configuration. A webhook that registers itself needs --service, with one of \
             {names}"
        )
    };
    format!("nothing to inject{why}")
}

/// A standalone failopen is Ready even if it cannot reach the webhook, so its rollout alone proves too little.
fn second_step(plan: &Plan<'_>, routes: &[Route]) -> SecondStep {
    let all = &plan.manifests;
    let unswitched: Vec<_> = routes.iter().filter(|route| !all.reaches_failopen(route.service_port)).collect();
    let mut checks = Vec::new();
    for route in &unswitched {
        for installed in Installed::all_for(all, route.service_port) {
            let kubectl = |verb: &[&str], rest: &[&str]| on_workload(plan, route, installed.workload, verb, rest);
            let rolls = all.workload(installed.workload).rolls_by_itself();
            let rollout = rolls.then(|| kubectl(&["rollout", "status"], &[]));
            let dial = installed.is_standalone().then(|| kubectl(&["exec"], &["--", "failopen", "status", "--dial"]));
            let new: Vec<_> = rollout.into_iter().chain(dial).filter(|check| !checks.contains(check)).collect();
            checks.extend(new);
        }
    }
    SecondStep { checks, changes: unswitched.first().map(|_| Change::add("switch-service")).into_iter().collect() }
}

fn on_workload(plan: &Plan<'_>, route: &Route, workload: Id, verb: &[&str], rest: &[&str]) -> Vec<String> {
    let hooks = plan.hooks.iter().filter(|hook| hook.service_ports.contains(&route.service_port));
    let (namespace, name) = (plan.namespace_of(workload, hooks), plan.manifests.object(workload).reference());
    shell::kubectl(namespace.unwrap_or_default(), &[verb, &[&name], rest].concat())
}
