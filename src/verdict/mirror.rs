//! A mirror pod, which the kubelet creates to stand for a static pod that it runs from a file. It may refer to no other
//! object, since the kubelet could then read that one.

use super::json::Json;
use super::rule::{Check, all_containers};

pub(crate) const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

pub(super) const HINT: &str =
    "Skip pods with the annotation kubernetes.io/config.mirror. No patch changes what the kubelet runs.";

pub(super) fn is_mirror(pod: Json<'_>) -> bool {
    annotation(pod).exists()
}

pub(super) fn annotation(pod: Json<'_>) -> Json<'_> {
    pod.at(&["metadata", "annotations"]).member(MIRROR_ANNOTATION)
}

/// `one` is the field that takes one key of an object, and `all` the one that takes every key.
pub(super) fn forbid_in_environment<'a>(check: &mut Check<'a>, spec: Json<'a>, one: &str, all: &str) {
    for container in all_containers(spec) {
        container.get("env").items().for_each(|variable| forbid_name(check, variable.at(&["valueFrom", one]), "name"));
        container.get("envFrom").items().for_each(|source| forbid_name(check, source.get(all), "name"));
    }
}

/// An empty name refers to nothing.
pub(super) fn forbid_name<'a>(check: &mut Check<'a>, reference: Json<'a>, field: &'static str) {
    check.text(reference, field, str::is_empty);
}
