//! The Pod Security Standards.

use crate::verdict::cluster_view::Level::{self, Baseline, Restricted};
use crate::verdict::cluster_view::NEWEST;
use crate::verdict::json::Json;
use crate::verdict::rule::{Check, Rule, all_containers, rule};

/// The oldest supported Kubernetes.
const OLDEST: u32 = 29;

const CAPABILITIES: &[&str] = &[
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];
/// The safe sysctls, each with the version that first allows it.
const SYSCTLS: &[(&str, u32)] = &[
    ("kernel.shm_rmid_forced", 0),
    ("net.ipv4.ip_local_port_range", 0),
    ("net.ipv4.ip_unprivileged_port_start", 0),
    ("net.ipv4.ping_group_range", 0),
    ("net.ipv4.tcp_syncookies", 0),
    ("net.ipv4.ip_local_reserved_ports", 27),
    ("net.ipv4.tcp_fin_timeout", 29),
    ("net.ipv4.tcp_keepalive_intvl", 29),
    ("net.ipv4.tcp_keepalive_probes", 29),
    ("net.ipv4.tcp_keepalive_time", 29),
    ("net.ipv4.tcp_rmem", 32),
    ("net.ipv4.tcp_wmem", 32),
    ("net.ipv4.tcp_notsent_lowat", 37),
    ("net.ipv4.tcp_slow_start_after_idle", 37),
];
/// The sources that `restricted` refuses. One that is in neither list may be new, and allowed.
const VOLUMES: &[&str] = &[
    "awsElasticBlockStore",
    "azureDisk",
    "azureFile",
    "cephfs",
    "cinder",
    "fc",
    "flexVolume",
    "flocker",
    "gcePersistentDisk",
    "gitRepo",
    "glusterfs",
    "iscsi",
    "nfs",
    "photonPersistentDisk",
    "portworxVolume",
    "quobyte",
    "rbd",
    "scaleIO",
    "storageos",
    "vsphereVolume",
];

/// Each rule, with its level and the version of the standards that brought it in.
///
/// An unmasked /proc has none: it is valid only with a user namespace, for which some versions allow it.
pub(super) const RULES: &[(Level, u32, Rule)] = &[
    (Baseline, 0, rule("pss-host-namespaces", "Pod Security forbids the host's namespaces", host_namespaces)),
    (Baseline, 0, rule("pss-privileged", "Pod Security forbids privileged and host processes", privileged)),
    (Baseline, 0, rule("pss-capabilities", "Pod Security forbids adding this capability", capabilities)),
    (Baseline, 0, rule("pss-host-path", "Pod Security forbids hostPath volumes", host_path)),
    (Baseline, 0, rule("pss-host-port", "Pod Security forbids host ports", host_port)),
    (Baseline, 0, rule("pss-apparmor", "Pod Security forbids this AppArmor profile", apparmor)),
    (Baseline, 0, rule("pss-selinux", "Pod Security forbids an SELinux user or role, and this type", selinux)),
    (Baseline, 0, rule("pss-seccomp", "Pod Security forbids running with no seccomp profile", unconfined)),
    (Baseline, 0, rule("pss-sysctl", "Pod Security forbids this sysctl", sysctl)),
    (Baseline, 34, rule("pss-probe-host", "Pod Security forbids a host in a probe or a hook", probe_host)),
    (Restricted, 0, rule("pss-volume-type", "Pod Security forbids this type of volume", volume_type)),
    (Restricted, 8, rule("pss-escalation", "Pod Security needs allowPrivilegeEscalation: false", escalation)),
    (Restricted, 0, rule("pss-non-root", "Pod Security needs runAsNonRoot: true", non_root)),
    (Restricted, 23, rule("pss-root-user", "Pod Security forbids runAsUser: 0", root_user)),
    (Restricted, 19, rule("pss-seccomp-required", "Pod Security needs a seccomp profile", seccomp_required)),
    (
        Restricted,
        22,
        rule("pss-drop-all", "Pod Security needs capabilities to drop ALL, and add only NET_BIND_SERVICE", drop_all),
    ),
];

