//! After an incident: which workloads, the mark, the rules file, and captures.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::manifest::{inject, manifest, named, object, pod, setting};
use crate::support::review::{self, bad_patch, outcome, padded, post, post_to, review};
use crate::support::sidecar::{Settings, Sidecar, Volume, command, run};
use crate::support::webhook::{Act, Webhook};
use crate::support::{pki, wait_for, wait_until};

fn start(settings: Settings<'_>) -> (Webhook, Sidecar) {
    let webhook = Webhook::start();
    webhook.script(|request| review::patch(request, &bad_patch()));
    let sidecar = Sidecar::start(&webhook, settings);
    (webhook, sidecar)
}

fn from_controller(bytes: usize, dry_run: bool) -> Value {
    let mut review = padded("u", bytes);
    let owners = json!([{"kind": "Team", "name": "a"}, {"kind": "ReplicaSet", "name": "web-5d4f", "controller": true}]);
    review["request"]["object"]["metadata"] = json!({"generateName": "web-5d4f-", "ownerReferences": owners});
    (review["request"]["name"], review["request"]["userInfo"]) = (json!(""), json!({"username": "controller"}));
    review["request"]["dryRun"] = dry_run.into();
    review
}

#[test]
fn faults_are_grouped_by_workload_whatever_the_log_drops() {
    let (_webhook, sidecar) = start(&[("POLICY", "Watch")]);
    let mut connection = sidecar.connect();
    for (bytes, dry_run, times) in [(0, false, 29), (0, true, 3), (200_000, false, 1), (200_000, true, 1)] {
        (0..times).for_each(|_| {
            assert_eq!(outcome(&connection.call(&post(&from_controller(bytes, dry_run))).unwrap()), "forwarded")
        });
    }
    let line = sidecar.wait_for_log("patch_apply");
    let fields = ["generate_name", "owner", "user", "dry_run"].map(|field| line[field].clone());
    assert_eq!(json!(fields), json!(["web-5d4f-", "ReplicaSet/web-5d4f", "controller", false]));

    let status = |flags: &[&str]| {
        run(command(&[("ADMIN_ADDR", &format!(":{}", sidecar.admin))]).arg("status").args(flags), "").stdout
    };
    let groups = serde_json::from_str::<Value>(&status(&["-o", "json"])).unwrap()["workloads"].take();
    assert_eq!((groups.as_array().unwrap().len(), &groups[0]["count"]), (1, &json!(30)));
    assert!(groups[0]["first"].as_str() < groups[0]["last"].as_str());
    assert!(status(&[]).lines().nth(4).unwrap().contains("30     shop       ReplicaSet/web-5d4f"), "{}", status(&[]));

    for index in 0..1005 {
        let mut named = review("u");
        named["request"]["name"] = format!("web-{index}").into();
        connection.call(&post(&named)).unwrap();
    }
    assert!(status(&[]).contains("6 older groups have been dropped"));
}

#[test]
fn a_busy_namespace_pushes_only_its_own_faults_out_of_the_status() {
    let (_webhook, sidecar) = start(&[]);
    let mut connection = sidecar.connect();
    for (namespace, index) in [("quiet", 0), ("quiet", 1)].into_iter().chain((0..1100).map(|index| ("busy", index))) {
        let mut named = review("u");
        (named["request"]["namespace"], named["request"]["name"]) = (namespace.into(), format!("web-{index}").into());
        connection.call(&post(&named)).unwrap();
    }
    let status = sidecar.get("/status").json();
    for (list, bound) in [("workloads", 1000), ("faults", 50)] {
        let all = status[list].as_array().unwrap();
        assert_eq!((all.len(), all.iter().filter(|it| it["namespace"] == "quiet").count()), (bound, 2), "{list}");
        assert!(status[list].to_string().contains("web-1099"), "{list}");
    }
}

