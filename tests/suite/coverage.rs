//! What `inject` reports, and whether that is true.

use serde_json::{Value, json};

use crate::support::chart::{chart, plain, run_next, text};
use crate::support::manifest::{inject, manifest, named, object, objects, pod, setting, try_inject, uninject};
use crate::support::sidecar::{Volume, command, run};

const MANAGER: [&str; 4] = ["--workload", "manager", "--tls-secret", "admission-tls"];

#[track_caller]
fn assert_refused(input: &str, flags: &[&str], code: i32, cause: &str) {
    let output = try_inject(input, flags);
    assert!(
        output.code == code && output.bytes.is_empty() && output.stderr.contains(cause),
        "{flags:?}: {}",
        output.stderr
    );
}

#[test]
fn covered_means_that_calls_will_reach_failopen() {
    let line = |input: &str, flags: &[&str]| inject(input, flags).stderr.lines().next().unwrap().to_owned();
    let cilium = "---\n{apiVersion: cilium.io/v2, kind: CiliumNetworkPolicy, metadata: {name: hook, namespace: default}, \
                  spec: {ingress: [{toPorts: [{ports: [{port: '9443'}]}]}]}}\n";
    let (operator, chart) = (manifest("operator"), manifest("chart"));
    let stating = operator.replace("args: [", "args: [--port=9443, ");
    let table: [(&str, &[&str], &str); 8] = [
        (&operator, &[], "Service default/hook (pods.example.test, shared.example.test, labels.example.test): covered"),
        (&operator, &["--standalone"], ": pending: it is switched in a second step"),
        (&operator, &["--standalone", "--switch-service"], ": covered"),
        (&(operator.clone() + cilium), &[], ": pending: add port 10250 to CiliumNetworkPolicy default/hook"),
        (&(operator.clone() + cilium), &["--keep-port=--port"], ": covered"),
        (&(stating + cilium), &[], ": covered"),
        (&chart, &["--no-keep-port"], ": pending: it is switched in a second step"),
        (&chart, &[], ": covered"),
    ];
    for (input, flags, expected) in table {
        assert!(line(input, flags).contains(expected), "{flags:?}: {}", line(input, flags));
    }
}

#[test]
fn strict_refuses_to_leave_a_mutating_webhook_out() {
    assert_refused(&manifest("meshed"), &["--strict"], 1, "(storage.example.test): skipped");
    assert_refused(&manifest("chart"), &["--strict"], 1, "called by URL");
    assert_refused("{apiVersion: v1, kind: ConfigMap}", &["--strict"], 1, "nothing to inject");
    assert_refused("", &["--strict"], 2, "no Kubernetes object");
    inject(&manifest("operator"), &["--strict", "--standalone"]);
    inject(&manifest("meshed"), &[&MANAGER[..], &["--strict"]].concat());
}

#[test]
fn a_workload_can_be_named_and_its_policies_follow() {
    assert_refused(&manifest("meshed"), &["--service", "storage"], 1, "--workload NAME");
    assert_refused(&manifest("meshed"), &["--workload", "absent"], 1, "no such Deployment");
    let once = inject(&manifest("meshed"), &MANAGER).stdout;
    assert_eq!(object(&once, "NetworkPolicy", "admission")["spec"]["ingress"][1]["ports"][0]["port"], 10250);
    assert_eq!(inject(&once, &["--strict"]).stdout, once);
}

#[test]
fn a_secret_that_cannot_be_the_webhooks_is_refused() {
    let input = manifest("meshed");
    assert_refused(&input, &MANAGER[..2], 1, "only the cluster knows");
    assert_refused(&input, &["--tls-secret", "issuer-root"], 1, "--ca-secret issuer-root\n");
    assert_refused(&input, &["--tls-secret", "webhook-ca"], 1, "--ca-secret webhook-ca");
    let secret = "---\n{apiVersion: v1, kind: Secret, metadata: {name: own}, stringData: {a.pem: a, b.pem: b}}\n";
    assert_refused(&(input.clone() + secret), &["--tls-secret", "own:tls.crt:b.pem"], 1, "no key tls.crt");
    let unmounted = input.replace("volumeMounts: [{name: tls, mountPath: /tls}]", "").replace("issuer-tls", "settings");
    assert_refused(&unmounted, &[], 1, "--ca-secret issuer-root\n");
    let generating = unmounted.replace("--ca-secret-name=issuer-root", "--tls-auto=true");
    assert_refused(&generating, &[], 1, "--tls-auto suggests that it makes its own. A key that is only in memory");
}

