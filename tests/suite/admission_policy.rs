//! What `inject --output admission-policy` writes, says and refuses. `cluster` has what the apiserver makes of it.

use serde_json::{Value, json};

use crate::support::chart::{self, chart, plain, run_next, text};
use crate::support::manifest::{inject, manifest, objects, try_inject, uninject};
use crate::support::sidecar::Output;

fn as_policy(input: &str, flags: &[&str]) -> Output {
    try_inject(input, &[&["--output", "admission-policy"], flags].concat())
}

fn names(output: &Output, kind: &str) -> Vec<String> {
    let of_kind = objects(&output.stdout).into_iter().filter(|object| object["kind"] == kind);
    of_kind.map(|object| object["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn it_writes_only_new_objects_and_the_service_last() {
    let output = as_policy(&manifest("operator"), &["--mark"]);
    let kinds: Vec<_> = objects(&output.stdout).into_iter().map(|mut object| object["kind"].take()).collect();
    let pair = ["MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding"];
    assert_eq!(kinds, [&["ClusterRole", "ClusterRoleBinding", "NetworkPolicy"], &pair.repeat(4)[..]].concat());
    let expected = ["networkpolicy.deployment.operator", "service.hook.pods", "deployment.operator", "service.hook"]
        .map(|it| format!("failopen.default.{it}"));
    assert_eq!(names(&output, pair[0]), expected);
    assert_eq!(output.stdout.matches("failurePolicy: Ignore").count(), 4);
    // What an earlier run injected is planned again as the chart had it.
    assert_eq!(as_policy(&inject(&manifest("operator"), &["--mark"]).stdout, &[]).stdout, output.stdout);

    let by_name = manifest("operator").replace("targetPort: 9443", "targetPort: webhook-server");
    assert_eq!(names(&as_policy(&by_name, &[]), pair[0]), expected);
}

#[test]
fn the_version_picks_the_api_and_the_report_says_what_it_needs() {
    for (version, api, needs) in [
        (None, "v1", "give --kube-version"),
        (Some("1.34"), "v1beta1", "--feature-gates=MutatingAdmissionPolicy=true"),
        (Some("v1.35.2-gke.100"), "v1beta1", "--feature-gates=MutatingAdmissionPolicy=true"),
        (Some("1.36+"), "v1", "no feature gate"),
    ] {
        let output = as_policy(&text(&plain(), &[]), &version.map_or(vec![], |it| vec!["--kube-version", it]));
        let expected = format!("admissionregistration.k8s.io/{api}");
        assert!(objects(&output.stdout).iter().all(|object| object["apiVersion"] == *expected) && output.code == 0);
        assert!(output.stderr.contains(needs), "{}", output.stderr);
    }
    for (version, code, cause) in
        [("1.33", 1, "needs Kubernetes 1.34"), ("34", 2, "such as 1.34"), ("1.x", 2, "such as")]
    {
        let output = as_policy(&text(&plain(), &[]), &["--kube-version", version]);
        assert!(output.code == code && output.stderr.contains(cause), "{}", output.stderr);
    }
    let native = |version| try_inject(text(&plain(), &[]), &["--native", "--kube-version", version]);
    assert!(native("1.32").code == 1 && native("1.33").stderr.contains("): covered\n"));
}

#[test]
fn the_report_says_where_its_restart_means_downtime() {
    for (replicas, strategy, is_down) in [
        (3, json!({"type": "Recreate"}), true),
        (1, json!({"rollingUpdate": {"maxUnavailable": 1}}), true),
        (2, json!({"rollingUpdate": {"maxUnavailable": 1}}), false),
        (1, json!({}), false),
        (0, json!({"type": "Recreate"}), false),
    ] {
        let mut chart = plain();
        let spec = &mut chart.iter_mut().find(|object| object["kind"] == "Deployment").unwrap()["spec"];
        (spec["replicas"], spec["strategy"]) = (replicas.into(), strategy);
        let Output { stderr, .. } = as_policy(&text(&chart, &[]), &[]);
        assert!(stderr.contains("rollout restart") && stderr.contains("means downtime") == is_down, "{stderr}");
    }
}

#[test]
fn what_an_upgrade_could_make_unsafe_is_refused() {
    let table: [(&[&str], &str); 4] = [
        (&["--policy", "Ignore"], "turned to Fail"),
        (&["--standalone"], "cannot keep a Service pointed"),
        (&["--keep-port=--port"], "would not start"),
        (&["--tls-secret", "hook=own:a.crt:a.key"], "named keys"),
    ];
    let input = text(&plain(), &[]);
    for (flags, reason) in table {
        let refused = as_policy(&input, flags);
        assert!(
            refused.code == 1 && refused.stdout.is_empty() && refused.stderr.contains(reason),
            "{}",
            refused.stderr
        );
        assert!(run_next(&refused, &input).stdout.contains("MutatingAdmissionPolicy"));
        // The same option is no safer for having come from an earlier run.
        assert!(as_policy(&inject(&input, flags).stdout, &[]).stderr.contains(reason), "{flags:?}");
    }

    let cilium = json!({"spec": {"ingress": [{"toPorts": [{"ports": [{"port": "9443"}]}]}]}});
    let cilium = chart::object("cilium.io/v2", "CiliumNetworkPolicy", "hook", cilium);
    let mut second = chart("hook", json!({"ports": [{"name": "other", "containerPort": 9443}]}), json!({})).remove(1);
    second["metadata"]["name"] = "second".into();
    let mut nowhere = plain();
    nowhere.truncate(2);
    nowhere.iter_mut().for_each(|object| object["metadata"]["namespace"] = Value::Null);
    assert!(as_policy(&input, &["--set", "CLIENT_CA=/tls/ca.crt"]).stderr.contains("from stepping aside"));
    for (input, reason) in [
        (manifest("two-ports"), "a pod's own resources"),
        (text(&plain(), &[cilium]), "first add port 10250 to CiliumNetworkPolicy demo/hook"),
        (text(&plain(), &[second]), "different names for the webhook's port"),
        (text(&nowhere, &[]), "needs to know the namespace"),
    ] {
        let service = if input.contains("name: gate") { "gate:443" } else { "hook" };
        let refused = as_policy(&input, &["--service", service]);
        assert!(refused.code == 1 && refused.stderr.contains(reason), "{}", refused.stderr);
    }
}

#[test]
fn a_name_that_old_pods_lack_reaches_the_service_only_in_a_second_step() {
    let input = text(&chart("hook", json!({"ports": null}), json!({})), &[]);
    let first = as_policy(&input, &[]);
    let on_pods = ["networkpolicy.deployment.hook", "service.hook.pods", "deployment.hook"];
    let on_pods = on_pods.map(|it| format!("failopen.demo.{it}"));
    assert!(first.stderr.contains("pending") && names(&first, "MutatingAdmissionPolicy") == on_pods);
    let second = run_next(&first, &input);
    assert!(second.stdout.starts_with(&first.stdout) && second.stdout.contains("name: failopen.demo.service.hook\n"));

    assert_eq!([&first, &second].map(|it| it.stderr.contains("Remove them only by")), [false, true]);

    // The Service is written before a restart, but not before its pods have the name.
    let order = |output: &Output| -> Vec<_> {
        let commands = output.stderr.split("To undo").next().unwrap().lines();
        commands.filter_map(|line| ["restart", "patch"].into_iter().find(|verb| line.contains(verb))).collect()
    };
    assert_eq!(order(&second), ["restart", "patch", "restart"]);
    assert_eq!(order(&as_policy(&text(&plain(), &[]), &[])), ["patch", "restart"]);
}

#[test]
fn a_controller_is_no_condition_since_nothing_of_its_own_changes() {
    let mut owned = plain();
    owned[1]["metadata"]["ownerReferences"] = json!([{"kind": "ClusterServiceVersion", "name": "operator"}]);
    assert!(inject(&text(&owned, &[]), &[]).stderr.contains("covered if OLM"));
    assert!(as_policy(&text(&owned, &[]), &[]).stderr.contains("): covered\n"));
}

#[test]
fn a_record_that_outlasted_its_policy_does_not_bring_back_an_old_port() {
    for target in [json!(8443), json!("https")] {
        let mut moved = chart("hook", json!({"ports": [{"name": "https", "containerPort": 8443}]}), json!({}));
        moved[0]["spec"]["ports"][0]["targetPort"] = target.clone();
        let expected = as_policy(&text(&moved, &[]), &[]).stdout;
        moved[0]["metadata"]["annotations"] = json!({"failopen/record": r#"{"version":3,"targetPorts":[[443,9443]]}"#});
        assert_eq!(as_policy(&text(&moved, &[]), &[]).stdout, expected);
        assert_eq!(objects(&uninject(&text(&moved, &[])).stdout)[0]["spec"]["ports"][0]["targetPort"], target);
    }
}

/// The flags that `tests/manifests/policies-without-record.yaml` was written with, for `operator.yaml`.
const OPTIONS: [&str; 14] = [
    "--policy",
    "Repair",
    "--events",
    "--cluster",
    "--capture",
    "--rules-configmap",
    "rules",
    "--set",
    "MAX_BODY=2Mi",
    "--limits",
    "cpu=2",
    "--tls-secret",
    "own",
    "--native",
];

#[test]
fn a_policy_keeps_its_options_whether_it_has_a_record_or_is_from_before_that() {
    let (chart, expected) = (manifest("operator"), as_policy(&manifest("operator"), &OPTIONS).stdout);
    let upgraded =
        |policies: &str| as_policy(&(chart.clone() + policies), &["--covered-only", "--image", "failopen:2"]);
    let only_policies = |text: &str| {
        let all = objects(text).into_iter().filter(|it| it["kind"] == "MutatingAdmissionPolicy");
        all.map(|it| format!("---\n{it}\n")).collect::<String>()
    };
    assert_eq!(upgraded(&only_policies(&expected)).stdout, expected.replace("failopen:1", "failopen:2"));

    // Stored data, which is never regenerated. Its port and the name of its role stay as they are.
    let stored = only_policies(&manifest("policies-without-record"));
    let specs = |text: &str| Value::from_iter(objects(&only_policies(text)).iter().map(|it| it["spec"].clone()));
    let output = upgraded(&stored);
    let on_its_port = as_policy(&chart, &[&OPTIONS[..], &["--port", "19443", "--image", "failopen:2"]].concat());
    assert_eq!(specs(&output.stdout), specs(&on_its_port.stdout), "{}", output.stderr);
    assert_eq!(names(&output, "ClusterRole"), ["failopen-default-operator"]);

    // Without its annotation, a policy of today is read in the same way.
    let table: [&[&str]; 5] = [
        &["--policy", "Watch", "--keep-port"],
        &["--mark", "--events", "--image-pull-secret", "pull"],
        &["--set", "KUBECONFIG=in-cluster"],
        &["--set", "CAPTURE_DIR=/a$b"],
        &["--set", "SHUTDOWN_DELAY=3s", "--set", "RULES=[{paths: [/a], policy: Fail}]"],
    ];
    let stating = chart.replace("args: [", "args: [--port=9443, ");
    for flags in table {
        let written = as_policy(&stating, flags).stdout;
        let stripped = only_policies(&written).replace(r#"{"failopen/record":"#, r#"{"other":"#);
        assert_eq!(specs(&as_policy(&(stating.clone() + &stripped), &[]).stdout), specs(&written), "{flags:?}");
    }

    let refused = upgraded(&stored.replace("FAILOPEN_LISTEN_ADDR", "EDITED_BY_HAND"));
    assert!(refused.code == 1 && refused.stderr.contains("cannot be read, and would be lost"), "{}", refused.stderr);
}
