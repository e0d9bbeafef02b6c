//! The `--service` and `--workload` that would cover what a run left out.

use super::plan::Plan;
use super::refusal::Change;
use crate::sidecar::config::ServiceName;
use crate::tools::manifest::{Id, Kind, Manifests, ServicePort, ServicePortId, suggests_webhook};

pub(super) fn for_gaps(plan: &Plan<'_>) -> Vec<Change> {
    let all = &plan.manifests;
    // Any other flag would also apply to the webhooks that are covered.
    let is_for_one = |change: &&Change| matches!(change, Change::Add(flag) if flag.name.ends_with("-secret"));
    let secrets: Vec<_> = plan.refused.values().flat_map(|refusal| &refusal.cure).filter(is_for_one).cloned().collect();
    if !secrets.is_empty() {
        return secrets;
    }
    let called = |is_mutating: bool| {
        plan.hooks.iter().filter(move |hook| hook.is_mutating == is_mutating).flat_map(|hook| &hook.service_ports)
    };
    let mut unselected = called(true).filter(|it| all.selected_by(it.service).is_empty());
    if let Some(workload) = unselected.find_map(|&service_port| workload(all, service_port)) {
        return vec![workload];
    }
    // Whoever has just taken a flag back does not want it again.
    if !plan.records.is_empty() || !plan.request.taken_back.is_empty() && !plan.earlier.is_empty() {
        return Vec::new();
    }
    let names: Vec<_> = match plan.hooks[..] {
        [] => self_registering(all).into_iter().map(|service_port| all.name_of(service_port)).collect(),
        _ => called(false).map(|&service_port| ServiceName { port: None, ..all.name_of(service_port) }).collect(),
    };
    names.iter().map(|name| Change::add_with("service", name)).collect()
}

/// For a Service that selects no template: the only workload that has the port that it targets.
pub(super) fn workload(all: &Manifests, ServicePortId { service, port }: ServicePortId) -> Option<Change> {
    let wanted = all.service(service).target_port(port).filter(|_| all.service(service).selector().is_some())?;
    let mut found = all.beside(service, Kind::Workload).into_iter().filter(|&id| all.declared(id, wanted).is_some());
    let only = found.next().filter(|_| found.next().is_none())?;
    Some(Change::add_with("workload", all.object(only).name()))
}

/// The port of a Service that is likeliest to be a webhook's.
pub(super) fn port(all: &Manifests, service: Id) -> Option<ServicePortId> {
    likeliest(all, [service]).first().copied()
}

fn self_registering(all: &Manifests) -> Vec<ServicePortId> {
    likeliest(all, all.within("", Kind::Service))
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
