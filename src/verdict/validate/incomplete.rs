//! Tells the violations that a later webhook can mend by adding something. Validation comes after the last webhook.

use std::borrow::Cow;

use crate::verdict::case::Case;
use crate::verdict::json::Json;
use crate::verdict::names::is_dns_label;
use crate::verdict::rule::{Addition, Seen, Violation, all_containers};

type Names<'a> = Seen<Cow<'a, str>>;

/// What the pod had before the patch. If one of these is missing now, the patch took it away.
pub(super) struct Requested<'a> {
    volumes: Names<'a>,
    claims: Names<'a>,
    containers: Names<'a>,
}

impl<'a> Requested<'a> {
    /// `None` where no patch may add to the pod's spec: in a stored Pod or Job, and in a subresource.
    pub fn of(case: &'a Case<'a>) -> Option<Self> {
        let is_fixed = !case.review.field("operation").is("CREATE") && matches!(&*case.gvk.kind, "Pod" | "Job");
        if is_fixed || !case.review.field("subResource").is_empty() {
            return None;
        }
        let object = case.review.field("object");
        let (spec, name) = (case.pod_in(object).get("spec"), |item: Json<'a>| item.get("name").text());
        let claim_templates = object.at(&["spec", "volumeClaimTemplates"]).items().map(|claim| claim.get("metadata"));
        Some(Self {
            volumes: spec.get("volumes").items().chain(claim_templates).map(name).collect(),
            claims: spec.get("resourceClaims").items().map(name).collect(),
            containers: all_containers(spec).map(name).collect(),
        })
    }

    pub fn can_be_completed(&self, violation: &Violation<'a>) -> bool {
        let names = match violation.rule.mended_by {
            Some(Addition::Volume) => &self.volumes,
            Some(Addition::Claim) => &self.claims,
            Some(Addition::Image) => &self.containers,
            None => return false,
        };
        let name = violation.value.get("name").text();
        is_dns_label(&name) && !names.contains(&name)
    }
}
