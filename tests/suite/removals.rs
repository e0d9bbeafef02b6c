//! Fields that a patch removes, `KEEP`, and denials that count as errors by their message.

use serde_json::{Value, json};

use crate::support::review::{self, outcome, post, review};
use crate::support::sidecar::{Sidecar, Volume, command, run};
use crate::support::webhook::Webhook;

fn subject() -> Value {
    let mut review = review("u");
    review["request"]["object"]["spec"] = json!({
        "hostUsers": false,
        "securityContext": {},
        "tolerations": [{"key": "a", "operator": "Exists"}, {"key": "b", "effect": "NoSchedule"}],
        "initContainers": [{"name": "mesh", "image": "mesh:1", "restartPolicy": "Always"}],
        "containers": [{"name": "app", "image": "app:1", "args": ["a", "b"], "env": [{"name": "A", "value": "hunter2"}]}],
    });
    review
}

fn operation(verb: &str, path: &str, value: Value) -> Value {
    json!({"op": verb, "path": path, "value": value})
}

fn remove(path: &str) -> Value {
    json!({"op": "remove", "path": path})
}

#[test]
fn what_is_gone_counts_however_the_patch_says_it() {
    const RESTART: &str = "/spec/initContainers/*/restartPolicy";
    let (setup, lossy) = (json!({"name": "setup", "image": "setup:1"}), json!({"name": "mesh", "image": "mesh:1"}));
    let native = subject()["request"]["object"]["spec"]["initContainers"][0].take();
    let shifted = [
        operation("replace", "/spec/initContainers/0/name", json!("setup")),
        remove("/spec/initContainers/0/restartPolicy"),
        operation("add", "/spec/initContainers/1", native),
    ];
    let table: [(Value, &[&str], bool); 11] = [
        (json!([remove("/spec/initContainers/0/restartPolicy")]), &[RESTART], true),
        (json!([operation("replace", "/spec/initContainers", json!([setup, lossy]))]), &[RESTART], true),
        (json!([remove("/spec/initContainers")]), &["/spec/initContainers"], true),
        (
            json!([operation("add", "/spec/hostUsers", Value::Null), remove("/spec/securityContext")]),
            &["/spec/hostUsers"],
            false,
        ),
        (json!([remove("/metadata/labels/app")]), &["/metadata/labels/*"], false),
        (json!([remove("/spec/containers/0/env/0/value")]), &["/spec/containers/*/env/*/value"], false),
        (json!([remove("/spec/tolerations/0")]), &["/spec/tolerations/*"], false),
        (json!([operation("add", "/spec/initContainers/0", setup)]), &[], false),
        (json!(shifted), &[], false),
        (json!([{"op": "move", "from": "/spec/tolerations/0", "path": "/spec/tolerations/-"}]), &[], false),
        (json!([operation("replace", "/spec/containers/0/args", json!(["c", "a"]))]), &[], false),
    ];
    let webhook = Webhook::start();
    let keeping = Sidecar::start(&webhook, &[("KEEP", RESTART), ("POLICY", "Ignore")]);
    for (patch, fields, is_kept) in table {
        let (sidecar, sent) = (Sidecar::start(&webhook, &[]), patch.clone());
        webhook.script(move |request| review::patch(request, &sent));
        assert_eq!(outcome(&sidecar.call(&post(&subject()))), "forwarded", "{patch}");
        sidecar.wait_for_metric("requests_total", "ok", 1.0);
        sidecar.wait_for_metric("removed_fields_total", "", fields.len() as f64);
        for field in fields {
            assert_eq!(sidecar.metric("removed_fields_total", &format!("field=\"{field}\"")), 1.0, "{patch}");
            assert!(!sidecar.wait_for_log("removes fields").to_string().contains("hunter2"));
        }
        assert_eq!(outcome(&keeping.call(&post(&subject()))) == "allowed", is_kept, "{patch}");
    }
}

#[test]
fn a_zero_that_go_leaves_out_counts_only_if_it_meant_something() {
    let spec = json!({
        "minReadySeconds": 0,
        "paused": false,
        "replicas": 0,
        "strategy": {"partition": 0},
        "template": {"spec": {"hostNetwork": false, "hostUsers": false}},
    });
    for (version, kind) in [("apps/v1", "Deployment"), ("apps.example.test/v1", "CloneSet")] {
        let mut object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "web"}, "spec": spec});
        (kind == "Deployment").then(|| object["spec"]["strategy"] = json!({}));
        for (field, counts) in [
            ("minReadySeconds", false),
            ("paused", false),
            ("strategy", false),
            ("template/spec/hostNetwork", false),
            ("template/spec/hostUsers", true),
            ("template", true),
            ("replicas", true),
        ] {
            let patch = json!([remove(&format!("/spec/{field}"))]).to_string();
            let files = Volume::with(&[("object", &object.to_string()), ("patch", &patch)]);
            let arguments = ["check", "--object", &files.path("object"), "--patch", &files.path("patch")];
            let output = run(command(&[("CHECKS", "decode")]).args(arguments), "");
            assert_eq!((output.code, output.stdout.contains("removes:")), (0, counts), "{kind} {field}");
        }
    }
}

#[test]
fn check_names_what_a_good_patch_removes() {
    let files = Volume::with(&[
        ("pod", &subject()["request"]["object"].to_string()),
        ("patch", &json!([remove("/spec/hostUsers")]).to_string()),
    ]);
    let check = |keep| {
        run(
            command(&[("KEEP", keep)]).args(["check", "--object", &files.path("pod"), "--patch", &files.path("patch")]),
            "",
        )
    };
    assert!(check("").code == 0 && check("").stdout.contains("removes:   /spec/hostUsers"));
    assert_eq!(["/spec/*", "spec.hostUsers"].map(|keep| check(keep).code), [1, 2]);
}

#[test]
fn a_listed_message_is_an_error_and_only_the_requester_sees_it() {
    let webhook = Webhook::start();
    let rules = "[{paths: [/closed], errorMessages: ^never$, policy: Ignore}, {paths: [/inherited], policy: Inherit}]";
    let sidecar =
        Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("ERROR_MESSAGES", "^lookup failed"), ("RULES", rules)]);
    let deny = |message: &'static str, path| {
        webhook
            .script(move |request| review::answer(request, json!({"allowed": false, "status": {"message": message}})));
        sidecar.call(&review::post_to(path))
    };
    for (path, expected) in [("/a", "allowed"), ("/inherited", "errored")] {
        let reply = deny("lookup failed:\nhunter2", path);
        assert!(outcome(&reply) == expected && reply.text().contains("lookup failed: hunter2"), "{}", reply.text());
    }
    assert_eq!(
        [deny("no: lookup failed", "/a"), deny("lookup failed", "/closed")].each_ref().map(outcome),
        ["forwarded"; 2]
    );
    sidecar.wait_for_log("/inherited");
    assert!(!(json!(sidecar.log()).to_string() + &sidecar.get("/status").text()).contains("hunter2"));
}
