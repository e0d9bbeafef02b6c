//! `failopen check --url`.

use serde_json::{Value, json};

use crate::hazards::add;
use crate::support::http::Message;
use crate::support::review::{self, bad_patch, pod};
use crate::support::sidecar::{Output, Volume, command, run};
use crate::support::webhook::{Act, Webhook};
use crate::support::{chart, pki, repository};

pub fn check(webhook: &Webhook, flags: &[&str]) -> Output {
    run(command(&[]).args(["check", "--url", &format!("https://localhost:{}/mutate", webhook.port)]).args(flags), "")
}

/// The exit code, and what is said of each step of one annotated pod that is not plainly good.
fn remarks(patch: fn(&Value) -> Value, flags: &[&str]) -> (i32, String) {
    let (webhook, mut object) = (Webhook::start(), pod());
    object["metadata"]["annotations"] = json!({"a": "b"});
    object["spec"]["initContainers"] = json!([{"name": "mesh", "image": "mesh:1", "restartPolicy": "Always"}]);
    let files = Volume::with(&[("pod.yaml", &object.to_string())]);
    webhook.script(move |request| review::patch(request, &patch(&request.json()["request"]["object"])));
    let output = check(&webhook, &[&["-o", "json", &files.path("pod.yaml")], flags].concat());
    let results =
        serde_json::from_str::<Value>(&output.stdout).unwrap_or_else(|_| panic!("{}", output.stderr))["results"].take();
    let remark = |result: &Value| {
        let what =
            [&result["rule"], &result["removed"][0], &result["unknown"][0]].into_iter().find_map(Value::as_str)?;
        Some(format!("{}:{what}", result["step"].as_str().unwrap()))
    };
    (output.code, results.as_array().unwrap().iter().filter_map(remark).collect::<Vec<_>>().join(" "))
}

fn inject_once(object: &Value) -> Value {
    if object["spec"]["containers"][1].is_null() {
        add("/spec/containers/-", json!({"name": "proxy", "image": "proxy:1"}))
    } else {
        json!([])
    }
}

#[test]
fn each_step_finds_its_own_sort_of_fault() {
    assert_eq!(remarks(inject_once, &[]), (0, String::new()));
    assert_eq!(remarks(|_| bad_patch(), &[]), (1, "bare:missing-parent".to_owned()));
    assert_eq!(remarks(|_| bad_patch(), &["--skip", "bare"]).0, 0);
    let appends = |_: &Value| add("/spec/tolerations/-", json!({"key": "a", "operator": "Exists"}));
    assert_eq!(remarks(appends, &[]), (1, "reinvocation:changes-again".to_owned()));
    let when_deleting = |object: &Value| {
        if object["metadata"]["deletionTimestamp"].is_null() { json!([]) } else { inject_once(object) }
    };
    assert_eq!(remarks(when_deleting, &[]), (1, "finalizer:pod-immutable".to_owned()));
    let own_volumes = |_: &Value| add("/spec/volumes", json!([{"name": "own", "emptyDir": {}}]));
    assert_eq!(remarks(own_volumes, &[]), (1, "create:missing-volume".to_owned()));
    let holds = |_: &Value| add("/metadata/finalizers", json!(["example.test/hold"]));
    assert_eq!(remarks(holds, &[]), (1, "finalizer:finalizer_restored".to_owned()));
    let unsafe_pod = |_: &Value| add("/spec/hostPID", json!(true));
    assert_eq!(remarks(unsafe_pod, &[]).0, 0);
    assert!(remarks(unsafe_pod, &["--pod-security", "baseline"]).1.starts_with("create:pss-host-namespaces"));
}

#[test]
fn with_no_cluster_the_newest_kubernetes_decides() {
    let scalar_root = |_: &Value| json!([{"op": "replace", "path": "", "value": 1}]);
    assert_eq!(remarks(scalar_root, &[]), (1, "create:scalar-root bare:scalar-root".to_owned()));
    let sysctls = |pod: &Value| {
        let sysctls = ["slow_start_after_idle", "notsent_lowat"]
            .map(|it| json!({"name": format!("net.ipv4.tcp_{it}"), "value": "1"}));
        if pod["spec"]["securityContext"]["sysctls"].is_null() {
            add("/spec/securityContext", json!({"sysctls": sysctls}))
        } else {
            json!([])
        }
    };
    assert_eq!(remarks(sysctls, &["--pod-security", "baseline"]), (0, String::new()));
}

