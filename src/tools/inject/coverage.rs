//! Whether each hook's calls will reach failopen once the plan is applied, and what is left to do.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};

use super::conditions::{self, Placement};
use super::options::Flag;
use super::plan::{Placed, Planner};
use super::refusal::{Cure, Gap, NO_WORKLOAD, Problem};
use super::report::{Coverage, HookRow, Outcome, State};
use super::routes::{self, Route, Skipped};
use super::standalone;
use crate::sidecar::config::ServiceName;
use crate::tools::manifest::{Container, Hook, Kind, ServicePortId, Target};
use crate::tools::shell::{kubectl, to_shell};

/// Fills in the report's outcomes and checks. Returns the gap, and the flags of a second step if one is pending.
pub(super) fn assess(
    planner: &mut Planner<'_>,
    routes: &[Route],
    skipped: &Skipped,
) -> (Option<Gap>, Option<Vec<Cure>>) {
    let (services, is_idle) = (group(planner, routes, skipped), planner.placed.is_empty());
    let refusals = || skipped.values().filter(|it| !matches!(*it.problem, Problem::NotCoveredYet));
    let is_missed = |it: &&Coverage| {
        it.state.outcome == Outcome::Skipped && (is_idle || it.hooks.iter().any(|hook| hook.kind == "mutating"))
    };
    // With `--covered-only`, the only gap is a webhook that has failopen and cannot be planned again.
    let mut reasons: IndexSet<_> = if planner.options.covered_only || (is_idle && refusals().next().is_some()) {
        refusals().map(ToString::to_string).collect()
    } else {
        services.iter().filter(is_missed).map(Coverage::to_string).collect()
    };
    let is_fatal = is_idle && refusals().next().is_some();
    let topology = planner.topology;
    let configurations = topology.within("", Kind::WebhookConfiguration).into_iter().map(|id| topology.object(id));
    let uncalled = Some(routes::uncalled_services(topology)).filter(|it| !it.is_empty());
    let choice = uncalled.map(|names| format!(", with one of {names}")).unwrap_or_default();
    let why = format!("it has no hooks yet. A webhook that fills them in at run time needs --service{choice}");
    for empty in configurations.filter(|it| Hook::all_in(*it).next().is_none() && planner.options.services.is_empty()) {
        planner.warn(empty, &why);
        reasons.extend(is_idle.then(|| format!("{empty}: {why}")));
    }
    if is_idle && !is_fatal {
        let why = format!("nothing to inject{}", why_idle(planner));
        planner.warn("", &why);
        reasons.insert(why);
    }
    let gap = (!reasons.is_empty()).then(|| Gap {
        reasons: reasons.into_iter().collect(),
        cure: cure(planner, skipped, is_fatal),
        is_fatal,
    });
    let is_pending = services.iter().any(|it| it.state.outcome == Outcome::Pending);
    planner.plan.report.services = services;
    (gap, is_pending.then(|| second_step(planner, routes)))
}

fn group(planner: &Planner<'_>, routes: &[Route], skipped: &Skipped) -> Vec<Coverage> {
    let (topology, mut groups) = (planner.topology, IndexMap::<_, Vec<_>>::new());
    // Many hooks share a Service's port, which is looked at only once.
    let mut states: HashMap<_, _> =
        routes.iter().map(|it| (it.service_port, state(planner, it.service_port, true))).collect();
    for &hook in &topology.hooks {
        let called = topology.called_by(hook);
        let state = called.iter().find_map(|&it| states.entry(it).or_insert_with(|| state(planner, it, false)).clone());
        let state = state.unwrap_or_else(|| State::skipped(why_skipped(planner, hook, &called, skipped)));
        let row = HookRow {
            name: hook.name().to_owned(),
            path: hook.path(),
            kind: hook.kind(),
            failure_policy: hook.failure_policy(),
        };
        groups.entry((hook.service().map(|it| it.without_port().to_string()), state)).or_default().push(row);
    }
    let of_routes = routes.iter().filter_map(|it| Some((it.service_port, states.get(&it.service_port)?.clone()?)));
    let of_skipped = skipped.iter().map(|(&service_port, why)| (service_port, State::skipped(why.to_string())));
    for (service_port, state) in of_routes.chain(of_skipped).filter(|(it, _)| topology.callers(*it).is_empty()) {
        let service = topology.object(service_port.service);
        let name =
            ServiceName { namespace: service.namespace().to_owned(), name: service.name().to_owned(), port: None };
        groups.entry((Some(name.to_string()), state)).or_default();
    }
    groups.into_iter().map(|((service, state), hooks)| Coverage { service, hooks, state }).collect()
}

