//! The Pod Security Standards.

use super::facts::Level::{self, Baseline, Restricted};
use super::facts::NEWEST;
use super::rule::{Pod, Rule, Site, rule};
use crate::verdict::json::Json;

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
/// Each with the version that first allows it.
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
    (
        Baseline,
        0,
        rule("pss-capabilities", "Pod Security forbids adding this capability", |pod| added_beyond(pod, CAPABILITIES)),
    ),
    (Baseline, 0, rule("pss-host-path", "Pod Security forbids hostPath volumes", |pod| volume_of(pod, &["hostPath"]))),
    (Baseline, 0, rule("pss-host-port", "Pod Security forbids host ports", host_port)),
    (Baseline, 0, rule("pss-apparmor", "Pod Security forbids this AppArmor profile", apparmor)),
    (Baseline, 0, rule("pss-selinux", "Pod Security forbids an SELinux user or role, and this type", selinux)),
    (Baseline, 0, rule("pss-seccomp", "Pod Security forbids running with no seccomp profile", unconfined)),
    (Baseline, 0, rule("pss-sysctl", "Pod Security forbids this sysctl", sysctl)),
    (Baseline, 34, rule("pss-probe-host", "Pod Security forbids a host in a probe or a hook", probe_host)),
    (Restricted, 0, rule("pss-volume-type", "Pod Security forbids this type of volume", |pod| volume_of(pod, VOLUMES))),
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

/// The rules that are certain to apply.
pub(super) fn enforced(pod: &Pod<'_, '_>) -> impl Iterator<Item = &'static Rule> + use<> {
    let (level, version) = (pod.facts.security.map(|security| security.level), version(pod, OLDEST));
    RULES.iter().filter(move |(needs, since, _)| level >= Some(*needs) && version >= *since).map(|(.., rule)| rule)
}

/// An apiserver holds a pod to no later version than its own, which is `assumed` while we do not know it.
fn version(pod: &Pod<'_, '_>, assumed: u32) -> u32 {
    let pinned = pod.facts.security.and_then(|security| security.version);
    pinned.unwrap_or(u32::MAX).min(pod.facts.minor.unwrap_or(assumed))
}

/// For what a later version allows.
fn may_be_at(pod: &Pod<'_, '_>, since: u32) -> bool {
    version(pod, u32::MAX) >= since
}

fn is_false(value: Json<'_>) -> bool {
    value.exists() && !value.is_true()
}

fn is_exempt_as_windows(pod: &Pod<'_, '_>) -> bool {
    pod.spec.at(&["os", "name"]).is("windows") && may_be_at(pod, 25)
}

/// A feature gate, and later every version, relaxes some rules for these.
fn has_user_namespace(pod: &Pod<'_, '_>) -> bool {
    is_false(pod.spec.get("hostUsers"))
}

/// The first security context that `breaks`: the pod's, or a container's.
fn context<'a>(pod: &Pod<'a, '_>, field: &'static str, breaks: impl Fn(Json<'a>) -> bool) -> Option<Site<'a>> {
    let mut contexts = [pod.spec].into_iter().chain(pod.all_containers()).map(|owner| owner.get("securityContext"));
    contexts.find(|context| context.has(field) && breaks(context.get(field))).map(|context| (context, field))
}

/// The first container whose security context `breaks`.
fn container<'a>(pod: &Pod<'a, '_>, breaks: impl Fn(Json<'a>) -> bool) -> Option<Site<'a>> {
    pod.all_containers().find(|it| breaks(it.get("securityContext"))).map(|container| (container, "securityContext"))
}

fn annotation<'a>(pod: &Pod<'a, '_>, breaks: impl Fn(&str, &str) -> bool) -> Option<Site<'a>> {
    let mut annotations = pod.metadata.get("annotations").members();
    annotations.find(|(key, value)| breaks(&key.text(), &value.text())).map(|(_, value)| (value, ""))
}

fn host_namespaces<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    ["hostNetwork", "hostPID", "hostIPC"]
        .into_iter()
        .find(|field| pod.spec.get(field).is_true())
        .map(|field| (pod.spec, field))
}

fn privileged<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    container(pod, |context| context.get("privileged").is_true())
        .or_else(|| context(pod, "windowsOptions", |options| options.get("hostProcess").is_true()))
}

fn added_beyond<'a>(pod: &Pod<'a, '_>, allowed: &[&str]) -> Option<Site<'a>> {
    let mut added = pod.all_containers().flat_map(|it| it.at(&["securityContext", "capabilities", "add"]).items());
    added.find(|capability| !allowed.contains(&&*capability.text())).map(|capability| (capability, ""))
}