#[test]
fn on_openshift_a_field_that_a_plugin_fills_in_may_be_absent() {
    for (annotation, context, code) in [
        ("example.test/other", json!(null), 1),
        ("openshift.io/scc", json!(null), 0),
        ("openshift.io/scc", json!({"allowPrivilegeEscalation": true}), 1),
        ("openshift.io/scc", json!({"runAsNonRoot": false}), 1),
    ] {
        let (webhook, mut object) = (Webhook::start(), pod());
        object["metadata"]["annotations"] = json!({annotation: "restricted-v2"});
        object["spec"]["containers"][0]["securityContext"] = json!({
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": true,
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let patch = add("/spec/containers/-", json!({"name": "b", "image": "b:1", "securityContext": context}));
        webhook.script(move |request| review::patch(request, &patch));
        let files = Volume::with(&[("pod", &object.to_string())]);
        let flags =
            ["--pod-security", "restricted", "--skip", "bare,reinvocation,update,finalizer", &files.path("pod")];
        assert_eq!(check(&webhook, &flags).code, code, "{annotation} {context}");
    }
}

#[test]
fn removed_and_unknown_fields_are_reported_and_defaults_that_come_back_are_not() {
    let only_create = ["--skip", "bare,reinvocation,update,finalizer"];
    let strips = |_: &Value| json!([{"op": "remove", "path": "/spec/dnsPolicy"}, {"op": "remove", "path": "/spec/initContainers/0/restartPolicy"}]);
    assert_eq!(remarks(strips, &only_create), (0, "create:/spec/initContainers/0/restartPolicy".to_owned()));
    assert_eq!(
        remarks(|_| add("/spec/nodeSelectors", json!({"a": "b"})), &only_create),
        (0, "create:/spec/nodeSelectors".to_owned())
    );
}

#[test]
fn a_denial_is_no_fault_and_a_failed_call_is() {
    let webhook = Webhook::start();
    assert!(
        check(&webhook, &[]).stdout.starts_with("objects: 4, calls: 16, faults: 0"),
        "{}",
        check(&webhook, &[]).stdout
    );
    webhook.script(|request| review::deny(request, 403));
    let denied = check(&webhook, &[]);
    assert!(
        denied.code == 0
            && denied.stdout.contains("create, bare: denied\n  code:      403\n  message:   not today\n")
            && !denied.stdout.contains("update"),
        "{}",
        denied.stdout
    );
    webhook.script(|_| Message::response(500, ""));
    assert_eq!(check(&webhook, &[]).code, 1);
    webhook.script(|_| Act::Hang(Vec::new()));
    let hung = check(&webhook, &["--timeout", "200ms"]);
    assert!(
        hung.code == 1 && hung.stdout.contains("within 200ms") && hung.stderr.contains("3 of 4"),
        "{}",
        hung.stdout
    );
}

#[test]
fn folders_are_read_and_unusable_input_is_named() {
    let webhook = Webhook::start();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [pod(), pod()]}).to_string();
    let files = Volume::with(&[
        ("a.YML", &list),
        ("kustomization.yaml", "resources: []"),
        ("ca.pem", &pki::CA.pem()),
        ("other.pem", &pki::Authority::new("b").pem()),
    ]);
    assert!(check(&webhook, &[&files.path(""), "--ca", &files.path("ca.pem")]).stdout.starts_with("objects: 2"));
    assert!(check(&webhook, &["--ca", &files.path("other.pem")]).stdout.contains("cannot verify"));

    let calls = webhook.calls();
    for (text, cause) in
        [("a: 1", "no Kubernetes object"), (&pod().to_string().replace("\"app:1\"", "5"), "/spec/containers/0/image")]
    {
        let output = check(&webhook, &[&Volume::with(&[("a.yaml", text)]).path("a.yaml")]);
        assert!(output.code == 2 && output.stderr.contains(cause), "{}", output.stderr);
    }
    assert_eq!(webhook.calls(), calls);
    let far = run(command(&[]).args(["check", "--url", "https://hook.example.test/a"]), "");
    assert!(far.code == 2 && far.stderr.contains("--ca"));
}

