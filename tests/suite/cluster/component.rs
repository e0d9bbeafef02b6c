//! `inject --output kustomize` under the real Kustomize, as the base changes.

use serde_json::{Value, json};

use super::plane::{self, assets};
use crate::support::chart::{self, chart, text};
use crate::support::manifest::{inject, manifest, sorted};
use crate::support::sidecar::{Output, Volume, run};

/// An overlay with the component that was written for one base.
struct Overlay(Volume);

impl Overlay {
    fn new(base: &str, flags: &[&str]) -> Self {
        let home = Volume::empty();
        std::fs::create_dir(home.file("failopen")).unwrap();
        std::fs::write(home.file("kustomization.yaml"), "{resources: [base.yaml], components: [failopen]}").unwrap();
        let component = inject(base, &[flags, &["-o", "kustomize"]].concat()).stdout;
        std::fs::write(home.file("failopen/kustomization.yaml"), component).unwrap();
        Self(home)
    }

    fn build(&self, base: &str) -> Output {
        std::fs::write(self.0.file("base.yaml"), base).unwrap();
        run(plane::tool(&assets("KUBEBUILDER_ASSETS"), &self.0, "kustomize").arg("build"), "")
    }
}

/// The Service, the Deployment, the hook, and a NetworkPolicy.
fn base() -> Value {
    let webhook = json!({"args": ["--listen=[::]:9443"], "readinessProbe": {"httpGet": {"port": "https"}}});
    let spec = json!({"spec": {"podSelector": {}, "ingress": [{"ports": [{"port": 9443}]}]}});
    let mut objects = chart("hook", webhook, json!({}));
    objects[2]["metadata"]["namespace"] = "demo".into();
    objects.push(chart::object("networking.k8s.io/v1", "NetworkPolicy", "hook", spec));
    objects.into()
}

/// In a path, `POD` is the pod's spec and `WEBHOOK` its first container.
fn changed(changes: &[(&str, &str, Value)]) -> String {
    let operation = |(op, path, value): &(&str, &str, Value)| {
        let path = path.replace("WEBHOOK", "POD/containers/0").replace("POD", "/1/spec/template/spec");
        json!({"op": op, "path": path, "value": value})
    };
    let (mut base, patch) = (base(), Value::from_iter(changes.iter().map(operation)));
    json_patch::patch(&mut base, &serde_json::from_value::<json_patch::Patch>(patch).unwrap()).unwrap();
    text(base.as_array().unwrap(), &[])
}

#[test]
#[ignore = "needs kustomize in KUBEBUILDER_ASSETS"]
fn it_builds_what_plain_inject_writes() {
    let with = |webhook: Value| text(&chart("hook", webhook, json!({})), &[]);
    let table: [(String, &[&str]); 9] = [
        (manifest("operator"), &["--mark", "--policy", "Ignore"]),
        (manifest("operator"), &["--standalone", "--cluster"]),
        (manifest("operator"), &["--native", "--keep-port=--port"]),
        (manifest("meshed"), &[]),
        (manifest("two-ports"), &[]),
        (with(json!({"args": ["--service-port", "9443", "--port", "9443"]})), &["--keep-port"]),
        (with(json!({"args": ["-c", "serve \\\n  --listen=:9443 # it's"]})), &["--keep-port"]),
        (with(json!({"env": [{"name": "PORT", "value": "9443"}], "ports": [{"containerPort": 9443}]})), &[]),
        (with(json!({"name": "123", "ports": null})), &["--switch-service"]),
    ];
    for (base, flags) in table {
        let built = Overlay::new(&base, flags).build(&base);
        assert_eq!(sorted(&built.stdout), sorted(&inject(&base, flags).stdout), "{flags:?}: {}", built.stderr);
    }
}

#[test]
#[ignore = "needs kustomize in KUBEBUILDER_ASSETS"]
fn a_harmless_change_still_builds() {
    let mut other = chart::hook("other")["webhooks"][0].take();
    other["failurePolicy"] = "Fail".into();
    let upgraded = changed(&[
        ("add", "/0/spec/ports/0/name", json!("https")),
        ("add", "/0/spec/ports/0", json!({"name": "metrics", "port": 80})),
        ("add", "/1/metadata/annotations", json!({"team": "a"})),
        ("add", "/2/webhooks/0", other),
        ("add", "POD/volumes/0", json!({"name": "tls-2", "emptyDir": {}})),
        ("add", "WEBHOOK/image", json!("webhook:2")),
        ("add", "WEBHOOK/args/0", json!("--verbose")),
        ("add", "WEBHOOK/ports/0", json!({"name": "https-2", "containerPort": 80})),
        ("add", "WEBHOOK/volumeMounts/0", json!({"name": "tls-2", "mountPath": "/tmp"})),
        ("add", "WEBHOOK", json!({"name": "webhook-helper", "image": "helper:1"})),
    ]);
    // The record differs in what it says of the annotations.
    let without_records = |text: &str| {
        let mut objects = sorted(text);
        objects.iter_mut().for_each(|object| object["metadata"]["annotations"]["failopen/record"] = Value::Null);
        objects
    };
    for flags in [&[][..], &["--keep-port"]] {
        let built = Overlay::new(&changed(&[]), flags).build(&upgraded);
        assert_eq!(
            without_records(&built.stdout),
            without_records(&inject(&upgraded, flags).stdout),
            "{}",
            built.stderr
        );
    }
}