/// A failopen, with the webhook's port if that is known.
type Behind<'p> = (Option<&'p Target>, &'p Placed);

/// The failopens for a Service's port, and whether the Service leads to them.
fn placed<'p>(planner: &'p Planner<'p>, service_port: ServicePortId) -> Option<(Vec<Behind<'p>>, bool)> {
    let (ServicePortId { service, port }, targets) = (service_port, planner.topology.targets(service_port));
    let record = planner.records.get(&service);
    if let Some(standalone) = planner.placed.get(&(service, port)) {
        return Some((vec![(targets.first(), standalone)], record.is_some_and(|it| it.selector.is_some())));
    }
    let all: Vec<_> = targets
        .iter()
        .map(|it| Some((Some(it), planner.placed.get(&(it.workload, it.port))?)))
        .collect::<Option<_>>()?;
    let is_switched = planner.topology.service(service).target_port(port)?.name().is_some()
        || all.iter().all(|(_, it)| it.sidecar.moved.is_some())
        || record.is_some_and(|it| it.target_ports.iter().any(|(number, _)| *number == port));
    (!all.is_empty()).then_some((all, is_switched))
}

/// A Service that targets a port by name follows that name to the sidecar, whether it is a route or not.
fn state<'p>(planner: &'p Planner<'p>, service_port: ServicePortId, is_route: bool) -> Option<State> {
    let (all, is_switched) = placed(planner, service_port).filter(|(_, is_switched)| *is_switched || is_route)?;
    let placement = |&(target, Placed { sidecar, container, deployment, .. }): &Behind<'p>| {
        let earlier = target.and_then(|it| planner.earlier.records.get(&it.workload));
        Some(Placement {
            topology: planner.topology,
            service_port,
            target: target.cloned(),
            record: deployment.as_ref().or_else(|| planner.records.get(&target?.workload))?,
            sidecar,
            failopen: Container(container),
            edits_service: planner.records.contains_key(&service_port.service),
            run: Some((planner.options, earlier.is_some_and(|it| it.policy.is_none()))),
        })
    };
    let conditions = conditions::find(&all.iter().filter_map(placement).collect::<Vec<_>>());
    let switch = (!is_switched).then_some(if all.iter().any(|(_, it)| it.deployment.is_some()) {
        "it is switched in a second step, once failopen's pods can reach the webhook"
    } else {
        "it is switched in a second step, since the webhook's port has no name that old and new pods share"
    });
    let steps: Vec<_> = all.iter().find_map(|(_, it)| it.obstacle.as_deref()).into_iter().chain(switch).collect();
    let outcome = match (&steps[..], &conditions[..]) {
        ([], []) => Outcome::Covered,
        ([], _) => Outcome::CoveredIf,
        _ => Outcome::Pending,
    };
    Some(State { outcome, reason: (!steps.is_empty()).then(|| steps.join("; ")), conditions })
}

