//! Adds the container to each webhook's pods.
//!
//! A Service's named `targetPort` is looked up in each pod. So the port's name moves to the sidecar: in an old pod it
//! still means the webhook, and in a new one it means failopen.

use serde_json::Value;

use super::certificate::{self, Certificate};
use super::container::{self, Blueprint};
use super::hooks::{self, Hook};
use super::network_policy::{self, PodPort};
use super::object::{self, Object, POD, at, containers, describe, free_name, list, text};
use super::ports::{self, Ports};
use super::record::{self, Sidecar};
use super::route::Route;
use super::service::{self, Entrance, Target};
use super::switch::{self, Added};
use super::{Options, Plan, Result};

/// A port that is to get a sidecar, and who reaches it now.
struct Site {
    target: Target,
    hooks: Vec<Hook>,
    /// Some Service will go on dialling the webhook's port by number.
    is_dialled_directly: bool,
}

pub(super) fn add(plan: &mut Plan<'_>, routes: &[Route]) -> Result<()> {
    // Who reaches which port must be settled before any name moves.
    let site = |target: Target| Site {
        hooks: plan.hooks.iter().filter(|hook| hook.targets.contains(&target)).cloned().collect(),
        is_dialled_directly: has_direct_service(plan, routes, &target),
        target,
    };
    let sites: Vec<_> = targets(plan, routes).into_iter().map(site).collect();
    let added = sites.iter().map(|site| add_one(plan, site)).collect::<Result<Vec<_>>>()?;
    routes.iter().try_for_each(|route| switch::to_sidecars(plan, route, &added))
}

