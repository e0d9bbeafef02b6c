//! The report: whether each webhook's calls will reach failopen, going by the output itself.

use super::options::Result;
use super::plan::Plan;
use super::route::{NO_WORKLOAD, Route};
use crate::manifest::{Hook, Kind, ServicePortId};

enum State {
    Covered(String),
    /// The hook will be covered after another step, which the text gives.
    Pending(String),
    /// The hook is not covered, and the text says why.
    Skipped(String),
}

/// Under `--strict`, fails with the lines that are at fault.
pub(super) fn report(plan: &Plan<'_>, routes: &[Route]) -> Result<Vec<String>> {
    let (mut lines, mut faults) = (Vec::new(), Vec::new());
    let mut account = |subject: String, state: State, is_needed: bool| {
        let line = match &state {
            State::Covered(service) => format!("{subject}: covered, through {service}"),
            State::Pending(step) => format!("{subject}: pending: {step}"),
            State::Skipped(why) => format!("{subject}: skipped: {why}"),
        };
        if !lines.contains(&line) {
            faults.extend((is_needed && matches!(state, State::Skipped(_))).then(|| line.clone()));
            lines.push(line);
        }
    };
    for hook in &plan.hooks {
        let subject =
            format!("webhook {} ({}, {})", hook.name, hook.path, if hook.ignores { "Ignore" } else { "Fail" });
        let is_needed = hook.is_mutating || plan.records.is_empty();
        account(subject, of_hook(plan, routes, hook), is_needed);
    }
    for route in
        routes.iter().filter(|route| !plan.hooks.iter().any(|hook| hook.service_ports.contains(&route.service_port)))
    {
        if let Some(state) = of_service_port(plan, routes, route.service_port) {
            account(format!("port {}", route.service_port.port), state, true);
        }
    }
    lines.extend(plan.notes.iter().cloned());
    if plan.records.is_empty() {
        let services = plan.manifests.within("", Kind::Service).into_iter().take(8);
        let names: Vec<_> = services.map(|service| plan.manifests.object(service).name()).collect();
        let listed = if names.is_empty() { String::new() } else { format!(" (the input has {})", names.join(", ")) };
        let line = format!(
            "nothing to inject; for a webhook that is validating, or registers itself, give --service NAME{listed}"
        );
        faults.push(line.clone());
        lines.push(line);
    }
    if plan.request.strict && !faults.is_empty() { Err(format!("--strict: {}", faults.join(". "))) } else { Ok(lines) }
}

fn of_hook(plan: &Plan<'_>, routes: &[Route], hook: &Hook) -> State {
    if let Some(state) = hook.service_ports.iter().find_map(|&service_port| of_service_port(plan, routes, service_port))
    {
        return state;
    }
    State::Skipped(match (&hook.service, hook.service_ports.first()) {
        (None, _) => "it is called by URL, and not through a Service".to_owned(),
        (Some(name), None) => {
            format!("the input has no Service {}/{} with port {}", name.namespace, name.name, name.port.unwrap_or(443))
        }
        (Some(name), _) if !hook.is_mutating => format!("it is validating; to cover it, give --service {}", name.name),
        (_, Some(service_port)) => format!("{} {NO_WORKLOAD}", plan.manifests.object(service_port.service)),
    })
}

/// A Service that targets a port by name follows that name to the sidecar, whether it is a route or not.
fn of_service_port(plan: &Plan<'_>, routes: &[Route], service_port: ServicePortId) -> Option<State> {
    let service = plan.manifests.object(service_port.service);
    if !plan.manifests.reaches_failopen(service_port) {
        let step =
            format!("{service} is not switched. Once failopen's pods are ready, run this again with --switch-service");
        return routes.iter().any(|route| route.service_port == service_port).then_some(State::Pending(step));
    }
    let targets = plan.manifests.targets(service_port).unwrap_or_default();
    let obstacle = targets.iter().find_map(|target| plan.obstacles.get(&target.workload));
    Some(obstacle.cloned().map_or_else(|| State::Covered(service.to_string()), State::Pending))
}
