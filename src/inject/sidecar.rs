//! Adds the container to each webhook's pods.
//!
//! A Service's named `targetPort` is looked up in each pod. So the port's name moves to the sidecar: in an old pod it
//! still means the webhook, and in a new one it means failopen.

use super::certificate::{self, Certificate};
use super::container::{self, Blueprint};
use super::edit::{self, free_name};
use super::keep_port::{self, Statement};
use super::options::{Options, Result};
use super::plan::Plan;
use super::ports::{self, Ports};
use super::record::Sidecar;
use super::route::Route;
use super::switch::{self, Added};
use super::{environment, mesh, network_policy, paths, rbac, shutdown};
use crate::manifest::{Container, Hook, Id, Kind, Pod, PodPort, PortRef, ServicePortId, Target, Workload};

/// A port that is to get a sidecar, and who reaches it now.
struct Site {
    target: Target,
    hooks: Vec<Hook>,
    service_ports: Vec<ServicePortId>,
    is_named: bool,
    /// Some Service will go on dialling the webhook's port by number.
    is_dialled_directly: bool,
}

/// The names and ports of one sidecar.
struct Layout {
    sidecar: Sidecar,
    port_name: String,
    admin_name: String,
    /// How to move the webhook, and where to.
    moving: Option<(Statement, u16)>,
}

pub(super) fn add(plan: &mut Plan<'_>, routes: &[Route]) -> Result<()> {
    // Who reaches which port must be settled before any name moves.
    let site = |target: Target| Site {
        hooks: plan.hooks.iter().filter(|hook| hook.targets.contains(&target)).cloned().collect(),
        service_ports: routes
            .iter()
            .filter(|route| route.targets.contains(&target))
            .map(|route| route.service_port)
            .collect(),
        is_named: routes.iter().any(|route| route.is_named && route.targets.contains(&target)),
        is_dialled_directly: has_direct_service(plan, routes, &target),
        target,
    };
    let sites: Vec<_> = targets(plan, routes).into_iter().map(site).collect();
    let mut added = Vec::new();
    for site in &sites {
        let who = plan.manifests.object(site.target.workload).to_string();
        added.push(add_one(plan, site, &who).map_err(|problem| format!("{who}: {problem}"))?);
    }
    routes.iter().try_for_each(|route| switch::to_sidecars(plan, route, &added))
}

/// Each port once. Those that had a sidecar before come first, and so keep their names.
fn targets(plan: &Plan<'_>, routes: &[Route]) -> Vec<Target> {
    let earlier = plan.earlier.iter().filter(|(_, record)| !record.is_deployment()).flat_map(|(&workload, record)| {
        let target =
            move |sidecar: &Sidecar| Target { workload, container: sidecar.container.clone(), port: sidecar.port };
        record.sidecars.iter().map(target)
    });
    let mut targets: Vec<Target> = Vec::new();
    for target in earlier.chain(routes.iter().flat_map(|route| route.targets.clone())) {
        if !targets.iter().any(|other| (other.workload, other.port) == (target.workload, target.port)) {
            targets.push(target);
        }
    }
    targets
}

fn has_direct_service(plan: &Plan<'_>, routes: &[Route], target: &Target) -> bool {
    plan.manifests.services_of(target.workload).into_iter().any(|service| {
        let view = plan.manifests.service(service);
        view.tcp_ports().any(|port| {
            view.target_port(port) == Some(PortRef::Number(target.port))
                && !routes.iter().any(|route| route.service_port == ServicePortId { service, port })
        })
    })
}

