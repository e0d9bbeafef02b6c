//! The failopen container, beside a webhook or in a Deployment of its own, and what it needs of its pod.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::certificate::Certificate;
use super::options::{Amounts, StoredOptions};
use super::plan::{Planner, PodList};
use super::record::{PORT_SYSCTL, Raised, Sidecar, nanos};
use super::refusal::{Problem, Result};
use super::{ports, settings};
use crate::sidecar::config::{Kubeconfig, Settings, TOKEN_FOLDER};
use crate::sidecar::telemetry::captures;
use crate::tools::manifest::value::{at, set, text};
use crate::tools::manifest::{Container, Hook, Pod, PreStop, free_name};
use crate::verdict::quantity::Quantity;

pub(super) const RULES_FOLDER: &str = "/etc/failopen/rules";
pub(super) const CAPTURE_FOLDER: &str = "/var/lib/failopen/captures";
pub(super) const DEFAULT_REQUESTS: [(&str, &str); 2] = [("cpu", "25m"), ("memory", "32Mi")];
const NON_ROOT: u64 = 65532;
/// Seconds without a call, by which the pod has left the Service: kube-proxy syncs each second.
const QUIET: u64 = 2;
/// A preStop whose length cannot be seen is taken to last this long.
const UNKNOWN_PRE_STOP: u64 = 15;

pub(super) struct Blueprint<'b> {
    /// The workload that it goes in, for the report.
    pub who: &'b str,
    pub sidecar: &'b Sidecar,
    pub options: &'b StoredOptions,
    pub port_name: &'b str,
    pub admin_name: &'b str,
    /// The settings that lead to the webhook.
    pub upstream: Vec<(&'static str, String)>,
    pub certificate: &'b Certificate,
    pub hooks: &'b [Hook<'b>],
    /// The pod that it goes in, and the webhook's container, which may be in another pod or unknown.
    pub pod: Pod<'b>,
    pub webhook: Container<'b>,
    pub is_beside: bool,
    /// The admin port of another sidecar, which the webhook's preStop must also wait for.
    pub drains_after: Option<u16>,
    /// The apiserver mounts a token in each container that has nothing at that path.
    pub automounts_token: bool,
}

/// What the failopen containers of one pod add to it.
#[derive(Default)]
pub(super) struct Additions {
    /// The containers, and all that they need, whether the pod has that already or not.
    pub items: Vec<(PodList, Value)>,
    pub raised: Vec<Raised>,
}

impl Additions {
    /// Adds one container. Returns it, and what the server will make of its settings.
    pub fn add(&mut self, planner: &mut Planner<'_>, blueprint: &Blueprint<'_>) -> Result<(Value, Settings)> {
        let Blueprint { sidecar, options, pod, .. } = *blueprint;
        let ours = own_settings(blueprint);
        let parsed = settings::parse(planner.options, options, &ours)?;
        settings::warn_of_hooks(&parsed, blueprint.hooks, &mut planner.plan.report.notes);
        let env = settings::variables(&ours, options, &parsed, &sidecar.paths, &mut planner.plan.report.notes);
        let needs_token = matches!(parsed.judging.kubeconfig, Some(Kubeconfig::InCluster));
        let volumes =
            volumes(blueprint, needs_token).into_iter().map(|(volume, mount)| self.add_volume(pod, volume, mount));
        let mounts: Vec<_> = volumes.collect();

        let [readiness, liveness, startup] = probes(sidecar.admin);
        let mut port = json!({"name": blueprint.port_name, "containerPort": sidecar.listen, "protocol": "TCP"});
        set(&mut port, "hostPort", sidecar.moved.as_ref().and_then(|moved| moved.host_port));
        let mut container = json!({
            "name": sidecar.name,
            "image": planner.options.image(),
            "env": env,
            "ports": [port, {"name": blueprint.admin_name, "containerPort": sidecar.admin, "protocol": "TCP"}],
            "readinessProbe": readiness,
            "livenessProbe": liveness,
            "resources": self.resources(planner, blueprint, &parsed)?,
            "securityContext": security_context(blueprint),
            "volumeMounts": mounts,
        });
        if options.native {
            set(&mut container, "restartPolicy", "Always");
            set(&mut container, "startupProbe", startup);
            // A native sidecar gets its SIGTERM last, but its preStop runs at once.
            set(&mut container, "lifecycle", json!({"preStop": {"exec": {"command": ["failopen", "drain"]}}}));
        }
        self.push(if options.native { PodList::InitContainers } else { PodList::Containers }, container.clone());
        options.pull_secrets.iter().for_each(|name| self.push(PodList::PullSecrets, json!({"name": name})));
        let lowest = sidecar.listen.min(sidecar.admin);
        if ports::needs_sysctl(pod, lowest).ok_or(Problem::PortOfRoot(lowest, options.choice_of_port()))? {
            // A runtime may open every port by default. Any other value would then close those below it to the webhook.
            self.push(PodList::Sysctls, json!({"name": PORT_SYSCTL, "value": "0"}));
        }
        note_options(planner, blueprint);
        self.items.sort_by_key(|(list, _)| *list);
        Ok((container, parsed))
    }