#[test]
#[ignore = "needs kustomize in KUBEBUILDER_ASSETS"]
fn a_change_that_it_depends_on_fails_the_build() {
    let rename = |path| ("replace", path, json!("renamed"));
    let mut fail_hook = chart::hook("hook")["webhooks"][0].take();
    (fail_hook["name"], fail_hook["failurePolicy"]) = ("new.example.test".into(), "Fail".into());
    let table: [&[(&str, &str, Value)]; 23] = [
        &[("add", "WEBHOOK/ports/-", json!({"name": "metrics", "containerPort": 19090}))],
        &[("add", "WEBHOOK/ports/-", json!({"name": "failopen-admin", "containerPort": 80}))],
        &[("add", "POD/containers/-", json!({"name": "helper", "args": ["--listen=:10250,:19443"]}))],
        &[("add", "POD/initContainers", json!([{"name": "failopen"}]))],
        &[("add", "POD/volumes/-", json!({"name": "failopen-no-token"}))],
        &[("add", "POD/hostNetwork", json!(true))],
        &[("add", "POD/securityContext", json!({"runAsUser": 0}))],
        &[("replace", "/2/webhooks/0/failurePolicy", json!("Fail"))],
        &[("remove", "/2/webhooks/0/failurePolicy", Value::Null)],
        &[("add", "/2/webhooks/0", fail_hook)],
        &[rename("/2/webhooks/0/clientConfig/service/path")],
        &[rename("POD/volumes/0/name"), rename("WEBHOOK/volumeMounts/0/name")],
        &[("add", "POD/volumes/-", json!({"name": "renamed"})), rename("WEBHOOK/volumeMounts/0/name")],
        &[rename("/0/metadata/name")],
        &[rename("/1/metadata/name")],
        &[rename("/2/metadata/name")],
        &[("replace", "/1/kind", json!("DaemonSet"))],
        &[rename("WEBHOOK/name")],
        &[rename("WEBHOOK/ports/0/name")],
        &[("replace", "WEBHOOK/args/0", json!("--listen=[::]:8443"))],
        &[("replace", "WEBHOOK/ports/0/containerPort", json!(8443))],
        &[("replace", "/0/spec/ports/0/targetPort", json!(8443))],
        &[("add", "WEBHOOK/lifecycle", json!({"preStop": {"sleep": {"seconds": 5}}}))],
    ];
    for flags in [&["--policy", "Ignore"][..], &["--policy", "Ignore", "--keep-port"]] {
        let overlay = Overlay::new(&changed(&[]), flags);
        assert_eq!(overlay.build(&changed(&[])).code, 0);
        table.iter().for_each(|changes| assert_ne!(overlay.build(&changed(changes)).code, 0, "{flags:?} {changes:?}"));
    }
    assert_ne!(Overlay::new(&changed(&[]), &[]).build(&changed(&[rename("/3/metadata/name")])).code, 0);
}

#[test]
#[ignore = "needs kustomize in KUBEBUILDER_ASSETS"]
fn a_new_network_policy_fails_the_build_if_it_may_shut_failopen_out() {
    for base in [text(&chart::plain(), &[]), changed(&[])] {
        let overlay = Overlay::new(&base, &[]);
        for (port, builds) in [
            (json!({"port": 9443}), false),
            (json!({"port": 9000, "endPort": 9500}), false),
            (json!({"port": "https"}), true),
            (json!({"port": 19443}), true),
        ] {
            let spec = json!({"spec": {"podSelector": {}, "ingress": [{"ports": [port]}]}});
            let later = text(&[chart::object("networking.k8s.io/v1", "NetworkPolicy", "later", spec)], &[]);
            let built = overlay.build(&(base.clone() + &later));
            let is_named = built.stderr.contains("no-new-policy-for-port-9443");
            assert_eq!((built.code == 0, is_named), (builds, !builds), "{port}: {}", built.stderr);
        }
    }
}
