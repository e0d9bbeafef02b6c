//! The pods that `inject` writes: their ports, their shutdown, and what they take from the webhook's.

use serde_json::{Value, json};

use crate::support::chart::{self, chart, plain, text};
use crate::support::manifest::{inject, manifest, named, object, objects, pod, setting, try_inject, uninject};

fn operator(input: &str, flags: &[&str]) -> Value {
    pod(&inject(input, flags).stdout, "Deployment", "operator")
}

#[test]
fn on_a_port_that_firewalls_admit_the_webhook_moves() {
    let (input, output) = (manifest("meshed"), inject(&manifest("meshed"), &[]).stdout);
    let containers = pod(&output, "Deployment", "issuer")["containers"].take();
    assert_eq!(
        containers[0]["args"],
        json!(["--service-port=10250", "--secure-port", "19443", "--ca-secret-name=issuer-root"])
    );
    assert_eq!(
        (&containers[0]["ports"], &containers[0]["livenessProbe"]["tcpSocket"]["port"]),
        (&json!([{"containerPort": 19443}]), &json!(19443))
    );
    assert_eq!(
        ["LISTEN_ADDR", "UPSTREAM"].map(|name| setting(&containers[1], name)),
        [":10250", "https://127.0.0.1:19443"]
    );
    assert_eq!(containers[1]["ports"][0]["hostPort"], 10250);
    assert_eq!(object(&output, "Service", "issuer"), object(&input, "Service", "issuer"));

    let unmoved = pod(&inject(&output, &["--port", "19000"]).stdout, "Deployment", "issuer");
    assert_eq!(setting(&unmoved["containers"][1], "UPSTREAM"), "https://127.0.0.1:10250");
}

#[test]
fn the_port_is_restated_however_it_is_written() {
    let arguments = "args: [--metrics-cert-path=/metrics-certs,";
    let table = [
        ("args: [--listen=0.0.0.0:9443,", "--keep-port", "--listen=0.0.0.0:19443"),
        ("args: [--peer=https://peer:9443, -port, '9443',", "--keep-port", r#"peer:9443","-port","19443""#),
        (
            "command: [sh, -c, 'exec /manager --port  9443; sleep 9443']\n        args: [",
            "--keep-port",
            "--port  19443; sleep 9443",
        ),
        ("args: [--a-port=9443, --b-port=9443,", "--keep-port=--b-port", r#"--a-port=9443","--b-port=19443"#),
        ("args: [", "--keep-port=--bind=:", "--bind=:19443"),
        ("args: [", "--keep-port=WEBHOOK_PORT", r#"{"name":"WEBHOOK_PORT","value":"19443"}"#),
    ];
    for (written, flag, expected) in table {
        let input = manifest("operator").replace(arguments, written);
        let webhook = operator(&input, &[flag])["containers"][0].to_string();
        assert!(webhook.contains(expected), "{webhook}");
        assert_eq!(objects(&uninject(&inject(&input, &[flag]).stdout).stdout), objects(&input), "{written}");
    }
    for (written, cause) in
        [("args: [", "--keep-port=--webhook-port"), ("args: [--a-port=9443, --b-port=9443,", "choose one")]
    {
        let output = try_inject(manifest("operator").replace(arguments, written), &["--keep-port"]);
        assert!(output.code == 1 && output.stderr.contains(cause), "{}", output.stderr);
    }
}

#[test]
fn the_webhook_waits_for_the_drain_unless_it_has_a_pre_stop() {
    let waits = json!({"preStop": {"httpGet": {"path": "/drained", "port": 19090}}});
    assert_eq!(operator(&manifest("operator"), &[])["containers"][0]["lifecycle"], waits);
    let native = operator(&manifest("operator"), &["--native"]);
    assert_eq!(native["containers"][0]["lifecycle"], waits);
    assert_eq!(native["initContainers"][0]["lifecycle"]["preStop"]["exec"]["command"], json!(["failopen", "drain"]));
    let own = inject(&manifest("chart"), &[]);
    assert!(!own.stdout.contains("/drained") && own.stderr.contains("keeps its own preStop"));
}

#[test]
fn a_meshs_list_of_ports_gets_the_new_one() {
    let output = inject(&manifest("meshed"), &["--workload", "manager", "--tls-secret", "own"]).stdout;
    let annotations = &object(&output, "DaemonSet", "manager")["spec"]["template"]["metadata"]["annotations"];
    assert_eq!(annotations["traffic.sidecar.istio.io/excludeInboundPorts"], "80, 9500-9502,10250");
}

#[test]
fn a_seccomp_profile_is_set_only_where_the_webhook_has_its_own() {
    let profile = ", seccompProfile: {type: RuntimeDefault}";
    let none = manifest("operator").replace(profile, "");
    let own = none.replace("allowPrivilegeEscalation: false", &format!("allowPrivilegeEscalation: false{profile}"));
    let is_set =
        |input: &String| operator(input, &[])["containers"][1]["securityContext"].get("seccompProfile").is_some();
    assert_eq!([manifest("operator"), none, own].each_ref().map(is_set), [false, false, true]);
}

#[test]
fn resources_and_pull_secrets_have_flags() {
    let flags = ["--image-pull-secret", "pull", "--requests", "cpu=1", "--limits", "memory=1Gi"];
    let pod = operator(&manifest("operator"), &flags);
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "pull"}]));
    assert_eq!(
        pod["containers"][1]["resources"],
        json!({"requests": {"cpu": "1", "memory": "32Mi"}, "limits": {"memory": "1Gi"}})
    );
    assert!(inject(&manifest("operator"), &["--limits", "memory=64Mi"]).stderr.contains("may need 160Mi"));
    assert_eq!(
        ["memory=1Gi", "memory=lots"].map(|amounts| try_inject(manifest("operator"), &["--requests", amounts]).code),
        [1, 2]
    );
}

