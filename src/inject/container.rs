//! The failopen container, beside a webhook or in a Deployment of its own.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::certificate::Certificate;
use super::environment::{self, Environment};
use super::options::{Amounts, Options, Result};
use super::plan::Plan;
use super::record::{PORT_SYSCTL, Sidecar};
use super::{rbac, shutdown, volumes};
use crate::config::Kubeconfig;
use crate::manifest::value::set;
use crate::manifest::{Container, Hook, Id, POD, Pod, Volume};
use crate::verdict::quantity::Quantity;

const NON_ROOT: u64 = 65532;
const MEBIBYTE: usize = 1 << 20;

pub(super) struct Blueprint<'b> {
    pub sidecar: &'b Sidecar,
    pub options: &'b Options,
    pub port_name: &'b str,
    pub admin_name: &'b str,
    /// The settings that lead to the webhook.
    pub upstream: Vec<(&'static str, String)>,
    pub certificate: &'b Certificate,
    pub hooks: &'b [Hook],
    /// The pod that it goes in, and the webhook's container as it was, which may be in another pod or unknown.
    pub pod: Pod<'b>,
    pub webhook: Container<'b>,
    pub is_beside: bool,
    /// The apiserver mounts a token in each container that has nothing at that path.
    pub automounts_token: bool,
}

/// Puts the container, and what it needs, into a workload.
pub(super) fn install(plan: &mut Plan<'_>, workload: Id, blueprint: &Blueprint<'_>) -> Result<()> {
    let (container, volumes) = build(plan, workload, blueprint)?;
    let field = if blueprint.options.native { "initContainers" } else { "containers" };
    plan.push(workload, &format!("{POD}/{field}"), container)?;
    for volume in volumes {
        let name = Volume(&volume).name().to_owned();
        if plan.manifests.workload(workload).pod().volume(&name).is_none() {
            plan.push(workload, &format!("{POD}/volumes"), volume)?;
            plan.record(workload).volumes.push(name);
        }
    }
    for name in &blueprint.options.pull_secrets {
        if !plan.manifests.workload(workload).pod().has_pull_secret(name) {
            plan.push(workload, &format!("{POD}/imagePullSecrets"), json!({"name": name}))?;
            plan.record(workload).pull_secrets.push(name.clone());
        }
    }
    let lowest = blueprint.sidecar.listen.min(blueprint.sidecar.admin);
    if needs_sysctl(plan.manifests.workload(workload).pod(), lowest)? {
        plan.record(workload).sysctl = true;
        let sysctl = json!({"name": PORT_SYSCTL, "value": lowest.to_string()});
        plan.push(workload, &format!("{POD}/securityContext/sysctls"), sysctl)?;
    }
    Ok(())
}

/// A capability does not reach a process that is not root, but this sysctl is allowed at every security level.
pub(super) fn needs_sysctl(pod: Pod<'_>, port: u16) -> Result<bool> {
    match pod.security().sysctl(PORT_SYSCTL).map(|start| start.parse().unwrap_or(1024)) {
        start if port >= start.unwrap_or(1024) => Ok(false),
        None if !pod.is_on_host_network() => Ok(true),
        _ => Err(format!("only root could listen on port {port} in this pod: choose a higher --port")),
    }
}

