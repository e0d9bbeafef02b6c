//! A PersistentVolumeClaim, alone or as a StatefulSet's template.

use super::difference::{Comparison, differences};
use crate::verdict::json::Json;
use crate::verdict::names::is_dns_subdomain;
use crate::verdict::quantity::Quantity;
use crate::verdict::rule::{Check, Rule, rule};

/// Rules that are run on the whole claim.
pub(super) const RULES: &[Rule] = &[
    rule("claim-access", "a claim needs known access modes, and ReadWriteOncePod stands alone", access),
    rule("claim-storage", "a claim must request some storage", |check, claim| {
        let amount = claim.at(&["spec", "resources", "requests"]).member("storage");
        let is_positive = Quantity::from_json(amount).and_then(Quantity::nanos).is_none_or(|nanos| nanos > 0);
        check.require(is_positive, claim, "spec");
    }),
    rule("claim-field", "a claim needs a valid class name, and a volumeMode of Block or Filesystem", |check, claim| {
        check.optional_text(claim.get("spec"), "storageClassName", is_dns_subdomain);
        check.pointer_text(claim.get("spec"), "volumeMode", |mode| matches!(mode, "Block" | "Filesystem"));
    }),
];

/// Rules that are run on a claim's `spec`, in an update.
pub(super) const UPDATE: &[Rule] = &[rule(
    "claim-immutable",
    "of a claim's spec, an update may change only the size, and fill in a volume or class",
    immutable,
)
.on_update()];

fn access<'a>(check: &mut Check<'a>, claim: Json<'a>) {
    let modes = claim.at(&["spec", "accessModes"]).items();
    let is_alone =
        modes.clone().all(|mode| mode.is("ReadWriteOncePod")) || !modes.clone().any(|mode| mode.is("ReadWriteOncePod"));
    check.require(modes.clone().count() > 0 && is_alone, claim, "spec");
    for mode in modes {
        let is_known = matches!(&*mode.text(), "ReadWriteOnce" | "ReadOnlyMany" | "ReadWriteMany" | "ReadWriteOncePod");
        check.require(is_known, mode, "");
    }
}

fn immutable<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let old = check.old.get("spec");
    let exempt = |owner: &str, field: &str| match (owner, field) {
        ("PersistentVolumeClaimSpec", "storageClassName") => !old.has(field),
        ("PersistentVolumeClaimSpec", "volumeName") => old.get(field).is_empty(),
        // The two data sources are filled in from each other.
        ("PersistentVolumeClaimSpec", field) => !matches!(field, "accessModes" | "selector" | "volumeMode"),
        _ => false,
    };
    differences(check, &Comparison { exempt: &exempt, of_pod: false, counts_gated: false }, spec);
}
