//! What failopen watches, with the role that `inject --cluster` writes, and without it.

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::plane::{Hook, Plane};
use super::subject::collection;
use crate::support::manifest::{inject, manifest, objects};
use crate::support::review::{self, bad_patch, outcome, pod, post, review};
use crate::support::sidecar::{Sidecar, Volume, command, run};
use crate::support::webhook::Webhook;
use crate::support::{count, wait_until};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_real_policy_is_followed_for_as_long_as_it_can_be_known() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let settings =
        [("KUBECONFIG", &*plane.unprivileged_kubeconfig()), ("SERVICE", "default/hook"), ("CHECKS", "admit")];
    let sidecar = Sidecar::start(&webhook, &settings);
    let lane = plane.register(Hook::new(sidecar.port, "Ignore"));
    webhook.script(|request| review::patch(request, &bad_patch()));
    let does = || outcome(&sidecar.call(&post(&review("u"))));
    sidecar.wait_for_log("cannot watch the cluster");
    assert!(does() == "errored" && sidecar.metric("watch_failures_total", "") > 0.0);

    for mut object in objects(&inject(&manifest("operator"), &["--cluster", "--set", "CHECKS=admit"]).stdout) {
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        if kind == "clusterrolebinding" {
            object["subjects"][0]["name"] = "nobody-0".into();
        }
        kind.starts_with("clusterrole").then(|| plane.must("POST", &format!("{RBAC}/{kind}s"), &object));
    }
    sidecar.wait_for_metric("watch_current", "", 7.0);
    assert!(plane.call("POST", &collection(&pod(), &lane), &pod()).header("warning").unwrap().contains("failopen: "));

    // One Fail hook on the path closes it, and one on another path does not.
    plane.register(Hook { path: "/other", ..Hook::new(sidecar.port, "Fail") });
    assert_eq!(does(), "allowed");
    plane.register(Hook { validating: true, ..Hook::new(sidecar.port, "Fail") });
    wait_until("the path to close", || does() == "errored");
    plane.must("DELETE", "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", &Value::Null);
    wait_until("the path to open", || does() == "allowed");
    // As when its node is lost: no connection closes.
    kill_process(plane.processes[0].pid(), Signal::STOP).unwrap();
    wait_until("the path to close with the apiserver silent", || does() == "errored");
    kill_process(plane.processes[0].pid(), Signal::CONT).unwrap();
    wait_until("the path to open again", || does() == "allowed");
    drop(plane);
    wait_until("the path to close with the cluster gone", || does() == "errored");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn check_waits_for_the_cluster_and_a_rule_can_step_back() {
    let plane = Plane::start();
    plane.must(
        "PATCH",
        "/api/v1/namespaces/default",
        &json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}),
    );
    let mut object = pod();
    object["metadata"]["namespace"] = "default".into();
    let files = Volume::with(&[
        ("pod", &object.to_string()),
        ("patch", r#"[{"op":"add","path":"/spec/hostPID","value":true}]"#),
    ]);
    let check = |rules| {
        let mut command = command(&[("KUBECONFIG", &plane.admin_kubeconfig()), ("CHECKS", "admit"), ("RULES", rules)]);
        run(command.args(["check", "--object", &files.path("pod"), "--patch", &files.path("patch")]), "")
    };
    assert!(check("").stdout.contains("pss-host-namespaces"));
    assert_eq!(check("[{namespaces: [default], checks: validate, policy: Inherit}]").code, 0);
}

