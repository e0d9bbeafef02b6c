//! The failopen container, beside a webhook or in a Deployment of its own.

use serde_json::{Value, json};

use super::certificate::Certificate;
use super::environment::{self, Environment};
use super::options::Options;
use super::plan::Plan;
use super::record::{PORT_SYSCTL, Sidecar};
use super::refusal::Result;
use super::{network_policy, ports, rbac, resources, shutdown, volumes};
use crate::sidecar::config::Kubeconfig;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Container, Hook, Id, POD, Pod, Volume};

const NON_ROOT: u64 = 65532;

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
    /// The admin port of another sidecar, which the webhook's preStop must also wait for.
    pub drains_after: Option<u16>,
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
    let Blueprint { sidecar, options, .. } = blueprint;
    let needed = ports::needs_sysctl(plan.manifests.workload(workload).pod(), sidecar.listen.min(sidecar.admin));
    if needed.map_err(|refusal| refusal.cured_by(options.undo_choice_of_port()))? {
        plan.record(workload).sysctl = true;
        // A runtime may open every port by default. Any other value would then close those below it to the webhook.
        plan.push(workload, &format!("{POD}/securityContext/sysctls"), json!({"name": PORT_SYSCTL, "value": "0"}))?;
    }
    note_options(plan, workload, blueprint);
    Ok(())
}

/// Says which options come from an earlier run, and what a CA's key costs.
fn note_options(plan: &mut Plan<'_>, workload: Id, Blueprint { options, certificate, .. }: &Blueprint<'_>) {
    let (who, asked) = (plan.manifests.object(workload), plan.request.options.flags());
    let mut kept: Vec<_> = options.flags().into_iter().filter(|flag| !asked.contains(flag)).collect();
    kept.extend(certificate.secrets.flags().filter(|_| certificate.is_kept));
    if !kept.is_empty() {
        let kept = kept.join(", ");
        plan.notes.add(who, format!("kept from the earlier run: {kept}. A flag's --no- form takes it back"));
    }
    if let Some(name) = &certificate.secrets.ca_secret {
        plan.notes.warn(
            format!("Secret {name}"),
            "--ca-secret hands failopen the private key of the CA. Whoever controls that container can sign any \
             certificate that this CA is trusted for",
        );
    }
}

/// The container, and the volumes that it mounts.
fn build(plan: &mut Plan<'_>, workload: Id, blueprint: &Blueprint<'_>) -> Result<(Value, Vec<Value>)> {
    let Blueprint { sidecar, options, certificate, pod, webhook, hooks, .. } = *blueprint;
    let (delay, timeout) = shutdown::delay_and_timeout(pod, blueprint.is_beside.then_some(webhook));
    let mut own = vec![
        ("LISTEN_ADDR", format!(":{}", sidecar.listen)),
        ("ADMIN_ADDR", format!(":{}", sidecar.admin)),
        ("STATUS", "loopback".to_owned()),
        ("SHUTDOWN_DELAY", format!("{delay}s")),
        ("SHUTDOWN_TIMEOUT", format!("{timeout}s")),
    ];
    own.extend(blueprint.drains_after.map(|port| ("SHUTDOWN_AFTER", port.to_string())));
    own.extend(options.uses_cluster().then(|| ("KUBECONFIG", "in-cluster".to_owned())));
    own.extend(sidecar.service.clone().map(|service| ("SERVICE", service)));
    own.extend(volumes::settings(options));
    let ours = [blueprint.upstream.clone(), certificate.settings.clone(), own].concat();
    let Environment { variables, settings } = environment::build(plan, ours, options, &sidecar.paths, hooks)?;
    let asked_for = volumes::asked_for(options, &sidecar.name, &mut plan.notes);
    if options.uses_cluster() {
        rbac::grant(plan, workload, hooks, &settings)?;
    }

    let (mut mounts, mut volumes) = (certificate.mounts.clone(), certificate.volumes.clone());
    let needs_token = matches!(settings.judging.kubeconfig, Some(Kubeconfig::InCluster));
    if needs_token && blueprint.is_beside {
        network_policy::warn_of_closed_apiserver(plan, workload);
    }
    for (volume, mount) in volumes::token(needs_token, blueprint.automounts_token).into_iter().chain(asked_for) {
        volumes.push(volume);
        mounts.push(mount);
    }
    let [readiness, liveness, startup] = probes(sidecar.admin);
    let mut port = json!({"name": blueprint.port_name, "containerPort": sidecar.listen, "protocol": "TCP"});
    set(&mut port, "hostPort", sidecar.moved.as_ref().and_then(|moved| moved.host_port));
    // Throttling would slow every write, but where the webhook has a CPU limit, a quota may well demand one.
    let needs_cpu_limit = blueprint.is_beside && webhook.has_cpu_limit();
    let mut container = json!({
        "name": sidecar.name,
        "image": plan.request.image,
        "env": variables,
        "ports": [port, {"name": blueprint.admin_name, "containerPort": sidecar.admin, "protocol": "TCP"}],
        "readinessProbe": readiness,
        "livenessProbe": liveness,
        "resources": resources::reserve(plan, workload, options, needs_cpu_limit, settings.memory_bound())?,
        "securityContext": security_context(blueprint),
        "volumeMounts": mounts,
    });
    if options.native {
        set(&mut container, "restartPolicy", "Always");
        set(&mut container, "startupProbe", startup);
        set(&mut container, "lifecycle", shutdown::native_lifecycle());
    }
    Ok((container, volumes))
}

/// For readiness, liveness and start-up. A frozen sidecar holds every call that it gets, so the first two act soon. But
/// one that is short of CPU can take over a second to answer, and must be neither taken out nor killed for that.
fn probes(admin_port: u16) -> [Value; 3] {
    let probe = |path, period, timeout, failures| {
        let get = json!({"path": path, "port": admin_port});
        json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": timeout, "failureThreshold": failures})
    };
    let mut liveness = probe("/livez", 3, 3, 5);
    // A sidecar that cannot answer a probe cannot drain either.
    set(&mut liveness, "terminationGracePeriodSeconds", 1);
    [probe("/readyz", 1, 2, 3), liveness, probe("/livez", 1, 3, 60)]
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
