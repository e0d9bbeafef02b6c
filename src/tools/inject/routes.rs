//! Which ports of which Services failopen is to serve, and the `--service` or `--workload` that would add one.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::earlier::Earlier;
use super::options::{Flag, Form, Options};
use super::refusal::{Cure, Problem, Refusal, Result};
use crate::sidecar::config::ServiceName;
use crate::tools::manifest::{Hook, Id, Kind, Manifests, ServicePort, ServicePortId, Topology, suggests_webhook};
use crate::tools::shell::abbreviate;
use crate::verdict::defaults::HOOK_PORT;

/// One port of a Service that failopen is to serve.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub service_port: ServicePortId,
    /// The operator named this Service with `--service`, which lets `--policy Ignore` open its validating hooks. Under
    /// `--covered-only` that flag only says where to look.
    pub is_named: bool,
    /// It gets a Deployment in front of it, and no sidecar.
    pub is_standalone: bool,
}

/// The ports that get no failopen in this run, each with the reason.
pub(super) type Skipped = BTreeMap<ServicePortId, Refusal>;

/// Applies `--workload` to each Service that is named, or that a mutating hook calls.
pub(super) fn assume_workload(manifests: &mut Manifests, options: &Options) -> Result<()> {
    let Some((given, name)) = options.workload.as_ref().zip(options.workload_name()) else { return Ok(()) };
    if manifests.named("", Kind::Workload, name).is_empty() {
        return Err(Problem::NoSuchWorkload(given.clone()).into());
    }
    let wanted = options
        .services
        .iter()
        .cloned()
        .chain(manifests.hooks().filter(|it| it.is_mutating()).filter_map(Hook::service));
    let services: Vec<_> = wanted.flat_map(|name| manifests.services_named(&name)).collect();
    services.into_iter().for_each(|service| manifests.assume_selected(service, name));
    Ok(())
}

/// The routes of `--service`, of mutating webhooks, and of an earlier run. Those that are not for this run come apart.
pub(super) fn find(topology: &Topology<'_>, options: &Options, earlier: &Earlier) -> Result<(Vec<Route>, Skipped)> {
    // Each port, with whether it is an error if nothing is found behind it.
    let mut wanted = IndexMap::new();
    for name in &options.services {
        wanted.extend(named(topology, name, options)?.into_iter().map(|service_port| (service_port, true)));
    }
    let named_count = wanted.len();
    for called in topology.hooks.iter().filter(|hook| hook.is_mutating()).flat_map(|hook| topology.called_by(*hook)) {
        wanted.entry(called).or_insert(false);
    }
    for service in topology.within("", Kind::Service) {
        add_earlier(topology, earlier, service, &mut wanted);
    }

    let (mut routes, mut left_out) = (Vec::new(), Skipped::new());
    for (index, (service_port, is_required)) in wanted.into_iter().enumerate() {
        let (service, standalone) = (service_port.service, earlier.standalone(topology, service_port.service));
        let route = Route {
            service_port,
            is_named: index < named_count && !options.covered_only,
            is_standalone: options.standalone || standalone.is_some(),
        };
        // Only a standalone Deployment with a Secret of its own can do without the webhook's workload.
        let had_secret =
            standalone.into_iter().flat_map(|(_, it)| &it.sidecars).any(|it| it.secrets != Default::default());
        let needs_no_workload = had_secret || (route.is_standalone && options.secrets().next().is_some());
        if let Some(problem) = reason_to_leave_out(topology, options, earlier, service_port) {
            left_out.insert(service_port, problem.into());
        } else if !topology.targets(service_port).is_empty()
            || topology.unresolved(service_port).is_some()
            || needs_no_workload
        {
            routes.push(route);
        } else if is_required {
            let likely = topology.likely_workload(service_port).map(|id| topology.object(id).name().to_owned());
            let service = topology.object(service).to_string();
            return Err(Problem::NoWorkload { service, likely }.into());
        }
    }
    Ok((routes, left_out))
}

