//! `inject --live` on a real apiserver.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::plane::Plane;
use crate::support::chart::{
    self, chart, next_command, secret, secret_volume, served_secret, text, unmounted, validating,
};
use crate::support::manifest::{self, objects, setting, sorted};
use crate::support::pki::{self, Authority, Pair};
use crate::support::sidecar::{Output, Volume, command, run};
use crate::support::{free_port, wait_for};

fn live(kubeconfig: &str, flags: &[&str]) -> Output {
    run(command(&[]).env("KUBECONFIG", kubeconfig).args(["inject", "--live", "--image", "failopen:1"]).args(flags), "")
}

fn tls_secret(name: &str, Pair { cert, key }: &Pair) -> Value {
    secret(name, json!({"tls.crt": cert, "tls.key": key, "ca.crt": pki::CA.pem()}))
}

/// Creates the objects, and the namespace in place of `demo`. Each hook trusts the test CA.
fn create(plane: &Plane, namespace: &str, objects: &[Value]) {
    let mut objects = objects.to_vec();
    for hook in objects.iter_mut().filter_map(|object| object.pointer_mut("/webhooks/0")) {
        hook["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(pki::CA.pem()).into();
    }
    plane.call("POST", "/api/v1/namespaces", &json!({"metadata": {"name": namespace}}));
    plane.kubectl(&["create"], &text(&objects, &[]).replace("\"demo\"", &format!("\"{namespace}\"")));
}

/// A webhook that reads its certificate through the API, among Secrets whose names are all likelier than its own.
fn with_decoys() -> Vec<Value> {
    let own = pki::CA.issue_to("hook.demo.svc");
    let expired = pki::CA.issue(|params| {
        params.subject_alt_names = vec![rcgen::SanType::DnsName("hook.demo.svc".try_into().unwrap())];
        params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    });
    let secrets = [
        secret("x1", json!({"a.pem": own.cert, "b-key.pem": own.key})),
        tls_secret("hook-webhook-tls", &Authority::new("test CA").issue_to("hook.demo.svc")),
        tls_secret("hook-webhook-certs", &pki::CA.issue_to("metrics.demo.svc")),
        tls_secret("hook-webhook-server-cert", &expired),
        secret("hook-serving-cert", json!({"tls.crt": own.cert})),
        secret("hook-ca", json!({"tls.crt": pki::CA.pem(), "tls.key": pki::CA.key()})),
    ];
    [unmounted("hook", json!({})), secrets.to_vec()].concat()
}

fn changed(output: &Output) -> Vec<String> {
    assert_eq!(output.code, 0, "{}", output.stderr);
    let name = |it: &Value| format!("{} {}", it["kind"].as_str().unwrap(), it["metadata"]["name"].as_str().unwrap());
    objects(&output.stdout).iter().map(name).collect()
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_secret_is_the_one_that_the_hook_trusts_and_none_is_printed() {
    let plane = Plane::start();
    let mut objects = with_decoys();
    objects[3]["metadata"]["annotations"] = json!({"failopen/record": r#"{"version": 3}"#});
    create(&plane, "demo", &objects);
    let output = live(&plane.admin_kubeconfig(), &[]);
    assert_eq!(changed(&output), ["Service hook", "Deployment hook"]);
    assert_eq!(served_secret(&output.stdout, "hook", "failopen")["secretName"], "x1");
    assert!(output.stderr.contains("): covered\n"), "{}", output.stderr);
    // The second is "-----BEGIN" in base64.
    assert!(!["BEGIN", "LS0tLS1CRUdJTi"].iter().any(|it| output.stdout.contains(it) || output.stderr.contains(it)));

    plane.kubectl(&["apply"], &output.stdout);
    let pod = |output: &Output| manifest::pod(&output.stdout, "Deployment", "hook");
    assert_eq!(pod(&live(&plane.admin_kubeconfig(), &[])), pod(&output));
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn one_command_covers_a_cluster_and_can_be_repeated() {
    let plane = Plane::with_policies();
    create(&plane, "demo", &with_decoys());
    let (kubeconfig, flags) = (plane.admin_kubeconfig(), ["--output", "admission-policy"]);
    let output = live(&kubeconfig, &flags);
    assert!(!output.stderr.contains("warning"), "{}", output.stderr);
    plane.kubectl(&["apply"], &output.stdout);
    let mut template = with_decoys()[1]["spec"]["template"].take();
    template["metadata"]["name"] = "probe".into();
    let pod = wait_for("the policies", || {
        let service = plane.must("PATCH", "/api/v1/namespaces/demo/services/hook", &json!({}));
        let pod = plane.must("POST", "/api/v1/namespaces/demo/pods?dryRun=All", &template);
        (service["spec"]["ports"][0]["targetPort"] == "https").then_some(pod)
    });
    assert_eq!(setting(&pod["spec"]["containers"][1], "UPSTREAM"), "https://127.0.0.1:9443");
    assert_eq!(pod["spec"]["volumes"][0]["secret"]["secretName"], "x1");
    // The Service now targets a name, and the policies that it depends on must not drop out.
    assert_eq!(live(&kubeconfig, &flags).stdout, output.stdout);
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn a_fleet_is_upgraded_with_the_options_of_each_webhook() {
    let plane = Plane::with_policies();
    let (kubeconfig, as_policy) = (plane.admin_kubeconfig(), ["--output", "admission-policy"]);
    for name in ["repairs", "guard", "template", "bare"] {
        let mut objects = chart(name, json!({}), json!({}));
        objects[2] = if name == "guard" { validating(objects[2].take()) } else { objects[2].take() };
        create(&plane, name, &objects);
    }
    let policies = [
        &["--service", "repairs", "--policy", "Repair", "--events", "--rules-configmap", "rules"][..],
        &["--service", "guard", "--policy", "Watch"],
    ];
    let policies = policies.map(|flags| live(&kubeconfig, &[flags, &as_policy].concat()).stdout).concat();
    plane.kubectl(&["apply"], &policies);
    plane.kubectl(&["apply"], &live(&kubeconfig, &["--service", "template", "--capture"]).stdout);

    let upgrade = "failopen inject --live --image failopen:2 --output admission-policy --covered-only";
    let output = plane.shell(upgrade);
    assert_eq!(sorted(&output.stdout), sorted(&policies.replace("failopen:1", "failopen:2")), "{}", output.stderr);
    for line in ["(template.example.test): skipped: its manifests have", "(bare.example.test): skipped: it has no"] {
        assert!(output.stderr.contains(line), "{}", output.stderr);
    }
    let next = plane.shell(next_command(&output).unwrap());
    assert_eq!(changed(&next), ["Service template", "Deployment template"]);
    assert!(next.stdout.contains("failopen:2") && next.stdout.contains("CAPTURE_DIR"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_webhook_that_cannot_be_covered_is_skipped_and_the_rest_are_not() {
    let plane = Plane::start();
    let mut guard = chart("guard", json!({}), json!({}));
    guard[2] = validating(guard[2].take());
    let authority = secret("x2", json!({"tls.crt": pki::CA.pem(), "tls.key": pki::CA.key()}));
    let decoy = tls_secret("memory-webhook-tls", &pki::LEAF);
    create(&plane, "good", &[chart("good", json!({}), json!({})), guard].concat());
    create(&plane, "signer", &[unmounted("signer", json!({})), vec![authority]].concat());
    create(&plane, "memory", &[unmounted("memory", json!({})), vec![decoy]].concat());
    let kubeconfig = plane.admin_kubeconfig();

    let output = live(&kubeconfig, &[]);
    assert_eq!(changed(&output), ["Service good", "Deployment good"]);
    assert!(output.stderr.contains("skipped: Deployment memory/memory: no certificate volume found. No Secret"));
    assert!(output.stderr.contains("a validating webhook needs --service good/guard\n"), "{}", output.stderr);
    assert!(output.stderr.ends_with("--ca-secret 'signer=x2'\n"), "{}", output.stderr);
    assert_eq!(changed(&live(&kubeconfig, &["--ca-secret", "signer=x2"])).len(), 4);
    for flags in [&["--strict"][..], &["--service", "memory"], &["--namespace", "memory"]] {
        let refused = live(&kubeconfig, flags);
        assert!(refused.code == 1 && refused.stdout.is_empty() && refused.stderr.contains("caBundle"), "{flags:?}");
    }
    for flags in [&["--service", "guard"][..], &["--service", "good/guard"], &["-n", "good", "--service", "guard"]] {
        let output = live(&kubeconfig, &[flags, &["--strict"]].concat());
        assert_eq!(changed(&output), ["Service guard", "Deployment guard"]);
        assert!(!output.stderr.contains("skipped"), "{}", output.stderr);
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn an_earlier_standalone_is_found_with_its_service_and_left_alone_otherwise() {
    let plane = Plane::start();
    create(&plane, "demo", &[chart("first", json!({}), json!({})), chart("second", json!({}), json!({}))].concat());
    let run = |flags: &[&str]| live(&plane.admin_kubeconfig(), flags);
    plane.kubectl(&["apply"], &run(&["--service", "first", "--standalone", "--capture"]).stdout);
    let switched = run(&["--service", "first", "--switch-service"]);
    assert!(changed(&switched).contains(&"Service first".to_owned()) && switched.stdout.contains("CAPTURE_DIR"));
    plane.kubectl(&["apply"], &switched.stdout);
    assert_eq!(changed(&run(&["--service", "first"])), changed(&switched));
    let other = run(&["--service", "second"]);
    assert!(changed(&other) == ["Service second", "Deployment second"] && !other.stderr.contains("first"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn it_sees_what_no_manifest_shows() {
    let plane = Plane::start();
    let mut objects = chart("hook", json!({}), json!({"volumes": [secret_volume("tls", "stale", false)]}));
    objects[0]["spec"]["selector"] = json!({"ready": "yes"});
    objects[1]["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "a.test/v1", "kind": "Mesh", "name": "main", "uid": "1", "controller": true}]);
    let mut pod = chart::object("v1", "Pod", "hook-1", objects[1]["spec"]["template"].clone());
    pod["metadata"]["labels"]["ready"] = "yes".into();
    let spec = json!({"spec": {"podSelector": {}, "ingress": [{"ports": [{"port": 9443}]}]}});
    objects.extend([pod, chart::object("networking.k8s.io/v1", "NetworkPolicy", "later", spec)]);
    // More than a page of them comes before the right one.
    objects.extend((0..120).map(|index| secret(&format!("a{index}"), json!({"password": "x"}))));
    objects.extend([tls_secret("stale", &pki::LEAF), tls_secret("z", &pki::CA.issue_to("hook.demo.svc"))]);
    create(&plane, "demo", &objects);

    let output = live(&plane.admin_kubeconfig(), &[]);
    assert_eq!(changed(&output), ["Service hook", "Deployment hook", "NetworkPolicy later"]);
    assert_eq!(served_secret(&output.stdout, "hook", "failopen")["secretName"], "z");
    assert!(output.stderr.contains("covered if the Mesh main, which owns"), "{}", output.stderr);
    let policies = live(&plane.admin_kubeconfig(), &["-o", "admission-policy"]);
    let says = if plane.minor_version() < 34 { "needs Kubernetes 1.34" } else { "has no MutatingAdmissionPolicy" };
    assert!(policies.stderr.contains(says), "{}", policies.stderr);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn each_missing_permission_is_named_and_only_the_hooks_namespace_is_needed() {
    let plane = Plane::start();
    create(&plane, "demo", &with_decoys());
    let kubeconfig = plane.unprivileged_kubeconfig();
    let grant = |kind: &str, group: &str, resources: &[&str]| {
        let (version, name) = ("rbac.authorization.k8s.io/v1", plane.unique_name("role"));
        let rules = json!({"rules": [{"apiGroups": [group], "resources": resources, "verbs": ["list"]}]});
        let binding = json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name},
            "subjects": [{"kind": "Group", "name": "system:serviceaccounts"}],
        });
        let objects = [(kind.to_owned(), rules), (format!("{kind}Binding"), binding)];
        create(&plane, "demo", &objects.map(|(kind, fields)| chart::object(version, &kind, &name, fields)));
    };
    let expect = |code: i32, lacking: &[&str]| {
        let is_expected = |it: &Output| it.code == code && it.stderr.matches("you lack").count() == lacking.len();
        let output = wait_for(&format!("{lacking:?}"), || Some(live(&kubeconfig, &[])).filter(is_expected));
        assert!(
            lacking.iter().all(|it| output.stderr.contains(&format!("permission to list {it}"))),
            "{}",
            output.stderr
        );
        assert_eq!(output.stdout.is_empty(), code != 0);
    };
    let configurations = ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"];
    expect(2, &configurations);
    grant("ClusterRole", "admissionregistration.k8s.io", &configurations);
    grant("Role", "", &["services"]);
    grant("Role", "apps", &["deployments", "daemonsets"]);
    let optional = ["secrets in the namespace demo", "serviceaccounts"];
    expect(
        2,
        &[&["statefulsets.apps in the namespace demo", "networkpolicies.networking.k8s.io"], &optional[..]].concat(),
    );
    grant("Role", "*", &["statefulsets", "networkpolicies"]);
    expect(1, &optional);
    grant("Role", "", &["secrets"]);
    expect(0, &optional[1..]);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_kubeconfig_is_found_as_kubectl_finds_it() {
    let plane = Plane::start();
    create(&plane, "demo", &with_decoys());
    let (admin, files) = (plane.admin_kubeconfig(), &plane.files);
    let gone = json!({"server": format!("https://127.0.0.1:{}", free_port()), "insecure-skip-tls-verify": true});
    let first = json!({
        "current-context": "gone",
        "clusters": [{"name": "gone", "cluster": gone}],
        "users": [{"name": "wrong", "user": {"token": "hunter2"}}],
        "contexts": [
            {"name": "gone", "context": {"cluster": "gone", "user": "test"}},
            {"name": "wrong", "context": {"cluster": "test", "user": "wrong"}},
        ],
    });
    std::fs::write(files.path("first"), first.to_string()).unwrap();
    let merged = format!("{}:{}:{admin}", files.path("absent"), files.path("first"));
    for flags in [["--context", "test"], ["--kubeconfig", &admin]] {
        assert_eq!(changed(&live(&merged, &flags)).len(), 2);
    }
    for (flags, cause) in [
        (&[][..], "Connection refused"),
        (&["--context", "wrong"], "does not accept the credentials"),
        (&["--context", "typo"], "no context \"typo\""),
    ] {
        let output = live(&merged, flags);
        assert!(output.code == 2 && output.stderr.contains(cause), "{}", output.stderr);
    }
}

#[test]
fn with_no_cluster_the_error_names_what_is_missing() {
    let files = Volume::with(&[("broken", "token: [hunter2"), ("empty", "")]);
    for (kubeconfig, flags, cause) in [
        ("absent", &[][..], "no kubeconfig: "),
        ("empty", &[], "no current context"),
        ("broken", &[], "broken: this is not a kubeconfig\n"),
        ("empty", &["--kubeconfig", &files.path("absent")], "absent: No such file"),
        ("empty", &["chart.yaml"], "cannot be used with"),
        ("empty", &["--output", "kustomize"], "a component patches a base"),
    ] {
        let output = live(&files.path(kubeconfig), flags);
        assert!(output.code == 2 && output.stdout.is_empty() && output.stderr.contains(cause), "{}", output.stderr);
    }
    let offline = manifest::try_inject("", &["--context", "prod"]);
    assert!(offline.code == 2 && offline.stderr.contains("need --live"), "{}", offline.stderr);
}