#[test]
fn a_whole_secret_is_mounted_and_a_ca_is_announced() {
    for (flag, variable, volume) in
        [("--tls-secret", "TLS_DIR", "failopen-tls"), ("--ca-secret", "TLS_CA_DIR", "failopen-ca")]
    {
        let output = inject(&manifest("operator"), &[flag, "own"]);
        let pod = pod(&output.stdout, "Deployment", "operator");
        let sidecar = &pod["containers"][1];
        assert_eq!(named(&pod["volumes"], volume)["secret"], json!({"secretName": "own", "optional": true}));
        assert_eq!(named(&sidecar["volumeMounts"], volume)["mountPath"], setting(sidecar, variable));
        assert_eq!(output.stderr.contains("hands failopen the private key of the CA"), flag == "--ca-secret");
    }
    let changed = inject(&inject(&manifest("operator"), &["--tls-secret", "own"]).stdout, &["--ca-secret", "own"]);
    assert!(!changed.stdout.contains("FAILOPEN_TLS_DIR"));
}

#[test]
fn only_mutating_ignore_paths_get_a_margin_or_an_allow() {
    let rules = |input: &str, flags: &[&str]| -> Value {
        let pod = pod(&inject(input, flags).stdout, "Deployment", "issuer");
        serde_json::from_str(setting(&pod["containers"][1], "RULES")).unwrap_or_default()
    };
    let input = manifest("meshed");
    assert_eq!(rules(&input, &[]), json!([{"paths": ["/mutate"], "policy": "Inherit", "timeoutMargin": "1250ms"}]));
    assert!(inject(&input, &[]).stderr.contains("an answer in the last 1.25 s is lost"));
    assert_eq!(
        [rules(&input, &["--policy", "Fail"]), rules(&input, &["--set", "TIMEOUT_MARGIN=0"])],
        [Value::Null, Value::Null]
    );
    let marking = json!([
        {"paths": ["/mutate"], "policy": "Inherit", "timeoutMargin": "1250ms", "mark": true,
            "apiGroups": ["coordination.k8s.io"], "resources": ["leases"]},
        {"paths": ["/mutate", "/quick"], "policy": "Inherit", "mark": true},
    ]);
    assert_eq!(rules(&input, &["--mark"]), marking);
    assert_eq!(rules(&input, &["--policy", "Ignore"])[0]["paths"], json!(["/mutate", "/quick"]));
    let named = inject(&input, &["--policy", "Ignore", "--service", "issuer"]).stdout;
    let sparing = json!([
        {"paths": ["/validate"], "policy": "Ignore", "apiGroups": ["coordination.k8s.io"], "resources": ["leases"]},
        {"paths": ["/validate"], "policy": "Ignore", "timeoutMargin": "0"},
        {"paths": ["/mutate", "/quick", "/validate"], "policy": "Ignore"},
    ]);
    assert_eq!(rules(&named, &[]), sparing);
}

#[test]
fn a_second_run_names_what_it_keeps() {
    let once = inject(&manifest("operator"), &["--policy", "Fail"]).stdout;
    assert!(inject(&once, &[]).stderr.contains("kept from the earlier run: --policy Fail"));
    assert!(!inject(&once, &["--policy", "Inherit"]).stderr.contains("kept from"));
}

#[test]
fn objects_from_a_cluster_come_back_as_manifests() {
    let as_live = |text: &str| {
        let mut items = objects(text);
        for item in &mut items {
            (item["metadata"]["resourceVersion"], item["status"]) = (json!("7"), json!({"replicas": 1}));
        }
        json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
    };
    let injected = inject(&as_live(&manifest("operator")), &[]).stdout;
    assert_eq!(objects(&injected), objects(&inject(&manifest("operator"), &[]).stdout));
    let restored = uninject(&as_live(&injected));
    assert_eq!(objects(&restored.stdout), objects(&manifest("operator")));
    assert!(restored.stderr.contains("use kubectl replace"), "{}", restored.stderr);
}

#[test]
fn too_many_values_are_refused() {
    let numbers = "0,".repeat(600_000);
    assert_refused(&format!("{{\"kind\": \"A\", \"a\": [{numbers}0]}}"), &[], 2, "over 500,000 entries");
    assert_refused(&format!("kind: A\na: [{numbers}0]"), &[], 2, "over 500,000 entries");
    let nested = (1..7).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    assert_refused(&format!("a0: &a0 [0]\n{}", nested.collect::<String>()), &[], 2, "aliases add over");
}