#[test]
fn the_statuses_of_several_replicas_are_merged() {
    let rules = Volume::with(&[("rules", "- {policy: Inherit}")]);
    let replicas = [start(&[("RULES_FILE", &rules.path("rules"))]), start(&[])];
    for index in [0, 1, 1] {
        replicas[index].1.call(&post(&from_controller(0, false)));
    }
    wait_until("the rule", || replicas[0].1.get("/status").json()["file_rules"] != json!([]));
    let [first, second] = replicas.each_ref().map(|(_, sidecar)| sidecar.get("/status").text());
    let merge = |arguments: &[&str], input: &str| run(command(&[]).arg("status").args(arguments), input);

    let text = merge(&["-"], &format!("{first}\n{second}\n")).stdout;
    assert!(text.starts_with(&format!("Replicas: 2\nfailopen {}: serving\n", env!("CARGO_PKG_VERSION"))), "{text}");
    for once in ["3      shop       ReplicaSet/web-5d4f", r#"{"policy":"Inherit"} (on 1 of 2)"#, "FAILOPEN_CHECKS"] {
        assert_eq!(text.matches(once).count(), 1, "{once}: {text}");
    }
    let file = Volume::with(&[("second", &second)]);
    let merged: Value =
        serde_json::from_str(&merge(&[&file.path("second"), "-", "-o", "json"], &first).stdout).unwrap();
    let (group, faults) = (&merged["workloads"][0], &merged["faults"]);
    assert_eq!([&group["first"], &group["last"]], [&faults[0]["time"], &faults[2]["time"]]);
    for (input, problem) in
        [("", "there is no status here"), (&format!("{first}\n{{}}"), "is not what status -o json prints")]
    {
        let output = merge(&["-"], input);
        assert!(output.code == 2 && output.stderr.contains(problem), "{}", output.stderr);
    }
}

#[test]
fn events_get_a_role_for_just_that_and_the_status_is_private() {
    let output = inject(&manifest("operator"), &["--events"]).stdout;
    let sidecar = &pod(&output, "Deployment", "operator")["containers"][1];
    let settings = ["EVENTS", "KUBECONFIG", "SERVICE", "STATUS"].map(|name| setting(sidecar, name));
    assert_eq!(settings, ["true", "in-cluster", "", "loopback"]);
    let rules = json!([{"apiGroups": [""], "resources": ["events"], "verbs": ["create", "patch"]}]);
    assert_eq!(object(&output, "ClusterRole", "failopen.default.deployment.operator")["rules"], rules);
    assert_eq!(inject(&output, &["--no-set"]).stdout, output);
    let refused =
        run(&mut command(&[("EVENTS", "true"), ("STATUS", "loopback"), ("ADMIN_ADDR", "192.0.2.1:1")]), "").stderr;
    assert!(
        refused.contains("EVENTS: needs FAILOPEN_KUBECONFIG") && refused.contains("STATUS: is loopback"),
        "{refused}"
    );
}

#[test]
fn a_mark_goes_only_on_a_create_that_can_take_it() {
    let (_webhook, sidecar) = start(&[("RULES", "[{paths: [/mutate], policy: Ignore, mark: true}]")]);
    let patch = |pointer: &str, value: Value| {
        let mut review = review("u");
        review["request"]["subResource"] = "".into();
        *review.pointer_mut(&format!("/request{pointer}")).unwrap() = value;
        let response = sidecar.call(&post(&review)).json()["response"].take();
        assert!(response["allowed"] == true && response["auditAnnotations"].get("failopen-repaired").is_none());
        response["patch"]
            .as_str()
            .map(|patch| serde_json::from_slice::<Value>(&BASE64_STANDARD.decode(patch).unwrap()).unwrap()[0].take())
    };
    assert_eq!(patch("/name", json!("a")).unwrap()["path"], "/metadata/labels/failopen~1skipped");
    assert_eq!(
        patch("/object/metadata/labels", Value::Null).unwrap()["value"],
        json!({"failopen/skipped": "patch_apply"})
    );
    for (pointer, value) in [
        ("/operation", json!("UPDATE")),
        ("/subResource", json!("eviction")),
        ("/kind/group", json!("authorization.k8s.io")),
        ("/object", json!({})),
    ] {
        assert_eq!(patch(pointer, value), None, "{pointer}");
    }
    let unnamed = run(&mut command(&[("RULES", "[{policy: Ignore, mark: true}]")]), "");
    assert!(unnamed.code == 2 && unnamed.stderr.contains("rule 0: mark: needs paths"));
}

