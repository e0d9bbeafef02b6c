//! The failopen container, beside a webhook or in a Deployment of its own.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::certificate::Certificate;
use super::hooks::Hook;
use super::object::{Object, POD, at, list, set, text};
use super::options::Options;
use super::record::{PORT_SYSCTL, Sidecar};
use super::{Plan, Result, ports};
use crate::config::table::PREFIX;
use crate::config::values::Listen;
use crate::config::{Kubeconfig, Settings};
use crate::policy::Policy;

/// In a setting, the namespace that the pod turns out to be in.
pub(super) const OWN_NAMESPACE: &str = "$(POD_NAMESPACE)";
const TOKEN_DIRECTORY: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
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
    /// The spec of the pod that it goes in, and the webhook's container there, or null.
    pub pod: &'b Value,
    pub webhook: &'b Value,
    /// The apiserver mounts a token in each container that has nothing at that path.
    pub automounts_token: bool,
}

/// The port of `--set ADMIN_ADDR`, if it is given.
pub(super) fn admin_port(options: &Options) -> Result<Option<u16>> {
    let reachable = |listen: &Listen| listen.ip.is_none_or(|ip| ip.is_unspecified()) && listen.port != 0;
    let port = |text: &String| Listen::parse(text.trim()).ok().filter(reachable).map(|listen| listen.port);
    let problem = || "FAILOPEN_ADMIN_ADDR must be :PORT, for the kubelet to probe it".to_owned();
    options.settings.get("ADMIN_ADDR").map(|text| port(text).ok_or_else(problem)).transpose()
}

/// The container, and the volumes that it mounts.
pub(super) fn build(plan: &mut Plan<'_>, blueprint: &Blueprint<'_>) -> Result<(Value, Vec<Value>)> {
    let Blueprint { sidecar, options, certificate, pod, webhook, .. } = *blueprint;
    let (env, settings) = environment(plan, blueprint)?;
    let (mut mounts, mut volumes) = (certificate.mounts.clone(), certificate.volumes.clone());
    let needs_token = matches!(settings.judging.kubeconfig, Some(Kubeconfig::InCluster));
    if let Some(volume) = token_volume(needs_token, blueprint.automounts_token) {
        mounts.push(json!({"name": at(&volume, "/name"), "mountPath": TOKEN_DIRECTORY, "readOnly": true}));
        volumes.push(volume);
    }
    let mut limits = json!({"memory": format!("{}Mi", settings.memory_bound().div_ceil(MEBIBYTE))});
    // Throttling would slow every write, but where the webhook has a CPU limit, a quota may well demand one.
    set(&mut limits, "cpu", (!at(webhook, "/resources/limits/cpu").is_null()).then_some("1"));
    let probe = |path, period, failures| {
        let get = json!({"path": path, "port": sidecar.admin});
        json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": 3, "failureThreshold": failures})
    };
    let mut container = json!({
        "name": sidecar.name,
        "image": plan.request.image,
        "env": env,
        "ports": [
            {"name": blueprint.port_name, "containerPort": sidecar.listen, "protocol": "TCP"},
            {"name": blueprint.admin_name, "containerPort": sidecar.admin, "protocol": "TCP"},
        ],
        "readinessProbe": probe("/readyz", 2, 3),
        "livenessProbe": probe("/livez", 10, 6),
        "resources": {"requests": {"cpu": "25m", "memory": "32Mi"}, "limits": limits},
        "securityContext": security_context(pod, webhook, certificate),
        "volumeMounts": mounts,
    });
    if options.native {
        set(&mut container, "restartPolicy", "Always");
        set(&mut container, "startupProbe", probe("/livez", 1, 60));
    }
    Ok((container, volumes))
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

/// The container's `env`, and what the server will make of it.
fn environment(plan: &mut Plan<'_>, blueprint: &Blueprint<'_>) -> Result<(Vec<Value>, Settings)> {
    let Blueprint { sidecar, options, certificate, pod, webhook, .. } = *blueprint;
    let (delay, timeout) = shutdown(pod, webhook, options.native);
    let mut ours = blueprint.upstream.clone();
    ours.extend([
        ("TLS_CERT", certificate.cert.clone()),
        ("TLS_KEY", certificate.key.clone()),
        ("LISTEN_ADDR", format!(":{}", sidecar.listen)),
        ("ADMIN_ADDR", format!(":{}", sidecar.admin)),
        ("SHUTDOWN_DELAY", format!("{delay}s")),
        ("SHUTDOWN_TIMEOUT", format!("{timeout}s")),
    ]);
    let expanded: Vec<_> = ours.iter().map(|(name, value)| (*name, value.replace(OWN_NAMESPACE, "default"))).collect();
    let settings = options.parse(&expanded).map_err(|errors| errors.join("; "))?;

    let mut env = Vec::new();
    if ours.iter().any(|(_, value)| value.contains(OWN_NAMESPACE)) {
        let field = json!({"apiVersion": "v1", "fieldPath": "metadata.namespace"});
        env.push(json!({"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": field}}));
    }
    let variable = |name: &str, value: &str| json!({"name": format!("{PREFIX}{name}"), "value": value});
    ours.retain(|(name, _)| !options.settings.contains_key(*name));
    env.extend(ours.iter().map(|(name, value)| variable(name, value)));
    // The kubelet expands $(NAME) in a value, and takes $$ for $.
    let given = policy(plan, blueprint, &settings);
    env.extend(given.iter().map(|(name, value)| variable(name, &value.replace('$', "$$"))));
    Ok((env, settings))
}

