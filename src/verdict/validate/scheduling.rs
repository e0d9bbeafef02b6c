//! Where a pod may run: node selectors, tolerations, affinity and spread.

use super::metadata;
use crate::verdict::json::Json;
use crate::verdict::names::{is_dns_label, is_label_value, is_qualified_name};
use crate::verdict::rule::{Check, Rule, Seen, rule};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub(super) const RULES: &[Rule] = &[
    rule("node-selector", "a node selector's keys and values must be those of labels", |check, spec| {
        metadata::labels(check, spec.get("nodeSelector"));
    }),
    rule("toleration-key", "a toleration needs a label key, or none and the operator Exists", toleration_key),
    rule("toleration-value", "a toleration's value must be a label value, and empty with Exists", toleration_value),
    rule(
        "toleration-effect",
        "effect must be NoSchedule, PreferNoSchedule or, with tolerationSeconds, NoExecute",
        effect,
    ),
    rule("scheduling-gate", "each scheduling gate needs a qualified name of its own", |check, spec| {
        check.each(spec.get("schedulingGates")).for_each(|gate| check.text(gate, "name", is_qualified_name));
        check.unique(spec.get("schedulingGates").items(), "name");
    })
    .on_repeat(),
    rule("node-affinity", "node affinity needs terms with valid expressions, and weights of 1 to 100", node_affinity),
    rule("pod-affinity", "pod affinity needs a topologyKey, valid selectors, and weights of 1 to 100", pod_affinity),
    rule(
        "topology-spread",
        "a spread constraint needs a positive maxSkew, a topologyKey and whenUnsatisfiable",
        spread,
    ),
    rule(
        "duplicate-topology-spread",
        "no two constraints may share topologyKey and whenUnsatisfiable",
        spread_repeated,
    )
    .on_repeat(),
];

fn tolerations<'a>(check: &Check<'a>, spec: Json<'a>) -> impl Iterator<Item = Json<'a>> + use<'a> {
    let is_merged = super::plugins::merged_tolerations(spec);
    check.each(spec.get("tolerations")).filter(move |&toleration| !is_merged(toleration))
}

fn toleration_key<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for toleration in tolerations(check, spec) {
        check.text(toleration, "key", |key| {
            is_qualified_name(key) || (key.is_empty() && toleration.get("operator").is("Exists"))
        });
    }
}

/// Kubernetes is still adding operators to tolerations, so an unknown one is no fault.
fn toleration_value<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for toleration in tolerations(check, spec) {
        match &*toleration.get("operator").text() {
            "" | "Equal" => check.text(toleration, "value", is_label_value),
            "Exists" => check.text(toleration, "value", str::is_empty),
            "Equals" => check.require(false, toleration, "operator"),
            _ => check.open_enum(toleration, "operator", &["Equal", "Exists"]),
        }
    }
}

fn effect<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for toleration in tolerations(check, spec) {
        if toleration.has("tolerationSeconds") {
            check.one_of(toleration, "effect", &["NoExecute"])
        } else {
            check.one_of(toleration, "effect", &["", "NoSchedule", "PreferNoSchedule", "NoExecute"])
        }
    }
}

fn weight<'a>(check: &mut Check<'a>, preferred: Json<'a>) {
    check.require(matches!(preferred.get("weight").int(), Some(1..=100)), preferred, "weight");
}

fn node_affinity<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let affinity = spec.at(&["affinity", "nodeAffinity"]);
    check.present(affinity.get(REQUIRED), "nodeSelectorTerms");
    check.each(affinity.get(PREFERRED)).for_each(|preferred| weight(check, preferred));
    let preferences = check.each(affinity.get(PREFERRED)).map(|preferred| preferred.get("preference"));
    for term in check.each(affinity.at(&[REQUIRED, "nodeSelectorTerms"])).chain(preferences) {
        for expression in term.get("matchExpressions").items() {
            check.one_of(expression, "operator", &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
            metadata::requirement(check, expression);
        }
        for field in term.get("matchFields").items() {
            check.one_of(field, "operator", &["In", "NotIn"]);
            check.one_of(field, "key", &["metadata.name"]);
            check.require(field.get("values").items().count() == 1, field, "values");
        }
    }
}

fn pod_affinity<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for affinity in ["podAffinity", "podAntiAffinity"].map(|field| spec.at(&["affinity", field])) {
        for preferred in check.each(affinity.get(PREFERRED)) {
            weight(check, preferred);
            check.present(preferred, "podAffinityTerm");
        }
        let preferences = check.each(affinity.get(PREFERRED)).map(|preferred| preferred.get("podAffinityTerm"));
        for term in check.each(affinity.get(REQUIRED)).chain(preferences) {
            check.text(term, "topologyKey", is_qualified_name);
            metadata::label_selector(check, term.get("labelSelector"));
            metadata::label_selector(check, term.get("namespaceSelector"));
            term.get("namespaces").items().for_each(|name| check.require(is_dns_label(&name.text()), name, ""));
        }
    }
}

fn spread<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for constraint in check.each(spec.get("topologySpreadConstraints")) {
        check.require(matches!(constraint.get("maxSkew").int(), Some(1..)), constraint, "maxSkew");
        check.present(constraint, "topologyKey");
        check.one_of(constraint, "whenUnsatisfiable", &["DoNotSchedule", "ScheduleAnyway"]);
        metadata::label_selector(check, constraint.get("labelSelector"));
    }
}

fn spread_repeated<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let mut seen = Seen::default();
    for constraint in spec.get("topologySpreadConstraints").items() {
        let pair = ["topologyKey", "whenUnsatisfiable"].map(|field| constraint.get(field).text());
        check.require(seen.insert(pair), constraint, "");
    }
}
