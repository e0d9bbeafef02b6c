//! `missed`, `audit --live` and `inject --live` on a recording of a real apiserver, which `cluster::missed` makes.

use serde_json::{Value, json};

use crate::support::manifest::{pod, setting};
use crate::support::recording::{Login, Recording};
use crate::support::sidecar::{Output, command, run};

const INJECT: [&str; 4] = ["inject", "--live", "--image", "failopen:1"];

fn failopen(login: &Login, arguments: &[&str]) -> Output {
    run(command(&[]).env("KUBECONFIG", login.path()).args(arguments), "")
}

/// What each command must make of the cluster.
pub fn check(login: &Login) {
    let missed = failopen(login, &["missed", "-o", "json"]);
    let report: Value = serde_json::from_str(&missed.stdout).expect(&missed.stderr);
    assert_eq!((missed.code, &report["checked"], &report["unknowns"]), (1, &json!(6), &json!([])), "{report}");
    let expected = [
        ("Deployment/skipped", "rollout restart deployment/skipped"),
        ("Job/skipped", "# a Job loses its work"),
        ("Pod/bare", "replace --force"),
        ("StatefulSet/skipped", "--restart StatefulSet/skipped # this means downtime"),
    ];
    let rows = report["workloads"].as_array().unwrap();
    assert_eq!(rows.len(), expected.len(), "{report}");
    for (row, (owner, cure)) in rows.iter().zip(expected) {
        assert!(row["owner"] == owner && row["cure"].as_str().unwrap().contains(cure), "{row}");
        assert_eq!(
            row["missing"],
            json!(["container proxy", "variable TOKEN in app", "image in app", "label injected"])
        );
        assert_eq!(row["hooks"].as_array().unwrap().len(), 2, "{row}");
    }
    let text = failopen(login, &["missed"]).stdout;
    assert!(text.contains("Pod/bare") && !text.contains("hunter2"), "{text}");

    let audit = failopen(login, &["audit", "--live"]);
    for expected in
        ["Deployment demo/hook: hook (hook.example.test)", " calls to hook-0001.example.test\n", "  FAILED  "]
    {
        assert!(audit.stdout.contains(expected), "{}", audit.stdout);
    }
    let injected = failopen(login, &INJECT);
    assert!(injected.stderr.contains("Service demo/hook (hook.example.test): covered\n"), "{}", injected.stderr);
    let sidecar = &pod(&injected.stdout, "Deployment", "hook")["containers"][1];
    assert!(setting(sidecar, "UPSTREAM") == "https://127.0.0.1:9443" && !injected.stdout.contains("managedFields"));
}

#[test]
fn each_command_reads_every_page_and_reports_what_is_there() {
    let (_server, login) = Recording::read().serve();
    check(&login);
}

#[test]
fn a_list_that_is_forbidden_is_named_and_never_reads_as_empty() {
    for (resource, arguments, code, says) in [
        ("/pods?&fieldSelector", &["missed"][..], 2, "you lack the permission to list pods"),
        ("/metrics", &["audit", "--live"], 0, "you lack the permission to get /metrics"),
        ("/networkpolicies", &INJECT, 2, "to list networkpolicies.networking.k8s.io in the namespace demo"),
        ("/rolebindings", &INJECT, 0, "since you may not list rolebindings"),
    ] {
        let (_server, login) = Recording::read().forbidding(resource).serve();
        let output = failopen(&login, arguments);
        assert!(
            output.code == code && (output.stdout + &output.stderr).contains(says),
            "{resource}: {}",
            output.stderr
        );
    }
}
