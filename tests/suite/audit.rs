//! `failopen audit`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::manifest::{inject, manifest, object, objects};
use crate::support::sidecar::{command, run};
use crate::support::{chart, pki};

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

/// A CustomResourceDefinition with two versions, whose conversion webhook is this Service.
pub fn definition(service: &str) -> Value {
    let version = |name: &str| json!({"name": name, "served": true, "storage": name == "v1", "schema": {"openAPIV3Schema": {"type": "object"}}});
    let client = json!({"service": {"namespace": "default", "name": service}, "caBundle": BASE64_STANDARD.encode(pki::CA.pem())});
    let spec = json!({
        "group": "example.test",
        "scope": "Namespaced",
        "names": {"plural": "widgets", "kind": "Widget"},
        "versions": [version("v1"), version("v2")],
        "conversion": {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client}},
    });
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "widgets.example.test"}, "spec": spec})
}

/// The findings, and then the unknowns.
#[track_caller]
pub fn findings(input: &str) -> Vec<Value> {
    let output = run(command(&[]).args(["audit", "-o", "json"]), input);
    let audit: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{}", output.stderr));
    let all: Vec<_> =
        ["findings", "unknowns"].iter().flat_map(|list| audit[list].as_array().unwrap().clone()).collect();
    assert_eq!(output.code, i32::from(all.iter().any(|finding| finding["severity"] == "error")));
    all
}

/// Their ids, with a `?` after that of an unknown.
#[track_caller]
pub fn ids(input: &str) -> String {
    let id =
        |it: &Value| format!("{}{}", it["id"].as_str().unwrap(), if it["severity"] == "unknown" { "?" } else { "" });
    findings(input).iter().map(id).collect::<Vec<_>>().join(" ")
}

/// What comes of running the `inject` command at the end of a finding. `None` if it has none.
fn cured(input: &str, id: &str) -> Option<String> {
    let finding = findings(input).into_iter().find(|it| it["id"] == id).expect(id);
    let flags = finding["message"].as_str()?.split_once(": failopen inject ")?.1;
    let output = inject(input, &flags.split(' ').collect::<Vec<_>>()).stdout;
    assert!(!ids(&output).contains(id), "{finding}");
    Some(output)
}

pub fn not_in(key: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": "NotIn", "values": values}]})
}