/// The kinds that the webhook is sent on a create, for a file with these objects.
fn created_kinds(objects: &[Value], flags: &[&str]) -> Vec<String> {
    let (webhook, files) = (Webhook::start(), Volume::with(&[("all.yaml", &chart::text(objects, &[]))]));
    let output =
        check(&webhook, &[&["-o", "json", "--skip", "bare,update,finalizer", &files.path("all.yaml")], flags].concat());
    let results = serde_json::from_str::<Value>(&output.stdout).expect(&output.stderr)["results"].take();
    results
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["object"].as_str().unwrap().split(' ').next().unwrap().into())
        .collect()
}

#[test]
fn a_workload_gives_its_pod_and_a_definition_is_sent_only_without_its_resources() {
    let (deployment, definition) = (chart::plain().remove(1), crate::audit::definition("hook"));
    let widget = json!({"apiVersion": "example.test/v1", "kind": "Widget", "metadata": {"name": "a"}});
    let all = [definition, deployment, widget];
    assert_eq!(created_kinds(&all, &[]), ["Deployment", "Pod", "Widget"]);
    assert_eq!(created_kinds(&all[..1], &[]), ["CustomResourceDefinition"]);
    assert_eq!(created_kinds(&all, &["--kind", "pod,CustomResourceDefinition"]), ["CustomResourceDefinition", "Pod"]);
    let misspelt = check(&Webhook::start(), &["--kind", "pods"]);
    assert!(misspelt.code == 2 && misspelt.stderr.contains("\"pods\""), "{}", misspelt.stderr);
}

#[test]
fn a_webhook_that_changes_nothing_is_a_fault_only_if_a_patch_is_expected() {
    let expecting = ["--expect-patch"];
    assert_eq!(remarks(|_| json!([]), &expecting), (1, "create:no-patch".to_owned()));
    assert_eq!(
        remarks(|_| add("/metadata/annotations", json!({"a": "b"})), &["--expect-patch", "--skip", "bare"]).0,
        1
    );
    assert_eq!(remarks(inject_once, &expecting), (0, String::new()));
    // What the apiserver itself fills in is not the webhook's change.
    let subjects: Value =
        serde_json::from_slice(&std::fs::read(repository("tests/cases/subjects.json")).unwrap()).unwrap();
    let all: Vec<_> = subjects.as_object().unwrap().values().cloned().collect();
    let files = Volume::with(&[("all", &chart::text(&all, &[]))]);
    assert!(check(&Webhook::start(), &["--expect-patch", &files.path("all")]).stdout.contains("no-patch"));
}

#[test]
fn a_fault_that_repeats_is_shown_once() {
    let webhook = Webhook::start();
    webhook
        .script(|request| review::patch(request, &add("/spec/containers/-", json!({"name": "app", "image": "app:1"}))));
    let text = check(&webhook, &[]).stdout;
    assert!(text.starts_with("built in: Pod no-labels: create, bare: fault: no two containers"), "{text}");
    assert_eq!([text.matches("duplicate-container").count(), text.matches("also in:").count()], [1, 3], "{text}");
}

#[test]
fn it_can_wait_for_the_webhook_to_listen() {
    let webhook = Webhook::start();
    webhook.stop();
    assert_eq!(check(&webhook, &["--wait", "200ms"]).code, 1);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| check(&webhook, &["--wait", "1m"]));
        // A run that does not wait comes and goes meanwhile.
        assert_eq!(check(&webhook, &[]).code, 1);
        webhook.resume();
        assert_eq!(waiting.join().unwrap().code, 0);
    });
}
