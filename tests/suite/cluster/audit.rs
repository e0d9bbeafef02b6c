//! `audit --live`, against what the apiserver then does, with each cure run as it is printed.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio_rustls::rustls::ALL_VERSIONS;

use super::plane::{Hook, Plane, assets};
use crate::audit::{definition, hook, ids, input, on};
use crate::audit_certificates::{cases, secret};
use crate::audit_locks::guard;
use crate::support::chart::{plain, text};
use crate::support::manifest::{inject, manifest, object, objects};
use crate::support::sidecar::{Output, command, run};
use crate::support::webhook::Webhook;
use crate::support::{manual_block, pki, repository, review, wait_for, wait_until};

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

fn audit(kubeconfig: &str, flags: &[&str]) -> (Output, Value) {
    let output = run(command(&[]).args(["audit", "--live", "-o", "json", "--kubeconfig", kubeconfig]).args(flags), "");
    let report = serde_json::from_str(&output.stdout).expect(&output.stderr);
    (output, report)
}

/// The message of the first finding with this id.
fn finding(plane: &Plane, id: &str) -> Option<String> {
    let mut findings = audit(&plane.admin_kubeconfig(), &[]).1["findings"].take();
    findings
        .as_array_mut()
        .unwrap()
        .iter()
        .find(|it| it["id"] == id)
        .map(|it| it["message"].as_str().unwrap().to_owned())
}

/// Runs the command at the end of a finding, which must start like this, and sees the finding go.
#[track_caller]
fn cure(plane: &Plane, id: &str, start: &str) {
    let message = finding(plane, id).expect(id);
    plane.shell(&message[message.find(start).expect(&message)..]);
    wait_until(&format!("the end of {id}"), || finding(plane, id).is_none());
}

/// A Service that has no endpoints fails at once, and is not looked up in DNS.
fn routing() -> Plane {
    let plane = Plane::start_from(&assets("KUBEBUILDER_ASSETS"), &["--enable-aggregator-routing"]);
    plane.must("DELETE", "/api/v1/namespaces/default/services/hook", &Value::Null);
    plane
}

