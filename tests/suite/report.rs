//! The form of `inject`'s report, and the command that it ends with.

use serde_json::{Value, json};

use crate::support::chart::{chart, hook, next_command, plain, run_next, secret, service, text, unmounted, validating};
use crate::support::manifest::{inject, named, object, pod, setting, try_inject};
use crate::support::sidecar::Volume;

fn with_unnamed_port(name: &str, args: &[&str]) -> Vec<Value> {
    chart(name, json!({"ports": [{"containerPort": 9443}], "args": args}), json!({}))
}

#[test]
fn hooks_are_grouped_and_advice_is_given_once() {
    let many = (0..40).map(|index| {
        let mut hook = hook("first");
        hook["webhooks"][0]["name"] = format!("h{index}.example.test").into();
        hook["webhooks"][0]["clientConfig"]["service"]["path"] = format!("/h{index}").into();
        hook
    });
    let both = [chart("first", json!({}), json!({})), chart("second", json!({}), json!({}))].concat();
    let input = text(&both, &many.collect::<Vec<_>>());
    for (flags, advice) in [(&["--policy", "Watch"][..], "give --policy Inherit"), (&[], "a hung call fails")] {
        let report = inject(&input, flags).stderr;
        assert!(
            report
                .starts_with("Service demo/first (first.example.test, h0.example.test, h1.example.test and 38 more): ")
        );
        assert_eq!(report.matches(advice).count(), 1, "{report}");
        assert!(report.len() < 1500, "{report}");
    }
}

#[test]
fn one_refusal_gives_every_flag_that_is_needed() {
    // It registers itself, its pods label themselves, and it reads its Secret through the API.
    let mut hard = unmounted("hook", json!({}));
    hard[0]["spec"]["selector"] = json!({"ready": "yes"});
    let input = text(&hard[..2], &[service("hook-metrics", "hook", 8443), secret("hook-certs", json!({}))]);
    let needed = "--service hook --workload hook --tls-secret hook-certs";
    for (flags, code) in [(&["--strict"][..], 1), (&[], 0)] {
        let first = try_inject(&input, flags);
        assert!(first.code == code && next_command(&first).unwrap().ends_with(needed), "{}", first.stderr);
        assert!(run_next(&first, &input).stderr.starts_with("Service demo/hook: covered"));
    }
    let unknown = try_inject(text(&hard[..2], &[]), &["--strict"]);
    assert!(unknown.stderr.ends_with("also give --service hook --workload hook\n"), "{}", unknown.stderr);
}

#[test]
fn a_flag_that_cannot_work_is_replaced_or_left_out() {
    let root_only = chart(
        "hook",
        json!({}),
        json!({"volumes": [{"name": "tls", "secret": {"secretName": "own", "defaultMode": 256}}]}),
    );
    let mut two_ports = plain();
    two_ports[0]["spec"]["ports"] = json!([{"name": "web", "port": 80}, {"name": "admission", "port": 9443}]);
    let windows = chart("hook", json!({}), json!({"os": {"name": "windows"}}));
    let [plain, root_only, two_ports, windows] =
        [&plain()[..], &root_only, &two_ports[..2], &windows].map(|it| text(it, &[]));
    let marked = inject(&plain, &["--mark"]).stdout;
    let table: [(&str, &[&str], &str); 10] = [
        (&plain, &["--keep-port", "--capture"], "--capture"),
        (&plain, &["--port", "9443", "--capture"], "--capture"),
        (&plain, &["--set", "CHECKS=admit"], "--set 'CHECKS=admit' --cluster"),
        (&plain, &["--tls-secret", "root-ca"], "--ca-secret root-ca"),
        (&root_only, &[], "--tls-secret own"),
        (&two_ports, &["--service", "hook"], "--service hook:9443"),
        (&two_ports, &["--strict"], "--strict --service hook:9443"),
        (&two_ports, &["--service", "hook:9443", "--standalone"], "--service hook:9443"),
        (&windows, &["--native", "--switch-service"], "--standalone"),
        (&marked, &["--no-cluster"], "--no-cluster --no-mark"),
    ];
    for (input, flags, amended) in table {
        let refusal = try_inject(input, flags);
        assert!(refusal.code == 1 && refusal.bytes.is_empty(), "{flags:?}: {}", refusal.stderr);
        assert_eq!(next_command(&refusal), Some(&*format!("failopen inject --image failopen:1 {amended}")));
        run_next(&refusal, input);
    }
}

