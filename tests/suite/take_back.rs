//! The `--no-*` flags of `inject`.

use serde_json::{Value, json};

use crate::support::chart::{chart, plain, text, validating};
use crate::support::manifest::{inject, manifest, object, objects, try_inject};
use crate::support::sidecar::{Volume, command, run};

/// `with` and then the `--no-` form of its last flag must give what `base` alone does.
#[track_caller]
fn assert_taken_back(input: &str, base: &[&str], with: &[&str]) -> String {
    let flag = with.iter().rfind(|word| word.starts_with("--")).unwrap();
    let negation = format!("--no-{}", flag[2..].split('=').next().unwrap());
    let (without, once) = (inject(input, base).stdout, inject(input, &[base, with].concat()).stdout);
    assert_ne!(once, without, "{with:?}");
    let back = inject(&once, &[&negation]);
    assert_eq!(objects(&back.stdout), objects(&without), "{with:?}");
    assert_eq!(inject(&back.stdout, &[&negation]).stdout, back.stdout, "{with:?}, twice");
    negation
}

#[test]
fn every_option_can_be_taken_back_with_all_that_it_added() {
    let (operator, rules) = (manifest("operator"), Volume::with(&[("rules", "[{paths: [/a], policy: Fail}]")]));
    let mut guard = chart("guard", json!({}), json!({}));
    guard[2] = validating(guard[2].take());
    let mut unlabelled = chart("other", json!({}), json!({}));
    unlabelled[0]["spec"]["selector"] = json!({"ready": "yes"});
    let (with_guard, with_unlabelled) = (text(&plain(), &guard), text(&plain(), &unlabelled));
    let unnamed = text(&chart("hook", json!({"ports": null}), json!({})), &[]);
    let table: [(&str, &[&str], &[&str]); 30] = [
        (&operator, &["--mark"], &["--policy", "Ignore"]),
        (&operator, &["--policy", "Ignore"], &["--rules", &rules.path("rules")]),
        (&operator, &["--policy", "Ignore"], &["--set", "REPAIR=true"]),
        (&operator, &[], &["--rules-configmap", "switch"]),
        (&operator, &[], &["--mark"]),
        (&operator, &["--cluster"], &["--mark"]),
        (&operator, &["--mark"], &["--capture"]),
        (&operator, &["--capture"], &["--cluster"]),
        (&operator, &["--standalone"], &["--cluster"]),
        (&operator, &[], &["--events"]),
        (&operator, &["--standalone"], &["--events"]),
        (&operator, &["--events"], &["--cluster"]),
        (&operator, &[], &["--native"]),
        (&operator, &[], &["--image-pull-secret", "pull"]),
        (&operator, &[], &["--requests", "cpu=1"]),
        (&operator, &[], &["--limits", "cpu=1"]),
        (&operator, &[], &["--tls-secret", "own"]),
        (&operator, &["--tls-secret", "own"], &["--ca-secret", "authority"]),
        (&operator, &[], &["--keep-port=PORT"]),
        (&operator, &[], &["--port", "443"]),
        (&operator, &["--standalone"], &["--port", "443"]),
        (&manifest("meshed"), &[], &["--port", "19000"]),
        (&operator, &["--capture", "--tls-secret", "own"], &["--switch-service", "--standalone"]),
        (&operator, &["--standalone"], &["--switch-service"]),
        (&unnamed, &[], &["--switch-service"]),
        (&with_guard, &[], &["--service", "guard"]),
        (&with_guard, &["--standalone", "--switch-service"], &["--service", "guard"]),
        (&operator, &["--policy", "Ignore"], &["--service", "hook"]),
        (&with_unlabelled, &[], &["--workload", "other"]),
        (&with_unlabelled, &["--standalone"], &["--workload", "other"]),
    ];
    let tried = table.map(|(input, base, with)| assert_taken_back(input, base, with));

    let help = run(command(&[]).args(["inject", "--help"]), "").stdout;
    let (list, _) = help.split_once("Example:").unwrap();
    let flags = list.lines().filter_map(|line| line.trim().strip_prefix("--")?.split([' ', '[']).next());
    let options = flags.filter(|flag| !flag.starts_with("no-"));
    let words = help.split([' ', ',', '\n']).filter_map(|word| word.strip_prefix("--"));
    let negations: Vec<_> = words.filter(|flag| flag.starts_with("no-")).collect();
    assert!(negations.iter().all(|flag| tried.contains(&format!("--{flag}"))), "{negations:?}");
    let lasting: Vec<_> = options.filter(|flag| !negations.contains(&&*format!("no-{flag}"))).collect();
    assert_eq!(
        lasting,
        ["image", "strict", "live", "report", "kube-version", "covered-only", "kubeconfig", "context"],
        "only what no record holds may lack a --no- form"
    );
}

#[test]
fn what_stays_in_the_cluster_is_named_and_what_is_not_in_the_input_is_left() {
    let both = text(&plain(), &chart("other", json!({}), json!({})));
    let marked = inject(&both, &["--mark"]).stdout;
    let report = inject(&marked, &["--no-mark"]).stderr;
    assert!(report.contains("ClusterRole failopen.demo.deployment.hook") && report.contains("delete it"), "{report}");

    let is_elsewhere = |it: &Value| it["kind"] == "Deployment" && it["metadata"]["name"] == "other";
    let part: Vec<_> = objects(&marked).into_iter().filter(|it| !is_elsewhere(it)).collect();
    let output = inject(&text(&part, &[]), &["--no-mark"]).stdout;
    assert!(!output.contains("failopen.demo.deployment.hook") && output.contains("failopen.demo.deployment.other"));

    // The chart names no namespace, and the cluster gives its objects one.
    let mut applied =
        objects(&inject(&text(&plain(), &[]).replace(r#","namespace":"demo"}"#, "}"), &["--mark"]).stdout);
    applied[..2].iter_mut().for_each(|object| object["metadata"]["namespace"] = "demo".into());
    assert_eq!(applied[3]["metadata"]["annotations"].to_string().matches(r#"\"/hook\""#).count(), 1);
    assert_eq!(
        [&[][..], &["--no-mark"]].map(|flags| objects(&inject(&text(&applied, &[]), flags).stdout).len()),
        [5, 3]
    );

    let named = inject(&text(&plain()[..2], &[]), &["--service", "hook"]).stdout;
    let alone = try_inject(object(&named, "Deployment", "hook").to_string(), &["--no-service"]);
    assert!(alone.code == 1 && alone.stderr.contains("not in the input"), "{}", alone.stderr);
    assert_eq!(try_inject(&both, &["--capture", "--no-capture"]).code, 2);
}
