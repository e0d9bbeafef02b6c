//! `failopen audit`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::manifest::{inject, manifest, object};
use crate::support::pki;
use crate::support::sidecar::{command, run};

/// A hook on new pods, with `changes` laid over it.
pub fn hook(name: &str, changes: Value) -> Value {
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}]);
    let config = json!({"service": {"namespace": "default", "name": "hook", "path": "/mutate"}});
    let mut hook = json!({"name": name, "rules": rules, "clientConfig": config, "sideEffects": "None", "admissionReviewVersions": ["v1"]});
    hook.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    hook
}

pub fn input(hooks: &[Value], more: &[Value]) -> String {
    let configuration = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration", "metadata": {"name": "a"}, "webhooks": hooks});
    let own =
        [object(&manifest("operator"), "Service", "hook"), object(&manifest("operator"), "Deployment", "operator")];
    own.iter().chain([&configuration]).chain(more).map(|object| format!("{object}\n")).collect()
}

/// The findings' ids, and then those of the unknowns with a `?`.
#[track_caller]
pub fn ids(input: &str) -> String {
    let output = run(command(&[]).args(["audit", "-o", "json"]), input);
    let audit: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{}", output.stderr));
    let has_error = audit["findings"].as_array().unwrap().iter().any(|finding| finding["severity"] == "error");
    assert_eq!(output.code, i32::from(has_error));
    let ids = |list: &str, end| {
        audit[list].as_array().unwrap().iter().map(move |it| format!("{}{end}", it["id"].as_str().unwrap()))
    };
    ids("findings", "").chain(ids("unknowns", "?")).collect::<Vec<_>>().join(" ")
}

fn not_in(key: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": "NotIn", "values": values}]})
}

fn on(group: &str, resource: &str) -> Value {
    json!([{"apiGroups": [group], "apiVersions": ["*"], "operations": ["*"], "resources": [resource]}])
}

#[test]
fn each_finding_has_its_edge() {
    let bundle = |years: &[i32]| {
        let pems =
            years.iter().map(|&year| pki::CA.issue(|params| params.not_after = rcgen::date_time_ymd(year, 1, 1)).cert);
        json!({"url": "https://far.example.test", "caBundle": BASE64_STANDARD.encode(pems.collect::<String>())})
    };
    let (widgets, by_name) =
        (on("example.test", "widgets"), not_in("kubernetes.io/metadata.name", &["default", "kube-system"]));
    let table = [
        (json!({}), "self-lock control-plane single-replica"),
        (json!({"namespaceSelector": by_name}), "single-replica"),
        (json!({"objectSelector": not_in("app", &["operator"])}), "control-plane single-replica"),
        (json!({"namespaceSelector": not_in("system", &["yes"])}), "single-replica self-lock? control-plane?"),
        (json!({"matchConditions": [{"name": "a", "expression": "true"}]}), "single-replica self-lock? control-plane?"),
        (json!({"rules": []}), "single-replica self-lock?"),
        (json!({"rules": on("", "pods/exec")}), "single-replica"),
        (json!({"rules": on("", "nodes"), "namespaceSelector": by_name}), "control-plane single-replica"),
        (
            json!({"rules": widgets, "clientConfig": {"service": {"namespace": "default", "name": "gone"}}}),
            "no-backend",
        ),
        (
            json!({"rules": widgets, "clientConfig": {"service": {"namespace": "default", "name": "hook", "port": 1}}}),
            "no-backend",
        ),
        (json!({"rules": widgets, "clientConfig": bundle(&[2001, 2002])}), "expired-ca"),
        (json!({"rules": widgets, "clientConfig": bundle(&[2001, 2999])}), ""),
        (json!({"rules": on("*", "*"), "failurePolicy": "Ignore"}), "control-plane uncovered"),
        (json!({"rules": on("*", "*"), "failurePolicy": "Ignore", "timeoutSeconds": 4}), "uncovered"),
    ];
    for (changes, expected) in table {
        assert_eq!(ids(&input(&[hook("a", changes.clone())], &[])), expected, "{changes}");
    }
}

