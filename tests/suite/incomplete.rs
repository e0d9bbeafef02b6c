//! Patches that a later webhook may complete.

use failopen::harness::Judge;
use serde_json::{Value, json};

use crate::answers::{judge_alone, lines};
use crate::hazards::add;
use crate::support::review::{self, outcome, pod, post, review};
use crate::support::sidecar::{Sidecar, Volume, command, run};
use crate::support::webhook::Webhook;

pub fn mount() -> Value {
    add("/spec/containers/0/volumeMounts", json!([{"name": "shared", "mountPath": "/shared"}]))
}

/// For a subject of `tests/cases`.
fn verdict(subject: &str, operations: &[&Value]) -> &'static str {
    let line = lines("tests/cases/reviews.jsonl").into_iter().find(|line| line["subject"] == subject);
    let request = post(&line.expect(subject)["review"]);
    let patch = Value::from_iter(operations.iter().flat_map(|patch| patch.as_array().unwrap().clone()));
    let is_bad =
        |judge: Judge| judge.judge(&request.body, 200, &review::patch(&request, &patch).body).unwrap().reason != "ok";
    match [Judge::new(&[]).unwrap(), judge_alone()].map(is_bad) {
        [true, _] => "bad",
        [false, true] => "incomplete",
        [false, false] => "good",
    }
}

#[test]
fn only_an_addition_that_another_addition_would_mend_is_incomplete() {
    let container = |value| add("/spec/containers/-", value);
    let remove = |path| json!([{"op": "remove", "path": path}]);
    let template_mount = json!({"name": "shared", "mountPath": "/shared"});
    let in_template = add("/spec/template/spec/containers/0/volumeMounts", json!([template_mount]));
    let device = add("/spec/containers/0/volumeDevices", json!([{"name": "disk", "devicePath": "/dev/disk"}]));
    let claim = add("/spec/containers/0/resources/claims/-", json!({"name": "nic"}));
    let no_image = container(json!({"name": "mesh"}));
    let table: &[(&str, &[&Value], &str)] = &[
        ("pod", &[&mount()], "incomplete"),
        ("pod", &[&device], "incomplete"),
        ("pod", &[&no_image, &mount()], "incomplete"),
        ("claiming", &[&claim], "incomplete"),
        ("deployment", &[&in_template], "incomplete"),
        ("deployment:update", &[&in_template], "incomplete"),
        ("statefulset", &[&add("/spec/template/spec/containers/-", json!({"name": "mesh"}))], "incomplete"),
        ("pod", &[&remove("/spec/volumes")], "bad"),
        ("pod", &[&remove("/spec/containers/0/image")], "bad"),
        ("claiming", &[&remove("/spec/resourceClaims")], "bad"),
        ("pod", &[&container(json!({"image": "mesh:1"}))], "bad"),
        ("pod", &[&mount(), &add("/metadata/labels/a", json!("@"))], "bad"),
        ("pod", &[&add("/spec/containers/0/volumeMounts/-", json!({"name": "A_b", "mountPath": "/a"}))], "bad"),
        ("pod:update", &[&mount()], "bad"),
        ("job:update", &[&in_template], "bad"),
    ];
    for (subject, operations, expected) in table {
        assert_eq!(verdict(subject, operations), *expected, "{subject} {operations:?}");
    }
}

#[test]
fn it_is_forwarded_and_reported_unless_it_is_listed() {
    let (webhook, request) = (Webhook::start(), post(&review("u")));
    webhook.script(|request| review::patch(request, &mount()));
    for (policy, dropped, expected) in
        [("Ignore", "", "forwarded"), ("Inherit", "", "forwarded"), ("Ignore", "incomplete", "allowed")]
    {
        let sidecar = Sidecar::start(&webhook, &[("POLICY", policy), ("DROP_HAZARDS", dropped)]);
        let reply = sidecar.call(&request);
        assert_eq!(outcome(&reply), expected);
        assert_eq!(reply.body == review::patch(&request, &mount()).body, expected == "forwarded");
        sidecar.wait_for_metric("hazards_total", r#"hazard="incomplete""#, 1.0);
        assert_eq!(sidecar.wait_for_log("(missing-volume)")["level"], "WARN");
    }
}

#[test]
fn check_takes_it_for_a_fault_under_its_rules_name() {
    let files = Volume::with(&[("pod", &pod().to_string())]);
    let arguments = ["check", "-o", "json", "--object", &files.path("pod"), "--patch", "-"];
    let output = run(command(&[]).args(arguments), mount().to_string());
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(json!([output.code, report["rule"], report["outcome"]]), json!([1, "missing-volume", "forwarded"]));
}