fn add_one(plan: &mut Plan<'_>, site: &Site, who: &str) -> Result<Added> {
    let (target, id) = (&site.target, site.target.workload);
    let before = plan.manifests.object(id).0.clone();
    let pod = Workload(&before).pod();
    let gone = || format!("the container {} is gone: run uninject first", target.container);
    let webhook = pod.container(&target.container).ok_or_else(gone)?;
    let options =
        certificate::options_for(plan, plan.earlier.get(&id).and_then(|it| it.options.clone()), id, webhook, who);
    let Layout { mut sidecar, port_name, admin_name, moving } = lay_out(plan, site, pod, webhook, &options)?;
    let certificate = certificate::find(plan, id, webhook, &options)?;
    if options.cluster {
        let mut earlier = plan.earlier.get(&id).into_iter().flat_map(|record| &record.sidecars);
        let earlier = earlier.find(|it| it.port == target.port).and_then(|it| it.service.clone());
        sidecar.service = rbac::service(plan, &site.service_ports, &site.hooks, earlier.as_deref())?;
    }

    let workload = plan.value_mut(id)?;
    sidecar.mesh_lists = mesh::extend(workload, target.port, sidecar.listen);
    let edited = edit::container_mut(workload, &target.container).ok_or_else(gone)?;
    sidecar.moved = moving.map(|(statement, to)| keep_port::apply(edited, statement, target.port, to));
    if let Some((from, to)) = &sidecar.renamed {
        // Renamed, since `kubectl apply` would not drop a name from an object that something else created.
        edit::change_port(edited, PortRef::Name(from), PortRef::Name(to));
    }
    sidecar.pre_stop = shutdown::hold(edited, sidecar.admin);

    let blueprint = Blueprint {
        sidecar: &sidecar,
        options: &options,
        port_name: &port_name,
        admin_name: &admin_name,
        upstream: vec![("UPSTREAM", format!("https://127.0.0.1:{}", sidecar.upstream_port()))],
        certificate: &certificate,
        hooks: &site.hooks,
        pod,
        webhook,
        is_beside: true,
        automounts_token: automounts_token(plan, id),
    };
    let Sidecar { name, listen, container: behind, .. } = &sidecar;
    let (port, files) = (sidecar.upstream_port(), certificate.place());
    plan.note(format!("{who}: {name} listens on {listen}, in front of {behind}:{port}, with {files}"));
    container::install(plan, id, &blueprint)?;
    for caveat in caveats(&blueprint, &certificate) {
        plan.note(format!("warning: {who}: {caveat}"));
    }
    admit(plan, site, &sidecar, &port_name)?;
    if !Workload(&before).rolls_by_itself() {
        plan.obstacles.insert(id, format!("{who} does not replace its pods by itself: roll them"));
    }

    let added =
        Added { target: target.clone(), listen: sidecar.listen, port_name, took_name: sidecar.renamed.is_some() };
    plan.record(id).runtime_labels = plan.manifests.assumed_labels(id).cloned().unwrap_or_default();
    plan.record(id).options = Some(options);
    plan.record(id).sidecars.push(sidecar);
    Ok(added)
}

/// Lets whoever could reach the webhook reach failopen.
fn admit(plan: &mut Plan<'_>, site: &Site, sidecar: &Sidecar, port_name: &str) -> Result<()> {
    let Target { workload, port, .. } = site.target;
    if let Some(moved) = &sidecar.moved {
        let who = plan.manifests.object(workload);
        plan.note(format!(
            "{who}: failopen takes port {port}, and {} moves the webhook to {}; --port N leaves the webhook where it is",
            moved.setting, moved.to
        ));
        return Ok(());
    }
    let old = PodPort { number: port, name: sidecar.renamed.as_ref().map(|(name, _)| name.as_str()) };
    network_policy::extend(plan, workload, old, PodPort { number: sidecar.listen, name: Some(port_name) })?;
    if site.is_dialled_directly {
        network_policy::extend(plan, workload, old, PodPort { name: None, ..old })?;
    }
    network_policy::report_others(plan, workload, port, sidecar.listen);
    Ok(())
}

