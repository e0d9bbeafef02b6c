//! When "covered" becomes "covered if", and the near misses where it does not.

use serde_json::{Value, json};

use crate::support::chart::{chart, hook, object, plain, secret_volume, service, text};
use crate::support::manifest::{inject, manifest};
use crate::support::sidecar::{Volume, command, run};

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// The ids of the conditions, on which the text, `--report` and `audit` must agree.
#[track_caller]
fn conditions(input: &str, flags: &[&str]) -> String {
    let folder = Volume::empty();
    let output = inject(input, &[flags, &["--report", &folder.path("report.json")]].concat());
    let report: Value = serde_json::from_slice(&std::fs::read(folder.file("report.json")).unwrap()).unwrap();
    let audit: Value =
        serde_json::from_str(&run(command(&[]).args(["audit", "-o", "json"]), &output.stdout).stdout).unwrap();
    let conditions = &report["services"][0]["conditions"];
    assert_eq!(&audit["hooks"][0]["conditions"], conditions);
    let ids: Vec<_> = conditions.as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap()).collect();
    assert_eq!(report["services"][0]["outcome"], if ids.is_empty() { "covered" } else { "covered-if" });
    assert_eq!(output.stderr.lines().next().unwrap().contains("): covered if "), !ids.is_empty(), "{}", output.stderr);
    ids.join(" ")
}

fn of(container: Value, pod: Value) -> String {
    conditions(&text(&chart("hook", container, pod), &[]), &[])
}

#[test]
fn a_role_that_may_create_network_policies() {
    let rule = |group, resource, verb| json!({"apiGroups": [group], "resources": [resource], "verbs": [verb]});
    let creating = rule("networking.k8s.io", "networkpolicies", "create");
    let bound = |kind: &str, rule: &Value, account: &str| {
        let subjects = json!([{"kind": "ServiceAccount", "namespace": "demo", "name": account}]);
        let binding = json!({"roleRef": {"kind": kind, "name": "manager"}, "subjects": subjects});
        vec![
            object(RBAC, kind, "manager", json!({"rules": [rule]})),
            object(RBAC, &format!("{kind}Binding"), "b", binding),
        ]
    };
    let mut aggregated = bound("ClusterRole", &json!({}), "default");
    aggregated[0]["aggregationRule"] = json!({"clusterRoleSelectors": [{"matchLabels": {"part": "yes"}}]});
    aggregated.push(object(
        RBAC,
        "ClusterRole",
        "part",
        json!({"metadata": {"labels": {"part": "yes"}}, "rules": [creating]}),
    ));
    let mut admin = bound("ClusterRole", &json!({}), "default");
    admin[1]["roleRef"]["name"] = "cluster-admin".into();
    let table = [
        (bound("Role", &creating, "default"), true),
        (bound("ClusterRole", &rule("*", "*", "*"), "default"), true),
        (aggregated, true),
        (admin, true),
        (bound("Role", &creating, "another"), false),
        (bound("Role", &rule("*", "*", "list"), "default"), false),
        (bound("Role", &rule("apps", "*", "*"), "default"), false),
    ];
    for (roles, is_sign) in table {
        assert_eq!(
            conditions(&text(&plain(), &roles), &[]),
            if is_sign { "runtime-network-policy" } else { "" },
            "{roles:?}"
        );
    }
    // Its policy would follow the argument that has moved.
    let input = text(&plain(), &bound("Role", &creating, "default"));
    assert_eq!(conditions(&input, &["--keep-port=--port"]), "runtime-network-policy");
}

#[test]
fn two_ports_with_one_certificate_behind_two_services() {
    let ports = json!([{"name": "https", "containerPort": 9443}, {"name": "other", "containerPort": 9444}]);
    let input =
        text(&chart("hook", json!({"ports": ports}), json!({})), &[service("second", "hook", 9444), hook("second")]);
    let apart = manifest("two-ports").replace("hostNetwork: true", "hostNetwork: false");
    assert_eq!([conditions(&input, &[]), conditions(&apart, &[])], ["shared-certificate", ""]);
}

#[test]
fn a_new_port_that_firewalls_may_close() {
    let input = text(&plain(), &[]);
    for (flags, ids) in [(&[][..], ""), (&["--port", "443"], ""), (&["--port", "19443"], "firewall")] {
        assert_eq!(conditions(&input, flags), ids, "{flags:?}");
    }
    // The kubelet has 10250 in the first two, and the webhook in the third.
    let mut on_fargate = plain();
    on_fargate[1]["spec"]["template"]["metadata"]["annotations"] = json!({"eks.amazonaws.com/compute-type": "fargate"});
    assert_eq!(conditions(&text(&on_fargate, &[]), &[]), "firewall");
    assert_eq!(of(json!({}), json!({"hostNetwork": true})), "firewall");
    assert_eq!(of(json!({"args": ["--metrics=:10250"]}), json!({})), "firewall");
    let on_host = text(&chart("hook", json!({"args": ["--port=9443"]}), json!({"hostNetwork": true})), &[]);
    assert_eq!(conditions(&on_host, &["--keep-port"]), "");
}

