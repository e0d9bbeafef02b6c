//! `failopen inject` and `failopen uninject`.

use serde_json::{Value, json};

use crate::support::chart::{chart, text};
use crate::support::manifest::{inject, manifest, named, object, objects, pod, setting, try_inject, uninject};
use crate::support::sidecar::Volume;

const GUARD: [&str; 4] = ["--service", "guard", "--tls-secret", "guard-certs:cert:key"];

fn operator(flags: &[&str]) -> Value {
    pod(&inject(&manifest("operator"), flags).stdout, "Deployment", "operator")
}

fn target_port(text: &str, service: &str) -> Value {
    object(text, "Service", service)["spec"]["ports"][0]["targetPort"].take()
}

#[test]
fn the_ports_name_moves_to_the_sidecar() {
    let output = inject(&manifest("operator"), &[]).stdout;
    let pod = pod(&output, "Deployment", "operator");
    let (webhook, sidecar) = (&pod["containers"][0], &pod["containers"][1]);
    assert_eq!(target_port(&output, "hook"), "webhook-server");
    assert_eq!(named(&sidecar["ports"], "webhook-server")["containerPort"], 10250);
    assert_eq!(
        (&webhook["ports"][0]["name"], &webhook["readinessProbe"]["tcpSocket"]["port"]),
        (&json!("upstream"), &json!("upstream"))
    );
    let settings = ["UPSTREAM", "TLS_DIR", "POLICY", "SHUTDOWN_TIMEOUT"].map(|name| setting(sidecar, name));
    assert_eq!(settings, ["https://127.0.0.1:9443", "/tmp/k8s-webhook-server/serving-certs", "Inherit", "9s"]);
    assert_eq!(
        named(&sidecar["volumeMounts"], "failopen-no-token")["mountPath"],
        "/var/run/secrets/kubernetes.io/serviceaccount"
    );
    let admitted =
        json!({"ports": [{"port": 10250, "protocol": "TCP"}], "from": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]});
    assert_eq!(object(&output, "NetworkPolicy", "operator")["spec"]["ingress"][1], admitted);
}

#[test]
fn what_is_not_changed_keeps_its_bytes_and_its_meaning() {
    let input = manifest("operator");
    let output = inject(&input, &[]).stdout;
    assert!(output.ends_with(&input[input.find("---\napiVersion: admissionregistration").unwrap()..]));
    assert!(output.contains("---\n# Nothing but a comment.\n---\n") && output.contains("defaultMode: 0644"));
    // As JSON, the workload is written afresh.
    let json: String = objects(&input).iter().map(|object| format!("{object}\n")).collect();
    assert_eq!(objects(&inject(&json, &[]).stdout), objects(&output));

    let windows = format!("\u{feff}{}", input.replace('\n', "\r\n"));
    assert_eq!(inject(&windows, &[]).stdout, format!("\u{feff}{}", output.replace('\n', "\r\n")));
}

#[test]
fn a_lone_carriage_return_ends_a_line() {
    let input = manifest("operator");
    let output = inject(&input, &[]).stdout;
    for saved in [input.replace('\n', "\r"), input.replace("\n---", "\r---")] {
        assert_eq!(inject(&saved, &[]).stdout, output);
    }
}

#[test]
fn a_second_run_changes_nothing_and_uninject_restores_all() {
    let runs: [(&str, &[&str]); 12] = [
        ("operator", &["--cluster", "--set", "CHECKS=admit"]),
        ("operator", &["--cluster", "--standalone", "--mark", "--capture", "--rules-configmap", "switch"]),
        ("operator", &["--keep-port=--webhook-port", "--image-pull-secret", "pull", "--limits", "cpu=2"]),
        ("operator", &["--keep-port=PORT", "--ca-secret", "authority"]),
        ("chart", &["--keep-port"]),
        ("operator", &[]),
        ("operator", &["--policy", "Ignore", "--native", "--port", "443", "--set", "repair=true"]),
        ("operator", &["--standalone"]),
        ("operator", &["--standalone", "--switch-service", "--port", "10250"]),
        ("chart", &[]),
        ("chart", &["--no-keep-port", "--switch-service"]),
        ("chart", &GUARD),
    ];
    for (name, flags) in runs {
        let (input, once) = (manifest(name), inject(&manifest(name), flags).stdout);
        assert_ne!(once, input);
        assert_eq!(inject(&once, flags).stdout, once, "{name} {flags:?}");
        assert_eq!(inject(&once, &[]).stdout, once, "{name} {flags:?}, and then no flags");
        assert_eq!(inject(&once, &["--image", "failopen:2"]).stdout, once.replace("failopen:1", "failopen:2"));
        assert_eq!(objects(&uninject(&once).stdout), objects(&input), "{name} {flags:?}");
    }
    let report = uninject(&inject(&manifest("operator"), &[]).stdout).stderr;
    assert!(
        report.contains("1. apply the Service first") && report.contains("3. apply the NetworkPolicy last"),
        "{report}"
    );
}

