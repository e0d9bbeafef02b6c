//! The alerts, under promtool, against what the real binary exports before and after each sort of trouble.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tokio_rustls::rustls::ALL_VERSIONS;

use crate::support::http::{Connection, Message, handshake};
use crate::support::pki::{self, Authority};
use crate::support::review::{self, bad_patch, padded, post, post_to, review};
use crate::support::sidecar::{Sidecar, Volume, run};
use crate::support::webhook::{Act, Webhook};
use crate::support::{manifest, repository};

pub fn rules() -> Value {
    manifest::objects(&std::fs::read_to_string(repository("deploy/monitoring/alerts.yaml")).unwrap())[0]["spec"].take()
}

/// promtool's clock starts at 0, so timestamps are moved to match.
fn scrape(sidecar: &Sidecar) -> BTreeMap<String, f64> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let sample = |line: &str| {
        let (series, value) =
            line.rsplit_once(' ').map(|(series, value)| (series.to_owned(), value.parse::<f64>().unwrap()))?;
        let shift = if series.contains("timestamp") && value > 0.0 { now.floor() } else { 0.0 };
        Some((series, value - shift))
    };
    sidecar.get("/metrics").text().lines().filter(|line| line.starts_with("failopen_")).filter_map(sample).collect()
}

/// The trouble comes once, after 20 minutes. Exactly `expected` must have fired within the next 15.
#[track_caller]
fn assert_fires<T>(sidecar: &Sidecar, expected: &[&str], trouble: impl FnOnce() -> T) {
    let (before, _lasting, after) = (scrape(sidecar), trouble(), scrape(sidecar));
    let series = after.iter().map(|(series, value)| {
        let earlier = before.get(series).map_or("_".to_owned(), f64::to_string);
        let values = [vec![earlier; 20], vec![value.to_string(); 16]].concat().join(" ");
        json!({"series": series, "values": values})
    });
    let samples: Vec<_> =
        expected.iter().map(|name| json!({"labels": format!("{{alertname=\"{name}\"}}"), "value": 1})).collect();
    let fired = r#"group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[15m]))"#;
    let check = json!({"expr": fired, "eval_time": "35m", "exp_samples": samples});
    assert_holds(series.collect(), check);
}

/// The series have a value for each minute.
#[track_caller]
pub fn assert_holds(series: Value, check: Value) {
    let test = json!({"interval": "1m", "input_series": series, "promql_expr_test": [check]});
    let test = json!({"rule_files": ["rules"], "tests": [test]});
    let files = Volume::with(&[("rules", &rules().to_string()), ("test", &test.to_string())]);
    let output = run(Command::new("promtool").args(["test", "rules", &files.path("test")]), "");
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
}

fn with_leaf(webhook: &Webhook, hours_old: u64, hours_left: u64) -> Sidecar {
    let (volume, hours) = (Volume::empty(), |count: u64| Duration::from_secs(count * 3600));
    volume.publish_pair(&pki::CA.issue(|params| {
        (params.not_before, params.not_after) =
            ((SystemTime::now() - hours(hours_old)).into(), (SystemTime::now() + hours(hours_left)).into());
    }));
    Sidecar::with_volume(webhook, volume, &[])
}

#[test]
#[ignore = "needs promtool"]
fn each_fault_fires_under_the_default_policy_and_a_denial_does_not() {
    let webhook = Webhook::start();
    type Script = fn(&Message) -> Act;
    let table: [(Script, &[&str]); 5] = [
        (|request| review::deny(request, 403).into(), &[]),
        (|request| review::patch(request, &bad_patch()).into(), &["FailopenIntervening"]),
        (|request| review::patch(request, &crate::hazards::root_init()).into(), &["FailopenHazard"]),
        (|_| Message::response(500, "").into(), &["FailopenIntervening"]),
        (|_| Act::Hang(Vec::new()), &["FailopenIntervening"]),
    ];
    for ((script, expected), has_served) in table.into_iter().zip([true, true, false, false, false]) {
        let sidecar = Sidecar::start(&webhook, &[]);
        has_served.then(|| (webhook.script(review::allow), sidecar.call(&post(&review("u")))));
        webhook.script(script);
        assert_fires(&sidecar, expected, || sidecar.call(&post_to("/mutate?timeout=1s")));
    }
    webhook.script(review::allow);
    let sidecar = Sidecar::start(&webhook, &[("MAX_BODY", "1Ki")]);
    assert_fires(&sidecar, &["FailopenPassingUnjudged"], || sidecar.call(&post(&padded("u", 2000))));
    let files = Volume::with(&[("rules", "- {polcy: Fail}")]);
    assert_fires(
        &Sidecar::start(&webhook, &[("RULES_FILE", &files.path("rules"))]),
        &["FailopenRulesFileUnusable"],
        || (),
    );
}