/// Each port once. Those that had a sidecar before come first, and so keep their names.
fn targets(plan: &Plan<'_>, routes: &[Route]) -> Vec<Target> {
    let earlier = (0..plan.objects.len()).flat_map(|workload| {
        let record = plan.earlier(workload).filter(|record| !record.is_deployment());
        let sidecars = record.into_iter().flat_map(|record| &record.sidecars);
        sidecars.map(move |sidecar| Target { workload, container: sidecar.container.clone(), port: sidecar.port })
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
    let workload = plan.value(target.workload);
    let mut services = plan.beside(workload, &["Service"]).filter(|(_, service)| service::selects(service, workload));
    services.any(|(index, service)| {
        service::tcp_ports(service).any(|port| {
            service::target_port(service, port) == Some(target.port.into())
                && !routes.iter().any(|route| route.entrance() == Entrance { service: index, port })
        })
    })
}

fn add_one(plan: &mut Plan<'_>, site: &Site) -> Result<Added> {
    let target = &site.target;
    let Object { value: workload, earlier, record, .. } = plan.object(target.workload)?.clone();
    let who = describe(&workload);
    let context = |problem: String| format!("{who}: {problem}");
    let Some(webhook) = object::container(&workload, &target.container) else {
        return Err(context(format!("the container {} is gone: run uninject first", target.container)));
    };
    let options = plan.options(earlier.as_ref(), &workload, webhook);
    if options != plan.options(None, &workload, webhook) {
        plan.note(context("kept the options of the earlier run; --set NAME= takes a setting back".to_owned()));
    }
    let number = 1 + record.map_or(0, |record| record.sidecars.len());
    let (sidecar, port_name) = lay_out(plan, site, webhook, &options, number).map_err(context)?;
    let certificate = certificate::find(plan, &workload, webhook, &options)?;
    let blueprint = Blueprint {
        sidecar: &sidecar,
        options: &options,
        port_name: &port_name,
        // A port's name has 15 characters at most.
        admin_name: &if number == 1 { "failopen-admin".to_owned() } else { format!("failopen-adm-{number}") },
        upstream: vec![("UPSTREAM", format!("https://127.0.0.1:{}", target.port))],
        certificate: &certificate,
        hooks: &site.hooks,
        pod: at(&workload, POD),
        webhook,
        automounts_token: automounts_token(plan, &workload),
    };
    let (container, volumes) = container::build(plan, &blueprint).map_err(context)?;
    let Sidecar { name, listen, container: behind, port, .. } = &sidecar;
    plan.note(format!("{who}: {name} listens on {listen}, in front of {behind}:{port}, with {}", certificate.cert));
    for caveat in caveats(&workload, webhook, &options, &certificate) {
        plan.note(format!("warning: {who}: {caveat}"));
    }

    let old = PodPort { number: target.port, name: sidecar.renamed.as_ref().map(|(name, _)| name.as_str()) };
    network_policy::extend(plan, &workload, old, PodPort { number: sidecar.listen, name: Some(&port_name) })?;
    if site.is_dialled_directly {
        network_policy::extend(plan, &workload, old, PodPort { name: None, ..old })?;
    }
    let object = plan.object(target.workload)?;
    if let Some((from, to)) = &sidecar.renamed
        && let Some(webhook) = object::container_mut(&mut object.value, &target.container)
    {
        // Renamed, since `kubectl apply` would not drop a name from an object that something else created.
        record::rename_port(webhook, from, to);
    }
    container::install(object, container, volumes, &sidecar).map_err(context)?;
    let added =
        Added { target: target.clone(), listen: sidecar.listen, port_name, took_name: sidecar.renamed.is_some() };
    object.record().options = Some(options);
    object.record().sidecars.push(sidecar);
    Ok(added)
}

/// Chooses names and ports for a pod's sidecar of this `number`. Also returns the name of the port that it serves on.
fn lay_out(
    plan: &Plan<'_>,
    site: &Site,
    webhook: &Value,
    options: &Options,
    number: usize,
) -> Result<(Sidecar, String)> {
    let Target { workload: index, container, port } = site.target.clone();
    let workload = plan.value(index);
    let name = if number == 1 { "failopen".to_owned() } else { format!("failopen-{number}") };
    refuse_the_impossible(workload, webhook, port, &name)?;
    if number > 1 && (options.port.is_some() || options.settings.contains_key("ADMIN_ADDR")) {
        return Err("each of its webhook ports needs a sidecar: leave out --port and ADMIN_ADDR".to_owned());
    }

    let before = plan.earlier(index).and_then(|record| record.sidecars.iter().find(|sidecar| sidecar.port == port));
    let mut ports = Ports::of(plan, workload);
    ports.reserve(port);
    let listen = ports.take(options.port, before.map_or(ports::LISTEN, |sidecar| sidecar.listen))?;
    let admin = ports.take(container::admin_port(options)?, before.map_or(ports::ADMIN, |sidecar| sidecar.admin))?;

    let declared = containers(workload).flat_map(|container| list(container, "/ports"));
    let names: Vec<_> = declared.map(|port| text(port, "/name")).collect();
    let is_served =
        |declared: &&Value| object::port(declared, "/containerPort") == Some(port) && object::is_tcp(declared);
    let old_name = list(webhook, "/ports").iter().find(is_served).map_or("", |port| text(port, "/name"));
    if !old_name.is_empty() && names.iter().filter(|name| **name == old_name).count() > 1 {
        return Err(format!("two containers have a port named {old_name}: rename one"));
    }
    let free = |stem| free_name(stem, |name| names.contains(&name));
    let (port_name, renamed) = match old_name {
        "" => (free("failopen"), None),
        _ => (old_name.to_owned(), Some((old_name.to_owned(), free("upstream")))),
    };
    let ignore_paths = hooks::ignore_paths(&site.hooks, before);
    Ok((Sidecar { name, container, port, listen, admin, renamed, ignore_paths }, port_name))
}

fn refuse_the_impossible(workload: &Value, webhook: &Value, port: u16, name: &str) -> Result<()> {
    let pod = at(workload, POD);
    let mut all = list(pod, "/containers").iter().chain(list(pod, "/initContainers"));
    if all.any(|container| text(container, "/name") == name) {
        return Err(format!("it already has a container named {name}, which inject did not add"));
    }
    if text(pod, "/os/name") == "windows" {
        return Err("failopen does not run on Windows: use --standalone".to_owned());
    }
    if listens_on_pod_address(webhook, port) {
        return Err("the webhook listens on the pod's address alone, and not on loopback: use --standalone".to_owned());
    }
    Ok(())
}

fn listens_on_pod_address(webhook: &Value, port: u16) -> bool {
    let is_pod_ip = |variable: &&Value| text(variable, "/valueFrom/fieldRef/fieldPath") == "status.podIP";
    list(webhook, "/env").iter().filter(is_pod_ip).any(|variable| {
        let address = format!("$({}):{port}", text(variable, "/name"));
        object::settings(webhook).iter().any(|(name, value)| *value == address && !name.contains("advertise"))
    })
}

fn caveats(workload: &Value, webhook: &Value, options: &Options, certificate: &Certificate) -> Vec<&'static str> {
    let mut caveats = Vec::from_iter(certificate.caveat);
    if options.native {
        caveats
            .push("--native needs Kubernetes 1.33: before that, a Service cannot find a native sidecar's port by name");
    }
    if ports::is_on_host_network(workload) {
        caveats.push("with hostNetwork, both of failopen's ports must be free on each node, and are open there");
    }
    if object::settings(webhook).iter().any(|(name, _)| name.replace(['-', '_'], "").contains("clientca")) {
        caveats.push("if the webhook requires the apiserver's client certificate, a proxy cannot present it");
    }
    caveats
}

fn automounts_token(plan: &Plan<'_>, workload: &Value) -> bool {
    let pod = at(workload, POD);
    let account = plan
        .beside(workload, &["ServiceAccount"])
        .find(|(_, account)| object::name(account) == text(pod, "/serviceAccountName"));
    let owners = [pod].into_iter().chain(account.map(|(_, account)| account));
    owners.filter_map(|owner| at(owner, "/automountServiceAccountToken").as_bool()).next().unwrap_or(true)
}