#[test]
fn the_rules_file_comes_first_and_a_bad_one_changes_nothing() {
    let files = Volume::empty();
    let (_webhook, sidecar) = start(&[("RULES_FILE", &files.path("rules")), ("RULES", "[{policy: Fail}]")]);
    let does = || outcome(&sidecar.call(&post(&review("u"))));
    assert_eq!(does(), "forwarded");
    files.publish(&[("rules", "- {policy: Ignore, until: 2999-01-01T00:00:00+01:00}")]);
    wait_until("the rule", || does() == "allowed");
    assert_eq!(sidecar.get("/status").json()["faults"].as_array().unwrap().last().unwrap()["file_rule"], 0);

    files.publish(&[("rules", "- {policy: Inherit, until: tomorrow}")]);
    sidecar.wait_for_metric("rules_file_unusable", "", 1.0);
    assert!(does() == "allowed" && sidecar.get("/status").text().contains("rule 0: until"));
    let soon = jiff::Timestamp::now() + std::time::Duration::from_secs(3);
    files.publish(&[("rules", &format!("- {{policy: Ignore, until: {soon}}}"))]);
    wait_until("the rule to end", || does() == "forwarded");
    assert!(jiff::Timestamp::now() >= soon);
}

#[test]
fn the_last_captures_are_kept_and_reproduce_their_fault() {
    let folder = Volume::with(&[("notes.json", "{}")]);
    let settings = [("CAPTURE_DIR", &*folder.path(""))];
    let (_webhook, sidecar) = start(&settings);
    let mut secret = review("secret");
    secret["request"]["kind"]["kind"] = "Secret".into();
    for review in (0..25).map(|index| review(&format!("u{index}"))).chain([secret, review("last")]) {
        sidecar.call(&post(&review));
    }
    let newest = wait_for("the last capture", || {
        Some(run(command(&settings).args(["status", "--capture"]), "").stdout).filter(|text| text.contains("\"last\""))
    });
    let files = std::fs::read_dir(folder.file(""))
        .unwrap()
        .filter_map(|entry| std::fs::read_to_string(entry.unwrap().path()).ok());
    let files: Vec<_> = files.collect();
    assert!(files.len() == 21 && files.iter().all(|text| !text.contains("Secret")));
    let checked = run(command(&[]).args(["check", "--review", "-"]), newest);
    assert!(checked.code == 1 && checked.stdout.contains("/metadata/annotations/webhook-test"), "{}", checked.stderr);
    assert_eq!(run(command(&[]).args(["check", "--review", "-"]), review("u").to_string()).code, 2);
}

#[test]
fn a_disk_that_hangs_delays_no_request() {
    let folder = Volume::empty();
    // Opening a pipe for writing waits for a reader.
    assert_eq!(run(std::process::Command::new("mkfifo").arg(folder.file(".partial")), "").code, 0);
    let (_webhook, sidecar) = start(&[("CAPTURE_DIR", &folder.path("")), ("MAX_BUFFERED", "4Mi")]);
    (0..12).for_each(|_| assert_eq!(outcome(&sidecar.call(&post(&padded("u", 1_000_000)))), "errored"));
}

#[test]
fn a_token_in_the_path_is_shown_nowhere() {
    let path = format!("/mutate/{}", "9f86d081884c7d65".repeat(4));
    let (_webhook, sidecar) = start(&[("RULES", &format!("[{{paths: [{path}], policy: Ignore}}]")), ("LOG", "trace")]);
    assert_eq!(outcome(&sidecar.call(&post_to(&path))), "allowed");
    sidecar.wait_for_log("patch_apply");
    let shown = [json!(sidecar.log()).to_string(), sidecar.get("/metrics").text(), sidecar.get("/status").text()];
    assert!(shown.iter().all(|text| text.contains("/mutate/9f86...") && !text.contains("884c7d65")), "{shown:?}");
}