fn volume_of<'a>(pod: &Pod<'a, '_>, sources: &'static [&'static str]) -> Option<Site<'a>> {
    pod.spec
        .get("volumes")
        .items()
        .find_map(|volume| Some((volume, *sources.iter().find(|source| volume.has(source))?)))
}

fn host_port<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let mut ports = pod.all_containers().flat_map(|container| container.get("ports").items());
    ports.find(|port| port.get("hostPort").int().is_some_and(|number| number != 0)).map(|port| (port, "hostPort"))
}

/// The field is dropped before 1.30.
fn apparmor<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let is_loose = |profile: &str| !matches!(profile, "" | "runtime/default") && !profile.starts_with("localhost/");
    annotation(pod, |key, profile| {
        key.starts_with("container.apparmor.security.beta.kubernetes.io/") && is_loose(profile)
    })
    .or_else(|| {
        context(pod, "appArmorProfile", |profile| profile.get("type").is("Unconfined") && pod.facts.minor >= Some(30))
    })
}

fn selinux<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let is_allowed = |sort: &str| match sort {
        "" | "container_t" | "container_init_t" | "container_kvm_t" => true,
        "container_engine_t" => may_be_at(pod, 31),
        _ => sort.starts_with("container_") && may_be_at(pod, NEWEST + 1),
    };
    context(pod, "seLinuxOptions", |options| {
        !options.get("user").is_empty() || !options.get("role").is_empty() || !is_allowed(&options.get("type").text())
    })
}

fn unconfined<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    if may_be_at(pod, 19) {
        return context(pod, "seccompProfile", |profile| profile.get("type").is("Unconfined"));
    }
    let is_of_pod = |key: &str| match key.strip_prefix("container.seccomp.security.alpha.kubernetes.io/") {
        Some(name) => pod.all_containers().any(|container| container.get("name").is(name)),
        None => key == "seccomp.security.alpha.kubernetes.io/pod",
    };
    annotation(pod, |key, profile| profile == "unconfined" && is_of_pod(key))
}

fn sysctl<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let is_allowed = |name: &str| {
        SYSCTLS.iter().any(|&(safe, since)| safe == name && may_be_at(pod, since))
            || (name.starts_with("net.") && may_be_at(pod, NEWEST + 1))
    };
    let mut sysctls = pod.spec.at(&["securityContext", "sysctls"]).items();
    sysctls.find(|sysctl| !is_allowed(&sysctl.get("name").text())).map(|sysctl| (sysctl, "name"))
}

fn probe_host<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let paths: [&[&str]; 5] = [
        &["livenessProbe"],
        &["readinessProbe"],
        &["startupProbe"],
        &["lifecycle", "postStart"],
        &["lifecycle", "preStop"],
    ];
    let handlers = pod.all_containers().flat_map(|container| paths.map(|path| container.at(path)));
    let mut actions = handlers.flat_map(|handler| ["httpGet", "tcpSocket"].map(|action| handler.get(action)));
    actions.find(|action| !action.get("host").is_empty()).map(|action| (action, "host"))
}

fn escalation<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    container(pod, |context| !is_false(context.get("allowPrivilegeEscalation")) && !is_exempt_as_windows(pod))
}

fn non_root<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let is_set_for_pod = pod.spec.at(&["securityContext", "runAsNonRoot"]).is_true();
    let found = context(pod, "runAsNonRoot", is_false)
        .or_else(|| container(pod, |it| !is_set_for_pod && !it.has("runAsNonRoot")));
    found.filter(|_| !has_user_namespace(pod))
}

fn root_user<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    context(pod, "runAsUser", |user| user.int() == Some(0) && !has_user_namespace(pod))
}

fn seccomp_required<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let is_settled = pod.spec.get("securityContext").has("seccompProfile") || is_exempt_as_windows(pod);
    container(pod, |context| !is_settled && !context.has("seccompProfile"))
}

fn drop_all<'a>(pod: &Pod<'a, '_>) -> Option<Site<'a>> {
    let keeps_some = |context: Json<'a>| !context.at(&["capabilities", "drop"]).items().any(|name| name.is("ALL"));
    container(pod, keeps_some)
        .or_else(|| added_beyond(pod, &["NET_BIND_SERVICE"]))
        .filter(|_| !is_exempt_as_windows(pod))
}