/// No plugin runs after the second round, so the apiserver takes there what it would refuse in the first.
#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn what_only_a_plugin_refuses_is_forwarded_for_a_hook_that_is_reinvoked() {
    let (plane, webhook, later) = (Plane::start(), Webhook::start(), Webhook::start());
    let settings = [("KUBECONFIG", &*plane.admin_kubeconfig()), ("SERVICE", "default/hook"), ("CHECKS", "admit")];
    let sidecar = Sidecar::start(&webhook, &settings);
    let [first_round, second_round] =
        [("/once", None), ("/again", Some("IfNeeded"))].map(|(path, reinvocation_policy)| {
            plane.register(Hook { path, reinvocation_policy, ..Hook::new(sidecar.port, "Ignore") })
        });
    plane.register_in(&second_round, Hook::new(later.port, "Fail"));
    plane.must(
        "POST",
        "/apis/scheduling.k8s.io/v1/priorityclasses",
        &json!({"metadata": {"name": "gold"}, "value": 9}),
    );
    let range =
        json!({"metadata": {"name": "a"}, "spec": {"limits": [{"type": "Container", "default": {"memory": "1Gi"}}]}});
    for namespace in [&first_round, &second_round] {
        plane.must("POST", &format!("/api/v1/namespaces/{namespace}/limitranges"), &range);
    }
    later.script(|request| review::patch(request, &review::good_patch()));
    let large = json!({"name": "large", "image": "large:1", "resources": {"requests": {"memory": "2Gi"}}});
    for (path, value, stored_at) in [
        ("/spec/priority", json!(1000), "/spec/priority"),
        ("/spec/priorityClassName", json!("gold"), "/spec/priorityClassName"),
        ("/spec/containers/-", large, "/spec/containers/1/name"),
    ] {
        let patch = json!([{"op": "add", "path": path, "value": value}]);
        webhook.script(move |request| {
            let is_due = request.target().starts_with("/once") || request.text().contains("mesh");
            if is_due { review::patch(request, &patch) } else { review::allow(request) }
        });
        let create = |namespace| plane.call("POST", &(collection(&pod(), namespace) + "?dryRun=All"), &pod());
        wait_until("a fault in the first round", || create(&first_round).header("warning").is_some());
        let created = create(&second_round);
        let expected = value.get("name").unwrap_or(&value);
        assert_eq!((created.json().pointer(stored_at), created.header("warning")), (Some(expected), None));
    }
}

/// With `NAMESPACES=10000`, this prints the figure in `docs/checks.md`.
#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_list_of_several_pages_is_read_whole() {
    let (plane, webhook, total) = (Plane::start(), Webhook::start(), count("NAMESPACES", 150));
    let hard = json!({"requests.cpu": "10", "requests.memory": "10Gi", "pods": "100"});
    for name in (0..total).map(|index| format!("team-{index:05}")) {
        plane.must(
            "POST",
            "/api/v1/namespaces",
            &json!({"metadata": {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}),
        );
        let quotas = format!("/api/v1/namespaces/{name}/resourcequotas");
        plane.must("POST", &quotas, &json!({"metadata": {"name": "compute"}, "spec": {"hard": hard}}));
        plane.must("PATCH", &format!("{quotas}/compute/status"), &json!({"status": {"hard": hard, "used": hard}}));
    }
    let sidecar = Sidecar::start(&webhook, &[("KUBECONFIG", &plane.admin_kubeconfig()), ("CHECKS", "admit")]);
    sidecar.wait_for_metric("watch_current", "", 5.0);
    let status = std::fs::read_to_string(format!("/proc/{}/status", sidecar.process.0.id())).unwrap();
    println!(
        "{total} namespaces: {:?}",
        status.lines().filter(|line| line.starts_with("VmHWM") || line.starts_with("RssAnon")).collect::<Vec<_>>()
    );

    let mut last = review("u");
    last["request"]["namespace"] = format!("team-{:05}", total - 1).into();
    last["request"]["object"]["spec"]["containers"][0]["resources"] =
        json!({"requests": {"cpu": "1", "memory": "1Gi"}});
    webhook
        .script(|request| review::patch(request, &json!([{"op": "remove", "path": "/spec/containers/0/resources"}])));
    assert!(sidecar.call(&post(&last)).text().contains("quota-demand"));
}