#[test]
fn inject_has_a_flag_for_each() {
    let flags = ["--mark", "--capture", "--rules-configmap", "switch"];
    let pod = pod(&inject(&manifest("operator"), &flags).stdout, "Deployment", "operator");
    let sidecar = &pod["containers"][1];
    let rules = concat!(
        r#"[{"paths":["/mutate"],"policy":"Inherit","timeoutMargin":"1250ms","mark":true,"#,
        r#""apiGroups":["coordination.k8s.io"],"resources":["leases"]},"#,
        r#"{"paths":["/mutate"],"policy":"Inherit","mark":true}]"#,
    );
    assert_eq!(setting(sidecar, "RULES"), rules);
    assert_eq!(setting(sidecar, "SERVICE"), "default/hook:443");
    assert_eq!(named(&pod["volumes"], "failopen-rules")["configMap"], json!({"name": "switch", "optional": true}));
    let mount = |name| named(&sidecar["volumeMounts"], name)["mountPath"].as_str().unwrap();
    assert_eq!(setting(sidecar, "RULES_FILE"), format!("{}/rules.yaml", mount("failopen-rules")));
    assert_eq!(setting(sidecar, "CAPTURE_DIR"), mount("failopen-captures"));
    assert!(
        inject(&manifest("operator"), &flags)
            .stderr
            .contains("adds the ClusterRole failopen.default.deployment.operator")
    );
    // Here two Services lead to the webhook, so failopen cannot follow its hooks.
    let ambiguous = manifest("chart").replace("sideEffects", "failurePolicy: Ignore, sideEffects");
    for (input, flags) in [(manifest("operator"), &["--mark", "--policy", "Watch"][..]), (ambiguous, &["--mark"])] {
        let output = inject(&input, flags);
        assert!(!output.stdout.contains("\"mark\":true}]") && output.stderr.contains("--mark marks nothing"));
        assert!(!output.stdout.contains("\"policy\":\"Ignore"));
    }
}

#[test]
fn status_says_whether_a_dial_succeeds_before_any_call_has_come() {
    let webhook = Webhook::start();
    let (sidecar, stranger) =
        (Sidecar::start(&webhook, &[]), Volume::with(&[("ca.crt", &pki::Authority::new("another CA").pem())]));
    let distrustful = Sidecar::start(&webhook, &[("UPSTREAM_CA", &stranger.path("ca.crt"))]);
    let status = |sidecar: &Sidecar, flags: &[&str]| {
        run(command(&[("ADMIN_ADDR", &format!(":{}", sidecar.admin))]).arg("status").args(flags), "")
    };
    let reached = status(&sidecar, &["--dial"]);
    assert_eq!((reached.code, &*reached.stdout), (0, "A dial to the webhook succeeds\n"));
    let untrusted = status(&distrustful, &["--dial"]);
    assert!(untrusted.code == 1 && untrusted.stderr.contains("cannot verify"), "{}", untrusted.stderr);

    webhook.stop();
    let (refused, whole) = (status(&sidecar, &["--dial"]), status(&sidecar, &[]));
    assert!(refused.code == 1 && refused.stderr.contains("the webhook is unreachable"), "{}", refused.stderr);
    assert!(whole.code == 0 && whole.stdout.contains("\n  A dial to the webhook fails: "), "{}", whole.stdout);
    assert_eq!(sidecar.get("/readyz").status(), 200);
}

#[test]
fn a_dial_that_succeeds_does_not_hide_that_calls_hang() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[]);
    let dial_after = |calls: usize| {
        (0..calls).for_each(|_| drop(sidecar.call(&post_to("/mutate?timeout=1s"))));
        run(command(&[("ADMIN_ADDR", &format!(":{}", sidecar.admin))]).args(["status", "--dial"]), "")
    };
    assert_eq!(dial_after(1).stdout, "A dial to the webhook succeeds\nRecent calls: 1, and none failed\n");
    webhook.script(|_| Act::Hang(Vec::new()));
    let hanging = dial_after(2);
    assert!(hanging.code == 1 && hanging.stderr.contains("Recent calls: 3, and 2 failed"), "{}", hanging.stderr);
    assert!(hanging.stderr.ends_with("(timeout). It has answered none since\n"), "{}", hanging.stderr);
    webhook.script(review::allow);
    let mended = dial_after(1);
    assert!(mended.code == 0 && mended.stdout.ends_with("It has answered since\n"), "{}", mended.stdout);
    // A dial that succeeds is newer evidence than a call that found the webhook unreachable.
    webhook.stop();
    assert_eq!(dial_after(1).code, 1);
    webhook.resume();
    assert_eq!(dial_after(0).code, 0);
}
