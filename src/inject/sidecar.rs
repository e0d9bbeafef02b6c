//! Adds the container to each webhook's pods, and points Services at it without breaking the pods that lack it.
//!
//! A Service's named `targetPort` is looked up in each pod. So the port's name moves to the sidecar: in an old pod it
//! still means the webhook, and in a new one it means failopen.

use serde_json::{Value, json};

use super::container::{self, Blueprint};
use super::hooks::{self, Hook};
use super::object::{self, Object, POD, at, containers, describe, free_name, list, list_mut, text};
use super::ports::{self, Ports};
use super::record::{self, PORT_SYSCTL, Sidecar};
use super::route::{self, Route, Target};
use super::{Plan, Result, certificate, network_policy};

/// A sidecar that has been added.
struct Added {
    target: Target,
    listen: u16,
    port_name: String,
    /// Old pods have a port of that name too.
    took_name: bool,
}

pub(super) fn add(plan: &mut Plan<'_>, routes: &[Route]) -> Result<()> {
    let mut targets: Vec<Target> = Vec::new();
    let earlier = plan.objects.iter().enumerate().flat_map(|(workload, object)| {
        let sidecars =
            object.earlier.iter().filter(|record| !record.is_deployment()).flat_map(|record| &record.sidecars);
        sidecars.map(move |sidecar| Target { workload, container: sidecar.container.clone(), port: sidecar.port })
    });
    // Earlier sidecars come first, and so keep their names.
    for target in earlier.chain(routes.iter().flat_map(|route| route.targets.clone())) {
        if !targets.iter().any(|other| (other.workload, other.port) == (target.workload, target.port)) {
            targets.push(target);
        }
    }
    // Who reaches which port must be settled before any name moves.
    let callers: Vec<_> =
        targets.iter().map(|target| (hooks_of(plan, target), has_direct_service(plan, routes, target))).collect();
    let mut added = Vec::new();
    for (target, (hooks, is_dialled_directly)) in targets.into_iter().zip(callers) {
        added.push(add_one(plan, target, &hooks, is_dialled_directly)?);
    }
    routes.iter().try_for_each(|route| switch_service(plan, route, &added))
}

fn hooks_of(plan: &Plan<'_>, target: &Target) -> Vec<Hook> {
    plan.hooks.iter().filter(|hook| hook.targets.contains(target)).cloned().collect()
}

/// Whether some other Service goes on dialling the webhook's port by number.
fn has_direct_service(plan: &Plan<'_>, routes: &[Route], target: &Target) -> bool {
    let mut services = plan.beside(plan.value(target.workload), &["Service"]);
    services.any(|(index, service)| {
        let mut numbers = list(service, "/spec/ports").iter().filter_map(|port| object::port(port, "/port"));
        route::selects(service, plan.value(target.workload))
            && numbers.any(|port| {
                route::target_port(service, port) == Some(target.port.into())
                    && !routes.iter().any(|route| (route.service, route.port) == (index, port))
            })
    })
}

