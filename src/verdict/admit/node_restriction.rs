//! The pods that the plugin NodeRestriction lets a kubelet create.

use crate::verdict::case::Case;
use crate::verdict::json::Json;
use crate::verdict::mirror::{forbid_in_environment, forbid_name, is_mirror};
use crate::verdict::rule::{Check, Rule, rule};

pub(super) const RULES: &[Rule] = &[
    rule("node-mirror-only", "a node may create only mirror pods", |check, pod| {
        check.require(is_mirror(pod), pod.get("metadata"), "annotations");
    }),
    rule("node-reference", "a node's mirror pod may not refer to a ConfigMap or a claim", reference),
    rule("node-owner", "a node's mirror pod must have that Node as its only owner", |check, pod| {
        let mut owners = pod.at(&["metadata", "ownerReferences"]).items();
        let is_node = owners.next().is_some_and(|owner| owner.get("kind").is("Node"));
        check.require(is_node && owners.next().is_none(), pod.get("metadata"), "ownerReferences");
    }),
];

pub(super) fn is_from_node(case: &Case<'_>) -> bool {
    let user = case.review.field("userInfo");
    user.get("username").text().starts_with("system:node:")
        && user.get("groups").items().any(|it| it.is("system:nodes"))
}

fn reference<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let spec = pod.get("spec");
    forbid_in_environment(check, spec, "configMapKeyRef", "configMapRef");
    for volume in spec.get("volumes").items() {
        forbid_name(check, volume.get("configMap"), "name");
        check.forbid(volume, "persistentVolumeClaim");
        volume.at(&["projected", "sources"]).items().for_each(|it| forbid_name(check, it.get("configMap"), "name"));
    }
}