fn lay_out(plan: &Plan<'_>, site: &Site, pod: Pod<'_>, webhook: Container<'_>, options: &Options) -> Result<Layout> {
    let Target { workload, container, port } = site.target.clone();
    let number = 1 + plan.records.get(&workload).map_or(0, |record| record.sidecars.len());
    // A port's name has 15 characters at most.
    let (name, admin_name) = match number {
        1 => ("failopen".to_owned(), "failopen-admin".to_owned()),
        _ => (format!("failopen-{number}"), format!("failopen-adm-{number}")),
    };
    refuse_the_impossible(pod, webhook, port, &name)?;
    if number > 1 && (options.port.is_some() || options.settings.contains_key("ADMIN_ADDR")) {
        return Err("each of its webhook ports needs a sidecar: leave out --port and ADMIN_ADDR".to_owned());
    }

    let before = plan.earlier.get(&workload).and_then(|record| record.sidecars.iter().find(|it| it.port == port));
    let statement = match (&options.keep_port, options.port, before) {
        (Some(argument), ..) => Some(keep_port::find(webhook, port, argument)?),
        // A sidecar that is running keeps its port.
        (None, Some(_), _) | (None, _, Some(Sidecar { moved: None, .. })) => None,
        _ => keep_port::by_default(webhook, port).filter(|_| container::needs_sysctl(pod, port).is_ok()),
    };
    let mut ports = Ports::of(&plan.manifests, workload);
    ports.reserve(port);
    let in_use = |sidecar: &Sidecar| sidecar.moved.as_ref().map_or(sidecar.listen, |moved| moved.to);
    let spare = ports.take(options.port, before.map_or(ports::LISTEN, in_use))?;
    let admin = ports.take(environment::admin_port(options)?, before.map_or(ports::ADMIN, |sidecar| sidecar.admin))?;
    let listen = if statement.is_some() { port } else { spare };

    let (port_name, renamed) = name_port(pod, webhook, port)?;
    let paths = paths::of(&site.hooks, site.is_named, before.map(|sidecar| &sidecar.paths));
    let sidecar = Sidecar { name, container, port, listen, admin, renamed, paths, ..Sidecar::default() };
    Ok(Layout { sidecar, port_name, admin_name, moving: statement.map(|statement| (statement, spare)) })
}

/// The name of the sidecar's port; and the old and new name of the webhook's, if it has one.
fn name_port(pod: Pod<'_>, webhook: Container<'_>, port: u16) -> Result<(String, Option<(String, String)>)> {
    let names: Vec<_> = pod.containers().flat_map(Container::ports).map(|port| port.name()).collect();
    let free = |stem| free_name(stem, |name| names.contains(&name));
    match webhook.tcp_port(PortRef::Number(port)).map_or("", |port| port.name()) {
        "" => Ok((free("failopen"), None)),
        old if names.iter().filter(|name| **name == old).count() > 1 => {
            Err(format!("two containers have a port named {old}: rename one"))
        }
        old => Ok((old.to_owned(), Some((old.to_owned(), free("upstream"))))),
    }
}

fn refuse_the_impossible(pod: Pod<'_>, webhook: Container<'_>, port: u16, name: &str) -> Result<()> {
    if pod.container_pointer(name).is_some() {
        return Err(format!("it already has a container named {name}, which inject did not add"));
    }
    if pod.is_windows() {
        return Err("failopen does not run on Windows: use --standalone".to_owned());
    }
    let listens_on = |variable| {
        let address = format!("$({variable}):{port}");
        webhook.settings().iter().any(|setting| setting.value == address && !setting.name.contains("advertise"))
    };
    if webhook.pod_address_variables().any(listens_on) {
        return Err("the webhook listens on the pod's address alone, and not on loopback: use --standalone".to_owned());
    }
    Ok(())
}

fn caveats(
    &Blueprint { sidecar, options, pod, webhook, .. }: &Blueprint<'_>,
    certificate: &Certificate,
) -> Vec<String> {
    let wants_client =
        webhook.settings().iter().any(|setting| setting.name.replace(['-', '_'], "").contains("clientca"));
    let adds_flag = sidecar.moved.as_ref().is_some_and(|moved| moved.added.is_some() && moved.setting.starts_with('-'));
    let caveats = [
        (
            options.native,
            "--native needs Kubernetes 1.33: before that, a Service cannot find a native sidecar's port by name",
        ),
        (
            pod.is_on_host_network(),
            "with hostNetwork, both of failopen's ports must be free on each node, and are open there",
        ),
        (wants_client, "if the webhook requires the apiserver's client certificate, a proxy cannot present it"),
        (
            sidecar.pre_stop.is_none(),
            "the webhook keeps its own preStop; calls are lost if that ends before the pod has left the Service",
        ),
        (
            adds_flag && webhook.command_line().next().is_none(),
            "the webhook had no arguments, so the new one replaces any that its image gives",
        ),
    ];
    let caveats = caveats.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned());
    certificate.caveats.iter().cloned().chain(caveats).collect()
}

fn automounts_token(plan: &Plan<'_>, workload: Id) -> bool {
    let (all, pod) = (&plan.manifests, plan.manifests.workload(workload).pod());
    let accounts = all.named(all.object(workload).namespace(), Kind::ServiceAccount, pod.service_account());
    pod.automounts_token().or_else(|| all.object(*accounts.first()?).automounts_token()).unwrap_or(true)
}