#[test]
fn uninject_gives_the_commands_that_delete_what_was_added() {
    let commands = |input: &str| -> Vec<String> {
        let report = uninject(input).stderr;
        report.lines().filter_map(|line| line.strip_prefix("  kubectl ")).map(str::to_owned).collect()
    };
    let marked = inject(&manifest("operator"), &["--mark"]).stdout;
    let role =
        ["clusterrolebinding", "clusterrole"].map(|it| format!("delete {it}/failopen.default.deployment.operator"));
    assert_eq!(commands(&marked), role);
    assert_eq!(commands(&object(&marked, "Deployment", "operator").to_string()), role, "the role is not in the input");
    assert!(commands(&inject(&manifest("operator"), &[]).stdout).is_empty());

    let standalone = inject(&manifest("operator"), &["--standalone", "--cluster", "--switch-service"]).stdout;
    let added = objects(&standalone).len() - objects(&manifest("operator")).len();
    assert_eq!(commands(&standalone).len(), added);
    assert!(commands(&standalone).contains(&"-n default delete deployment/hook-failopen".to_owned()));
}

/// Stored data: these files are never regenerated.
#[test]
fn a_record_of_every_format_is_undone_and_can_be_injected_again() {
    let formats = [
        ("injected-format-1", manifest("operator") + &manifest("chart")),
        ("injected-format-2", manifest("meshed")),
        ("injected-format-3", manifest("two-ports")),
        ("injected-format-4", manifest("operator")),
    ];
    // The ports that failopen listens on, and the Secrets that the pods mount.
    let layout = |text: &str| {
        let found = regex_lite::Regex::new(r#""FAILOPEN_LISTEN_ADDR","value":"[^"]*"|"secretName":"[^"]*""#).unwrap();
        let json = Value::from(objects(text)).to_string();
        found.find_iter(&json).map(|it| it.as_str().to_owned()).collect::<std::collections::BTreeSet<_>>()
    };
    for (name, original) in formats {
        assert_eq!(objects(&uninject(&manifest(name)).stdout), objects(&original), "{name}");
        let again = inject(&manifest(name), &[]).stdout;
        assert!(again.contains("/drained") && !again.contains("\"version\":1") && !again.contains("\"version\":2"));
        assert_eq!(layout(&again), layout(&manifest(name)), "{name}");
        assert_eq!(objects(&uninject(&again).stdout), objects(&original), "{name}");
    }
    let newer = uninject(&manifest("injected-format-1").replace("\"version\":1", "\"version\":99"));
    assert!(newer.code == 1 && newer.stdout.is_empty() && newer.stderr.contains("needs a newer failopen"));
}

#[test]
fn two_workloads_never_share_a_role_and_a_recorded_role_keeps_its_name() {
    let bindings = |text: &str| -> Vec<_> {
        let all = objects(text).into_iter().filter(|object| object["kind"] == "ClusterRoleBinding");
        all.map(|it| format!("{} {}", it["metadata"]["name"], it["subjects"][0]["namespace"]).replace('"', ""))
            .collect()
    };
    let in_namespace = |namespace, name| text(&chart(name, json!({}), json!({})), &[]).replace("demo", namespace);
    let both = in_namespace("cert-manager", "webhook") + &in_namespace("cert", "manager-webhook");
    assert_eq!(
        bindings(&inject(&both, &["--cluster"]).stdout),
        ["failopen.cert-manager.deployment.webhook cert-manager", "failopen.cert.deployment.manager-webhook cert"]
    );
    let again = inject(&manifest("injected-format-3"), &[]).stdout;
    assert_eq!(bindings(&again), ["failopen-default-gate default"]);
    assert_eq!(inject(&again, &[]).stdout, again);
}

#[test]
fn a_workload_alone_can_be_updated_and_a_setting_taken_back() {
    let once = inject(&manifest("operator"), &["--policy", "Ignore", "--set", "FAILOPEN_REPAIR=true"]).stdout;
    let output = inject(&object(&once, "Deployment", "operator").to_string(), &["--set", "REPAIR="]).stdout;
    let sidecar = &pod(&output, "Deployment", "operator")["containers"][1];
    assert_eq!(
        (setting(sidecar, "REPAIR"), setting(sidecar, "RULES")),
        ("", r#"[{"paths":["/mutate"],"policy":"Ignore"}]"#)
    );
    let service = object(&once, "Service", "hook").to_string();
    assert_eq!(inject(&service, &[]).stdout, service);
}

#[test]
fn only_the_operators_own_rules_open_a_fail_hook() {
    for flags in [["--policy", "ignore"], ["--set", "POLICY=Ignore"]] {
        let sidecar = &operator(&flags)["containers"][1];
        assert_eq!(
            (setting(sidecar, "POLICY"), setting(sidecar, "RULES")),
            ("Inherit", r#"[{"paths":["/mutate"],"policy":"Ignore"}]"#)
        );
    }
    let rules = Volume::with(&[(
        "rules.yaml",
        "- {paths: [/mutate], policy: Fail}\n- {operations: [CONNECT], policy: Ignore}\n",
    )]);
    let report = inject(&manifest("operator"), &["--rules", &rules.path("rules.yaml")]).stderr;
    assert!(report.contains("warning: labels.example.test: rule 1 can open this Fail hook"), "{report}");
}

#[test]
fn under_repair_a_validating_hook_keeps_its_whole_timeout() {
    let once = inject(&manifest("operator"), &["--policy", "repair", "--mark"]);
    assert!(once.stderr.contains("--mark marks nothing under --policy Repair"), "{}", once.stderr);
    let again = inject(&object(&once.stdout, "Deployment", "operator").to_string(), &[]);
    for output in [once, again] {
        let sidecar = &pod(&output.stdout, "Deployment", "operator")["containers"][1];
        let rules = concat!(
            r#"[{"paths":["/shared"],"policy":"Repair","apiGroups":["coordination.k8s.io"],"resources":["leases"]},"#,
            r#"{"paths":["/shared"],"policy":"Repair","timeoutMargin":"0"}]"#,
        );
        assert_eq!((setting(sidecar, "POLICY"), setting(sidecar, "RULES")), ("Repair", rules));
    }
}

#[test]
fn a_port_with_no_name_takes_two_steps() {
    let first = inject(&manifest("chart"), &["--no-keep-port"]);
    assert!(
        first.stderr.contains("--switch-service") && first.stderr.contains("far.example.test: skipped"),
        "{}",
        first.stderr
    );
    assert_eq!(
        (target_port(&first.stdout, "injector"), target_port(&first.stdout, "injector-alias")),
        (Value::Null, json!(8443))
    );
    let sidecar = &pod(&first.stdout, "StatefulSet", "injector")["containers"][2];
    assert_eq!(
        ["LISTEN_ADDR", "TLS_DIR", "SHUTDOWN_DELAY"].map(|name| setting(sidecar, name)),
        [":10250", "/pki", "21s"]
    );
    assert_eq!(
        (&sidecar["securityContext"]["runAsUser"], &sidecar["securityContext"]["runAsGroup"]),
        (&json!(65532), &json!(0))
    );

    let second = inject(&first.stdout, &["--switch-service"]).stdout;
    assert_eq!(["injector", "injector-alias"].map(|service| target_port(&second, service)), ["failopen", "failopen"]);
    assert_eq!(pod(&second, "StatefulSet", "injector"), pod(&first.stdout, "StatefulSet", "injector"));
}

#[test]
fn a_secret_of_our_own_is_optional_and_holds_only_the_keys_that_are_named() {
    let output = inject(&manifest("chart"), &[&GUARD[..], &["--set", "KUBECONFIG=in-cluster"]].concat()).stdout;
    assert_eq!(setting(&pod(&output, "StatefulSet", "injector")["containers"][2], "TLS_DIR"), "/pki");
    let pod = pod(&output, "DaemonSet", "guard");
    let items = json!([{"key": "cert", "path": "cert"}, {"key": "key", "path": "key"}]);
    assert_eq!(
        named(&pod["volumes"], "failopen-tls")["secret"],
        json!({"secretName": "guard-certs", "optional": true, "items": items})
    );
    assert_eq!(setting(&pod["containers"][1], "ADMIN_ADDR"), ":19091");
    assert!(named(&pod["volumes"], "failopen-token").is_object());
}

#[test]
fn each_webhook_port_of_a_pod_gets_a_sidecar() {
    let input = manifest("operator")
        .replace("# the webhook", "\n  - {name: second, port: 444, targetPort: 9444}")
        .replace("containerPort: 9443", "containerPort: 9443\n        - {name: other, containerPort: 9444}")
        .replace("path: /shared}}", "port: 444}}");
    let output = inject(&input, &[]).stdout;
    let second = &pod(&output, "Deployment", "operator")["containers"][2];
    assert_eq!(
        (&second["name"], &named(&second["ports"], "other")["containerPort"]),
        (&json!("failopen-2"), &json!(10251))
    );
    assert_eq!(objects(&uninject(&output).stdout), objects(&input));
}

#[test]
fn standalone_takes_over_the_service_only_when_told_to() {
    let first = inject(&manifest("operator"), &["--standalone"]).stdout;
    let original = object(&manifest("operator"), "Service", "hook");
    assert_eq!(object(&first, "Service", "hook"), original);
    assert_eq!(object(&first, "Service", "hook-upstream")["spec"]["selector"], original["spec"]["selector"]);
    assert_eq!(object(&first, "PodDisruptionBudget", "hook-failopen")["spec"]["maxUnavailable"], 1);
    let deployment = object(&first, "Deployment", "hook-failopen");
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(
        ["UPSTREAM", "UPSTREAM_SERVER_NAME"].map(|name| setting(container, name)),
        ["https://hook-upstream.default.svc:443", "hook.default.svc"]
    );
    // Without the workload, only the record tells the port that failopen has.
    let by_name = manifest("operator").replace("targetPort: 9443", "targetPort: webhook-server");
    let mut rest = objects(&inject(&by_name, &["--standalone", "--tls-secret", "own"]).stdout);
    rest.retain(|object| object["kind"] != "Deployment" || object["metadata"]["name"] != "operator");
    let again = inject(&rest.iter().map(|object| format!("{object}\n")).collect::<String>(), &[]).stdout;
    assert_eq!(setting(&pod(&again, "Deployment", "hook-failopen")["containers"][0], "LISTEN_ADDR"), ":9443");

    let second = inject(&first, &["--switch-service"]).stdout;
    assert_eq!(
        object(&second, "Service", "hook")["spec"]["selector"],
        deployment["spec"]["template"]["metadata"]["labels"]
    );
}

#[test]
fn a_namesake_service_that_selects_nothing_does_not_stop_a_second_standalone_run() {
    let namesake = "---\n{apiVersion: v1, kind: Service, metadata: {name: hook, namespace: default}, \
                    spec: {ports: [{port: 443}]}}\n";
    let once = inject(&(manifest("operator") + namesake), &["--standalone"]).stdout;
    assert_eq!(inject(&once, &["--standalone"]).stdout, once);
}

#[test]
fn what_cannot_be_done_writes_nothing_and_says_why() {
    let (operator, chart) = (manifest("operator"), manifest("chart"));
    let table: [(&str, &[&str], i32, &str); 12] = [
        (&manifest("two-ports").replace("9443", "'9443'"), &[], 1, "containerPort must be a number"),
        (&chart, &["--service", "guard"], 1, "--tls-secret"),
        (&chart, &["--service", "absent"], 1, "no such Service"),
        (&chart, &[&GUARD[..], &["--port", "443"]].concat(), 1, "only root could listen"),
        (&operator.replace("0644", "0400"), &[], 1, "only root can read"),
        (&operator, &["--port", "8081"], 1, "in use"),
        (&operator.replace("name: manager", "name: failopen"), &[], 1, "already has a container"),
        (&operator, &["--set", "TIMEOUT=5"], 2, "FAILOPEN_TIMEOUT: "),
        (&operator, &["--set", "TIMEOT=5s"], 2, "the nearest is FAILOPEN_TIMEOUT"),
        (&operator.replace("  name: operator\n", "  name: a: b\n"), &[], 2, "document 2, line 17"),
        ("Error: chart not found", &[], 2, "no Kubernetes object"),
        ("", &[], 2, "no Kubernetes object"),
    ];
    for (input, flags, code, cause) in table {
        let output = try_inject(input, flags);
        assert!(
            output.code == code && output.bytes.is_empty() && output.stderr.contains(cause),
            "{flags:?}: {}",
            output.stderr
        );
    }
}