fn add_one(plan: &mut Plan<'_>, target: Target, hooks: &[Hook], is_dialled_directly: bool) -> Result<Added> {
    let Object { value: workload, earlier, record, .. } = plan.object(target.workload)?.clone();
    let (pod, who) = (at(&workload, POD), describe(&workload));
    let context = |problem: String| format!("{who}: {problem}");
    let webhook = containers(&workload).find(|container| text(container, "/name") == target.container);
    let webhook =
        webhook.ok_or_else(|| context(format!("the container {} is gone: run uninject first", target.container)))?;
    let options = plan.options(earlier.as_ref(), &workload, webhook);
    if options != plan.options(None, &workload, webhook) {
        plan.note(format!("{who}: kept the options of the earlier run; --set NAME= takes a setting back"));
    }
    let count = record.map_or(0, |record| record.sidecars.len());
    let before = earlier.iter().flat_map(|record| &record.sidecars).find(|sidecar| sidecar.port == target.port);
    let suffix = if count == 0 { String::new() } else { format!("-{}", count + 1) };
    let name = format!("failopen{suffix}");
    refuse_the_impossible(&workload, webhook, target.port, &name).map_err(context)?;
    if count > 0 && (options.port.is_some() || options.settings.contains_key("ADMIN_ADDR")) {
        return Err(context("each of its webhook ports needs a sidecar: leave out --port and ADMIN_ADDR".to_owned()));
    }

    let mut ports = Ports::of(plan, plan.value(target.workload));
    ports.take(Some(target.port), 0).ok();
    let listen = ports.take(options.port, before.map_or(ports::LISTEN, |sidecar| sidecar.listen)).map_err(context)?;
    let admin = ports
        .take(container::admin_port(&options)?, before.map_or(ports::ADMIN, |sidecar| sidecar.admin))
        .map_err(context)?;
    let names: Vec<_> =
        containers(&workload).flat_map(|container| list(container, "/ports")).map(|port| text(port, "/name")).collect();
    let declared = list(webhook, "/ports")
        .iter()
        .find(|port| object::port(port, "/containerPort") == Some(target.port) && object::is_tcp(port));
    let old_name = declared.map(|port| text(port, "/name")).filter(|name| !name.is_empty());
    if names.iter().filter(|name| Some(**name) == old_name).count() > 1 {
        return Err(context(format!("two containers have a port named {}: rename one", old_name.unwrap_or_default())));
    }
    let free = |stem| free_name(stem, |name| names.contains(&name));
    let port_name = old_name.map_or_else(|| free("failopen"), str::to_owned);
    let sidecar = Sidecar {
        renamed: old_name.map(|name| (name.to_owned(), free("upstream"))),
        ignore_paths: before
            .filter(|_| hooks.is_empty())
            .map_or_else(|| hooks::ignore_paths(hooks), |sidecar| sidecar.ignore_paths.clone()),
        name,
        container: target.container.clone(),
        port: target.port,
        listen,
        admin,
    };

    let certificate = certificate::find(plan, &workload, webhook, &options)?;
    let automounts_token = automounts_token(plan, &workload);
    let blueprint = Blueprint {
        sidecar: &sidecar,
        options: &options,
        port_name: &port_name,
        // A port's name has 15 characters at most.
        admin_name: &if count == 0 { "failopen-admin".to_owned() } else { format!("failopen-adm{suffix}") },
        upstream: vec![("UPSTREAM", format!("https://127.0.0.1:{}", target.port))],
        certificate: &certificate,
        hooks,
        pod,
        webhook,
        automounts_token,
    };
    let (container, volumes) = container::build(plan, blueprint).map_err(context)?;
    plan.note(format!(
        "{who}: {} listens on {listen}, in front of {}:{}, with {}",
        sidecar.name, target.container, target.port, certificate.cert
    ));
    let caveats = [
        certificate.caveat,
        options.native.then_some(
            "--native needs Kubernetes 1.33: before that, a Service cannot find a native sidecar's port by name",
        ),
        ports::is_on_host_network(&workload)
            .then_some("with hostNetwork, both of failopen's ports must be free on each node, and are open there"),
        object::settings(webhook)
            .iter()
            .any(|(name, _)| name.replace(['-', '_'], "").contains("clientca"))
            .then_some("if the webhook requires the apiserver's client certificate, a proxy cannot present it"),
    ];
    caveats.into_iter().flatten().for_each(|caveat| plan.note(format!("warning: {who}: {caveat}")));

    network_policy::extend(plan, &workload, (target.port, old_name), (listen, Some(&port_name)))?;
    if is_dialled_directly {
        network_policy::extend(plan, &workload, (target.port, old_name), (target.port, None))?;
    }
    let object = plan.object(target.workload)?;
    if let (Some((from, to)), Some(webhook)) =
        (&sidecar.renamed, object::container_mut(&mut object.value, &target.container))
    {
        // Renamed, since `kubectl apply` would not drop a name from an object that something else created.
        record::rename_port(webhook, from, to);
    }
    install(object, container, volumes, &sidecar).map_err(context)?;
    object.record().options = Some(options);
    object.record().sidecars.push(sidecar);
    Ok(Added { took_name: old_name.is_some(), target, listen, port_name })
}

