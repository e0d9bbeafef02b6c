//! What validation and the plugin ServiceAccount ask of a mirror pod.

use crate::verdict::json::Json;
use crate::verdict::mirror::{self, HINT, forbid_in_environment, forbid_name, is_mirror};
use crate::verdict::rule::{Check, Rule, rule};

/// Rules that are run on a whole Pod.
pub(super) const RULES: &[Rule] = &[
    rule("mirror-annotation", "a mirror pod needs a nodeName, and an update cannot change its annotation", annotation)
        .hint("Add to the annotations, and do not replace them."),
    rule("mirror-credential", "a mirror pod may not refer to a Secret, a service account or its token", credential)
        .hint(HINT),
];

fn annotation<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    if check.old.exists() {
        let [new, old] = [pod, check.old].map(|pod| is_mirror(pod).then(|| mirror::annotation(pod).text()));
        check.require(new == old, pod.get("metadata"), "annotations");
    } else if is_mirror(pod) {
        check.present(pod.get("spec"), "nodeName");
    }
}

fn credential<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    if !is_mirror(pod) || check.is_update() {
        return;
    }
    let spec = pod.get("spec");
    forbid_name(check, spec, "serviceAccountName");
    forbid_name(check, spec, "serviceAccount");
    spec.get("imagePullSecrets").items().for_each(|secret| forbid_name(check, secret, "name"));
    forbid_in_environment(check, spec, "secretKeyRef", "secretRef");
    for volume in spec.get("volumes").items() {
        ["secret", "azureFile"].into_iter().for_each(|source| forbid_name(check, volume.get(source), "secretName"));
        for source in ["cephfs", "cinder", "flexVolume", "iscsi", "rbd", "scaleIO", "storageos"] {
            forbid_name(check, volume.at(&[source, "secretRef"]), "name");
        }
        forbid_name(check, volume.at(&["csi", "nodePublishSecretRef"]), "name");
        for source in volume.at(&["projected", "sources"]).items() {
            forbid_name(check, source.get("secret"), "name");
            check.forbid(source, "serviceAccountToken");
        }
    }
}
