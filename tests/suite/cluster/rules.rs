//! Both sides of every rule's edge, confirmed by the apiserver.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::plane::Plane;
use super::subject::{Bench, Subject, subjects};
use crate::support::{cases, repository, wait_until};

const DEFINITION: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.test";

fn wait_for_schema(bench: &mut Bench, subject: &Subject) {
    wait_until("the schema", || {
        let before = bench.sidecar.metric("schema_fallbacks_total", "");
        drop(bench.play(subject, "[]"));
        bench.sidecar.metric("schema_fallbacks_total", "") == before
    });
}

/// Where the apiserver, or the sidecar, does not do as the case says.
fn disagreements(bench: &mut Bench, subject: &Subject, case: &cases::Case) -> Vec<String> {
    let (theirs, ours) = bench.play(subject, &case.patch);
    let is_wrong = theirs.is_ok() != case.is_good && !case.is_contested;
    let theirs =
        is_wrong.then(|| format!("line {} [{}]: the apiserver said {:.300?}", case.line, case.rule, theirs.err()));
    theirs.into_iter().chain(case.disagreement(ours.as_deref())).collect()
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_plugins_agree_on_mirror_pods() {
    let mut bench = Bench::on(Plane::with_accounts(), &[("KUBECONFIG", "admin"), ("CHECKS", "admit")]);
    let (mut prepared, mut wrong) = (BTreeMap::new(), Vec::new());
    for case in cases::read_from("mirror") {
        let subject = prepared.entry(case.subject.clone()).or_insert_with(|| bench.subject(&case.subject));
        wrong.extend(disagreements(&mut bench, subject, &case));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_subresource_whose_kind_is_of_another_group_has_its_schema() {
    let mut bench = Bench::start(&[("KUBECONFIG", "")]);
    for name in ["deployment:scale", "pod:eviction", "account:token"] {
        let subject = bench.subject(name);
        wait_for_schema(&mut bench, &subject);
        let (theirs, ours) = bench.play(&subject, r#"[{"op": "add", "path": "/metadata/name", "value": 1}]"#);
        assert!(theirs.is_err() && ours.is_some_and(|fault| fault.ends_with("(field-type)")), "{name}");
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_apiserver_agrees_with_every_case() {
    // Without a kubeconfig the embedded table decides, and with one the cluster's.
    for settings in [&[][..], &[("KUBECONFIG", "")]] {
        let (mut bench, mut prepared, mut wrong) = (Bench::start(settings), BTreeMap::new(), Vec::new());
        let is_newest = bench.plane.minor_version() >= 34;
        for case in cases::read().iter().filter(|case| !settings.is_empty() || !case.rule.starts_with("schema-")) {
            // Before 1.34, a StatefulSet's pod spec is not validated.
            if case.subject.starts_with("statefulset") && case.patch.contains("/template/spec/volumes") && !is_newest {
                let (theirs, ours) = bench.play(&bench.subject(&case.subject), &case.patch);
                assert_eq!((theirs.err(), ours), (None, None), "line {}", case.line);
                continue;
            }
            // It also drops a pod's own resources and claims, so a patch for them is accepted or does not apply.
            if ["capped", "claiming"].iter().any(|name| case.subject.starts_with(name)) && !is_newest {
                let (theirs, ours) = bench.play(&bench.subject(&case.subject), &case.patch);
                assert_eq!(theirs.is_err(), ours.is_some(), "line {}: {theirs:.300?}, {ours:?}", case.line);
                continue;
            }
            let subject = prepared.entry(case.subject.clone()).or_insert_with(|| bench.subject(&case.subject));
            if !settings.is_empty() {
                wait_for_schema(&mut bench, subject);
            }
            wrong.extend(disagreements(&mut bench, subject, case));
        }
        if super::updates_fixtures() && settings.is_empty() {
            let lines = prepared
                .iter()
                .map(|(name, subject)| format!("{}\n", json!({"subject": name, "review": subject.review.json()})));
            std::fs::write(repository("tests/cases/reviews.jsonl"), lines.collect::<String>()).unwrap();
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_removed_zero_counts_unless_the_schemas_default_puts_it_back() {
    let mut bench = Bench::start(&[("KUBECONFIG", "")]);
    let mut versions = subjects()["definition"]["spec"]["versions"].take();
    let fields = versions.pointer_mut("/0/schema/openAPIV3Schema/properties/spec/properties").unwrap();
    fields["replicas"] = json!({"type": "integer", "default": 0});
    fields["enabled"] = json!({"type": "boolean", "default": true});
    bench.plane.must("PATCH", DEFINITION, &json!({"spec": {"versions": versions}}));

    let mut widget = subjects()["widget"].take();
    (widget["spec"]["replicas"], widget["spec"]["enabled"]) = (0.into(), false.into());
    widget["spec"]["limits"] = json!({"cpu": 0});
    let wrong_type = json!([{"op": "add", "path": "/spec/enabled", "value": 1}]).to_string();
    wait_until("both to use it", || {
        matches!(bench.play(&bench.creation(widget.clone()), &wrong_type), (Err(_), Some(_)))
    });

    let subject = bench.creation(widget.clone());
    for (path, counts) in [("/spec/replicas", false), ("/spec/enabled", true), ("/spec/limits/cpu", true)] {
        let [calls, removed] = ["requests_total", "removed_fields_total"].map(|name| bench.sidecar.metric(name, ""));
        let stored = bench.play(&subject, &json!([{"op": "remove", "path": path}]).to_string()).0.unwrap();
        assert_eq!(stored.pointer(path) != widget.pointer(path), counts, "{path}");
        bench.sidecar.wait_for_metric("requests_total", "", calls + 1.0);
        bench.sidecar.wait_for_metric("removed_fields_total", "", removed + f64::from(counts));
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_changed_schema_is_picked_up_and_a_lost_cluster_is_done_without() {
    let mut bench = Bench::start(&[("KUBECONFIG", "")]);
    let subject = bench.subject("widget");
    let resize = |size: u8| json!([{"op": "add", "path": "/spec/size", "value": size}]).to_string();
    wait_until("the schema", || bench.play(&subject, &resize(11)).1.is_some());

    let mut versions = subjects()["definition"]["spec"]["versions"].clone();
    *versions.pointer_mut("/0/schema/openAPIV3Schema/properties/spec/properties/size/maximum").unwrap() = 20.into();
    bench.plane.must("PATCH", DEFINITION, &json!({"spec": {"versions": versions}}));
    wait_until("the new schema", || matches!(bench.play(&subject, &resize(11)), (Ok(Value::Object(_)), None)));
    assert!(bench.play(&subject, &resize(21)).1.is_some());

    let Bench { plane, sidecar, webhook: _webhook, .. } = bench;
    drop(plane);
    sidecar.wait_for_metric("schemas_loaded", "", 0.0);
    assert_eq!(crate::support::review::outcome(&sidecar.call(&subject.review)), "forwarded");
    assert!(sidecar.metric("schema_fetch_failures_total", "") > 0.0);
}