/// The container, and the volumes that it mounts.
fn build(plan: &mut Plan<'_>, workload: Id, blueprint: &Blueprint<'_>) -> Result<(Value, Vec<Value>)> {
    let Blueprint { sidecar, options, certificate, pod, webhook, hooks, .. } = *blueprint;
    let (delay, timeout) = shutdown::delay_and_timeout(pod, blueprint.is_beside.then_some(webhook));
    let mut own = vec![
        ("LISTEN_ADDR", format!(":{}", sidecar.listen)),
        ("ADMIN_ADDR", format!(":{}", sidecar.admin)),
        ("SHUTDOWN_DELAY", format!("{delay}s")),
        ("SHUTDOWN_TIMEOUT", format!("{timeout}s")),
    ];
    own.extend(options.cluster.then(|| ("KUBECONFIG", "in-cluster".to_owned())));
    own.extend(sidecar.service.clone().map(|service| ("SERVICE", service)));
    own.extend(volumes::settings(options));
    let ours = [blueprint.upstream.clone(), certificate.settings.clone(), own].concat();
    let Environment { variables, settings, mut notes } = environment::build(ours, options, &sidecar.paths, hooks)?;
    let asked_for = volumes::asked_for(options, &sidecar.name, &mut notes);
    notes.into_iter().for_each(|line| plan.note(line));
    if options.cluster {
        rbac::grant(plan, workload, hooks, &settings.judging)?;
    }

    let (mut mounts, mut volumes) = (certificate.mounts.clone(), certificate.volumes.clone());
    let needs_token = matches!(settings.judging.kubeconfig, Some(Kubeconfig::InCluster));
    for (volume, mount) in volumes::token(needs_token, blueprint.automounts_token).into_iter().chain(asked_for) {
        volumes.push(volume);
        mounts.push(mount);
    }
    let probe = |path, period, failures| {
        let get = json!({"path": path, "port": sidecar.admin});
        json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": 3, "failureThreshold": failures})
    };
    let mut port = json!({"name": blueprint.port_name, "containerPort": sidecar.listen, "protocol": "TCP"});
    set(&mut port, "hostPort", sidecar.moved.as_ref().and_then(|moved| moved.host_port));
    let mut container = json!({
        "name": sidecar.name,
        "image": plan.request.image,
        "env": variables,
        "ports": [port, {"name": blueprint.admin_name, "containerPort": sidecar.admin, "protocol": "TCP"}],
        "readinessProbe": probe("/readyz", 1, 6),
        "livenessProbe": probe("/livez", 10, 6),
        "resources": resources(plan, blueprint, settings.memory_bound())?,
        "securityContext": security_context(blueprint),
        "volumeMounts": mounts,
    });
    if options.native {
        set(&mut container, "restartPolicy", "Always");
        set(&mut container, "startupProbe", probe("/livez", 1, 60));
        set(&mut container, "lifecycle", shutdown::native_lifecycle());
    }
    Ok((container, volumes))
}

fn resources(plan: &mut Plan<'_>, blueprint: &Blueprint<'_>, memory_bound: usize) -> Result<Value> {
    let bound = format!("{}Mi", memory_bound.div_ceil(MEBIBYTE));
    let over = |defaults: &[(&str, &str)], given: &Option<Amounts>| -> BTreeMap<String, String> {
        let defaults = defaults.iter().map(|&(name, amount)| (name.to_owned(), amount.to_owned()));
        defaults.chain(given.iter().flat_map(|amounts| amounts.0.clone())).collect()
    };
    // Throttling would slow every write, but where the webhook has a CPU limit, a quota may well demand one.
    let cpu = (blueprint.is_beside && blueprint.webhook.has_cpu_limit()).then_some(("cpu", "1"));
    let limits = over(&Vec::from_iter(cpu.into_iter().chain([("memory", &*bound)])), &blueprint.options.limits);
    let requests = over(&[("cpu", "25m"), ("memory", "32Mi")], &blueprint.options.requests);
    let nanos = |amount: &String| Quantity::parse(amount).and_then(Quantity::nanos);
    let exceeds = |name: &str, amount: &String| limits.get(name).is_some_and(|limit| nanos(amount) > nanos(limit));
    if let Some((name, _)) = requests.iter().find(|(name, amount)| exceeds(name, amount)) {
        return Err(format!("failopen's request for {name} is above its limit: give both --requests and --limits"));
    }
    if exceeds("memory", &bound) {
        plan.note(format!(
            "warning: under load failopen may need {bound}, which is above its limit; lower MAX_BUFFERED or MAX_CONNECTIONS"
        ));
    }
    Ok(json!({"requests": requests, "limits": limits}))
}

/// The webhook's own user, who can read whatever it wrote. With none named, the image's applies, or OpenShift's.
fn security_context(&Blueprint { pod, webhook, certificate, .. }: &Blueprint<'_>) -> Value {
    let mut context = json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": true,
        "runAsNonRoot": true,
    });
    // Some of OpenShift's constraints refuse any profile, and a pod that has none cannot be under `restricted`.
    let is_confined = webhook.0.is_null() || webhook.security().seccomp().is_some_and(|sort| sort != "Unconfined");
    if is_confined && pod.security().seccomp().is_none() {
        set(&mut context, "seccompProfile", json!({"type": "RuntimeDefault"}));
    }
    set(&mut context, "runAsUser", pod.id_of(webhook, "runAsUser").map(|user| if user == 0 { NON_ROOT } else { user }));
    set(
        &mut context,
        "runAsGroup",
        if certificate.needs_root_group { Some(0) } else { pod.id_of(webhook, "runAsGroup") },
    );
    context
}
