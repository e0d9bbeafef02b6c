//! What `failopen audit` says of the way from a hook to its pods.

use serde_json::{Value, json};

use crate::audit::{findings, ids};
use crate::support::chart::{chart, object, plain, text};
use crate::support::manifest::{self, inject};
use crate::support::sidecar::{command, run};

/// It has no finding as it stands.
fn webhook(policy: &str) -> Vec<Value> {
    let mut chart = plain();
    chart[1]["spec"]["replicas"] = 2.into();
    chart[2]["kind"] = "ValidatingWebhookConfiguration".into();
    chart[2]["webhooks"][0]["failurePolicy"] = policy.into();
    chart[2]["webhooks"][0]["rules"] = crate::audit::on("example.test", "widgets");
    chart
}

fn network_policy(name: &str, spec: Value) -> Value {
    let mut policy = object("networking.k8s.io/v1", "NetworkPolicy", name, json!({"spec": spec}));
    policy["spec"]["podSelector"] = json!({"matchLabels": {"app": "hook"}});
    policy
}

fn admitting(port: Value) -> Value {
    network_policy("in", json!({"ingress": [{"ports": [port]}]}))
}

fn stray(container: Value) -> Value {
    let mut other = chart("hook", container, json!({})).remove(1);
    other["metadata"]["name"] = "controller".into();
    other
}

#[test]
fn a_network_policy_must_admit_the_port_of_the_pod() {
    let deny_all = || network_policy("none", json!({"policyTypes": ["Ingress"]}));
    for (policies, expected) in [
        (vec![admitting(json!({"port": 443}))], "unreachable"),
        (vec![admitting(json!({"port": 9443, "protocol": "UDP"}))], "unreachable"),
        (vec![deny_all()], "unreachable"),
        (vec![deny_all(), admitting(json!({"port": 9443}))], ""),
        (vec![admitting(json!({"port": "https"}))], ""),
        (vec![admitting(json!({"port": 9000, "endPort": 9999}))], ""),
        (vec![network_policy("any", json!({"ingress": [{}]}))], ""),
        (vec![network_policy("out", json!({"policyTypes": ["Egress"]}))], ""),
        (vec![deny_all(), object("cilium.io/v2", "CiliumNetworkPolicy", "in", json!({}))], "unreachable?"),
    ] {
        assert_eq!(ids(&text(&webhook("Fail"), &policies)), expected, "{policies:?}");
    }
    let mut on_host = webhook("Fail");
    on_host[1]["spec"]["template"]["spec"]["hostNetwork"] = true.into();
    assert_eq!(ids(&text(&on_host, &[deny_all()])), "");
    assert_eq!(ids(&inject(&text(&plain(), &[admitting(json!({"port": 9443}))]), &[]).stdout), "");
}

#[test]
fn a_numeric_target_port_reaches_every_workload_that_is_selected() {
    let metrics = || stray(json!({"ports": [{"name": "metrics", "containerPort": 9090}]}));
    let (mut by_name, mut stopped) = (webhook("Fail"), metrics());
    (by_name[0]["spec"]["ports"][0]["targetPort"], stopped["spec"]["replicas"]) = ("https".into(), 0.into());
    let found = findings(&text(&webhook("Fail"), &[metrics()]));
    assert!(found.len() == 1 && found[0]["message"].to_string().contains("Deployment demo/controller"), "{found:?}");
    assert_eq!(ids(&text(&by_name, &[metrics()])), "");
    for other in [stopped, stray(json!({})), stray(json!({"ports": null}))] {
        assert_eq!(ids(&text(&webhook("Fail"), &[other])), "");
    }
}

#[test]
fn what_fails_calls_is_an_error_under_fail_and_can_be_opened_only_in_a_cluster() {
    let other_port = stray(json!({"ports": [{"containerPort": 9090}]}));
    for (policy, is_stored, severity) in
        [("Fail", true, "error"), ("Fail", false, "error"), ("Ignore", true, "warning")]
    {
        let mut chart = webhook(policy);
        chart[1]["spec"]["replicas"] = 0.into();
        chart[2]["metadata"]["uid"] = is_stored.then_some("1").into();
        let found = findings(&text(&chart, &[admitting(json!({"port": 443})), other_port.clone()]));
        for id in ["no-backend", "unreachable", "stray-backend"] {
            let it = found.iter().find(|it| it["id"] == id).expect(id);
            assert_eq!(
                [&it["severity"], &it["configuration"], &it["workload"]],
                [severity, "hook", "Deployment demo/hook"]
            );
            assert_eq!([it["breakGlass"].is_string(), it["undo"].is_string()], [policy == "Fail" && is_stored; 2]);
        }
    }
}

#[test]
fn a_hook_behind_the_label_of_a_leader_is_uncovered_and_its_cure_works() {
    let mut chart = plain();
    chart[0]["spec"]["selector"]["leader"] = "true".into();
    let input = text(&chart, &[]);
    let found = findings(&input);
    assert!(found.len() == 1 && found[0]["id"] == "uncovered" && found[0]["severity"] == "warning", "{found:?}");
    let flags = found[0]["message"].as_str().unwrap().split_once(": failopen inject ").unwrap().1;
    assert!(!ids(&inject(&input, &flags.split(' ').collect::<Vec<_>>()).stdout).contains("uncovered"));
    chart.remove(1);
    assert_eq!(ids(&text(&chart, &[])), "uncovered?");
}

#[test]
fn the_pods_that_take_calls_decide_the_cover_and_the_image() {
    let injected = |image| inject(&text(&plain(), &[]), &["--image", image]).stdout;
    let (bare, old, new) = (text(&plain(), &[]), injected("failopen:1"), injected("failopen:2"));
    let pod = |manifests: &str, is_ready: bool, owner: &str| {
        let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]});
        let owners = json!([{"kind": "ReplicaSet", "name": owner, "controller": true}]);
        let metadata = json!({"labels": {"app": "hook"}, "resourceVersion": "1", "ownerReferences": owners});
        let spec = manifest::pod(manifests, "Deployment", "hook");
        object("v1", "Pod", "a", json!({"metadata": metadata, "spec": spec, "status": status}))
    };
    let own = |manifests, is_ready| pod(manifests, is_ready, "hook-5d4f");
    for (pods, is_covered, image) in [
        (vec![], true, "failopen:2"),
        (vec![own(&bare, true), own(&new, false)], false, "failopen:2"),
        (vec![own(&bare, true), own(&old, true)], false, "failopen:1"),
        (vec![own(&bare, false)], false, "failopen:2"),
        (vec![own(&old, true), own(&new, false)], true, "failopen:1"),
        (vec![own(&old, true), own(&new, true)], true, "failopen:1, failopen:2"),
        (vec![own(&new, true), pod(&bare, true, "hook-other-5d4f")], true, "failopen:2"),
    ] {
        let input = new.clone() + &text(&pods, &[]);
        let report: Value =
            serde_json::from_str(&run(command(&[]).args(["audit", "-o", "json"]), &input).stdout).unwrap();
        let hook = &report["hooks"][0];
        assert_eq!(
            [&hook["covered"], &hook["image"], &hook["calls"]],
            [&json!(is_covered), &json!(image), &Value::Null]
        );
        assert_eq!(ids(&input), if is_covered { "" } else { "not-switched" });
    }
}
