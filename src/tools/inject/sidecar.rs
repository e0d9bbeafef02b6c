//! Adds the container to each webhook's pods.
//!
//! A Service's named `targetPort` is looked up in each pod. So the port's name moves to the sidecar: in an old pod it
//! still means the webhook, and in a new one it means failopen.

use super::certificate::{self, WebhookServer};
use super::container::{self, Blueprint};
use super::layout::{self, Layout};
use super::plan::Plan;
use super::record::Sidecar;
use super::refusal::Result;
use super::route::Route;
use super::site::Site;
use super::switch::{self, Added};
use super::{edit, keep_port, mesh, network_policy, rbac, shutdown};
use crate::tools::manifest::{Id, Kind, PodPort, PortRef, Target, Workload};

/// `is_alone` is false if some other webhook of the input gets a standalone Deployment.
pub(super) fn add(plan: &mut Plan<'_>, routes: &[Route], is_alone: bool) -> Result<()> {
    // Who reaches which port must be settled before any name moves.
    let sites = Site::all(plan, routes);
    // `--keep-port` applies to every webhook, so it is offered only if it would work for all.
    let may_keep_port = is_alone && !plan.request.takes_back("keep-port") && sites.iter().all(|it| it.can_keep_port);
    let mut added = Vec::new();
    for site in &sites {
        let who = plan.manifests.object(site.target.workload).to_string();
        let services = site.service_ports.iter().map(|it| it.service);
        added.push(add_one(plan, site, may_keep_port).map_err(|refusal| refusal.about(&who).against(services))?);
    }
    routes.iter().try_for_each(|route| {
        switch::to_sidecars(plan, route, &added).map_err(|refusal| refusal.against([route.service_port.service]))
    })
}

fn add_one(plan: &mut Plan<'_>, site: &Site, may_keep_port: bool) -> Result<Added> {
    let (target, id) = (&site.target, site.target.workload);
    let (before, who) = (plan.manifests.object(id).0.clone(), plan.manifests.object(id).to_string());
    let pod = Workload(&before).pod();
    let gone = || format!("the container {} is gone: run uninject first", target.container);
    let webhook = pod.container(&target.container).ok_or_else(gone)?;
    let options = plan.options_over(plan.earlier.get(&id));
    let earlier = plan.earlier.get(&id).and_then(|it| it.sidecars.iter().find(|it| it.port == target.port)).cloned();
    let Layout { mut sidecar, port_name, admin_name, moving } =
        layout::choose(plan, site, (pod, webhook), &options, earlier.as_ref())?;
    let earlier = earlier.unwrap_or_default();
    let server = WebhookServer::new(&plan.manifests, Some(target), site.service_ports.clone()).ok_or_else(gone)?;
    let certificate = certificate::find(plan, &server, &options, &earlier.secrets, false)?;
    sidecar.secrets = certificate.secrets.clone();
    if options.follows_hooks() {
        sidecar.service = rbac::service(plan, &site.service_ports, &site.hooks, earlier.service.as_deref())?;
    }

    let workload = plan.value_mut(id)?;
    sidecar.mesh_lists = mesh::extend(workload, target.port, sidecar.listen);
    let edited = edit::container_mut(workload, &target.container).ok_or_else(gone)?;
    sidecar.moved = moving.map(|(statement, to)| keep_port::apply(edited, statement, target.port, to));
    if let Some((from, to)) = &sidecar.renamed {
        // Renamed, since `kubectl apply` would not drop a name from an object that something else created.
        edit::change_port(edited, PortRef::Name(from), PortRef::Name(to));
    }
    sidecar.pre_stop = shutdown::hold(edited, sidecar.admin, pod.is_on_host_network());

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
        drains_after: shutdown::held_by(webhook),
        automounts_token: automounts_token(plan, id),
    };
    let Sidecar { name, listen, container: behind, .. } = &sidecar;
    let (port, files) = (sidecar.upstream_port(), certificate.describe());
    plan.notes.add(&who, format!("{name} listens on {listen}, in front of {behind}:{port}, with {files}"));
    container::install(plan, id, &blueprint)?;
    caveats(&blueprint).for_each(|caveat| plan.notes.warn(&who, caveat));
    admit(plan, site, &sidecar, &port_name, may_keep_port && options.port.is_none())?;

    let added =
        Added { target: target.clone(), listen: sidecar.listen, port_name, took_name: sidecar.renamed.is_some() };
    plan.record(id).runtime_labels = plan.manifests.assumed_labels(id).cloned().unwrap_or_default();
    plan.record(id).options = Some(options);
    plan.record(id).sidecars.push(sidecar);
    Ok(added)
}

/// Lets whoever could reach the webhook reach failopen.
fn admit(plan: &mut Plan<'_>, site: &Site, sidecar: &Sidecar, port_name: &str, may_keep_port: bool) -> Result<()> {
    let Target { workload, port, .. } = site.target;
    if let Some(moved) = &sidecar.moved {
        let (setting, to) = (&moved.setting, moved.to);
        plan.notes.add(
            plan.manifests.object(workload),
            format!("failopen takes port {port}, and {setting} moves the webhook to {to}; --no-keep-port leaves it"),
        );
        return Ok(());
    }
    let old = PodPort { number: port, name: sidecar.renamed.as_ref().map(|(name, _)| name.as_str()) };
    network_policy::extend(plan, workload, old, PodPort { number: sidecar.listen, name: Some(port_name) })?;
    if site.is_dialled_directly {
        network_policy::extend(plan, workload, old, PodPort { name: None, ..old })?;
    }
    network_policy::report_others(plan, workload, (port, sidecar.listen), may_keep_port);
    Ok(())
}

fn caveats(&Blueprint { sidecar, pod, webhook, .. }: &Blueprint<'_>) -> impl Iterator<Item = &'static str> + use<> {
    let adds_flag = sidecar.moved.as_ref().is_some_and(|moved| moved.added.is_some() && moved.setting.starts_with('-'));
    let caveats = [
        (
            pod.is_on_host_network(),
            "with hostNetwork, both of failopen's ports must be free on each node, and are open there",
        ),
        (
            sidecar.pre_stop.is_none(),
            "the webhook keeps its own preStop; calls are lost if that ends before the pod has left the Service",
        ),
        (
            adds_flag && webhook.command_line().next().is_none(),
            "the webhook had no arguments, so the new one replaces any that its image gives",
        ),
    ];
    caveats.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text)
}

fn automounts_token(plan: &Plan<'_>, workload: Id) -> bool {
    let (all, pod) = (&plan.manifests, plan.manifests.workload(workload).pod());
    let accounts = all.named(all.object(workload).namespace(), Kind::ServiceAccount, pod.service_account());
    pod.automounts_token().or_else(|| all.object(*accounts.first()?).automounts_token()).unwrap_or(true)
}