fn why_skipped(planner: &Planner<'_>, hook: Hook<'_>, called: &[ServicePortId], skipped: &Skipped) -> String {
    if let Some(refusal) = called.iter().find_map(|it| skipped.get(it)) {
        return refusal.to_string();
    }
    let Some(name) = hook.service() else { return "it is called by URL, and not through a Service".to_owned() };
    // The Service of a validating hook is not read from a cluster unless it is asked for.
    let as_flag = name.without_port().to_string().parse::<ServiceName>().ok().filter(|_| planner.options.live);
    match (hook.is_mutating(), as_flag) {
        (false, Some(name)) => format!("a validating webhook needs --service {name}"),
        _ if called.is_empty() => format!("{} has no such Service with port {}", planner.options.source(), name.port()),
        (false, None) => format!("a validating webhook needs --service {}", name.name),
        (true, _) => format!("it {NO_WORKLOAD}"),
    }
}

fn why_idle(Planner { topology, options, .. }: &Planner<'_>) -> String {
    let names = routes::uncalled_services(topology);
    if options.covered_only {
        ": no webhook here has failopen yet".to_owned()
    } else if options.live && topology.hooks.is_empty() {
        ": no webhook configuration calls a Service there".to_owned()
    } else if topology.has_any(Kind::ClusterServiceVersion) {
        ": OLM makes this operator's workload, and would undo a change to it. That needs --live and --output admission-policy".to_owned()
    } else if !topology.hooks.is_empty() {
        String::new()
    } else {
        let lacking = if topology.has_any(Kind::WebhookConfiguration) { "hook" } else { "webhook configuration" };
        match &*names {
            "" => format!(": the input has no {lacking}, and no Service"),
            _ => format!(
                ": the input has no {lacking}. A webhook that registers itself needs --service, with one of {names}"
            ),
        }
    }
}

/// The flags that would cover what was left out.
fn cure(
    Planner { topology, options, earlier, placed, .. }: &Planner<'_>,
    skipped: &Skipped,
    is_fatal: bool,
) -> Vec<Cure> {
    let cures = |is_it: &dyn Fn(&Problem) -> bool| -> Vec<_> {
        skipped.values().filter(|it| is_it(&it.problem)).flat_map(|it| it.problem.cure()).collect()
    };
    let has_taken_back = !options.taken_back.0.is_empty() && !earlier.records.is_empty();
    let candidates = [
        cures(&|it| matches!(it, Problem::CoveredByManifests(_) | Problem::CoveredByPolicy(_))),
        // Any other flag would also apply to the webhooks that are covered.
        cures(&|it| is_fatal || matches!(it, Problem::NoCertificate { .. })),
        routes::suggest_workload(topology).filter(|_| !options.covered_only).into_iter().collect(),
        // Whoever has just taken a flag back does not want it again.
        if placed.is_empty() && !has_taken_back && !options.covered_only {
            routes::suggest_services(topology)
        } else {
            Vec::new()
        },
    ];
    candidates.into_iter().find(|it| !it.is_empty()).unwrap_or_default()
}

/// A standalone failopen is Ready even if it cannot reach the webhook, so its rollout alone proves too little.
fn second_step(planner: &mut Planner<'_>, routes: &[Route]) -> Vec<Cure> {
    let (topology, mut checks, mut cure) = (planner.topology, IndexSet::new(), Vec::new());
    for &Route { service_port, .. } in routes {
        let Some((all, false)) = placed(planner, service_port) else { continue };
        let namespace =
            planner.namespace_of(service_port.service, &topology.hooks_on(&[service_port])).unwrap_or_default();
        let mut check = |words: &[&str]| checks.insert(to_shell(&kubectl(&namespace, words)));
        for (target, Placed { deployment, .. }) in all {
            if deployment.is_some() {
                let name =
                    format!("deployment/{}", standalone::name(topology.object(service_port.service), "failopen"));
                check(&["rollout", "status", &name]);
                check(&["exec", &name, "--", "failopen", "status", "--dial"]);
            } else if let Some(target) = target.filter(|it| topology.workload(it.workload).rolls_by_itself()) {
                check(&["rollout", "status", &topology.object(target.workload).reference()]);
            }
        }
        cure = vec![Cure::Add(Flag::SwitchService, None)];
    }
    planner.plan.report.checks = checks.into_iter().collect();
    cure
}