#[test]
fn a_client_ca() {
    let mounts =
        |path| json!({"volumeMounts": [{"name": "tls", "mountPath": "/tls"}, {"name": "more", "mountPath": path}]});
    let table = [
        (json!({"args": ["--client-ca-file=/ca.pem"]}), true),
        (json!({"args": ["-tlsClientCAFile", "/ca.pem"]}), true),
        (
            json!({"env": [{"name": "WEBHOOK_CLIENT_CA", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}]}),
            true,
        ),
        (mounts("/etc/client-ca"), true),
        (json!({"args": ["--client-ca-name=", "--client-cache-size=5", "--metrics-client-ca=/ca.pem"]}), false),
        (json!({"args": ["--ca-name=client"]}), false),
        (mounts("/var/client-cache"), false),
    ];
    for (container, is_sign) in table {
        assert_eq!(of(container.clone(), json!({})), if is_sign { "client-ca" } else { "" }, "{container}");
    }
    let volumes =
        [secret_volume("tls", "hook-tls", false), json!({"name": "more", "configMap": {"name": "client-ca"}})];
    assert_eq!(of(mounts("/more"), json!({"volumes": volumes})), "client-ca");
}

#[test]
fn a_controller_that_will_undo_the_change() {
    let owned = |index: usize, metadata: &Value| {
        let mut chart = plain();
        json_patch::merge(&mut chart[index]["metadata"], metadata);
        text(&chart, &[])
    };
    let owner = |kind, controller| json!({"ownerReferences": [{"kind": kind, "name": "a", "controller": controller}]});
    for metadata in [owner("Mesh", true), owner("ClusterServiceVersion", false), json!({"labels": {"olm.owner": "a"}})]
    {
        assert_eq!([0, 1].map(|index| conditions(&owned(index, &metadata), &[])), ["controller"; 2], "{metadata}");
        assert!(inject(&owned(1, &metadata), &[]).stderr.contains("--output admission-policy"));
    }
    assert_eq!(conditions(&owned(1, &owner("Release", false)), &[]), "");
    assert_eq!(conditions(&owned(1, &owner("Mesh", true)), &["--standalone", "--switch-service"]), "");
    let bundle = object("operators.coreos.com/v1alpha1", "ClusterServiceVersion", "operator", json!({}));
    assert!(inject(&text(&[bundle], &[]), &[]).stderr.contains("--output admission-policy"));
}

#[test]
fn a_grace_period_that_is_too_short() {
    let grace = |seconds: u64, container| of(container, json!({"terminationGracePeriodSeconds": seconds}));
    let sleeping = || json!({"lifecycle": {"preStop": {"sleep": {"seconds": 10}}}});
    assert_eq!([grace(0, json!({})), grace(3, json!({})), grace(10, sleeping())], ["short-grace-period"; 3]);
    assert_eq!([grace(4, json!({})), grace(12, sleeping())], [""; 2]);
}

#[test]
fn what_the_flags_and_the_rest_of_the_input_leave_open() {
    let input = text(&plain(), &[]);
    let mut paused = plain();
    paused[1]["spec"]["paused"] = true.into();
    let cilium = text(&plain(), &[object("cilium.io/v2", "CiliumNetworkPolicy", "all", json!({"spec": {}}))]);
    let table: [(&str, &[&str], &str); 8] = [
        (&input, &["--policy", "Ignore", "--mark"], ""),
        (&input, &["--policy", "Watch"], "watch-only"),
        (&input, &["--policy", "Fail", "--native"], "watch-only native-sidecar"),
        (&input, &["--native", "--keep-port=--port"], ""),
        (&input, &["--tls-secret", "hook-tls"], ""),
        (&input, &["--tls-secret", "unknown"], "certificate"),
        (&text(&paused, &[]), &[], "manual-rollout"),
        (&cilium, &["--standalone", "--switch-service"], "foreign-network-policy"),
    ];
    for (input, flags, ids) in table {
        assert_eq!(conditions(input, flags), ids, "{flags:?}");
    }
    let audit = run(command(&[]).arg("audit"), inject(&input, &["--policy", "Watch"]).stdout).stdout;
    assert!(audit.contains("yes, if\n") && audit.contains("\nCovered if you change"), "{audit}");
    assert!(audit.contains("which changes no answer: Deployment demo/hook\n"), "{audit}");
    assert_eq!(of(json!({}), json!({"volumes": [{"name": "tls", "emptyDir": {}}]})), "certificate");
}
