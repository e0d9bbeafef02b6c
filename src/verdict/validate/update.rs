//! What an update may change in a Pod.

use std::borrow::Cow;
use std::collections::HashMap;

use super::difference::{Comparison, container_differences, differences};
use super::{metadata, plugins};
use crate::verdict::json::Json;
use crate::verdict::rule::{Check, Rule, Seen, rule};

pub(super) const POD: &[Rule] = &[
    rule(
        "pod-immutable",
        "a pod update may change only images, tolerations, deadlines and scheduling gates",
        immutable,
    )
    .on_update(),
    rule("toleration-removed", "a pod update may add tolerations, but not change or remove one", toleration_removed)
        .hint("Append to the tolerations, and do not replace them."),
    rule("active-deadline-raised", "a pod update may only set or lower activeDeadlineSeconds", deadline_raised)
        .on_update(),
    rule("gate-added", "a pod update may only remove scheduling gates", |check, spec| {
        let stored: Seen<_> =
            check.old.at(&["spec", "schedulingGates"]).items().map(|gate| gate.get("name").text()).collect();
        for gate in check.each(spec.get("schedulingGates")) {
            check.require(stored.contains(&gate.get("name").text()), gate, "name");
        }
    })
    .on_update(),
    rule("gated-node-selector", "a gated pod's node selector may only gain entries", gated_node_selector).on_update(),
];

/// Rules for the `ephemeralcontainers` subresource.
pub(super) const EPHEMERAL: &[Rule] = &[
    rule("ephemeral-name", "an ephemeral container needs a name of its own, and a target that exists", ephemeral_name),
    rule("ephemeral-changed", "an ephemeral container cannot be changed or removed", ephemeral_changed)
        .hint("Patch only the ephemeral containers that oldObject does not have."),
];

fn is_gated(spec: Json<'_>) -> bool {
    !spec.get("schedulingGates").is_empty()
}

pub(super) fn has_pod_affinity(spec: Json<'_>) -> bool {
    spec.get("affinity").has("podAffinity") || spec.get("affinity").has("podAntiAffinity")
}

fn immutable<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let (old, pulls_always) = (check.old.get("spec"), plugins::may_set_pull_policy(check));
    let exempt = |owner: &str, field: &str| match (owner, field) {
        ("Container", "imagePullPolicy") | ("ImageVolumeSource", "pullPolicy") => pulls_always,
        ("Container", "image") | ("PodSpec", "tolerations" | "activeDeadlineSeconds" | "schedulingGates") => true,
        ("PodSpec", "nodeSelector") | ("Affinity", "nodeAffinity") => is_gated(old),
        ("PodSpec", "affinity") => is_gated(old) && ![old, spec].into_iter().any(has_pod_affinity),
        ("PodSpec", "terminationGracePeriodSeconds") => old.get(field).int().is_some_and(|seconds| seconds < 0),
        // The Priority plugin puts these back.
        ("PodSpec", "priority" | "preemptionPolicy") => !spec.has(field),
        _ => false,
    };
    differences(check, &Comparison { exempt: &exempt, of_pod: true, counts_gated: false }, spec);
}

fn toleration_removed<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let identity =
        |toleration: Json<'a>| ["key", "operator", "value", "effect"].map(|field| toleration.get(field).text());
    let kept: Seen<_> = spec.get("tolerations").items().map(identity).collect();
    let comes_back =
        |toleration: &[Cow<'_, str>; 4]| plugins::may_add_toleration(spec, toleration.each_ref().map(|it| &**it));
    let mut old = check.old.at(&["spec", "tolerations"]).items().map(identity);
    check.require(old.all(|toleration| kept.contains(&toleration) || comes_back(&toleration)), spec, "tolerations");
}

fn deadline_raised<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    if let Some(old) = check.old.at(&["spec", "activeDeadlineSeconds"]).int() {
        check.require(
            spec.get("activeDeadlineSeconds").int().is_some_and(|new| new <= old),
            spec,
            "activeDeadlineSeconds",
        );
    }
}

fn gated_node_selector<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let old = check.old.get("spec");
    if is_gated(old) {
        check.require(metadata::has_labels(old.get("nodeSelector"), spec.get("nodeSelector")), spec, "nodeSelector");
    }
}

fn ephemeral_name<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let stored = check.pod.spec;
    let others = stored.get("containers").items().chain(stored.get("initContainers").items());
    let others: Seen<_> = others.map(|container| container.get("name").text()).collect();
    for container in spec.get("ephemeralContainers").items() {
        check.text(container, "name", |name| !others.contains(&name.to_owned().into()));
        check.optional_text(container, "targetContainerName", |name| others.contains(&name.to_owned().into()));
    }
    check.unique(spec.get("ephemeralContainers").items(), "name");
}

fn ephemeral_changed<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let containers = spec.get("ephemeralContainers").items();
    let by_name: HashMap<_, _> = containers.map(|container| (container.get("name").text(), container)).collect();
    for old in check.pod.spec.get("ephemeralContainers").items() {
        match by_name.get(&old.get("name").text()) {
            Some(container) => container_differences(check, *container, old),
            None => check.require(false, spec, "ephemeralContainers"),
        }
    }
}
