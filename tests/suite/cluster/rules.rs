//! Both sides of every rule's edge, confirmed by the apiserver.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::subject::{Bench, subjects};
use crate::support::{cases, repository, wait_until};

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
            let subject = prepared.entry(case.subject.clone()).or_insert_with(|| bench.subject(&case.subject));
            if !settings.is_empty() {
                wait_until("the schema", || {
                    let before = bench.sidecar.metric("schema_fallbacks_total", "");
                    drop(bench.play(subject, "[]"));
                    bench.sidecar.metric("schema_fallbacks_total", "") == before
                });
            }
            let (theirs, ours) = bench.play(subject, &case.patch);
            if theirs.is_ok() != case.is_good && !case.is_contested {
                wrong.push(format!("line {} [{}]: the apiserver said {:.300?}", case.line, case.rule, theirs.err()));
            }
            wrong.extend(case.disagreement(ours.as_deref()));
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
fn a_changed_schema_is_picked_up_and_a_lost_cluster_is_done_without() {
    let mut bench = Bench::start(&[("KUBECONFIG", "")]);
    let subject = bench.subject("widget");
    let resize = |size: u8| json!([{"op": "add", "path": "/spec/size", "value": size}]).to_string();
    wait_until("the schema", || bench.play(&subject, &resize(11)).1.is_some());

    let mut versions = subjects()["definition"]["spec"]["versions"].clone();
    *versions.pointer_mut("/0/schema/openAPIV3Schema/properties/spec/properties/size/maximum").unwrap() = 20.into();
    let definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.test";
    bench.plane.must("PATCH", definition, &json!({"spec": {"versions": versions}}));
    wait_until("the new schema", || matches!(bench.play(&subject, &resize(11)), (Ok(Value::Object(_)), None)));
    assert!(bench.play(&subject, &resize(21)).1.is_some());

    let Bench { plane, sidecar, webhook: _webhook, .. } = bench;
    drop(plane);
    sidecar.wait_for_metric("schemas_loaded", "", 0.0);
    assert_eq!(crate::support::review::outcome(&sidecar.call(&subject.review)), "forwarded");
    assert!(sidecar.metric("schema_fetch_failures_total", "") > 0.0);
}