/// A policy does nothing to a pod whose template has the sidecar, so the two ways cannot upgrade each other.
fn reason_to_leave_out(
    topology: &Topology<'_>,
    options: &Options,
    earlier: &Earlier,
    service_port: ServicePortId,
) -> Option<Problem> {
    let (service, targets) = (topology.object(service_port.service), topology.targets(service_port));
    let covered = targets.iter().filter(|target| earlier.sidecar(target).is_some());
    let policies: Vec<_> = covered.filter_map(|target| Some(earlier.records.get(&target.workload)?.policy)).collect();
    let by_manifests = policies.contains(&None) || earlier.standalone(topology, service_port.service).is_some();
    let by_policy = policies.iter().any(Option::is_some)
        || targets.iter().any(|target| earlier.unreadable_policies.contains_key(&target.workload));
    let name = || ServiceName { namespace: service.namespace().to_owned(), ..topology.name_of(service_port) };
    match options.form {
        Form::AdmissionPolicy if by_manifests && service.is_live() => Some(Problem::CoveredByManifests(name())),
        _ if by_manifests || !options.covered_only => None,
        Form::AdmissionPolicy if by_policy => None,
        _ if by_policy => Some(Problem::CoveredByPolicy(name())),
        _ => Some(Problem::NotCoveredYet),
    }
}

/// The ports that one `--service` means.
fn named(topology: &Topology<'_>, name: &ServiceName, options: &Options) -> Result<Vec<ServicePortId>> {
    let (services, mut wanted) = (topology.services_named(name), Vec::new());
    if services.is_empty() {
        let names = abbreviate(topology.within("", Kind::Service).into_iter().map(|it| topology.object(it).name()));
        let others = if names.is_empty() { names } else { format!(", but {names}") };
        return Err(Problem::NoSuchService { name: name.clone(), input: options.source(), others }.into());
    }
    for id in services {
        let all: Vec<_> = topology.ports_of(id).collect();
        let those =
            |is_it: &dyn Fn(ServicePortId) -> bool| all.iter().copied().filter(|&it| is_it(it)).collect::<Vec<_>>();
        let called = those(&|it| !topology.callers(it).is_empty());
        let ports = match name.port {
            Some(port) => those(&|it| it.port == port),
            None if !called.is_empty() => called.clone(),
            None => those(&|it| all.len() == 1 || it.port == HOOK_PORT),
        };
        if ports.is_empty() {
            let likely = called.first().or(likeliest(topology, [id]).first()).map(|it| it.port);
            let (service, given) = (topology.object(id).to_string(), name.clone());
            return Err(match name.port {
                Some(_) => Problem::NoSuchPort { service, given, likely }.into(),
                None => Problem::AmbiguousPort { service, given, likely }.into(),
            });
        }
        wanted.extend(ports);
    }
    Ok(wanted)
}

/// Adds the ports of this Service that an earlier run served, so that `--service` need not be repeated.
fn add_earlier(topology: &Topology<'_>, earlier: &Earlier, service: Id, wanted: &mut IndexMap<ServicePortId, bool>) {
    let switched = earlier.records.get(&service).filter(|_| !is_out_of_reach(topology, earlier, service));
    for &(port, _) in switched.into_iter().flat_map(|record| &record.target_ports) {
        wanted.insert(ServicePortId { service, port }, true);
    }
    for sidecar in earlier.standalone(topology, service).into_iter().flat_map(|(_, record)| &record.sidecars) {
        wanted.entry(ServicePortId { service, port: sidecar.port }).or_insert(false);
    }
    // Often only the pods have a record, so take any port that is the only way to them.
    for service_port in topology.ports_of(service) {
        let targets = topology.targets(service_port);
        let Some(target) = targets.iter().find(|target| earlier.sidecar(target).is_some()) else { continue };
        let ways = topology.service_ports_to(target.workload, target.port);
        if !ways.iter().any(|other| wanted.contains_key(other) && topology.targets(*other) == targets) {
            wanted.insert(service_port, false);
        }
    }
}

