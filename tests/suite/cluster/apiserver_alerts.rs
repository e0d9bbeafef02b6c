//! The alerts and the dashboard's row that go by the apiserver's own metrics.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::alerts::{assert_holds, rules};
use super::plane::{Hook, Plane, TOKEN};
use super::tenant::crash;
use crate::support::http::{Connection, Message};
use crate::support::sidecar::{Process, Volume};
use crate::support::webhook::{Act, Webhook};
use crate::support::{free_port, manifest, manual_block, pki, repository, review, wait_until};

/// Scrapes an apiserver, and evaluates the alerts, once a second.
struct Prometheus {
    port: u16,
    _process: Process,
    _files: Volume,
}

impl Prometheus {
    fn start(plane: &Plane) -> Self {
        let scrape = json!({
            "job_name": "apiserver",
            "scheme": "https",
            "authorization": {"credentials": TOKEN},
            "tls_config": {"ca_file": "ca.crt"},
            "static_configs": [{"targets": [format!("127.0.0.1:{}", plane.port)]}],
            "metric_relabel_configs": [{"action": "keep", "source_labels": ["__name__"], "regex": "apiserver_admission.*|process.*"}],
        });
        let global = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
        let config = json!({"global": global, "rule_files": ["rules"], "scrape_configs": [scrape]}).to_string();
        let files = Volume::with(&[("config", &config), ("rules", &rules().to_string()), ("ca.crt", &pki::CA.pem())]);
        let (port, mut command) = (free_port(), Command::new("prometheus"));
        command.args(["--config.file", &files.path("config"), "--storage.tsdb.path", &files.path("data")]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}")).stderr(Stdio::null());
        Self { port, _process: Process(command.spawn().unwrap()), _files: files }
    }

    /// These labels of each series above zero. Empty until it has started.
    fn query(&self, expression: &str, labels: &[&str]) -> BTreeSet<String> {
        let encoded: String = format!("({expression}) > 0").bytes().map(|byte| format!("%{byte:02x}")).collect();
        let request = Message::request("GET", &format!("/api/v1/query?query={encoded}"), "");
        let reply =
            Connection::plain(self.port).and_then(|mut it| it.call(&request)).ok().filter(|it| it.status() == 200);
        let series = reply.and_then(|it| it.json()["data"]["result"].as_array().cloned()).unwrap_or_default();
        series
            .iter()
            .map(|it| labels.iter().filter_map(|key| it["metric"][key].as_str()).collect::<Vec<_>>().join(" "))
            .collect()
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS and prometheus"]
fn each_trouble_of_a_webhook_with_no_sidecar_reaches_a_real_prometheus() {
    let plane = Plane::start();
    let prometheus = Prometheus::start(&plane);
    type Script = fn(&Message) -> Act;
    let table: [(&str, bool, Script); 6] = [
        ("Ignore", false, |request| crash(request).into()),
        ("Fail", true, |request| crash(request).into()),
        ("Ignore", false, |request| review::patch(request, &review::bad_patch()).into()),
        ("Ignore", true, |_| Act::Hang(Vec::new())),
        ("Fail", false, |request| review::deny(request, 403).into()),
        ("Ignore", false, |request| review::allow(request).into()),
    ];
    let webhooks = table.map(|(policy, validating, script)| {
        let webhook = Webhook::start();
        let lane = plane.register(Hook { validating, timeout: 2, ..Hook::new(webhook.port, policy) });
        webhook.script(script);
        (webhook, format!("/api/v1/namespaces/{lane}/configmaps?dryRun=All"))
    });
    let write_all =
        || webhooks.iter().for_each(|(_, path)| drop(plane.call("POST", path, &json!({"metadata": {"name": "a"}}))));
    let hook = |index: usize| format!("hook-{:04}.example.test", 2 * index + 1);
    let expected = BTreeSet::from([
        format!("WebhookFailingOpen firing {}", hook(0)),
        format!("WebhookFailingClosed firing {}", hook(1)),
        format!("WebhookPatchBlocking firing {}", hook(2)),
        format!("WebhookFailingOpen firing {}", hook(3)),
        format!("WebhookSlow pending {}", hook(3)),
    ]);
    let alerts = || prometheus.query("ALERTS", &["alertname", "alertstate", "name"]);
    wait_until("the alerts", || (write_all(), alerts().is_superset(&expected)).1);
    assert_eq!(alerts(), expected);

    let dashboard: Value =
        serde_json::from_str(&std::fs::read_to_string(repository("deploy/monitoring/dashboard.json")).unwrap())
            .unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter_map(|it| it["targets"][0]["expr"].as_str());
    let panels: Vec<_> =
        panels.filter(|it| it.contains("apiserver_")).map(|it| it.replace("$__rate_interval", "1m")).collect();
    let expected = [&[0, 3][..], &[1], &[2], &[0, 1, 2, 3, 4, 5]]
        .map(|it| it.iter().map(|&index| hook(index)).collect::<BTreeSet<_>>());
    wait_until("the panels", || {
        (write_all(), panels.iter().map(|it| prometheus.query(it, &["name"])).eq(expected.clone())).1
    });
}

#[test]
#[ignore = "needs promtool"]
fn a_first_failure_fires_and_an_old_one_does_not() {
    let series = |metric: &str, labels: &str, values: &str| json!({"series": format!(r#"{metric}{{job="apiserver",instance="a",{labels}}}"#), "values": values});
    let failures = |values| series("apiserver_admission_webhook_fail_open_count", r#"name="a""#, values);
    let bucket = |edge: &str, values| {
        series(
            "apiserver_admission_webhook_admission_duration_seconds_bucket",
            &format!(r#"name="a",le="{edge}""#),
            values,
        )
    };
    let calls = |fast| vec![bucket("1", fast), bucket("2.5", "0+100x60"), bucket("+Inf", "0+100x60")];
    // The clock starts at 0, with a value for each minute.
    let started = |values| series("process_start_time_seconds", "", values);
    for (all, expected) in [
        (vec![started("0x60"), failures("_x35 4x25")], Some("WebhookFailingOpen")),
        (vec![started("0x60"), failures("4x35 5x25")], Some("WebhookFailingOpen")),
        (vec![started("_x33 1980x27"), failures("_x33 4x27")], Some("WebhookFailingOpen")),
        (vec![started("0x60"), failures("4x60")], None),
        (vec![started("_x35 0x25"), failures("_x35 4x25")], None),
        (calls("0+80x60"), Some("WebhookSlow")),
        (calls("0+95x60"), None),
    ] {
        let samples =
            Vec::from_iter(expected.map(|name| json!({"labels": format!("{{alertname=\"{name}\"}}"), "value": 1})));
        let fired = r#"group by (alertname) (ALERTS{alertstate="firing"})"#;
        assert_holds(all.into(), json!({"expr": fired, "eval_time": "40m", "exp_samples": samples}));
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_command_in_the_manual_makes_every_runbook_url_absolute() {
    let command = manual_block("metrics", "RUNBOOKS").split(" |\n  kubectl apply").next().unwrap().to_owned();
    let script = format!("cd {}; RUNBOOKS=https://wiki.example.test/runbooks\n{command}", repository("").display());
    let output = Plane::start().shell(&script).stdout;
    let rules = manifest::object(&output, "PrometheusRule", "failopen").to_string();
    let absolute = rules.matches(r#""runbook_url":"https://wiki.example.test/runbooks#"#).count();
    assert!(absolute > 0 && absolute == rules.matches("runbook_url").count(), "{rules}");
}