fn set_ready(plane: &Plane, namespace: &str, is_ready: bool) {
    let metadata = json!({"name": "hook", "namespace": namespace, "labels": {"kubernetes.io/service-name": "hook"}});
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 9443}],
        "endpoints": [{"addresses": ["192.0.2.1"], "conditions": {"ready": is_ready}}],
    });
    plane.kubectl(&["apply"], &slice.to_string());
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_certificate_is_untrusted_exactly_when_the_apiserver_refuses_it() {
    let plane = Plane::start();
    plane.kubectl(&["create"], &object(&manifest("operator"), "Deployment", "operator").to_string());
    for (name, bundle, pair, _) in cases() {
        let webhook = Webhook::with_tls(Some(pair.server(ALL_VERSIONS, None)));
        // Calls go to the ExternalName. The selector is for audit to follow.
        let spec = json!({"selector": {"app": "operator"}, "ports": [{"port": webhook.port, "targetPort": 9443}]});
        plane.must("PATCH", "/api/v1/namespaces/default/services/hook", &json!({"spec": spec}));
        plane.kubectl(&["apply"], &secret("operator-serving", &pair).to_string());
        let lane = plane.register(Hook { bundle: Some(&bundle), ..Hook::new(webhook.port, "Fail") });
        let maps = format!("/api/v1/namespaces/{lane}/configmaps?dryRun=All");
        let reply = plane.call("POST", &maps, &json!({"metadata": {"name": "a"}}));
        assert!(reply.status() == 201 || reply.text().contains("x509"), "{name}: {}", reply.text());
        assert_eq!(finding(&plane, "untrusted-certificate").is_some(), reply.status() != 201, "{name}");
        plane.must("DELETE", CONFIGURATIONS, &Value::Null);
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_circle_through_a_binding_keeps_every_pod_in_it_from_starting() {
    let plane = routing();
    ["a", "b"]
        .iter()
        .for_each(|name| drop(plane.must("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}))));
    let can_start = |namespace: &str| {
        let (pods, name) = (format!("/api/v1/namespaces/{namespace}/pods"), plane.unique_name("pod"));
        let mut pod = plain()[1]["spec"]["template"].take();
        pod["metadata"]["name"] = name.as_str().into();
        let binding = json!({"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}});
        plane.call("POST", &pods, &pod).status() == 201
            && plane.call("POST", &format!("{pods}/{name}/binding"), &binding).status() == 201
    };
    plane.kubectl(&["create"], &guard("a", "pods", &["b"]));
    wait_until("the first hook", || !can_start("b"));
    assert!(can_start("a") && finding(&plane, "mutual-lock").is_none());
    let sparing = r#""objectSelector":{"matchExpressions":[{"key":"app","operator":"DoesNotExist"}]},"failurePolicy""#;
    plane.kubectl(&["create"], &guard("b", "pods/binding", &["a"]).replace("\"failurePolicy\"", sparing));
    wait_until("the second hook", || !can_start("a"));
    assert!(finding(&plane, "mutual-lock").is_some() && finding(&plane, "self-lock").is_none());
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn each_kubectl_cure_ends_its_finding() {
    let plane = routing();
    let guarding = |name: &str| hook(name, json!({"rules": on("", "limitranges")}));
    plane.kubectl(&["create"], &input(&[guarding("a.example.test")], &[]));
    for is_ready in [false, true] {
        set_ready(&plane, "default", is_ready);
        assert_eq!(finding(&plane, "no-backend").is_some_and(|it| it.contains("no ready endpoint")), !is_ready);
    }
    cure(&plane, "single-replica", "kubectl scale");
    plane.shell("kubectl scale deployment/operator --replicas=0");
    cure(&plane, "no-backend", "kubectl scale");
    plane
        .shell("kubectl scale deployment/operator --replicas=1; kubectl autoscale deployment/operator --min=1 --max=1");
    cure(&plane, "single-replica", "kubectl -n default patch horizontalpodautoscaler");

    plane.shell("kubectl delete service hook");
    let mut elsewhere = guarding("b.example.test");
    elsewhere["clientConfig"] = json!({"url": "https://127.0.0.1:1"});
    for (hooks, may_delete) in
        [(vec![guarding("a.example.test"), elsewhere], false), (vec![guarding("a.example.test")], true)]
    {
        plane.must("PATCH", &format!("{CONFIGURATIONS}/a"), &json!({"webhooks": hooks}));
        assert_eq!(finding(&plane, "no-backend").unwrap().contains("kubectl delete"), may_delete);
    }
    cure(&plane, "no-backend", "kubectl delete");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_conversion_webhook_with_no_service_is_an_error_once_it_is_called() {
    let (plane, mut definition) = (routing(), definition("gone"));
    let widget = json!({"apiVersion": "example.test/v1", "kind": "Widget", "metadata": {"name": "a"}});
    let widgets = |version: &str| format!("/apis/example.test/{version}/namespaces/default/widgets");
    definition["spec"]["versions"][1]["served"] = false.into();
    plane.kubectl(&["apply"], &definition.to_string());
    wait_until("the definition", || plane.call("POST", &widgets("v1"), &widget).status() == 201);
    assert_eq!((plane.get(&(widgets("v1") + "/a")).status(), finding(&plane, "no-backend")), (200, None));
    definition["spec"]["versions"][1]["served"] = true.into();
    plane.kubectl(&["apply"], &definition.to_string());
    wait_until("the failure", || plane.get(&(widgets("v2") + "/a")).text().contains("conversion webhook"));
    assert!(finding(&plane, "no-backend").unwrap().contains("there is no Service default/gone"));
    assert_eq!(audit(&plane.admin_kubeconfig(), &["-n", "other"]).0.code, 0);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_role_is_enough_and_each_permission_that_is_lacking_is_an_unknown_and_no_error() {
    let plane = routing();
    let mut hook = hook("a.example.test", json!({"rules": on("example.test", "widgets")}));
    hook["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(pki::CA.pem()).into();
    plane.kubectl(&["create"], &input(&[hook], &[secret("operator-serving", &pki::LEAF)]));
    set_ready(&plane, "default", true);
    let role = objects(&std::fs::read_to_string(repository("deploy/audit/role.yaml")).unwrap()).remove(0);
    let without = |resource: &str| {
        let mut role: Value =
            serde_json::from_str(&role.to_string().replace(&format!("\"{resource}\""), "\"other\"")).unwrap();
        role["metadata"]["name"] = format!("no-{resource}").into();
        let kubeconfig = plane.kubeconfig_with(&role);
        let unread = || audit(&kubeconfig, &[]).1["unknowns"].to_string().matches("\"unread\"").count();
        wait_until("the role", || unread() <= 1);
        audit(&kubeconfig, &[])
    };
    assert_eq!(without("nothing").1["unknowns"], json!([]));
    for resource in
        ["services", "deployments", "pods", "secrets", "endpointslices", "namespaces", "customresourcedefinitions"]
    {
        let (output, report) = without(resource);
        assert_eq!(output.code, 0, "{report}");
        assert!(report["unknowns"].to_string().contains(&format!("permission to list {resource}")), "{report}");
    }
    assert_eq!(without("validatingwebhookconfigurations").0.code, 2);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_calls_are_those_that_the_apiserver_counted() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let lanes = [Hook::new(webhook.port, "Ignore"), Hook { validating: true, ..Hook::new(webhook.port, "Fail") }];
    let lanes = lanes.map(|hook| plane.register(hook));
    let before = audit(&plane.admin_kubeconfig(), &[]).1;
    assert!(!before.to_string().contains("blocking") && before["notes"] == json!([]), "{before}");
    let write = |lane: &str| {
        plane.call(
            "POST",
            &format!("/api/v1/namespaces/{lane}/configmaps?dryRun=All"),
            &json!({"metadata": {"name": "a"}}),
        )
    };
    webhook.script(|request| review::patch(request, &review::bad_patch()));
    assert_eq!([(); 3].map(|()| write(&lanes[0]).status()), [500; 3]);
    webhook.script(|request| review::deny(request, 403));
    assert_eq!(lanes.each_ref().map(|lane| write(lane).status()), [403; 2]);
    webhook.script(super::tenant::crash);
    assert_eq!(lanes.each_ref().map(|lane| write(lane).status()), [201, 500]);

    let after = audit(&plane.admin_kubeconfig(), &[]).1;
    let more = |hook: usize, count: &str| {
        let [before, after] = [&before, &after].map(|it| it["hooks"][hook]["calls"][count].as_u64().unwrap());
        after - before
    };
    assert_eq!([0, 1].map(|hook| ["total", "failed", "blocked"].map(|it| more(hook, it))), [[5, 1, 3], [2, 1, 0]]);
    assert!(after["hooks"][1]["calls"]["meanSeconds"].as_f64().unwrap() > 0.0);
    assert!(finding(&plane, "blocking").unwrap().contains("(3 of "));
    let notes = after["notes"].as_array().unwrap();
    assert_eq!(
        notes.iter().map(|it| (&it["id"] == "failed-calls", it["breakGlass"].is_string())).collect::<Vec<_>>(),
        [(true, false), (true, true)]
    );
    plane.shell(notes[1]["breakGlass"].as_str().unwrap());
    wait_until("the opening", || write(&lanes[1]).status() == 201);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_hook_that_is_down_is_found_under_either_policy_and_can_be_opened_alone() {
    let plane = routing();
    let guarding = |resource: &str, policy| {
        hook(&format!("{resource}.example.test"), json!({"rules": on("", resource), "failurePolicy": policy}))
    };
    let hooks = [guarding("secrets", "Fail"), guarding("configmaps", "Fail"), guarding("limitranges", "Ignore")];
    plane.kubectl(&["create"], &input(&hooks, &[]));
    let can_write = |resource: &str| {
        let path = format!("/api/v1/namespaces/default/{resource}?dryRun=All");
        plane.call("POST", &path, &json!({"metadata": {"name": "a"}})).status() == 201
    };
    wait_until("the hooks", || !can_write("configmaps"));
    let report = audit(&plane.admin_kubeconfig(), &[]).1;
    let down: Vec<_> = report["findings"].as_array().unwrap().iter().filter(|it| it["id"] == "no-backend").collect();
    assert_eq!(down.iter().map(|it| &it["severity"]).collect::<Vec<_>>(), ["error", "error", "warning"]);
    let variables = "KIND=mutatingwebhookconfiguration CONFIGURATION=a HOOK=configmaps.example.test";
    let by_runbook =
        |policy| format!("{variables}\n{}", manual_block("runbooks", &format!(r#"failurePolicy: {policy}}}]"#)));
    let by_report = |field: &str| down[1][field].as_str().unwrap().to_owned();
    for (open, close) in [(by_report("breakGlass"), by_report("undo")), (by_runbook("Ignore"), by_runbook("Fail"))] {
        plane.shell(&open);
        wait_until("the opening", || can_write("configmaps"));
        assert!(!can_write("secrets"));
        plane.shell(&close);
        wait_until("the closing", || !can_write("configmaps"));
    }
    let writers = plane.shell(&format!("{variables}\n{}", manual_block("runbooks", "managedFields[*]"))).stdout;
    assert!(writers.contains("kubectl-patch"), "{writers}");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_stalled_rollout_and_a_closed_port_are_seen_in_a_cluster() {
    let plane = routing();
    let _controllers = plane.start_controllers("deployment,replicaset");
    plane.must("POST", "/api/v1/namespaces", &json!({"metadata": {"name": "demo"}}));
    plane.kubectl(&["apply"], &text(&plain(), &[]));
    let name = wait_for("a pod", || {
        Some(plane.get("/api/v1/namespaces/demo/pods").json()["items"][0]["metadata"]["name"].as_str()?.to_owned())
    });
    let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    plane.must("PATCH", &format!("/api/v1/namespaces/demo/pods/{name}/status"), &ready);
    plane.kubectl(&["apply"], &inject(&text(&plain(), &[]), &[]).stdout);
    assert_eq!(audit(&plane.admin_kubeconfig(), &[]).1["hooks"][0]["covered"], false);
    assert!(finding(&plane, "not-switched").unwrap().contains("rollout status deployment/hook"));

    assert_eq!(finding(&plane, "unreachable"), None);
    let spec = json!({"podSelector": {}, "ingress": [{"ports": [{"port": 443}]}]});
    plane.must(
        "POST",
        "/apis/networking.k8s.io/v1/namespaces/demo/networkpolicies",
        &json!({"metadata": {"name": "a"}, "spec": spec}),
    );
    assert!(finding(&plane, "unreachable").unwrap().contains("port 10250 is closed by NetworkPolicy demo/a"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn each_built_in_resource_has_the_scope_that_the_apiserver_gives_it() {
    let plane = Plane::start();
    let groups = plane.get("/apis").json()["groups"].take();
    let groups = groups.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
    let mut checked = 0;
    for group in groups.chain([""]) {
        let served = plane.get(&if group.is_empty() { "/api/v1".to_owned() } else { format!("/apis/{group}/v1") });
        for resource in served.json()["resources"].as_array().into_iter().flatten() {
            let name = resource["name"].as_str().unwrap();
            let hooks = crate::audit_timeouts::pair(group, name, [("Cluster", json!({})), ("Cluster", json!({}))]);
            assert_eq!(ids(&input(&hooks, &[])).contains("timeouts-add-up"), resource["namespaced"] == false, "{name}");
            checked += 1;
        }
    }
    assert!(checked > 80, "{checked}");
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn the_cover_of_a_policy_is_seen_from_its_start_to_its_end() {
    let (plane, mut chart) = (Plane::with_policies(), plain());
    let _controllers = plane.start_controllers("deployment,replicaset");
    let apply = |chart: &[Value]| plane.kubectl(&["apply"], &text(chart, &[]));
    let is_covered = || audit(&plane.admin_kubeconfig(), &[]).1["hooks"][0]["covered"] == true;
    plane.must("POST", "/api/v1/namespaces", &json!({"metadata": {"name": "demo"}}));
    // With no kubelet no pod turns ready, which a rolling update would wait for.
    chart[1]["spec"]["strategy"] = json!({"type": "Recreate"});
    chart[0]["spec"]["ports"][0]["targetPort"] = 9443.into();
    apply(&chart);
    wait_until("a pod", || plane.get("/api/v1/namespaces/demo/pods").json()["items"][0].is_object());
    assert!(finding(&plane, "uncovered").is_some());

    plane.shell(
        "failopen inject --live --image failopen:1 --policy Watch --output admission-policy | kubectl apply -f -",
    );
    wait_until("the policy", || finding(&plane, "not-switched").is_some());
    wait_until("the Service", || {
        plane.shell("kubectl -n demo patch service hook -p '{}' -o yaml").stdout.contains("failopen/record")
    });
    assert!(finding(&plane, "not-switched").unwrap().contains("which means downtime"));
    cure(&plane, "not-switched", "kubectl");
    wait_until("the cover", is_covered);
    cure(&plane, "watch-only", "failopen inject");

    let pod = chart[1].pointer_mut("/spec/template/spec").unwrap();
    pod["containers"][0]["image"] = "webhook:2".into();
    apply(&chart[1..2]);
    assert_eq!((finding(&plane, "cover-ended"), finding(&plane, "uncovered")), (None, None));
    chart[1]["spec"]["template"]["spec"]["containers"][0]["name"] = "renamed".into();
    plane.kubectl(&["replace"], &chart[1].to_string());
    assert!(!is_covered());
    cure(&plane, "cover-ended", "failopen inject");
}