#[test]
#[ignore = "needs promtool"]
fn certificates_and_each_cause_of_splicing_fire() {
    let webhook = Webhook::start();
    assert_fires(&with_leaf(&webhook, 6 * 24, 24), &[], || ());
    assert_fires(&with_leaf(&webhook, 7 * 24, 4), &["FailopenCertificateExpiring"], || ());
    let sidecar = Sidecar::start(&webhook, &[]);
    assert_fires(&sidecar, &["FailopenCertificateRefused"], || {
        assert!(handshake(sidecar.port, Authority::new("other").client(None)).is_err());
        sidecar.wait_for_metric("certificate_refusals_total", "", 1.0);
    });

    let spliced = |sidecar: &Sidecar, cause, expected: &[&str]| {
        assert_fires(sidecar, expected, || {
            let mut held = Vec::new();
            crate::support::wait_until(cause, || {
                held.push(handshake(sidecar.port, pki::CA.client(Some(&pki::LEAF))).unwrap());
                sidecar.metric("open_splices", cause) > 0.0
            });
            held
        });
    };
    let both = ["FailopenSplicing", "FailopenStuckSplicing"];
    spliced(&Sidecar::with_volume(&webhook, Volume::empty(), &[]), "no_certificate", &both);
    spliced(&Sidecar::start(&webhook, &[("MAX_CONNECTIONS", "1")]), "connection_limit", &both[..1]);
    let volume = Volume::empty();
    volume.publish_pair(&pki::CA.issue(|_| {}));
    let folder = volume.path("");
    let stale = Sidecar::with_volume(&webhook, volume, &[("TLS_CERT", ""), ("TLS_KEY", ""), ("TLS_DIR", &folder)]);
    stale.wait_for_metric("splicing", "", 1.0);
    spliced(&stale, "newer_certificate", &both);

    webhook.serve_with(pki::LEAF.server(ALL_VERSIONS, Some(&pki::CA)));
    let sidecar = Sidecar::start(&webhook, &[]);
    // It takes a call to find that the webhook wants this caller's certificate.
    crate::support::wait_until("the refusal", || {
        let mut caller = Connection::over(handshake(sidecar.port, pki::CA.client(Some(&pki::LEAF))).unwrap());
        caller.call(&post(&review("u"))).is_ok_and(|reply| reply.status() == 200)
    });
    spliced(&sidecar, "tls_refused", &both[..1]);
}

#[test]
#[ignore = "needs promtool"]
fn a_workload_that_loses_its_sidecar_fires_and_a_rollout_does_not() {
    let exported = scrape(&Sidecar::start(&Webhook::start(), &[]));
    let metric = exported.keys().find(|series| series.starts_with("failopen_build_info")).unwrap();
    let pod = |name: &str, values: &str| json!({"series": metric.replace('{', &format!(r#"{{namespace="a",pod="{name}","#)), "values": values});
    // Kubernetes cuts a long name short, in the middle of the ReplicaSet's hash.
    let long = "opentelemetry-operator-controller-manager-of-team-a";
    let gone =
        ["hook-7c9d5b6f4d-x2v4q", "agent-q8w7z", "store-0", "uncovered-5d8f7c-zb9lt", &format!("{long}-7c9d5bx2v4q")];
    let new = ["hook-59b8c7d6f-m4n5p", "agent-tk6r2", "store-1", &format!("{long}-59b8c7m4n5p")];
    let series = gone.map(|name| pod(name, "1x20 stale")).into_iter().chain(new.map(|name| pod(name, "_x22 1x40")));
    let fired = r#"group by (alertname, workload) (max_over_time(ALERTS{alertstate="firing"}[1h]))"#;
    let expected = json!([{"labels": r#"{alertname="FailopenCoverEnded", workload="uncovered"}"#, "value": 1}]);
    assert_holds(series.collect(), json!({"expr": fired, "eval_time": "40m", "exp_samples": expected}));
}

#[test]
fn every_alert_has_a_runbook() {
    let manual = std::fs::read_to_string(repository("docs/runbooks.md")).unwrap();
    let is_alert = |heading: &&str| !heading.contains(' ');
    let headings = manual.lines().filter_map(|line| line.strip_prefix("## ")).filter(is_alert);
    let written: BTreeSet<_> = headings.map(|it| format!("docs/runbooks.md#{}", it.to_lowercase())).collect();
    let groups = rules()["groups"].take();
    let alerts = groups.as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap());
    assert_eq!(written, alerts.map(|it| it["annotations"]["runbook_url"].as_str().unwrap().to_owned()).collect());
}