/// Runs the rules that are certain to apply.
pub(super) fn check<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let (level, version) = (check.case.facts.security.map(|security| security.level), version(check, OLDEST));
    for (.., rule) in RULES.iter().filter(|(needs, since, _)| level >= Some(*needs) && version >= *since) {
        check.run(std::slice::from_ref(rule), pod);
    }
}

/// An apiserver holds a pod to no later version than its own, which is `assumed` while we do not know it.
fn version(check: &Check<'_>, assumed: u32) -> u32 {
    let pinned = check.case.facts.security.and_then(|security| security.version);
    pinned.unwrap_or(u32::MAX).min(check.case.facts.minor.unwrap_or(assumed))
}

/// Whether the standards may be of this version or a later one, and so allow what it allows.
fn may_be_at(check: &Check<'_>, since: u32) -> bool {
    version(check, u32::MAX) >= since
}

fn is_false(value: Json<'_>) -> bool {
    value.exists() && !value.is_true()
}

fn is_exempt_as_windows(check: &Check<'_>, pod: Json<'_>) -> bool {
    pod.at(&["spec", "os", "name"]).is("windows") && may_be_at(check, 25)
}

/// A feature gate, and later every version, relaxes some rules for these.
fn has_user_namespace(pod: Json<'_>) -> bool {
    is_false(pod.at(&["spec", "hostUsers"]))
}

/// On OpenShift a plugin fills in what a new container's security context lacks, and it marks the pods that it sees.
fn is_filled_in_later(pod: Json<'_>) -> bool {
    pod.at(&["metadata", "annotations"]).has("openshift.io/scc")
}

/// Where the pod's security context or a container's has `field`, it must be `valid`.
fn in_each_context<'a>(check: &mut Check<'a>, pod: Json<'a>, field: &'static str, valid: impl Fn(Json<'a>) -> bool) {
    let spec = pod.get("spec");
    for context in [spec].into_iter().chain(all_containers(spec)).map(|it| it.get("securityContext")) {
        check.require(!context.has(field) || valid(context.get(field)), context, field);
    }
}

/// Each container's security context, which may be absent, must be `valid`.
fn in_each_container<'a>(check: &mut Check<'a>, pod: Json<'a>, valid: impl Fn(Json<'a>) -> bool) {
    all_containers(pod.get("spec"))
        .for_each(|it| check.require(valid(it.get("securityContext")), it, "securityContext"));
}

fn in_each_annotation<'a>(check: &mut Check<'a>, pod: Json<'a>, valid: impl Fn(&str, &str) -> bool) {
    for (key, value) in pod.at(&["metadata", "annotations"]).members() {
        check.require(valid(&key.text(), &value.text()), value, "");
    }
}

fn host_namespaces<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    for field in ["hostNetwork", "hostPID", "hostIPC"] {
        check.require(!pod.at(&["spec", field]).is_true(), pod.get("spec"), field);
    }
}

fn privileged<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    in_each_container(check, pod, |context| !context.get("privileged").is_true());
    in_each_context(check, pod, "windowsOptions", |options| !options.get("hostProcess").is_true());
}

fn capabilities<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    adds_only(check, pod, CAPABILITIES);
}

fn adds_only<'a>(check: &mut Check<'a>, pod: Json<'a>, allowed: &[&str]) {
    for added in
        all_containers(pod.get("spec")).flat_map(|it| it.at(&["securityContext", "capabilities", "add"]).items())
    {
        check.require(allowed.contains(&&*added.text()), added, "");
    }
}

fn host_path<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    pod.at(&["spec", "volumes"]).items().for_each(|volume| check.forbid(volume, "hostPath"));
}

fn volume_type<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    for volume in pod.at(&["spec", "volumes"]).items() {
        VOLUMES.iter().for_each(|source| check.forbid(volume, source));
    }
}

fn host_port<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    all_containers(pod.get("spec"))
        .flat_map(|it| it.get("ports").items())
        .for_each(|port| check.within(port, "hostPort", 0..=0));
}