#[test]
fn a_workload_that_the_service_selects_and_that_has_no_webhook_is_left_alone() {
    for (container, is_left) in [
        (json!({"ports": [{"containerPort": 8080}]}), true),
        (json!({"ports": null, "image": "dashboard:1"}), true),
        (json!({"ports": null, "args": ["controller"]}), true),
        (json!({"ports": null, "volumeMounts": null}), true),
        (json!({"ports": null}), false),
    ] {
        let mut other = chart("hook", container.clone(), json!({})).remove(1);
        other["metadata"]["name"] = "other".into();
        let output = inject(&text(&plain(), std::slice::from_ref(&other)), &[]);
        assert_eq!(object(&output.stdout, "Deployment", "other") == other, is_left, "{container}");
        assert_eq!(output.stderr.contains("Deployment demo/other: left alone"), is_left, "{}", output.stderr);
        assert_eq!(pod(&output.stdout, "Deployment", "hook")["containers"][1]["name"], "failopen");
    }
}

#[test]
fn a_configuration_with_no_hooks_is_named_with_the_command() {
    let mut objects = plain();
    objects[2]["webhooks"] = json!([]);
    let (input, output) = (text(&objects, &[]), try_inject(text(&objects, &[]), &["--strict"]));
    assert!(output.stderr.contains("MutatingWebhookConfiguration hook: it has no hooks yet"), "{}", output.stderr);
    assert!(run_next(&output, &input).stderr.starts_with("Service demo/hook: covered"));
    let among_others = inject(&text(&objects, &chart("other", json!({}), json!({}))), &[]).stderr;
    assert!(among_others.contains("needs --service, with one of hook\n"), "{among_others}");
}

#[test]
fn a_name_that_kubernetes_would_refuse_is_refused_and_other_text_stays_text() {
    let with = |pointer: &str, value: &str| {
        let mut objects = Value::from(plain());
        *objects.pointer_mut(pointer).unwrap() = value.into();
        text(objects.as_array().unwrap(), &[])
    };
    let names = [
        "/1/spec/template/spec/containers/0/ports/0/name",
        "/1/spec/template/spec/volumes/0/name",
        "/0/metadata/name",
        "/1/metadata/name",
        "/1/metadata/namespace",
        "/2/webhooks/0/clientConfig/service/name",
    ];
    for (pointer, name) in names.into_iter().flat_map(|pointer| [(pointer, "--x=y"), (pointer, "a\u{202e}b")]) {
        let refused = try_inject(with(pointer, name), &[]);
        assert!(refused.code == 1 && refused.stderr.contains("Kubernetes would refuse the name"), "{}", refused.stderr);
        assert!(refused.bytes.is_empty() && !refused.stderr.contains('\u{202e}'));
    }
    let folder = Volume::empty();
    for pointer in ["/2/webhooks/0/name", "/2/webhooks/0/clientConfig/service/path"] {
        let input = with(pointer, "/a\u{202e}b\u{1b}[0m\u{2066}");
        let output = inject(&input, &["--report", &folder.path("report")]);
        let audits = [&["audit"][..], &["audit", "-o", "json"]].map(|it| run(command(&[]).args(it), &input).stdout);
        for report in audits.into_iter().chain([output.stderr, std::fs::read_to_string(folder.file("report")).unwrap()])
        {
            assert!(!report.is_empty() && !report.contains(['\u{202e}', '\u{1b}', '\u{2066}']), "{report:?}");
        }
    }
}

#[test]
fn covered_only_upgrades_what_has_failopen_and_adds_none() {
    let (covered, bare) =
        (inject(&text(&plain(), &[]), &["--policy", "Repair"]).stdout, chart("other", json!({}), json!({})));
    let input = covered + &text(&bare, &[]);
    let output = inject(&input, &["--covered-only", "--strict", "--image", "failopen:2"]);
    assert_eq!(output.stdout, input.replace("failopen:1", "failopen:2"));
    assert!(output.stderr.contains("skipped: it has no failopen yet"), "{}", output.stderr);
    assert_eq!(inject(&input, &["--covered-only", "--service", "hook", "--service", "other"]).stdout, input);
    assert_eq!(inject(&text(&bare, &[]), &["--covered-only"]).stdout, text(&bare, &[]));
}