#[test]
fn standalone_runs_on_linux_and_on_the_webhooks_network() {
    let placed =
        "hostNetwork: true\n      nodeSelector: {kubernetes.io/os: windows, pool: win}\n      terminationGrace";
    let output = inject(&manifest("operator").replace("terminationGrace", placed), &["--standalone"]).stdout;
    let pod = pod(&output, "Deployment", "hook-failopen");
    assert_eq!((&pod["nodeSelector"], &pod["hostNetwork"]), (&json!({"kubernetes.io/os": "linux"}), &json!(true)));
    assert_eq!(pod["dnsPolicy"], "ClusterFirstWithHostNet");
    assert_eq!(named(&pod["containers"][0]["ports"], "failopen")["containerPort"], 10251);
}

#[test]
fn cluster_adds_only_the_rights_that_the_checks_need() {
    let role = |text: &str| {
        object(text, "ClusterRole", "failopen.default.deployment.operator")["rules"].as_array().unwrap().len()
    };
    let plain = inject(&manifest("operator"), &["--cluster"]);
    let sidecar = &pod(&plain.stdout, "Deployment", "operator")["containers"][1];
    assert_eq!(["KUBECONFIG", "SERVICE"].map(|name| setting(sidecar, name)), ["in-cluster", "default/hook:443"]);
    assert!(plain.stderr.contains("The webhook shares that account"));
    assert_eq!([role(&plain.stdout), role(&inject(&plain.stdout, &["--set", "CHECKS=admit"]).stdout)], [1, 4]);
    assert!(try_inject(manifest("operator"), &["--set", "CHECKS=admit"]).stderr.contains("needs --cluster"));
}

#[test]
fn on_the_hosts_network_the_pre_stop_has_a_host() {
    let input = text(&chart("hook", json!({}), json!({"hostNetwork": true})), &[]);
    let output = inject(&input, &[]).stdout;
    let get = &pod(&output, "Deployment", "hook")["containers"][0]["lifecycle"]["preStop"]["httpGet"];
    assert_eq!(get, &json!({"path": "/drained", "port": 19090, "host": "127.0.0.1"}));
    assert_eq!(objects(&uninject(&output).stdout), objects(&input));
}

#[test]
fn a_low_port_for_failopen_closes_none_below_it() {
    let pod = operator(&manifest("operator"), &["--port", "443"]);
    assert_eq!(
        pod["securityContext"]["sysctls"],
        json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}])
    );
}

#[test]
fn a_pods_own_resources_are_raised_by_failopens_share() {
    let own = json!({"requests": {"cpu": 0.5, "memory": "100M"}, "limits": {"memory": "1Gi"}});
    let input = text(&chart("hook", json!({}), json!({"resources": own})), &[]);
    let once = inject(&input, &[]).stdout;
    let spec = pod(&once, "Deployment", "hook");
    assert_eq!(
        spec["resources"],
        json!({"requests": {"cpu": "525m", "memory": "133554432"}, "limits": {"memory": "1184Mi"}})
    );
    assert_eq!(spec["containers"][1]["resources"], json!({"requests": {"cpu": "25m"}}));
    assert_eq!(inject(&once, &[]).stdout, once);
    assert_eq!(objects(&uninject(&once).stdout), objects(&input));

    let mut edited = object(&once, "Deployment", "hook");
    edited["spec"]["template"]["spec"]["resources"]["limits"]["memory"] = "2Gi".into();
    assert_eq!(
        pod(&uninject(&edited.to_string()).stdout, "Deployment", "hook")["resources"]["limits"]["memory"],
        "2Gi"
    );
    assert!(try_inject(input.replace("1Gi", "lots"), &[]).stderr.contains("resources.limits.memory is not a quantity"));
}

#[test]
fn under_an_egress_policy_failopen_can_reach_the_apiserver_or_the_report_says_so() {
    let spec = json!({"spec": {"podSelector": {}, "policyTypes": ["Egress"]}});
    let input = text(&plain(), &[chart::object("networking.k8s.io/v1", "NetworkPolicy", "closed", spec)]);
    let opens = |flags: &[&str]| {
        let policy =
            object(&inject(&input, &[flags, &["--standalone"]].concat()).stdout, "NetworkPolicy", "hook-failopen");
        policy["spec"]["egress"].to_string().contains("6443")
    };
    assert_eq!([opens(&[]), opens(&["--cluster"]), opens(&["--mark"])], [false, true, true]);
    let warns = |flags: &[&str]| inject(&input, flags).stderr.contains("closed: it seems to allow no egress");
    assert_eq!([warns(&[]), warns(&["--cluster"])], [false, true]);
}

#[test]
fn new_objects_go_into_a_list() {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": plain()});
    let once = inject(&list.to_string(), &["--cluster"]).stdout;
    assert_eq!(serde_json::from_str::<Value>(&once).unwrap()["items"][3]["kind"], "ClusterRole");
    assert_eq!(serde_json::from_str::<Value>(&uninject(&once).stdout).unwrap(), list);
}
