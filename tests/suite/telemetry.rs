//! What on-call sees.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::http::Message;
use crate::support::repository;
use crate::support::review::{self, bad_patch, post, review};
use crate::support::sidecar::{Sidecar, command, run};
use crate::support::webhook::Webhook;

#[test]
fn a_fault_is_logged_counted_and_listed_without_its_value() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Fail"), ("LOG", "trace")]);
    webhook.script(|request| review::patch(request, &bad_patch()));
    sidecar.call(&post(&review("u-7")));

    let line = sidecar.wait_for_log("u-7");
    let fields = ["operation", "resource", "namespace", "name", "reason", "outcome"].map(|field| line[field].clone());
    assert_eq!(json!(fields), json!(["CREATE", "pods", "shop", "web", "patch_apply", "forwarded"]));
    assert_eq!(line["span"], json!({"uid": "u-7", "path": "/mutate", "name": "review"}));
    assert_eq!(sidecar.metric("requests_total", r#"path="/mutate",outcome="forwarded",reason="patch_apply""#), 1.0);
    assert_eq!(
        (sidecar.metric("upstream_duration_seconds_count", ""), sidecar.metric("requests_in_flight", "")),
        (1.0, 0.0)
    );

    let status = run(command(&[("ADMIN_ADDR", &format!(":{}", sidecar.admin))]).arg("status"), "");
    assert!(
        status.code == 0 && status.stdout.contains("CREATE pods shop/web") && status.stdout.contains("FAILOPEN_POLICY"),
        "{}",
        status.stdout
    );
    let everything = [json!(sidecar.log()).to_string(), sidecar.get("/metrics").text(), sidecar.get("/status").text()];
    assert!(everything.iter().all(|text| !text.contains("hunter2")));
}

#[test]
fn a_flood_is_bounded_in_paths_log_lines_and_status() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[]);
    webhook.script(|request| review::patch(request, &bad_patch()));
    let mut connection = sidecar.connect();
    for index in 0..500 {
        connection
            .call(&Message::request("POST", &format!("/hook-{index}"), review(&format!("u{index}")).to_string()))
            .unwrap();
    }
    assert_eq!(sidecar.metric("requests_total", r#"path="other""#), 500.0 - 64.0);
    let faults = sidecar.get("/status").json()["faults"].take();
    assert_eq!((faults.as_array().unwrap().len(), &faults[49]["uid"]), (50, &json!("u499")));
    crate::support::wait_until("a line that tells of suppressed ones", || {
        connection.call(&post(&review("u"))).unwrap();
        sidecar.log().iter().any(|line| line["suppressed"].is_u64())
    });
    assert!(sidecar.metric("log_lines_dropped_total", "rate_limit") > 0.0);
}

#[test]
fn status_says_when_nothing_listens() {
    let webhook = Webhook::start();
    webhook.stop();
    let output = run(command(&[("ADMIN_ADDR", &format!(":{}", webhook.port))]).arg("status"), "");
    assert!(output.code == 1 && output.stderr.contains("FAILOPEN_ADMIN_ADDR"), "{}", output.stderr);
}

#[test]
fn the_alerts_the_dashboard_and_the_manual_name_real_metrics() {
    let names = |text: &str| -> BTreeSet<String> {
        let words =
            text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("failopen_"));
        words
            .map(|word| {
                ["_bucket", "_sum", "_count"].iter().find_map(|end| word.strip_suffix(end)).unwrap_or(word).to_owned()
            })
            .collect()
    };
    let in_file = |file| names(&std::fs::read_to_string(repository(file)).unwrap());
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[]);
    sidecar.call(&post(&review("u")));
    let served = names(&sidecar.get("/metrics").text());

    // These have no series until a resource is watched, a field removed, or Events turned on.
    let later = ["watch_current", "watch_failures_total", "removed_fields_total", "events_total"]
        .map(|name| format!("failopen_{name}"));
    let served: BTreeSet<_> = served.into_iter().chain(later).collect();
    assert_eq!(in_file("docs/metrics.md"), served);
    for file in ["deploy/monitoring/alerts.yaml", "deploy/monitoring/dashboard.json"] {
        let used = in_file(file);
        assert!(!used.is_empty() && used.is_subset(&served), "{file}: {:?}", used.difference(&served));
    }
}

#[test]
fn by_default_only_loopback_may_read_the_status() {
    let sidecar = Sidecar::start(&Webhook::start(), &[]);
    assert_eq!(sidecar.get("/status").json()["settings"]["FAILOPEN_STATUS"], "loopback");
}

#[test]
fn the_overhead_includes_the_time_in_the_rules() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("RULES", "[{objectSelector: {matchLabels: {a: b}}, policy: Ignore}]")]);
    // No machine steps over these 12 MB in half a millisecond, and an allow alone takes a tenth of that.
    sidecar.call(&post(&review::padded("u", 12_000_000)));
    sidecar.wait_for_metric("overhead_duration_seconds_count", "", 1.0);
    assert!(sidecar.metric("overhead_duration_seconds_sum", "") > 0.0005);
}