fn refuse_the_impossible(workload: &Value, webhook: &Value, port: u16, name: &str) -> Result<()> {
    let pod = at(workload, POD);
    if list(pod, "/containers")
        .iter()
        .chain(list(pod, "/initContainers"))
        .any(|container| text(container, "/name") == name)
    {
        return Err(format!("it already has a container named {name}, which inject did not add"));
    }
    if text(pod, "/os/name") == "windows" {
        return Err("failopen does not run on Windows: use --standalone".to_owned());
    }
    let pod_ips = list(webhook, "/env")
        .iter()
        .filter(|variable| text(variable, "/valueFrom/fieldRef/fieldPath") == "status.podIP");
    let mut addresses = pod_ips.map(|variable| format!("$({}):{port}", text(variable, "/name")));
    if addresses.any(|address| {
        object::settings(webhook).iter().any(|(name, value)| *value == address && !name.contains("advertise"))
    }) {
        return Err("the webhook listens on the pod's address alone, and not on loopback: use --standalone".to_owned());
    }
    Ok(())
}

fn automounts_token(plan: &Plan<'_>, workload: &Value) -> bool {
    let pod = at(workload, POD);
    let account = plan
        .beside(workload, &["ServiceAccount"])
        .find(|(_, account)| object::name(account) == text(pod, "/serviceAccountName"));
    let owners = [pod].into_iter().chain(account.map(|(_, account)| account));
    owners.filter_map(|owner| at(owner, "/automountServiceAccountToken").as_bool()).next().unwrap_or(true)
}

/// Puts a container and what it needs into a workload.
pub(super) fn install(object: &mut Object, container: Value, volumes: Vec<Value>, sidecar: &Sidecar) -> Result<()> {
    let field = if container.get("restartPolicy").is_some() { "initContainers" } else { "containers" };
    object.push(&format!("{POD}/{field}"), container)?;
    for volume in volumes {
        let name = text(&volume, "/name").to_owned();
        if !list(at(&object.value, POD), "/volumes").iter().any(|other| text(other, "/name") == name) {
            object.push(&format!("{POD}/volumes"), volume)?;
            object.record().volumes.push(name);
        }
    }
    // A capability does not reach a process that is not root, but this sysctl is allowed at every security level.
    let (sysctls, lowest) = (format!("{POD}/securityContext/sysctls"), sidecar.listen.min(sidecar.admin));
    let existing = list(&object.value, &sysctls).iter().find(|sysctl| text(sysctl, "/name") == PORT_SYSCTL);
    match existing.map(|sysctl| text(sysctl, "/value").parse().unwrap_or(1024)) {
        start if lowest >= start.unwrap_or(1024) => Ok(()),
        None if !ports::is_on_host_network(&object.value) => {
            object.record().sysctl = true;
            object.push(&sysctls, json!({"name": PORT_SYSCTL, "value": lowest.to_string()}))
        }
        _ => Err(format!("only root could listen on port {lowest} in this pod: choose a higher --port")),
    }
}

fn switch_service(plan: &mut Plan<'_>, route: &Route, added: &[Added]) -> Result<()> {
    let service = plan.object(route.service)?;
    let who = describe(&service.value);
    let was_switched =
        service.earlier.iter().flat_map(|record| &record.target_ports).any(|(port, _)| *port == route.port);
    let behind: Vec<_> = added.iter().filter(|added| route.targets.contains(&added.target)).collect();
    let (Some(first), Some(Value::Number(_))) = (behind.first(), route::target_port(&service.value, route.port)) else {
        return Ok(());
    };
    let share_name = behind.iter().all(|added| added.port_name == first.port_name);
    let is_safe = share_name && behind.iter().all(|added| added.took_name);
    if !is_safe && !was_switched && !plan.request.switch_service {
        plan.note(format!(
            "{who}: not switched yet, since the webhook's port has no name that old and new pods share. \
             Once the rollout is done, run this again with --switch-service"
        ));
        return Ok(());
    }
    let target: Value = match share_name {
        true => first.port_name.clone().into(),
        false if behind.iter().all(|added| added.listen == first.listen) => first.listen.into(),
        false => {
            return Err(format!("{who}: its workloads' sidecars share neither a port name nor a number: give --port"));
        }
    };
    plan.note(format!("{who}: port {} now targets {target}", route.port));
    retarget(plan.object(route.service)?, route.port, &target);
    Ok(())
}

pub(super) fn retarget(service: &mut Object, number: u16, target: &Value) {
    let ports = list_mut(&mut service.value, "/spec/ports");
    let Some(port) = ports.filter(|port| object::port(port, "/port") == Some(number)).find(|port| object::is_tcp(port))
    else {
        return;
    };
    let was = at(port, "/targetPort").clone();
    object::set(port, "targetPort", target.clone());
    service.record().target_ports.push((number, was));
}