fn apparmor<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let is_confined = |profile: &str| matches!(profile, "" | "runtime/default") || profile.starts_with("localhost/");
    in_each_annotation(check, pod, |key, profile| {
        !key.starts_with("container.apparmor.security.beta.kubernetes.io/") || is_confined(profile)
    });
    // The field is dropped before 1.30.
    if check.case.facts.minor >= Some(30) {
        in_each_context(check, pod, "appArmorProfile", |profile| !profile.get("type").is("Unconfined"));
    }
}

fn selinux<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let version = version(check, u32::MAX);
    let is_allowed = |sort: &str| match sort {
        "" | "container_t" | "container_init_t" | "container_kvm_t" => true,
        "container_engine_t" => version >= 31,
        _ => sort.starts_with("container_") && version > NEWEST,
    };
    in_each_context(check, pod, "seLinuxOptions", |options| {
        options.get("user").is_empty() && options.get("role").is_empty() && is_allowed(&options.get("type").text())
    });
}

fn unconfined<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    if may_be_at(check, 19) {
        return in_each_context(check, pod, "seccompProfile", |profile| !profile.get("type").is("Unconfined"));
    }
    let is_of_pod = |key: &str| match key.strip_prefix("container.seccomp.security.alpha.kubernetes.io/") {
        Some(name) => all_containers(pod.get("spec")).any(|container| container.get("name").is(name)),
        None => key == "seccomp.security.alpha.kubernetes.io/pod",
    };
    in_each_annotation(check, pod, |key, profile| profile != "unconfined" || !is_of_pod(key));
}

fn sysctl<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let version = version(check, u32::MAX);
    let is_allowed = |name: &str| {
        SYSCTLS.iter().any(|&(safe, since)| safe == name && version >= since)
            || (name.starts_with("net.") && version > NEWEST)
    };
    pod.at(&["spec", "securityContext", "sysctls"]).items().for_each(|sysctl| check.text(sysctl, "name", is_allowed));
}

fn probe_host<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let paths: [&[&str]; 5] = [
        &["livenessProbe"],
        &["readinessProbe"],
        &["startupProbe"],
        &["lifecycle", "postStart"],
        &["lifecycle", "preStop"],
    ];
    let handlers = all_containers(pod.get("spec")).flat_map(|container| paths.map(|path| container.at(path)));
    for action in handlers.flat_map(|handler| ["httpGet", "tcpSocket"].map(|action| handler.get(action))) {
        check.text(action, "host", str::is_empty);
    }
}

fn escalation<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    if !is_exempt_as_windows(check, pod) {
        let valid = |allows: Json<'_>| is_false(allows) || (!allows.exists() && is_filled_in_later(pod));
        in_each_container(check, pod, |context| valid(context.get("allowPrivilegeEscalation")));
    }
}

fn non_root<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    if !has_user_namespace(pod) {
        let is_settled = pod.at(&["spec", "securityContext", "runAsNonRoot"]).is_true() || is_filled_in_later(pod);
        in_each_context(check, pod, "runAsNonRoot", Json::is_true);
        in_each_container(check, pod, |context| is_settled || context.has("runAsNonRoot"));
    }
}

fn root_user<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    in_each_context(check, pod, "runAsUser", |user| user.int() != Some(0) || has_user_namespace(pod));
}

fn seccomp_required<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let is_settled = pod.at(&["spec", "securityContext"]).has("seccompProfile") || is_filled_in_later(pod);
    if !is_settled && !is_exempt_as_windows(check, pod) {
        in_each_container(check, pod, |context| context.has("seccompProfile"));
    }
}

fn drop_all<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    if !is_exempt_as_windows(check, pod) {
        let drops_all = |context: Json<'a>| context.at(&["capabilities", "drop"]).items().any(|name| name.is("ALL"));
        let is_filled_in = is_filled_in_later(pod);
        in_each_container(check, pod, |context| is_filled_in || drops_all(context));
        adds_only(check, pod, &["NET_BIND_SERVICE"]);
    }
}
