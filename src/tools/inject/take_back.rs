//! The `--no-*` flags. Most only edit what an earlier run recorded, as if that run had not been given the option.
//!
//! Everything is planned afresh from those records, so whatever the option added goes with it.

use std::collections::BTreeSet;

use super::options::{Options, Request};
use super::plan::Plan;
use super::record::{Record, Sidecar};
use super::refusal::Result;
use crate::tools::manifest::{Id, Kind, ServicePortId, Target};

type Forget = fn(&mut Options, &mut [Sidecar]);

/// The options that a record holds, by the name of their flag.
const RECORDED: [(&str, Forget); 16] = [
    ("policy", |options, _| drop(options.settings.remove("POLICY"))),
    ("rules", |options, _| drop(options.settings.remove("RULES"))),
    ("events", |options, _| drop(options.settings.remove("EVENTS"))),
    ("set", |options, _| options.settings.retain(|name, _| matches!(&**name, "POLICY" | "RULES" | "EVENTS"))),
    ("rules-configmap", |options, _| options.rules_config_map = None),
    ("mark", |options, _| options.mark = false),
    ("capture", |options, _| options.capture = false),
    ("cluster", |options, _| options.cluster = false),
    ("native", |options, _| options.native = false),
    ("image-pull-secret", |options, _| options.pull_secrets.clear()),
    ("requests", |options, _| options.requests = None),
    ("limits", |options, _| options.limits = None),
    ("tls-secret", |_, sidecars| sidecars.iter_mut().for_each(|it| it.secrets.tls_secret = None)),
    ("ca-secret", |_, sidecars| sidecars.iter_mut().for_each(|it| it.secrets.ca_secret = None)),
    ("keep-port", |options, _| options.keep_port = None),
    ("port", |options, sidecars| {
        if options.port.take().is_some() {
            sidecars.iter_mut().for_each(|sidecar| sidecar.needs_new_ports = true);
        }
    }),
];

/// The options that decide where failopen runs, and which Services lead to it.
const STRUCTURAL: [&str; 4] = ["service", "workload", "standalone", "switch-service"];

/// The name of each flag that has a `--no-` form.
pub(crate) fn reversible_flags() -> impl Iterator<Item = &'static str> {
    RECORDED.into_iter().map(|(name, _)| name).chain(STRUCTURAL)
}

pub(super) fn apply(plan: &mut Plan<'_>) -> Result<()> {
    let request: &Request = plan.request;
    let is_cluster_used = |plan: &Plan<'_>| plan.earlier.values().flat_map(|it| &it.options).any(Options::uses_cluster);
    let had_role = is_cluster_used(plan);
    if request.takes_back("service") || request.takes_back("workload") {
        drop_unwanted(plan)?;
    }
    if request.takes_back("standalone") {
        standalone_to_sidecars(plan)?;
    }
    for Record { options, sidecars, .. } in plan.earlier.values_mut() {
        let Some(options) = options else { continue };
        RECORDED.iter().filter(|(name, _)| request.takes_back(name)).for_each(|(_, forget)| forget(options, sidecars));
    }
    if had_role && !is_cluster_used(plan) && !plan.manifests.has_any(Kind::ClusterRoleBinding) {
        plan.notes
            .warn("", "the ClusterRole failopen-NAMESPACE-WORKLOAD and its binding are not in the input: delete them");
    }
    Ok(())
}

/// Each standalone Deployment whose Service is in the input, with the port that it stands in front of.
fn standalones(plan: &Plan<'_>) -> Vec<(Id, ServicePortId)> {
    let of_service = |service: Id| {
        let (&id, record) = plan.earlier_deployment(service)?;
        Some((id, ServicePortId { service, port: record.sidecars.first()?.port }))
    };
    plan.manifests.within("", Kind::Service).into_iter().filter_map(of_service).collect()
}

/// Forgets a standalone Deployment, and the switch of its Service. Returns its record.
fn retire(plan: &mut Plan<'_>, deployment: Id, service: Id) -> Record {
    plan.earlier.entry(service).and_modify(|record| *record = Record::default());
    plan.earlier.get_mut(&deployment).map(std::mem::take).unwrap_or_default()
}

/// The sidecars inherit the Deployment's options, but for its port.
fn standalone_to_sidecars(plan: &mut Plan<'_>) -> Result<()> {
    for (deployment, service_port) in standalones(plan) {
        let targets = plan.manifests.targets(service_port)?;
        if targets.is_empty() {
            let service = plan.manifests.object(service_port.service);
            return Err(
                format!("--no-standalone: the input has no workload behind {service} to put a sidecar in").into()
            );
        }
        let Record { options, sidecars, .. } = retire(plan, deployment, service_port.service);
        for Target { workload, container, port } in targets {
            let record = plan.earlier.entry(workload).or_default();
            record.options = options.clone().map(|options| Options { port: None, ..options });
            let moved =
                |it: &Sidecar| Sidecar { container: container.clone(), port, needs_new_ports: true, ..it.clone() };
            record.sidecars.extend(sidecars.iter().map(moved));
        }
    }
    Ok(())
}

/// Forgets each failopen that is there only because of `--service` or `--workload`.
fn drop_unwanted(plan: &mut Plan<'_>) -> Result<()> {
    let [no_service, no_workload] = ["service", "workload"].map(|flag| plan.request.takes_back(flag));
    // The first format does not say whether a Service was named, but it was if none of the hooks here is mutating.
    let is_unwanted = |plan: &Plan<'_>, record: &Record, sidecar: &Sidecar, service_ports: &[ServicePortId]| {
        let mut mutating = plan.hooks.iter().filter(|hook| hook.is_mutating).flat_map(|hook| &hook.service_ports);
        let was_named = sidecar.paths.is_named || !plan.hooks.is_empty();
        (no_service && was_named && !mutating.any(|it| service_ports.contains(it)))
            || (no_workload && (record.workload.is_some() || !record.runtime_labels.is_empty()))
    };
    for (deployment, service_port) in standalones(plan) {
        let record = plan.earlier.get(&deployment).cloned().unwrap_or_default();
        if record.sidecars.iter().any(|sidecar| is_unwanted(plan, &record, sidecar, &[service_port])) {
            retire(plan, deployment, service_port.service);
        }
    }
    let mut unswitched = BTreeSet::new();
    for (workload, record) in plan.earlier.clone().into_iter().filter(|(_, record)| !record.is_deployment()) {
        for sidecar in &record.sidecars {
            let service_ports = plan.manifests.service_ports_to(workload, sidecar.port);
            if !is_unwanted(plan, &record, sidecar, &service_ports) {
                continue;
            }
            let who = plan.manifests.object(workload).to_string();
            if service_ports.is_empty() {
                return Err(format!("{who}: its Service may depend on failopen, and is not in the input").into());
            }
            plan.notes.warn(who, "loses a failopen container; apply the Service first, and then the workload");
            plan.earlier.entry(workload).and_modify(|it| it.sidecars.retain(|it| it.port != sidecar.port));
            unswitched.extend(service_ports.into_iter().map(|it| (it.service, it.port)));
        }
    }
    for (&id, record) in &mut plan.earlier {
        record.target_ports.retain(|(port, _)| !unswitched.contains(&(id, *port)));
        record.sidecars.iter_mut().for_each(|sidecar| sidecar.paths.is_named &= !no_service);
    }
    if no_workload {
        plan.manifests.forget_assumed_labels();
        plan.hooks = plan.manifests.hooks();
    }
    Ok(())
}