pub fn on(group: &str, resource: &str) -> Value {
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
        (json!({}), "self-lock control-plane all-pods single-replica"),
        (json!({"namespaceSelector": by_name}), "all-pods single-replica"),
        (json!({"objectSelector": {"matchLabels": {"mesh": "on"}}}), "single-replica control-plane?"),
        (
            json!({"rules": [{"apiGroups": [""], "apiVersions": ["v2"], "operations": ["*"], "resources": ["pods"]}]}),
            "single-replica",
        ),
        (json!({"objectSelector": not_in("app", &["operator"])}), "control-plane all-pods single-replica"),
        (json!({"namespaceSelector": not_in("system", &["yes"])}), "all-pods single-replica self-lock? control-plane?"),
        (
            json!({"matchConditions": [{"name": "a", "expression": "true"}]}),
            "single-replica self-lock? control-plane? all-pods?",
        ),
        (json!({"rules": []}), "single-replica self-lock?"),
        (json!({"rules": on("", "pods/exec")}), "single-replica"),
        (json!({"rules": on("", "pods/eviction"), "namespaceSelector": by_name}), "control-plane single-replica"),
        (json!({"rules": on("", "pods/eviction"), "namespaceSelector": {"matchLabels": {"a": "b"}}}), "single-replica"),
        (json!({"rules": on("", "pods/eviction"), "failurePolicy": "Ignore"}), "uncovered"),
        (json!({"rules": on("networking.k8s.io", "ipaddresses")}), "control-plane single-replica"),
        (json!({"rules": on("networking.k8s.io", "servicecidrs")}), "control-plane single-replica"),
        (json!({"rules": on("networking.k8s.io", "ingresses")}), "single-replica"),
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
    let scaler = json!({"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "a"}, "spec": spec});
    let more = [namespace("default", json!({})), namespace("kube-system", json!({"system": "yes"})), scaler];
    assert_eq!(
        ids(&input(&[hook("a", json!({"namespaceSelector": not_in("system", &["yes"])}))], &more)),
        "self-lock all-pods"
    );
}

#[test]
fn a_conversion_webhook_needs_its_service() {
    assert_eq!(["hook", "gone"].map(|service| ids(&input(&[], &[definition(service)]))), ["", "no-backend"]);
    assert_eq!(ids(&definition("gone").to_string()), "no-backend?");
}

#[test]
fn one_replica_for_custom_resources_is_one_line_and_fails_nothing() {
    let code = |input: &str| run(command(&[]).args(["audit", "--fail-on", "warning"]), input).code;
    let guarding = |group| input(&["a", "b"].map(|name| hook(name, json!({"rules": on(group, "things")}))), &[]);
    assert_eq!(["example.test", "batch", "*"].map(|group| code(&guarding(group))), [0, 1, 1]);
    let text = run(command(&[]).arg("audit"), guarding("example.test")).stdout;
    assert_eq!(text.lines().filter(|line| line.contains("replica")).count(), 1, "{text}");
}

#[test]
fn a_fail_hook_is_opened_by_any_rule_that_can_reach_its_path() {
    let [ignoring, failing] =
        ["Ignore", "Fail"].map(|policy| input(&[hook("a", json!({"failurePolicy": policy}))], &[]));
    for (rules, is_opened) in [
        ("[{policy: Ignore, namespaces: [shop]}]", true),
        ("[{policy: Ignore, paths: [/other]}]", false),
        ("[{policy: Inherit}, {policy: Ignore}]", false),
        ("[{policy: Ignore, until: '2020-01-01T00:00:00Z'}]", false),
    ] {
        let output = inject(&failing, &["--set", &format!("RULES={rules}")]).stdout;
        assert_eq!(ids(&output).contains("opened"), is_opened, "{rules}");
    }
    for (flags, is_opened) in [(&["--policy", "Ignore"][..], true), (&["--cluster"], false)] {
        let output = inject(&ignoring, flags).stdout;
        assert!(!ids(&output).contains("opened"));
        let [mut all, hardened] = [&output, &failing].map(|text| objects(text));
        *all.iter_mut().find(|it| it.get("webhooks").is_some()).unwrap() = hardened[2].clone();
        assert_eq!(ids(&chart::text(&all, &[])).contains("opened"), is_opened);
    }
}

#[test]
fn failopen_follows_the_hooks_only_if_all_on_the_path_are_ignore() {
    for (second, policy) in [("Ignore", "Ignore"), ("Fail", "Inherit")] {
        let hooks = ["Ignore", second].map(|policy| hook("a", json!({"failurePolicy": policy})));
        let output =
            run(command(&[]).args(["audit", "-o", "json"]), inject(&input(&hooks, &[]), &["--cluster"]).stdout);
        assert_eq!(serde_json::from_str::<Value>(&output.stdout).unwrap()["hooks"][0]["policy"], policy);
    }
}

#[test]
fn each_inject_cure_ends_its_finding_and_puts_no_margin_on_a_fail_path() {
    let on_leases = hook("a", json!({"failurePolicy": "Ignore", "rules": on("coordination.k8s.io", "leases")}));
    let mut failing = hook("b", json!({"rules": on("example.test", "widgets")}));
    assert_eq!(cured(&input(&[on_leases.clone(), failing.clone()], &[]), "control-plane"), None);
    failing["clientConfig"]["service"]["path"] = "/other".into();
    let apart = input(&[on_leases, failing], &[]);
    let output = cured(&apart, "control-plane").unwrap();
    assert!(!output.contains("TIMEOUT_MARGIN") && output.contains("timeoutMargin"), "{output}");
    cured(&apart, "uncovered").unwrap();
    let watching = inject(&apart, &["--policy", "Watch"]).stdout;
    ["watch-only", "control-plane"].into_iter().for_each(|id| drop(cured(&watching, id).unwrap()));
    cured(&inject(&apart, &["--standalone"]).stdout, "not-switched").unwrap();
}

#[test]
fn a_policy_in_a_file_is_judged_by_the_newest_pod() {
    let plain = input(&[hook("a", json!({"failurePolicy": "Ignore", "timeoutSeconds": 3}))], &[]);
    let policies = objects(&inject(&plain, &["--output", "admission-policy"]).stdout);
    let mut policy =
        policies.into_iter().find(|it| it["metadata"]["name"] == "failopen.default.deployment.operator").unwrap();
    policy["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z".into();
    let injected = inject(&plain, &[]).stdout;
    let pod = |manifests: &str, year: u16| {
        let mut pod = object(manifests, "Deployment", "operator")["spec"]["template"].take();
        (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
        pod["metadata"] = json!({"name": "a", "labels": {"app": "operator"}, "resourceVersion": "1", "creationTimestamp": format!("{year}-01-01T00:00:00Z")});
        pod
    };
    let mut cluster = objects(&plain);
    cluster[0] = object(&injected, "Service", "hook");
    cluster.push(policy);
    for (pods, expected) in [
        (vec![], "cover-ended?"),
        (vec![pod(&injected, 2021)], ""),
        (vec![pod(&plain, 2019), pod(&injected, 2021)], "not-switched"),
        (vec![pod(&plain, 2022), pod(&injected, 2021)], "cover-ended"),
    ] {
        assert_eq!(ids(&chart::text(&cluster, &pods)), expected);
    }
}

#[test]
fn inject_cures_what_it_can() {
    let ignoring = input(&[hook("a", json!({"failurePolicy": "Ignore", "rules": on("*", "*")}))], &[]);
    let after = |input: &str, flags: &[&str]| ids(&inject(input, flags).stdout);
    assert_eq!(after(&ignoring, &[]), "");
    assert_eq!(after(&ignoring, &["--policy", "Watch"]), "control-plane watch-only");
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
    assert_eq!([ids(&watching), ids(&repairing)], ["control-plane watch-only", ""]);
    let audit = |flags: &[&str]| run(command(&[]).arg("audit").args(flags), &repairing).stdout;
    assert!(audit(&[]).contains("yes (Repair)\n") && audit(&["-o", "json"]).contains(r#""policy": "Repair""#));
}

#[test]
fn nothing_is_misread() {
    let audit = |input: &str| run(command(&[]).arg("audit"), input);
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
