//! A pod's claims on devices, and its containers' references to them. Kubernetes has them on by default from 1.34.

use crate::verdict::json::Json;
use crate::verdict::names::{is_dns_label, is_dns_subdomain};
use crate::verdict::rule::{Addition, Check, Rule, Seen, all_containers, rule};

const SOURCES: [&str; 2] = ["resourceClaimName", "resourceClaimTemplateName"];

pub(super) const RULES: &[Rule] = &[
    rule("resource-claim-name", "a resource claim needs a name of its own, which is a DNS label", |check, spec| {
        let claims = spec.get("resourceClaims");
        check.each(claims).for_each(|claim| check.text(claim, "name", is_dns_label));
        check.unique(claims.items(), "name");
    })
    .on_repeat(),
    rule("resource-claim-source", "a resource claim must name either a claim or a template", source)
        .hint("Build the patch from the raw object: Go types older than 1.31 lose these two fields."),
    rule("missing-claim", "a container may use only a resource claim that the pod has", missing_claim)
        .hint("Add the claim to spec.resourceClaims in the same patch.")
        .mended_by(Addition::Claim),
    rule("claim-reference", "a container may name each claim's request once, by a DNS label", reference).on_repeat(),
];

/// Before 1.34 the apiserver sends claims to a webhook, and by default drops them afterwards, unless the stored object
/// has some. Before 1.31 their fields had other names.
pub(super) fn check<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let has_claims = |object| {
        let claims = check.case.pod_in(object).at(&["spec", "resourceClaims"]);
        claims.items().any(|claim| SOURCES.iter().any(|source| claim.has(source)))
    };
    if has_claims(check.old) || (has_claims(check.case.review.field("object")) && check.case.is_from_1_34()) {
        check.run_anyway(RULES, spec);
    }
}

fn source<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for claim in check.each(spec.get("resourceClaims")) {
        // `source` is what a webhook with older types writes, and the apiserver drops it.
        check.exactly_one(claim, &SOURCES, &["name", "source"]);
        SOURCES.into_iter().for_each(|source| check.pointer_text(claim, source, is_dns_subdomain));
    }
}

fn references(container: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    container.at(&["resources", "claims"]).items()
}

fn missing_claim<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let names: Seen<_> = spec.get("resourceClaims").items().map(|claim| claim.get("name").text()).collect();
    for reference in all_containers(spec).flat_map(references) {
        check.text(reference, "name", |name| !name.is_empty() && names.contains(&name.to_owned().into()));
    }
}

/// A reference with no request stands for all of its claim's.
fn reference<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for container in all_containers(spec) {
        let (mut claims, mut requests) = (Seen::default(), Seen::default());
        for reference in references(container) {
            let [name, request] = ["name", "request"].map(|field| reference.get(field).text());
            let is_first = claims.insert(name.clone());
            let overlaps = requests.contains(&(name.clone(), "".into())) || (request.is_empty() && !is_first);
            check.optional_text(reference, "request", is_dns_label);
            check.require(requests.insert((name, request)) && !overlaps, reference, "name");
        }
    }
}
