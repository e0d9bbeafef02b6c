//! Patches that look bad, and that some apiserver accepts. No single one can confirm these.

use serde_json::{Value, json};

use crate::support::http::Message;
use crate::support::review::{self, post, review};

fn fault(review: &Value, patch: Value) -> Option<String> {
    let answer: Message = review::patch(&post(review), &patch);
    failopen::harness::Judge::new(&[]).unwrap().judge(review.to_string().as_bytes(), 200, &answer.body).unwrap().fault
}

fn update(object: Value) -> Value {
    let mut review = review("u");
    review["request"]["kind"] =
        json!({"group": if object["kind"] == "Pod" { "" } else { "apps" }, "version": "v1", "kind": object["kind"]});
    (review["request"]["operation"], review["request"]["oldObject"], review["request"]["object"]) =
        (json!("UPDATE"), object.clone(), object);
    review
}

#[test]
fn a_test_with_no_value_passes_only_where_there_is_nothing() {
    assert_eq!(fault(&review("u"), json!([{"op": "test", "path": "/spec/absent"}])), None);
    assert!(fault(&review("u"), json!([{"op": "test", "path": "/spec/containers"}])).is_some());
}

#[test]
fn a_stored_value_may_be_a_default_if_the_patch_writes_its_owner_whole() {
    let mut pod = review::pod();
    pod["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "a", "mountPath": "/a", "recursiveReadOnly": "Disabled", "future": 1}]);
    pod["spec"]["volumes"] = json!([{"name": "a", "emptyDir": {}}]);
    let mounts = "/spec/containers/0/volumeMounts";
    assert_eq!(
        fault(
            &update(pod.clone()),
            json!([{"op": "add", "path": mounts, "value": [{"name": "a", "mountPath": "/a"}]}])
        ),
        None
    );
    assert!(fault(&update(pod), json!([{"op": "remove", "path": format!("{mounts}/0/recursiveReadOnly")}])).is_some());
}

#[test]
fn a_rule_that_the_stored_object_breaks_is_off_and_so_is_a_stateful_sets_pod_spec_on_any_update() {
    let workload = |kind, port: u32| {
        let pod = json!({"containers": [{"name": "app", "image": "app:1", "ports": [{"containerPort": port}]}]});
        let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod}});
        update(json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "web"}, "spec": spec}))
    };
    let add = |container| json!([{"op": "add", "path": "/spec/template/spec/initContainers", "value": [container]}]);
    let (same_rule, other_rule) = (
        add(json!({"name": "b", "image": "b", "ports": [{"containerPort": 0}]})),
        add(json!({"name": "B", "image": "b"})),
    );
    let table = [
        ("Deployment", 0, &same_rule, false),
        ("Deployment", 0, &other_rule, true),
        ("StatefulSet", 0, &other_rule, false),
        // It may be invalid in a way that we have no rule for.
        ("StatefulSet", 80, &other_rule, false),
    ];
    for (kind, port, patch, is_bad) in table {
        assert_eq!(fault(&workload(kind, port), patch.clone()).is_some(), is_bad, "{kind} {port} {patch}");
    }
}

#[test]
fn swap_may_have_a_limit_and_no_request() {
    let set =
        |field: &str| json!([{"op": "add", "path": "/spec/containers/0/resources", "value": {field: {"swap": "1Gi"}}}]);
    assert_eq!(["limits", "requests"].map(|field| fault(&review("u"), set(field)).is_some()), [false, true]);
}

#[test]
fn a_priority_is_left_to_the_admit_stage() {
    let mut review = review("u");
    review["request"]["object"]["spec"]["priority"] = 0.into();
    review["request"]["object"]["spec"]["preemptionPolicy"] = "PreemptLowerPriority".into();
    assert_eq!(fault(&review, json!([{"op": "replace", "path": "/spec/priority", "value": 1000}])), None);
}
