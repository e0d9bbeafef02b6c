//! Patches that the apiserver accepts, and that do harm afterwards.

use serde_json::{Value, json};

use crate::support::review::{self, outcome, pod, post, review};
use crate::support::sidecar::{Settings, Sidecar, Volume, command, run};
use crate::support::webhook::Webhook;

pub fn add(path: &str, value: Value) -> Value {
    json!([{"op": "add", "path": path, "value": value}])
}

fn init(context: Value) -> Value {
    json!([{"name": "setup", "image": "setup:1", "securityContext": context}])
}

pub fn root_init() -> Value {
    add("/spec/initContainers", init(json!({"runAsUser": 0, "runAsNonRoot": true})))
}

/// The rule that `failopen check` blames, if any.
fn blamed(object: &Value, old: Option<&Value>, patch: &Value) -> String {
    let texts = [object, old.unwrap_or(object), patch].map(Value::to_string);
    let files = Volume::with(&[("object", &texts[0]), ("old-object", &texts[1]), ("patch", &texts[2])]);
    let flags = ["object", "patch"].into_iter().chain(old.map(|_| "old-object"));
    let output =
        run(command(&[]).args(["check", "-o", "json"]).args(flags.map(|it| format!("--{it}={}", files.path(it)))), "");
    let rule = serde_json::from_str::<Value>(&output.stdout).expect(&output.stderr)["rule"].take();
    assert_eq!(output.code, i32::from(rule.is_string()));
    rule.as_str().unwrap_or_default().to_owned()
}

fn workload(kind: &str, spec: &Value) -> Value {
    let (labels, template) = (json!({"app": "web"}), json!({"metadata": {"labels": {"app": "web"}}, "spec": spec}));
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "web", "labels": labels}, "spec": spec})
}

#[test]
fn a_container_inherits_its_user_and_run_as_non_root_one_by_one() {
    let (root, non_root) = (json!({"runAsUser": 0}), json!({"runAsNonRoot": true, "runAsUser": 1000}));
    for (of_pod, of_container, is_hazard) in [
        (&non_root, root.clone(), true),
        (&root, json!({"runAsNonRoot": true}), true),
        (&non_root, json!({"runAsUser": 0, "runAsNonRoot": false}), false),
        (&non_root, json!({"runAsUser": 1337}), false),
        (&json!({}), root.clone(), false),
    ] {
        let (mut pod, expected) = (pod(), if is_hazard { "root_under_non_root" } else { "" });
        pod["spec"]["securityContext"] = of_pod.clone();
        let containers = init(of_container);
        assert_eq!(blamed(&pod, None, &add("/spec/initContainers", containers.clone())), expected, "{containers}");
        let patch = add("/spec/template/spec/initContainers", containers);
        assert_eq!(blamed(&workload("Deployment", &pod["spec"]), None, &patch), expected, "{patch}");
    }
    let mut pod = pod();
    pod["spec"]["containers"][0]["securityContext"] = root;
    assert_eq!(blamed(&pod, None, &add("/spec/securityContext", non_root.clone())), "root_under_non_root");
    // What the request already had is not the patch's doing.
    pod["spec"]["securityContext"] = non_root;
    assert_eq!(blamed(&pod, None, &add("/spec/containers/0", json!({"name": "first", "image": "first:1"}))), "");
}

#[test]
fn a_finalizer_is_restored_only_on_an_object_that_is_being_deleted() {
    let (mut new, patch) = (pod(), add("/metadata/finalizers", json!(["example.test/hold"])));
    let mut old = pod();
    old["metadata"]["finalizers"] = json!(["example.test/hold"]);
    assert_eq!(blamed(&new, Some(&old), &patch), "");
    // A client that replaces the object may leave the timestamp out.
    old["metadata"]["deletionTimestamp"] = "2025-01-01T00:00:00Z".into();
    assert_eq!(blamed(&new, Some(&old), &patch), "finalizer_restored");
    new["metadata"] = old["metadata"].clone();
    assert_eq!(blamed(&new, Some(&old), &patch), "");
}

#[test]
fn a_template_counts_only_under_a_deployment_and_if_it_differs_from_the_stored_one() {
    let (mut set, image) = (workload("ReplicaSet", &pod()["spec"]), "/spec/template/spec/containers/0/image");
    set["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "A", "value": "a"}]);
    for (api_version, kind, expected) in
        [("argoproj.io/v1alpha1", "Rollout", ""), ("apps/v1", "Deployment", "replica_set_template")]
    {
        set["metadata"]["ownerReferences"] =
            json!([{"apiVersion": api_version, "kind": kind, "name": "web", "uid": "1", "controller": true}]);
        assert_eq!(blamed(&set, None, &add(image, json!("app:2"))), expected);
        assert_eq!(blamed(&set, None, &add("/spec/template/spec/containers/0/env", json!([]))), expected);
        let sleep = add("/spec/template/spec/containers/0/lifecycle", json!({"preStop": {"sleep": {"seconds": 5}}}));
        assert_eq!(blamed(&set, None, &sleep), expected);
        assert_eq!(blamed(&set, Some(&set), &add(image, json!("app:2"))), expected);
    }
    let mut edited = set.clone();
    *edited.pointer_mut(image).unwrap() = "app:2".into();
    assert_eq!(blamed(&edited, Some(&set), &add(image, json!("app:1"))), "");
}

#[test]
fn a_hazard_is_forwarded_and_reported_unless_it_is_listed() {
    let webhook = Webhook::start();
    webhook.script(|request| review::patch(request, &root_init()));
    let table: [(Settings<'_>, &str, &str); 4] = [
        (&[("POLICY", "Ignore")], "forwarded", "root_under_non_root"),
        (&[("POLICY", "Ignore"), ("DROP_HAZARDS", "finalizer_restored")], "forwarded", "root_under_non_root"),
        (
            &[("POLICY", "Ignore"), ("DROP_HAZARDS", "finalizer_restored, root_under_non_root")],
            "allowed",
            "patch_invalid",
        ),
        (&[("DROP_HAZARDS", "root_under_non_root")], "errored", "patch_invalid"),
    ];
    for (settings, expected, reason) in table {
        let (sidecar, request) = (Sidecar::start(&webhook, settings), post(&review("u")));
        let reply = sidecar.call(&request);
        assert_eq!(outcome(&reply), expected);
        assert_eq!(reply.body == review::patch(&request, &root_init()).body, expected == "forwarded");
        sidecar.wait_for_metric("hazards_total", r#"path="/mutate",hazard="root_under_non_root""#, 1.0);
        let line = sidecar.wait_for_log("(root_under_non_root)");
        assert_eq!([&line["level"], &line["reason"], &line["uid"]], ["WARN", reason, "u"]);
        assert_eq!(sidecar.get("/status").json()["workloads"][0]["reason"], reason);
    }
    let misspelt = run(command(&[("DROP_HAZARDS", "root")]).args(["check", "--review", "-"]), "");
    assert!(misspelt.code == 2 && misspelt.stderr.contains("root_under_non_root"), "{}", misspelt.stderr);
}

#[test]
fn a_patch_is_not_mended_into_a_hazard() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Repair")]);
    for (user, expected) in [(1, "repaired"), (0, "forwarded")] {
        let patch = add("/spec/initContainers/-", init(json!({"runAsUser": user, "runAsNonRoot": true}))[0].take());
        webhook.script(move |request| review::patch(request, &patch));
        assert_eq!(outcome(&sidecar.call(&post(&review("u")))), expected);
    }
}