/// A Service whose workload is not in the input cannot be planned again, so it stays as an earlier run left it.
pub(super) fn is_out_of_reach(topology: &Topology<'_>, earlier: &Earlier, service: Id) -> bool {
    topology.selected_by(service).is_empty() && earlier.standalone(topology, service).is_none()
}

/// The names of the Services that no hook calls.
pub(super) fn uncalled_services(topology: &Topology<'_>) -> String {
    let is_uncalled = |&service: &Id| topology.ports_of(service).all(|it| topology.callers(it).is_empty());
    abbreviate(topology.within("", Kind::Service).into_iter().filter(is_uncalled).map(|it| topology.object(it).name()))
}

/// The `--workload` for a mutating hook whose Service selects nothing.
pub(super) fn suggest_workload(topology: &Topology<'_>) -> Option<Cure> {
    let called = topology.hooks.iter().filter(|hook| hook.is_mutating()).flat_map(|hook| topology.called_by(*hook));
    let mut unselected = called.filter(|it| topology.selected_by(it.service).is_empty());
    unselected
        .find_map(|it| topology.likely_workload(it))
        .map(|id| Cure::add(Flag::Workload, topology.object(id).name()))
}

/// The `--service` flags for an input in which no mutating hook leads anywhere.
pub(super) fn suggest_services(topology: &Topology<'_>) -> Vec<Cure> {
    let validating =
        topology.hooks.iter().filter(|hook| !hook.is_mutating()).flat_map(|hook| topology.called_by(*hook));
    let mut names: Vec<_> = validating.map(|it| topology.name_of(it).without_port()).collect();
    if topology.hooks.is_empty() {
        let services = topology.within("", Kind::Service);
        let mut ports = likeliest(topology, services.iter().copied());
        // A configuration with no hooks yet shows that there is a webhook, so a lone port is taken for it.
        let all: Vec<_> = services.iter().flat_map(|&service| topology.ports_of(service)).collect();
        if all.len() == 1 && topology.has_any(Kind::WebhookConfiguration) {
            ports = all;
        }
        names.extend(ports.into_iter().map(|it| topology.name_of(it)));
    }
    names.iter().map(|name| Cure::add(Flag::Service, name)).collect()
}

/// One port for each of the Services that look most like a webhook's.
fn likeliest(all: &Manifests, services: impl IntoIterator<Item = Id>) -> Vec<ServicePortId> {
    let best_port = |service: Id| {
        let ranked = all.service(service).ports().filter_map(|it| Some((rank(all, service, it)?, it.tcp_number()?)));
        let ((is_named, _, _), port) = ranked.max()?;
        Some((is_named, ServicePortId { service, port }))
    };
    let found: Vec<_> = services.into_iter().filter_map(best_port).collect();
    let is_any_named = found.iter().any(|(is_named, _)| *is_named);
    found.into_iter().filter(|(is_named, _)| *is_named == is_any_named).map(|(_, port)| port).collect()
}

/// Whether the Service or the port is named for a webhook, whether the port is, and whether it is a usual one for TLS.
fn rank(all: &Manifests, service: Id, port: ServicePort<'_>) -> Option<(bool, bool, bool)> {
    let port_names = format!("{} {}", port.name(), port.target()?.name().unwrap_or_default());
    let names = format!("{} {port_names}", all.object(service).name());
    let is_tls = port_names.contains("https") || matches!(port.tcp_number()?, 443 | 8443 | 9443);
    let is_for_others = ["metric", "health", "conversion"].iter().any(|word| names.contains(word));
    let rank = (suggests_webhook(&names), suggests_webhook(&port_names), is_tls);
    (!is_for_others && (rank.0 || is_tls)).then_some(rank)
}