#[test]
fn namespaces_and_autoscalers_in_the_input_settle_what_was_open() {
    let namespace =
        |name, labels| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
    let spec = json!({"minReplicas": 2, "scaleTargetRef": {"kind": "Deployment", "name": "operator"}});
    let scaler = json!({"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "a", "namespace": "default"}, "spec": spec});
    let more = [namespace("default", json!({})), namespace("kube-system", json!({"system": "yes"})), scaler];
    assert_eq!(ids(&input(&[hook("a", json!({"namespaceSelector": not_in("system", &["yes"])}))], &more)), "self-lock");
}

#[test]
fn timeouts_add_up_only_for_hooks_that_one_request_can_meet() {
    let adds_up = |seconds: u8, selectors: [Value; 2]| {
        let hooks = selectors.map(|selector| hook("a", json!({"timeoutSeconds": seconds, "objectSelector": selector})));
        ids(&input(&hooks, &[])).contains("timeouts-add-up")
    };
    let is = |value| json!({"matchLabels": {"a": value}});
    assert!(adds_up(20, [is("x"), not_in("a", &["y"])]));
    assert!(
        !adds_up(16, [json!({}), json!({})])
            && !adds_up(20, [is("x"), is("y")])
            && !adds_up(20, [is("x"), not_in("a", &["x"])])
    );
}

#[test]
fn inject_cures_what_it_can() {
    let ignoring = input(&[hook("a", json!({"failurePolicy": "Ignore", "rules": on("*", "*")}))], &[]);
    let after = |input: &str, flags: &[&str]| ids(&inject(input, flags).stdout);
    assert_eq!(after(&ignoring, &[]), "");
    assert_eq!(after(&ignoring, &["--policy", "Watch"]), "control-plane");
    assert_eq!(after(&ignoring, &["--standalone"]), "control-plane not-switched");
    assert_eq!(after(&ignoring, &["--standalone", "--switch-service"]), "");
    assert!(
        after(&manifest("chart"), &["--no-keep-port"]).contains("not-switched")
            && !after(&manifest("chart"), &["--no-keep-port", "--switch-service"]).contains("not-switched")
    );

    // A sidecar goes down with the webhook. A standalone failopen can let it back in, if its own pods are left out.
    let locking = input(&[hook("a", json!({"objectSelector": not_in("app", &["hook-failopen"])}))], &[]);
    let open = ["--set", "RULES=[{policy: Ignore}]", "--standalone", "--switch-service"];
    assert_eq!(
        [&open[..2], &open[2..], &open].map(|flags| after(&locking, flags).contains("self-lock")),
        [true, true, false]
    );
}

#[test]
fn repair_has_a_margin_and_is_named() {
    let leases =
        input(&[hook("a", json!({"failurePolicy": "Ignore", "rules": on("coordination.k8s.io", "leases")}))], &[]);
    let [watching, repairing] = ["Watch", "Repair"].map(|policy| inject(&leases, &["--policy", policy]).stdout);
    assert_eq!([ids(&watching), ids(&repairing)], ["control-plane", ""]);
    let audit = |flags: &[&str]| run(command(&[]).arg("audit").args(flags), &repairing).stdout;
    assert!(audit(&[]).contains("yes (Repair)\n") && audit(&["-o", "json"]).contains(r#""policy": "Repair""#));
}

#[test]
fn the_text_has_a_row_for_each_hook_and_nothing_is_misread() {
    let audit = |input: &str| run(command(&[]).arg("audit"), input);
    let text = audit(&manifest("operator")).stdout;
    assert!(
        text.contains("labels.example.test  validating  Fail            10s      Deployment default/operator  no"),
        "{text}"
    );
    for (from, to) in [
        ("failurePolicy: Ignore", "failurePolicy: ignore"),
        ("sideEffects: None", "timeoutSeconds: '5'"),
        ("kind: Service\n", ""),
        ("webhooks:", "webhook:"),
        ("port: 443", "port: '443'"),
    ] {
        assert_eq!(audit(&manifest("operator").replace(from, to)).code, 2, "{to}");
    }
    assert_eq!(audit("").code, 2);
}