    fn push(&mut self, list: PodList, item: Value) {
        let entry = (list, item);
        self.items.extend((!self.items.contains(&entry)).then_some(entry));
    }

    /// Returns the mount. Both get another name if a different volume has theirs.
    fn add_volume(&mut self, pod: Pod<'_>, mut volume: Value, mut mount: Value) -> Value {
        let added = self.items.iter().filter(|(list, _)| *list == PodList::Volumes).map(|(_, it)| it);
        let known: Vec<_> = pod.volumes().map(|it| it.0).chain(added).collect();
        let differs = |other: &Value| {
            volume.as_object().into_iter().flatten().any(|(key, it)| key != "name" && other.get(key) != Some(it))
        };
        let name = free_name(text(&volume, "/name"), |name| {
            known.iter().find(|it| text(it, "/name") == name).is_some_and(|it| differs(it))
        });
        [&mut volume, &mut mount].into_iter().for_each(|it| set(it, "name", &*name));
        self.push(PodList::Volumes, volume);
        mount
    }

    fn resources(
        &mut self,
        planner: &mut Planner<'_>,
        blueprint: &Blueprint<'_>,
        settings: &Settings,
    ) -> Result<Value> {
        let Blueprint { options, pod, webhook, .. } = *blueprint;
        let over = |defaults: &[(&str, &str)], given: &Option<Amounts>| -> BTreeMap<String, String> {
            let defaults = defaults.iter().map(|&(name, amount)| (name.to_owned(), amount.to_owned()));
            defaults.chain(given.iter().flat_map(|amounts| amounts.0.clone())).collect()
        };
        // Throttling would slow every write, but where the webhook has a CPU limit, a quota may well demand one.
        let (cpu, bound) =
            ((blueprint.is_beside && webhook.has_cpu_limit()).then_some(("cpu", "1")), memory_limit(settings));
        let mut limits = over(&Vec::from_iter(cpu.into_iter().chain([("memory", &*bound)])), &options.limits);
        let mut requests = over(&DEFAULT_REQUESTS, &options.requests);
        let exceeds = |name: &str, amount: &str| {
            limits.get(name).is_some_and(|limit| nanos(&amount.into()) > nanos(&json!(limit)))
        };
        if let Some((name, _)) = requests.iter().find(|(name, amount)| exceeds(name, amount)) {
            return Err(Problem::RequestAboveLimit(name.clone()).into());
        }
        if exceeds("memory", &bound) {
            let advice = "lower MAX_BUFFERED or MAX_CONNECTIONS";
            planner.warn("", format!("under load failopen may need {bound}, which is above its limit; {advice}"));
        }
        for resource in ["cpu", "memory"] {
            let (request, limit) = (requests.get(resource), limits.get(resource).or(requests.get(resource)));
            self.raise(pod, "requests", resource, request)?;
            // Under a limit of the pod's, a container's request would replace the default for the pod's own request.
            if self.raise(pod, "limits", resource, limit)? {
                requests.remove(resource);
                limits.remove(resource);
            }
        }
        if !self.raised.is_empty() {
            let why = "the pod's own resources are raised by failopen's share, so that the webhook keeps what it had";
            planner.note(blueprint.who, why);
        }
        let amounts =
            [("requests", requests), ("limits", limits)].into_iter().filter(|(_, amounts)| !amounts.is_empty());
        Ok(amounts.map(|(field, amounts)| (field, json!(amounts))).collect())
    }

    /// Adds failopen's share to one of the pod's own amounts. Says whether the pod states that amount.
    fn raise(&mut self, pod: Pod<'_>, field: &str, resource: &str, share: Option<&String>) -> Result<bool> {
        const NANOS_IN_A_MEBIBYTE: i128 = 1_000_000_000 << 20;
        let last = self.raised.iter().rfind(|it| (&*it.field, &*it.resource) == (field, resource));
        let from = last.map_or_else(|| at(pod.0, &format!("/resources/{field}/{resource}")).clone(), |it| json!(it.to));
        let Some(share) = share.filter(|_| !from.is_null()) else { return Ok(false) };
        let to = nanos(&from).zip(nanos(&json!(share))).and_then(|(own, share)| match own + share {
            sum if resource == "memory" && sum % NANOS_IN_A_MEBIBYTE == 0 => {
                Some(format!("{}Mi", sum / NANOS_IN_A_MEBIBYTE))
            }
            sum => Quantity::canonical(&format!("{sum}n")),
        });
        let unusable = || {
            Problem::Unusable(format!(
                "the pod's resources.{field}.{resource} is not a quantity that failopen can add to"
            ))
        };
        self.raised.push(Raised {
            field: field.to_owned(),
            resource: resource.to_owned(),
            from,
            to: to.ok_or_else(unusable)?,
        });
        Ok(true)
    }
}

/// The most that failopen may need with these settings.
pub(super) fn memory_limit(settings: &Settings) -> String {
    format!("{}Mi", settings.memory_bound().div_ceil(1 << 20))
}