#[test]
fn the_command_survives_a_shell_whatever_was_typed() {
    let [service, deployment, hook] = <[Value; 3]>::try_from(plain()).unwrap();
    let folder = Volume::with(&[("it's $HOME.yaml", &text(&[service, deployment, validating(hook)], &[]))]);
    let (pattern, rules) = (r#"ERROR_MESSAGES=^it's "$(id)" `id` \d+; *!"#, "RULES=- paths: [/a\\b]\n\n  policy: Fail");
    let file = folder.path("it's $HOME.yaml");
    let typed = ["--strict", "--set", pattern, &file, "--keep-port=--port", "--set", rules, "-o", "yaml"];
    let printed = run_next(&try_inject("", &typed), "");
    assert_eq!(printed.stdout, inject("", &[&typed[..], &["--service", "hook"]].concat()).stdout);
}

#[test]
fn the_port_is_kept_where_that_saves_the_second_step() {
    let listens = |output: &str| setting(&pod(output, "Deployment", "hook")["containers"][1], "LISTEN_ADDR").to_owned();
    let stated = text(&with_unnamed_port("hook", &["--port=9443"]), &[]);
    let kept = inject(&stated, &[]);
    assert!(listens(&kept.stdout) == ":9443" && next_command(&kept).is_none(), "{}", kept.stderr);
    assert_eq!(inject(&stated, &["--switch-service"]).stdout, kept.stdout);
    // This is what an earlier release wrote.
    let moved = inject(&stated, &["--no-keep-port"]).stdout;
    assert_eq!([listens(&moved), listens(&inject(&moved, &[]).stdout)], [":10250"; 2]);
    let alone = object(&kept.stdout, "Deployment", "hook").to_string();
    assert_eq!(listens(&inject(&alone, &[]).stdout), ":9443");
}

#[test]
fn the_workloads_of_one_service_keep_the_port_together_or_not_at_all() {
    let stated = with_unnamed_port("hook", &["--port=9443"]);
    let canary = |chart: &[Value]| {
        let mut deployment = chart[1].clone();
        deployment["metadata"]["name"] = "canary".into();
        text(&[deployment], &[])
    };
    let moved = inject(&text(&stated, &[]), &["--no-keep-port"]).stdout;
    let table = [
        (text(&stated, &[]) + &canary(&stated), ":9443"),
        (text(&stated, &[]) + &canary(&plain()), ":10250"),
        (moved + &canary(&stated), ":10250"),
    ];
    for (input, port) in table {
        let first = inject(&input, &[]);
        let done = if port == ":9443" { first } else { run_next(&first, &input) };
        let pods = ["hook", "canary"].map(|name| pod(&done.stdout, "Deployment", name));
        assert_eq!(pods.each_ref().map(|pod| setting(&pod["containers"][1], "LISTEN_ADDR")), [port; 2]);
        assert!(done.stderr.contains("): covered\n"), "{}", done.stderr);
    }
}

#[test]
fn a_pending_step_ends_with_its_checks_and_its_command() {
    let input = text(&with_unnamed_port("hook", &[]), &[]);
    let rollout = "  kubectl -n demo rollout status deployment/hook\n";
    let dial = "  kubectl -n demo exec deployment/hook-failopen -- failopen status --dial\n";
    for (flags, check) in [(&["--strict"][..], rollout), (&["--strict", "--standalone"], dial)] {
        let first = inject(&input, flags);
        assert!(first.stderr.contains("): pending: ") && first.stderr.contains(check), "{}", first.stderr);
        let second = run_next(&first, &input);
        assert!(second.stderr.contains("): covered\n") && next_command(&second).is_none(), "{}", second.stderr);
        assert_eq!(run_next(&first, &first.stdout).stdout, second.stdout);
    }
}

#[test]
fn the_json_report_says_the_same_also_of_a_refusal() {
    let (folder, input) = (Volume::empty(), text(&with_unnamed_port("hook", &[]), &[]));
    let path = folder.path("report.json");
    let report = |input: &str, flags: &[&str]| {
        let output = try_inject(input, &[flags, &["--report", &path]].concat());
        let report: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        assert_eq!(
            (&report["written"], report["nextCommand"].as_str()),
            (&json!(output.code == 0), next_command(&output))
        );
        report
    };
    let pending = report(&input, &[]);
    let hook = json!({"name": "hook.example.test", "path": "/mutate", "kind": "mutating", "failurePolicy": "Ignore"});
    assert_eq!(named(&pending["services"][0]["hooks"], "hook.example.test"), &hook);
    assert_eq!([&pending["services"][0]["service"], &pending["services"][0]["outcome"]], ["demo/hook", "pending"]);
    assert_eq!(pending["checks"], json!(["kubectl -n demo rollout status deployment/hook"]));
    assert_eq!(pending["notes"][0]["subjects"], json!(["Deployment demo/hook"]));
    assert!(report(&input, &["--port", "9443"])["problems"][0].as_str().unwrap().contains("in use"));
    assert!(report("", &[])["problems"][0].as_str().unwrap().contains("no Kubernetes object"));

    std::fs::write(&path, &input).unwrap();
    for flags in [&[&path, "--report", &path][..], &["--report", "-"], &["--report", &folder.path("absent/report")]] {
        let refused = try_inject(&input, flags);
        assert!(refused.code == 2 && refused.bytes.is_empty() && refused.stderr.contains("--report"), "{flags:?}");
    }
    assert_eq!(std::fs::read_to_string(&path).unwrap(), input);
}
