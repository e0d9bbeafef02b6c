//! The text of `failopen audit`.

use serde_json::Value;

use crate::audit::on;
use crate::support::chart::{plain, text};
use crate::support::manifest::{inject, manifest};
use crate::support::manual_block;
use crate::support::sidecar::{command, run};

fn audit(input: &str) -> String {
    run(command(&[]).arg("audit"), input).stdout
}

/// An operator with eight hooks on pods, whose names are those of every other operator's.
fn operator(index: usize) -> String {
    let mut chart = plain();
    let namespace = format!("operator-{index}-system");
    let hook = |number: usize| {
        let mut hook = chart[2]["webhooks"][0].clone();
        hook["name"] = format!("mresource{number}.kb.io").into();
        hook["failurePolicy"] = if number == 0 { "Ignore" } else { "Fail" }.into();
        hook["rules"] = on("", "pods");
        hook["namespaceSelector"] = crate::audit::not_in("kubernetes.io/metadata.name", &["kube-system", &namespace]);
        hook
    };
    chart[2]["webhooks"] = (0..8).map(hook).collect::<Value>();
    chart[2]["metadata"]["name"] = format!("operator-{index}-mutating").into();
    chart[1]["metadata"]["name"] = format!("operator-{index}-controller-manager").into();
    chart[1]["spec"]["replicas"] = 2.into();
    text(&chart, &[]).replace("\"demo\"", &format!("\"{namespace}\""))
}

#[test]
fn it_is_as_the_manual_shows() {
    assert_eq!(audit(&manifest("operator")), manual_block("audit", "WORKLOAD"));
}

#[test]
fn each_advice_stands_once_above_every_workload_that_it_applies_to() {
    let report = audit(&(0..15).map(operator).collect::<String>());
    assert!(report.lines().count() <= 80 && report.lines().all(|line| line.len() <= 120), "{report}");
    assert_eq!(
        ["mutual-lock", "all-pods", "uncovered", "timeouts-add-up"].map(|id| report.matches(id).count()),
        [1; 4]
    );
    let named = "  - Deployment operator-14-system/operator-14-controller-manager: operator-14-mutating (mresource";
    assert_eq!(report.matches(named).count(), 3, "{report}");
    assert!(report.ends_with("\n105 errors, 121 warnings, 0 notes, 0 unknowns, in 120 hooks\n"), "{report}");
}

#[test]
fn no_findings_is_said_only_when_there_is_no_unknown_either() {
    let covered = audit(&inject(&text(&plain(), &[]), &[]).stdout);
    assert!(
        covered.ends_with("by the image failopen:1: Deployment demo/hook\n\nNo findings, in 1 hook\n"),
        "{covered}"
    );
    let alone = audit(&text(&plain()[2..], &[]));
    assert!(alone.contains("\nService demo/hook ") && alone.ends_with(" 1 unknown, in 1 hook\n"), "{alone}");
}