/// The settings that `inject` chooses, unless the operator gives them. `policy::read_back` relies on their order.
fn own_settings(blueprint: &Blueprint<'_>) -> Vec<(&'static str, String)> {
    let Blueprint { sidecar, options, pod, webhook, .. } = *blueprint;
    // A preStop of the webhook's own says how long calls may go on coming, so failopen outlasts it.
    let delay = match webhook.pre_stop() {
        _ if !blueprint.is_beside => 5,
        None => QUIET,
        Some(PreStop::Sleep { seconds }) => seconds.saturating_add(1).max(QUIET),
        Some(PreStop::Other) => UNKNOWN_PRE_STOP + 1,
    };
    let grace = pod.grace_seconds().min(86_400);
    let timeout = grace.saturating_sub((grace / 6).clamp(1, 5)).max(delay).min(grace.saturating_sub(1));
    let own = [
        ("LISTEN_ADDR", Some(format!(":{}", sidecar.listen))),
        ("ADMIN_ADDR", Some(format!(":{}", sidecar.admin))),
        ("STATUS", Some("loopback".to_owned())),
        ("SHUTDOWN_DELAY", Some(format!("{}s", delay.min(timeout)))),
        ("SHUTDOWN_TIMEOUT", Some(format!("{timeout}s"))),
        ("SHUTDOWN_AFTER", blueprint.drains_after.map(|port| port.to_string())),
        ("KUBECONFIG", options.uses_cluster().then(|| "in-cluster".to_owned())),
        ("SERVICE", sidecar.service.clone()),
        ("RULES_FILE", options.rules_config_map.as_ref().map(|_| format!("{RULES_FOLDER}/rules.yaml"))),
        ("CAPTURE_DIR", options.capture.then(|| CAPTURE_FOLDER.to_owned())),
    ];
    let own = own.into_iter().filter_map(|(name, value)| Some((name, value?)));
    blueprint.upstream.iter().chain(&blueprint.certificate.settings).cloned().chain(own).collect()
}

/// The shortest grace period in which the wait for quiet fits, with a second for calls and one to exit.
pub(super) fn least_grace_seconds(webhook: Container<'_>) -> u64 {
    match webhook.pre_stop() {
        Some(PreStop::Sleep { seconds }) => seconds.max(QUIET).saturating_add(2),
        _ => QUIET + 2,
    }
}

/// Each volume, with its mount.
fn volumes(
    Blueprint { sidecar, options, certificate, automounts_token, .. }: &Blueprint<'_>,
    needs_token: bool,
) -> Vec<(Value, Value)> {
    let mut volumes = certificate.volumes.clone();
    let mut add = |name: &str, source_type: &str, source: Value, folder: &str| {
        let mut mount = json!({"name": name, "mountPath": folder});
        set(&mut mount, "readOnly", (folder != CAPTURE_FOLDER).then_some(true));
        volumes.push((json!({"name": name, source_type: source}), mount));
    };
    // An empty volume keeps the token out. A projected one brings it in where the pod has none.
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}]);
    match (needs_token, automounts_token) {
        (true, false) => add("failopen-token", "projected", json!({"sources": sources}), TOKEN_FOLDER),
        (false, true) => add("failopen-no-token", "emptyDir", json!({"medium": "Memory"}), TOKEN_FOLDER),
        _ => {}
    }
    if let Some(name) = &options.rules_config_map {
        add("failopen-rules", "configMap", json!({"name": name, "optional": true}), RULES_FOLDER);
    }
    if options.capture {
        // A pod that passes the limit is evicted, so leave room.
        let source = json!({"sizeLimit": format!("{}Mi", (2 * captures::MAX_STORED) >> 20)});
        add(&format!("{}-captures", sidecar.name), "emptyDir", source, CAPTURE_FOLDER);
    }
    volumes
}

/// Says what some options cost, and which come from an earlier run.
fn note_options(planner: &mut Planner<'_>, Blueprint { who, options, certificate, .. }: &Blueprint<'_>) {
    if let Some(name) = &options.rules_config_map {
        planner.note(
            "",
            format!("the key rules.yaml of the ConfigMap {name} can open any hook here: guard it as you do the hooks"),
        );
    }
    if options.capture {
        planner.note("", "captures hold the values of objects, which whoever may exec into the pod can read");
    }
    let (mut kept, secrets) = (options.kept_besides(&planner.options.stored), &certificate.secrets);
    let leaf = secrets.tls_secret.iter().map(|secret| format!("--tls-secret {secret}"));
    kept.extend(
        leaf.chain(secrets.ca_secret.iter().map(|name| format!("--ca-secret {name}"))).filter(|_| certificate.is_kept),
    );
    if !kept.is_empty() {
        planner.note(who, format!("kept from the earlier run: {}. A flag's --no- form takes it back", kept.join(", ")));
    }
    if let Some(name) = &secrets.ca_secret {
        planner.warn(
            format!("Secret {name}"),
            "--ca-secret hands failopen the private key of the CA. Whoever controls that container can sign any \
             certificate that this CA is trusted for",
        );
    }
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
    let is_confined = webhook.0.is_null() || webhook.security().seccomp().is_some_and(|it| it != "Unconfined");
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