/// The operator's settings, with Ignore narrowed to the paths whose hooks are all Ignore.
fn policy(plan: &mut Plan<'_>, blueprint: &Blueprint<'_>, settings: &Settings) -> BTreeMap<String, String> {
    let (policies, paths) = (&settings.judging.judge, &blueprint.sidecar.ignore_paths);
    let mut given = blueprint.options.settings.clone();
    let mut rules = policies.rules.written.clone();
    let default = if policies.default == Policy::Ignore { Policy::Inherit } else { policies.default };
    if policies.default == Policy::Ignore && paths.is_empty() {
        plan.note(
            "--policy Ignore opens nothing here, since no path is known to have only Ignore hooks; --rules can"
                .to_owned(),
        );
    } else if policies.default == Policy::Ignore {
        rules.push(json!({"paths": paths, "policy": "Ignore"}));
        plan.note(format!("policy Ignore on {}; Inherit on all other paths", paths.join(", ")));
    }
    for hook in blueprint.hooks.iter().filter(|hook| !hook.ignores) {
        if let Some(index) = policies.rules.may_ignore(&hook.path) {
            plan.note(format!("warning: rule {index} can open the Fail hook {} ({})", hook.name, hook.path));
        }
    }
    given.insert("POLICY".to_owned(), default.name().to_owned());
    given.remove("RULES");
    given.extend((!rules.is_empty()).then(|| ("RULES".to_owned(), Value::from(rules).to_string())));
    given
}

/// An empty volume keeps the token out. A projected one brings it in where the pod has none.
fn token_volume(is_needed: bool, is_automounted: bool) -> Option<Value> {
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}]);
    match (is_needed, is_automounted) {
        (true, false) => Some(json!({"name": "failopen-token", "projected": {"sources": sources}})),
        (false, true) => Some(json!({"name": "failopen-no-token", "emptyDir": {"medium": "Memory"}})),
        _ => None,
    }
}

/// The webhook's own user, who can read whatever it wrote. With none named, the image's applies, or OpenShift's.
fn security_context(pod: &Value, webhook: &Value, certificate: &Certificate) -> Value {
    let id =
        |field: &str| [webhook, pod].into_iter().find_map(|owner| at(owner, "/securityContext").get(field)?.as_u64());
    let mut context = json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": true,
        "runAsNonRoot": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    set(&mut context, "runAsUser", id("runAsUser").map(|user| if user == 0 { NON_ROOT } else { user }));
    set(&mut context, "runAsGroup", if certificate.needs_root_group { Some(0) } else { id("runAsGroup") });
    context
}

/// Seconds of quiet to wait for, and of serving in all.
///
/// An ordinary container gets its SIGTERM while the webhook's preStop is still running, and must outlast that.
fn shutdown(pod: &Value, webhook: &Value, native: bool) -> (u64, u64) {
    let grace = at(pod, "/terminationGracePeriodSeconds").as_u64().unwrap_or(30).min(86_400);
    let hook = at(webhook, "/lifecycle/preStop");
    let words: Vec<_> =
        list(hook, "/exec/command").iter().flat_map(|word| text(word, "").split([' ', ';', '\n'])).collect();
    let slept = words.windows(2).find_map(|pair| match pair {
        [command, seconds] if command.ends_with("sleep") => seconds.trim_end_matches('s').parse().ok(),
        _ => None,
    });
    // How long any other hook takes cannot be seen.
    let pre_stop = at(hook, "/sleep/seconds").as_u64().or(slept).unwrap_or(if hook.is_null() { 0 } else { 15 });
    let delay = if native { 1 } else { pre_stop.saturating_add(1).max(5) };
    let timeout = grace.saturating_sub((grace / 6).clamp(1, 5)).max(delay).min(grace.saturating_sub(1));
    (delay.min(timeout), timeout)
}
