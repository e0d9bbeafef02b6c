//! The traces that a skipped webhook leaves in a cluster: Events, and the apiserver's audit log.

use serde_json::{Value, json};

use super::plane::{Hook, Plane, assets};
use super::subject::collection;
use crate::support::chart::object;
use crate::support::http::Message;
use crate::support::manifest::{self, inject, manifest};
use crate::support::review::{self, bad_patch, pod};
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::webhook::Webhook;
use crate::support::{manual_block, wait_for, wait_until};

/// With the role that `inject` writes for these flags.
fn start(plane: &Plane, webhook: &Webhook, flags: &[&str], settings: &[(&str, &str)]) -> Sidecar {
    let role = manifest::object(
        &inject(&manifest("operator"), flags).stdout,
        "ClusterRole",
        "failopen.default.deployment.operator",
    );
    Sidecar::start(webhook, &[&[("EVENTS", "true"), ("KUBECONFIG", &plane.kubeconfig_with(&role))], settings].concat())
}

fn events(plane: &Plane) -> Vec<Value> {
    let list = plane.get("/api/v1/events?fieldSelector=reason=WebhookSkipped").json();
    list["items"].as_array().unwrap().clone()
}

#[track_caller]
fn event_on(plane: &Plane, name: &str, count: usize) -> Value {
    let is_it = |event: &Value| event["involvedObject"]["name"] == name && event["count"] == count;
    wait_for(&format!("an Event on {name}"), || events(plane).into_iter().find(is_it))
}

fn named_pod(name: &str) -> Value {
    let mut pod = pod();
    pod["metadata"]["name"] = name.into();
    pod
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn skips_are_counted_on_one_event_of_the_controller() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let sidecar = start(&plane, &webhook, &["--events"], &[]);
    let lane = plane.register(Hook::new(sidecar.port, "Ignore"));
    let _controllers = plane.start_controllers("replicaset");
    // The hook matches Events too, and fails on them.
    webhook.script(|request| review::patch(request, &bad_patch()));
    plane.must("POST", &format!("{}?dryRun=All", collection(&pod(), &lane)), &named_pod("dry"));
    let spec = json!({"replicas": 30, "selector": {"matchLabels": {"app": "web"}}, "template": pod()});
    let mut replicas = object("apps/v1", "ReplicaSet", "web", json!({"spec": spec}));
    replicas["metadata"] = json!({"name": "web", "annotations": {"so": "the patch applies"}});
    plane.must("POST", &collection(&replicas, &lane), &replicas);

    let event = event_on(&plane, "web", 30);
    let start = format!(
        "A request to CREATE pods may have gone on without the webhook at hook.default.svc:{}/mutate",
        sidecar.port
    );
    let message = event["message"].as_str().unwrap();
    assert!(
        message.starts_with(&start) && message.ends_with("(missing-parent)") && !message.contains("hunter2"),
        "{message}"
    );
    let described = plane.shell(&format!("kubectl -n {lane} describe replicaset web")).stdout;
    assert!(
        described.lines().any(|line| line.contains("Warning  WebhookSkipped") && line.contains("x30")),
        "{described}"
    );
    assert_eq!(events(&plane).len(), 1);

    // An Event expires after an hour, and the next repeat must bring it back.
    webhook.script(review::allow);
    plane.must("DELETE", &format!("/api/v1/namespaces/{lane}/events"), &Value::Null);
    webhook.script(|request| review::patch(request, &bad_patch()));
    plane.must("PATCH", &format!("{}/web", collection(&replicas, &lane)), &json!({"spec": {"replicas": 31}}));
    event_on(&plane, "web", 31);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn an_event_says_what_is_known_of_the_hook() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let settings = [("SERVICE", "default/hook"), ("RULES", "[{paths: [/repair], policy: Repair}]")];
    let sidecar = start(&plane, &webhook, &["--events", "--cluster"], &settings);
    let hooks = [("/mutate", "Ignore"), ("/closed", "Fail"), ("/repair", "Ignore")];
    let [open, closed, repaired] =
        hooks.map(|(path, policy)| plane.register(Hook { path, ..Hook::new(sidecar.port, policy) }));
    sidecar.wait_for_metric("watch_current", "", 2.0);
    let create = |lane: &str, name: &str| plane.call("POST", &collection(&pod(), lane), &named_pod(name)).status();

    let twice = json!([{"op": "copy", "from": "/spec/containers/0", "path": "/spec/containers/-"}]);
    webhook.script(move |request| review::patch(request, &twice));
    assert_eq!([create(&closed, "refused"), create(&repaired, "blocked"), create(&open, "allowed")], [500, 422, 201]);
    webhook.script(|request| review::patch(request, &bad_patch()));
    assert_eq!(create(&repaired, "mended"), 201);
    webhook.script(|_| Message::response(500, ""));
    assert_eq!(create(&repaired, "crashed"), 201);
    let mut node = review::review("u");
    node["request"]["namespace"] = "".into();
    (node["request"]["kind"]["kind"], node["request"]["resource"]["resource"]) = ("Node".into(), "nodes".into());
    sidecar.call(&review::post(&node));

    for (name, kind, namespace) in
        [("allowed", "Pod", &*open), ("crashed", "Pod", &repaired), ("web", "Node", "default")]
    {
        let event = event_on(&plane, name, 1);
        assert!(event["involvedObject"]["kind"] == kind && event["metadata"]["namespace"] == namespace, "{event}");
        assert!(event["message"].as_str().unwrap().contains("s went on without the webhook"), "{event}");
    }
    assert_eq!(events(&plane).len(), 3);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_manuals_audit_policy_and_command_find_each_kind_of_skip() {
    let policy = Volume::with(&[("policy.yaml", &manual_block("security", "kind: Policy"))]);
    let flags = [&format!("--audit-policy-file={}", policy.path("policy.yaml")), "--audit-log-path=audit.log"];
    let (plane, webhook) = (Plane::start_from(&assets("KUBEBUILDER_ASSETS"), &flags), Webhook::start());
    let sidecar =
        Sidecar::start(&webhook, &[("RULES", "[{paths: [/open], policy: Ignore}, {paths: [/mend], policy: Repair}]")]);
    let hooks = [
        ("allowed", sidecar.port, "/open"),
        ("mended", sidecar.port, "/mend"),
        ("errored", sidecar.port, "/mutate"),
        ("down", 1, "/"),
    ];
    let lanes = hooks.map(|(_, port, path)| plane.register(Hook { path, ..Hook::new(port, "Ignore") }));
    plane.must("POST", &collection(&pod(), &lanes[0]), &named_pod("fine"));
    webhook.script(|request| review::patch(request, &bad_patch()));
    plane.must("POST", &format!("{}?dryRun=All", collection(&pod(), &lanes[0])), &named_pod("dry"));
    for ((name, ..), lane) in hooks.iter().zip(&lanes) {
        plane.must("POST", &collection(&pod(), lane), &named_pod(name));
    }
    let search = || plane.shell(&manual_block("security", "audit.log")).stdout;
    wait_until("the last line of the log", || search().contains("down"));
    let found: Vec<_> = manifest::objects(&search()).iter().map(|it| json!([it["name"], it["skipped"]])).collect();
    let expected = json!([
        ["allowed", ["hook-0001.example.test"]],
        ["errored", ["hook-0005.example.test"]],
        ["down", ["hook-0007.example.test"]]
    ]);
    assert_eq!(json!(found), expected);
}
