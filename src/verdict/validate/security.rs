//! Security contexts, of the pod and of a container.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::verdict::json::Json;
use crate::verdict::names::is_descending_path;
use crate::verdict::rule::{Check, Rule, Seen, all_containers, rule};

const IDS: RangeInclusive<i64> = 0..=i32::MAX as i64;

const USER_ID: Rule = rule("user-id", "a user or group id must be 0 to 2147483647", user_id);
const SECCOMP: Rule =
    rule("seccomp-profile", "a seccomp profile needs a type, and a relative path if and only if Localhost", seccomp);

pub(super) const CONTAINER: &[Rule] = &[
    USER_ID,
    SECCOMP,
    rule("privilege-escalation", "allowPrivilegeEscalation cannot be false with privileged", escalation)
        .hint("Leave privileged containers out of what the webhook hardens."),
];

/// Rules that are run on a pod spec.
pub(super) const POD: &[Rule] = &[
    USER_ID.on(|check, spec| user_id(check, spec.get("securityContext"))),
    SECCOMP.on(|check, spec| seccomp(check, spec.get("securityContext"))),
    rule("fs-group-change-policy", "fsGroupChangePolicy must be OnRootMismatch or Always", |check, spec| {
        let known = |policy: &str| matches!(policy, "OnRootMismatch" | "Always");
        check.pointer_text(spec.get("securityContext"), "fsGroupChangePolicy", known);
    }),
    rule("sysctl", "each sysctl needs a valid name of its own", sysctl).on_repeat(),
    rule("share-process-namespace", "shareProcessNamespace and hostPID exclude each other", |check, spec| {
        let both = spec.get("shareProcessNamespace").is_true() && spec.get("hostPID").is_true();
        check.require(!both, spec, "shareProcessNamespace");
    }),
    rule("windows-field", "a Windows pod may not set Linux security options", windows_field)
        .hint("Skip pods whose spec.os.name is windows."),
];

/// Rules that are run on a whole Pod.
pub(super) const ANNOTATIONS: &[Rule] = &[rule(
    "apparmor-annotation",
    "an AppArmor annotation must name a container, and an update cannot add, change or remove one",
    apparmor_annotation,
)
.on_update()];

fn apparmor_annotation<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let profiles = |pod: Json<'a>| -> BTreeMap<String, Json<'a>> {
        let container = |key: Json<'_>| {
            key.text().strip_prefix("container.apparmor.security.beta.kubernetes.io/").map(str::to_owned)
        };
        pod.at(&["metadata", "annotations"])
            .members()
            .filter_map(|(key, profile)| Some((container(key)?, profile)))
            .collect()
    };
    let (new, old) = (profiles(pod), profiles(check.old));
    if check.old.exists() {
        let same =
            new.keys().eq(old.keys()) && new.values().zip(old.values()).all(|(new, old)| new.text() == old.text());
        check.require(same, pod.get("metadata"), "annotations");
    } else if !new.is_empty() && !check.is_update() {
        let names: Seen<_> = all_containers(pod.get("spec")).map(|container| container.get("name").text()).collect();
        new.into_iter().for_each(|(name, profile)| check.require(names.contains(&name.into()), profile, ""));
    }
}

fn user_id<'a>(check: &mut Check<'a>, context: Json<'a>) {
    check.within(context, "runAsUser", IDS);
    check.within(context, "runAsGroup", IDS);
    // In a container's context these two are unknown fields.
    if std::ptr::eq(context.0, check.pod.spec.get("securityContext").0) {
        check.within(context, "fsGroup", IDS);
        for group in check.each(context.get("supplementalGroups")) {
            check.require(group.int().is_none_or(|id| IDS.contains(&id)), group, "");
        }
    }
}

fn seccomp<'a>(check: &mut Check<'a>, context: Json<'a>) {
    let profile = context.get("seccompProfile");
    let (known, sort) = (["RuntimeDefault", "Unconfined", "Localhost"], profile.get("type").text());
    check.present(profile, "type");
    check.open_enum(profile, "type", &known);
    let fits = (sort == "Localhost") == profile.has("localhostProfile");
    check.require(fits || !known.contains(&&*sort), profile, "localhostProfile");
    check.pointer_text(profile, "localhostProfile", is_descending_path);
}

/// A privileged container cannot forbid escalation. Nor can one with CAP_SYS_ADMIN, but that rule is being relaxed.
fn escalation<'a>(check: &mut Check<'a>, context: Json<'a>) {
    let escalation = context.get("allowPrivilegeEscalation");
    if escalation.exists() && !escalation.is_true() {
        check.require(!context.get("privileged").is_true(), context, "allowPrivilegeEscalation");
    }
}

fn sysctl<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let segment = |part: &str| {
        part.starts_with(edge) && part.ends_with(edge) && part.chars().all(|c| edge(c) || "-_".contains(c))
    };
    let sysctls = spec.at(&["securityContext", "sysctls"]);
    for sysctl in check.each(sysctls) {
        check.text(sysctl, "name", |name| name.len() <= 253 && name.split(['.', '/']).all(segment));
    }
    check.unique(sysctls.items(), "name");
}

fn windows_field<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    const SHARED: [&str; 4] = ["seLinuxOptions", "seccompProfile", "runAsUser", "runAsGroup"];
    if !spec.at(&["os", "name"]).is("windows") {
        return;
    }
    for field in SHARED.into_iter().chain(["fsGroup", "fsGroupChangePolicy"]) {
        check.forbid(spec.get("securityContext"), field);
    }
    for container in all_containers(spec) {
        for field in SHARED.into_iter().chain([
            "capabilities",
            "readOnlyRootFilesystem",
            "privileged",
            "allowPrivilegeEscalation",
        ]) {
            check.forbid(container.get("securityContext"), field);
        }
    }
}
