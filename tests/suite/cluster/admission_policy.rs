//! What the real apiserver makes of pods and Services under `inject --output admission-policy`.

use serde_json::{Value, json};

use super::plane::Plane;
use crate::support::chart::{self, chart, hook, plain, secret_volume, service, text};
use crate::support::manifest::{inject, manifest, named, objects};
use crate::support::wait_for;

const AS_POLICY: [&str; 4] = ["--output", "admission-policy", "--kube-version", "1.34"];

/// A chart in a namespace of its own, with its policies applied.
struct Install<'p> {
    plane: &'p Plane,
    namespace: String,
    manifests: String,
    flags: Vec<String>,
}

impl<'p> Install<'p> {
    fn new(plane: &'p Plane, manifests: &str, flags: &[&str]) -> Self {
        let namespace = plane.unique_name("chart");
        plane.must("POST", "/api/v1/namespaces", &json!({"metadata": {"name": namespace}}));
        let manifests = (manifests.replace("\"demo\"", &format!("\"{namespace}\"")))
            .replace("namespace: default", &format!("namespace: {namespace}"));
        let policies = inject(&manifests, &[flags, &AS_POLICY].concat()).stdout;
        assert_eq!(plane.kubectl(&["apply"], &policies).stderr, "");
        Self { plane, namespace, manifests, flags: flags.iter().map(|&flag| flag.to_owned()).collect() }
    }

    fn of_kind(text: &str, kinds: &[&str]) -> Vec<Value> {
        objects(text).into_iter().filter(|object| kinds.iter().any(|kind| object["kind"] == *kind)).collect()
    }

    fn templates(text: &str) -> Vec<Value> {
        let workloads = Self::of_kind(text, &["Deployment", "StatefulSet", "DaemonSet"]).into_iter();
        workloads.map(|mut workload| workload["spec"]["template"].take()).collect()
    }

    fn template(&self) -> Value {
        Self::templates(&self.manifests).remove(0)
    }

    fn service(&self) -> Value {
        Self::of_kind(&self.manifests, &["Service"]).remove(0)
    }

    #[track_caller]
    fn dry_run(&self, resource: &str, object: &Value) -> Value {
        let mut object = object.clone();
        object["metadata"]["name"] = object["metadata"].get("name").cloned().unwrap_or("probe".into());
        self.plane.must("POST", &format!("/api/v1/namespaces/{}/{resource}?dryRun=All", self.namespace), &object)
    }

    /// Once the policies have been loaded, they must give what plain `inject` writes, and add nothing to that.
    #[track_caller]
    fn assert_same_as_plain(&self) {
        let flags: Vec<_> = self.flags.iter().map(String::as_str).collect();
        let injected = inject(&self.manifests, &flags).stdout;
        let services = |text: &str| -> Vec<_> {
            let all = Self::of_kind(text, &["Service"]).into_iter();
            all.map(|service| self.dry_run("services", &service)["spec"]["ports"].take()).collect()
        };
        let pods = |text: &str| -> Vec<_> {
            let all = Self::templates(text).into_iter().map(|template| self.dry_run("pods", &template));
            all.map(|pod| json!([pod["metadata"]["annotations"], pod["spec"]])).collect()
        };
        let count = |pods: &[Value]| json!(pods).to_string().matches("FAILOPEN_UPSTREAM").count();
        let expected = count(&Self::templates(&injected));
        wait_for(&format!("the policies for {flags:?}"), || {
            (count(&pods(&self.manifests)) == expected && services(&self.manifests) == services(&injected))
                .then_some(())
        });
        assert!(expected > 0 && count(&pods(&injected)) == expected);
        assert_eq!(json!(pods(&self.manifests)), json!(pods(&injected)), "{flags:?}");
    }

    /// The container and the port that the Service's first port leads to, in a pod made from this template.
    #[track_caller]
    fn route(&self, service: &Value, template: &Value) -> (String, u64) {
        let target = self.dry_run("services", service)["spec"]["ports"][0]["targetPort"].take();
        let pod = self.dry_run("pods", template);
        let containers = pod["spec"]["containers"].as_array().unwrap();
        for container in containers {
            for probe in ["readinessProbe", "livenessProbe"] {
                let name = container[probe]["httpGet"]["port"].as_str();
                assert!(name.is_none_or(|name| !named(&container["ports"], name).is_null()), "{container}");
            }
        }
        let in_container = |container: &Value| {
            let mut ports = container["ports"].as_array()?.iter();
            let port = ports.find(|port| port["name"] == target || port["containerPort"] == target)?;
            Some((container["name"].as_str()?.to_owned(), port["containerPort"].as_u64()?))
        };
        containers.iter().find_map(in_container).unwrap_or_else(|| panic!("no port {target} in {pod}"))
    }
}

fn with(container: Value, pod: Value) -> String {
    text(&chart("hook", container, pod), &[])
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn an_untouched_template_gets_what_plain_inject_writes() {
    let plane = Plane::with_policies();
    let probed = json!({"httpGet": {"port": 9443}});
    let stated = |args: Value| json!({"args": args, "readinessProbe": probed});
    let two_ports = json!({"ports": [{"name": "a", "containerPort": 9443}, {"containerPort": 9444}]});
    let two_ports = text(&chart("hook", two_ports, json!({})), &[service("second", "hook", 9444), hook("second")]);
    let hostile = "CAPTURE_DIR=/a\"}) + \\ \n\u{7f} é 😀 ''' $(X) \\u0041";
    let mut labelled_later = plain();
    labelled_later[0]["spec"]["selector"] = json!({"ready": "yes"});
    let mount = json!([{"name": "tls", "mountPath": "/tls", "readonly": true}]);
    let table: [(String, &[&str]); 15] = [
        (manifest("operator"), &[]),
        (manifest("operator"), &["--native", "--mark", "--capture", "--rules-configmap", "rules"]),
        (manifest("operator"), &["--tls-secret", "own", "--ca-secret", "ca", "--image-pull-secret", "pull"]),
        (manifest("operator"), &["--set", hostile, "--port", "443"]),
        (manifest("meshed"), &["--no-keep-port"]),
        (manifest("meshed"), &[]),
        (manifest("chart"), &["--switch-service", "--no-keep-port"]),
        (with(stated(json!(["--service-port", "9443", "--port", "9443"])), json!({})), &["--keep-port"]),
        (with(stated(json!(["-c", "serve \\\n  --listen=:9443"])), json!({"hostNetwork": true})), &["--keep-port"]),
        (with(json!({"env": [{"name": "PORT", "value": "9443"}], "ports": null}), json!({})), &[]),
        (with(json!({"args": ["--port=9443"], "ports": [{"containerPort": 9443, "hostPort": 9443}]}), json!({})), &[]),
        (
            with(json!({"lifecycle": {"postStart": probed}}), json!({"imagePullSecrets": [{"name": "a"}]})),
            &["--image-pull-secret", "a"],
        ),
        (with(json!({"volumeMounts": mount}), json!({"hostNetwork": true})), &[]),
        (two_ports, &["--switch-service"]),
        (text(&labelled_later, &[]), &["--workload", "hook"]),
    ];
    let installs = table.map(|(manifests, flags)| Install::new(&plane, &manifests, flags));
    installs.iter().for_each(Install::assert_same_as_plain);
}

/// A JSON patch on the pod's spec, in which `~` stands for the webhook's container.
fn upgraded(template: &Value, changes: &[(&str, Value)]) -> Value {
    let operation = |(path, value): &(&str, Value)| {
        let path = format!("/spec{}", path.replace('~', "/containers/0"));
        if value.is_null() {
            json!({"op": "remove", "path": path})
        } else {
            json!({"op": "add", "path": path, "value": value})
        }
    };
    let (mut template, patch) = (template.clone(), Value::from_iter(changes.iter().map(operation)));
    json_patch::patch(&mut template, &serde_json::from_value::<json_patch::Patch>(patch).unwrap()).unwrap();
    template
}

fn port(name: &str, number: u16) -> Value {
    json!({"name": name, "containerPort": number})
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn a_harmless_upgrade_keeps_the_cover() {
    let plane = Plane::with_policies();
    let manifests = with(json!({"args": ["--port=9443"]}), json!({}));
    let installs = [(&[][..], 10250, 9443), (&["--keep-port"], 9443, 19443)];
    let changes = [
        ("~/image", json!("webhook:2")),
        ("~/args/0", json!("--verbose")),
        ("~/ports/0", port("metrics", 8080)),
        ("~/livenessProbe", json!({"httpGet": {"port": "https"}})),
        ("~/readinessProbe", json!({"httpGet": {"port": 9443}})),
        ("~/lifecycle", json!({"postStart": {"exec": {"command": ["true"]}}})),
        ("/volumes/0", json!({"name": "scratch", "emptyDir": {}})),
        ("/initContainers", json!([{"name": "migrate", "image": "migrate:1"}])),
        ("~", json!({"name": "helper", "image": "helper:1"})),
    ];
    for (flags, listen, upstream) in installs {
        let install = Install::new(&plane, &manifests, flags);
        install.assert_same_as_plain();
        let mut template = upgraded(&install.template(), &changes);
        template["metadata"]["annotations"] = json!({"config.linkerd.io/skip-inbound-ports": "80, 9443"});
        assert_eq!(install.route(&install.service(), &template), ("failopen".to_owned(), listen));
        let pod = install.dry_run("pods", &template);
        let webhook = named(&pod["spec"]["containers"], "webhook");
        assert_eq!(webhook["args"], json!(["--verbose", format!("--port={upstream}")]));
        assert_eq!(webhook["readinessProbe"]["httpGet"]["port"], upstream);
        assert_eq!(webhook["lifecycle"].as_object().unwrap().len(), 2);
        assert!(pod["metadata"]["annotations"].to_string().ends_with(&format!("{listen}\"}}")));
    }
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn any_other_upgrade_ends_the_cover_and_leaves_the_webhook_reachable() {
    let plane = Plane::with_policies();
    let profile = json!({"seccompProfile": {"type": "RuntimeDefault"}});
    let layouts: [(Value, &[&str]); 3] = [
        (port("https", 9443), &[]),
        (port("https", 9443), &["--keep-port"]),
        (json!({"containerPort": 9443}), &["--no-keep-port", "--switch-service"]),
    ];
    let installs = layouts.map(|(port, flags)| {
        let webhook = json!({"args": ["--port=9443"], "ports": [port]});
        Install::new(&plane, &with(webhook, json!({"securityContext": profile})), flags)
    });
    let upgrades: [&[(&str, Value)]; 18] = [
        &[("/volumes/0/name", json!("new")), ("~/volumeMounts/0/name", json!("new"))],
        &[("/volumes/-", secret_volume("new", "new", false)), ("~/volumeMounts/0/name", json!("new"))],
        &[("/volumes/-", json!({"name": "failopen-no-token", "emptyDir": {}}))],
        &[("~/name", json!("renamed"))],
        &[("~/ports/0/name", json!("serving"))],
        &[("~/ports/0/name", json!("serving")), ("/hostNetwork", json!(true))],
        &[
            ("~/ports", json!([port("https", 8443), port("hook", 9443)])),
            ("~/readinessProbe", json!({"httpGet": {"port": "https"}})),
        ],
        &[("~/ports/-", port("metrics", 19090))],
        &[("~/ports/-", port("failopen-admin", 80))],
        &[("~/args/-", json!("--health=:10250,:19443"))],
        &[("~/args/0", json!("--listen=$(POD_IP):9443"))],
        &[("~/lifecycle", json!({"preStop": {"sleep": {"seconds": 9}}}))],
        &[("/initContainers", json!([{"name": "failopen", "image": "other:1"}]))],
        &[("/securityContext", Value::Null), ("~/securityContext", profile.clone())],
        &[("/securityContext/runAsUser", json!(0))],
        &[("/resources", json!({"limits": {"memory": "64Mi"}}))],
        &[("/restartPolicy", json!("Never"))],
        &[("/nodeSelector", json!({"kubernetes.io/os": "windows"}))],
    ];
    for install in &installs {
        install.assert_same_as_plain();
        for changes in upgrades {
            let template = upgraded(&install.template(), changes);
            let (container, port) = install.route(&install.service(), &template);
            assert!(container != "failopen" && port == 9443, "{:?} {changes:?}: {container}:{port}", install.flags);
            assert_eq!(install.dry_run("pods", &template)["spec"]["containers"].as_array().unwrap().len(), 1);
        }
        let mut moved = install.service();
        moved["spec"]["ports"][0]["targetPort"] = 10250.into();
        let template = upgraded(&install.template(), &[("~/ports/0/containerPort", json!(10250))]);
        assert_eq!(install.route(&moved, &template), ("webhook".to_owned(), 10250));
    }
    let restated = upgraded(&installs[1].template(), &[("~/args/0", json!("--webhook-port=9443"))]);
    assert_eq!(installs[1].route(&installs[1].service(), &restated).0, "webhook");
    // This is the pod as the sidecar's policy gets it, if the policy that names the port has run first.
    let named_first = upgraded(&installs[2].template(), &[("~/ports/-", port("failopen", 9443))]);
    assert_eq!(installs[2].route(&installs[2].service(), &named_first), ("failopen".to_owned(), 10250));
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn the_policies_touch_nothing_else() {
    let plane = Plane::with_policies();
    let install = Install::new(&plane, &with(json!({"ports": null}), json!({})), &["--switch-service"]);
    install.assert_same_as_plain();
    let (mut stranger, mut template) = (install.service(), install.template());
    stranger["metadata"]["name"] = "other".into();
    assert_eq!(install.dry_run("services", &stranger)["spec"]["ports"][0]["targetPort"], 9443);
    template["metadata"]["name"] = "probe".into();
    let elsewhere = plane.must("POST", "/api/v1/namespaces/default/pods?dryRun=All", &template);
    template["metadata"]["labels"] = json!({"app": "other"});
    for pod in [elsewhere, install.dry_run("pods", &template)] {
        assert!(!pod["spec"].to_string().contains("failopen"), "{pod}");
    }

    // A controller that changes only the selector must not leave a name that its new pods lack.
    let services = format!("/api/v1/namespaces/{}/services", install.namespace);
    assert_eq!(plane.must("POST", &services, &install.service())["spec"]["ports"][0]["targetPort"], "failopen");
    let moved = plane.must("PATCH", &format!("{services}/hook"), &json!({"spec": {"selector": {"app": "other"}}}));
    assert_eq!(moved["spec"]["ports"][0]["targetPort"], 9443);
    assert_eq!(moved["metadata"]["annotations"], Value::Null);
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn our_network_policy_selects_only_pods_with_the_sidecar() {
    let plane = Plane::with_policies();
    let spec = json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}], "ports": [{"port": 9443}]}]});
    let policy = chart::object("networking.k8s.io/v1", "NetworkPolicy", "all", json!({"spec": spec}));
    let install = Install::new(&plane, &text(&plain(), &[policy]), &[]);
    install.assert_same_as_plain();
    let stored = plane.get(&format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", install.namespace));
    let [ours] = &stored.json()["items"].as_array().unwrap().clone()[..] else { panic!("{}", stored.text()) };
    let ports = [10250, 9443].map(|port| json!({"port": port, "protocol": "TCP"}));
    assert_eq!(ours["spec"]["ingress"], json!([{"from": spec["ingress"][0]["from"], "ports": ports}]));
    let labels = |template: &Value| install.dry_run("pods", template)["metadata"]["labels"].take();
    assert_eq!(labels(&install.template()), ours["spec"]["podSelector"]["matchLabels"]);
    assert_eq!(labels(&upgraded(&install.template(), &[("~/name", json!("renamed"))])), json!({"app": "hook"}));
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn a_network_policy_that_comes_later_admits_failopen_too() {
    let plane = Plane::with_policies();
    let install = Install::new(&plane, &text(&plain(), &[]), &[]);
    let stored = |selector: Value, ports: Value| {
        let policy =
            json!({"metadata": {"name": "later"}, "spec": {"podSelector": selector, "ingress": [{"ports": ports}]}});
        let path = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies?dryRun=All", install.namespace);
        plane.must("POST", &path, &policy)["spec"].to_string().matches("10250").count()
    };
    let (by_number, app) = (json!([{"port": 9443}]), |name: &str| json!({"matchLabels": {"app": name}}));
    wait_for("the policies", || (stored(json!({}), by_number.clone()) == 1).then_some(()));
    let not_in = json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["hook"]}]});
    for (selector, ports, count) in [
        (app("hook"), json!([{"port": 80}, {"port": 9000, "endPort": 9500}]), 1),
        (json!({"matchLabels": {"tier": "new"}}), by_number.clone(), 1),
        (app("hook"), json!([{"port": 9443}, {"port": 10250}]), 1),
        (app("hook"), json!([{"port": "https"}, {"port": 9443, "protocol": "UDP"}, {"port": 8080}]), 0),
        (app("other"), by_number.clone(), 0),
        (not_in, by_number, 0),
    ] {
        assert_eq!(stored(selector.clone(), ports.clone()), count, "{selector} {ports}");
    }
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn a_service_that_changes_how_it_names_the_port_still_leads_to_the_webhook() {
    let plane = Plane::with_policies();
    for target in [json!("https"), json!(9443)] {
        let mut objects = chart("hook", json!({"args": ["--port=9443"]}), json!({}));
        objects[0]["spec"]["ports"][0]["targetPort"] = target;
        let install = Install::new(&plane, &text(&objects, &[]), &[]);
        install.assert_same_as_plain();
        let targeting = |target: Value| {
            let mut service = install.service();
            service["spec"]["ports"][0]["targetPort"] = target;
            service
        };
        let is_covered = || install.route(&targeting(9443.into()), &install.template()).0 == "failopen";
        wait_for("the Service's policy", || is_covered().then_some(()));

        // The webhook moves, and its old number is used again for metrics.
        let ports = json!([port("https", 8443), port("metrics", 9443)]);
        let moved = upgraded(&install.template(), &[("~/ports", ports), ("~/args/0", json!("--port=8443"))]);
        for target in [json!("https"), json!(8443)] {
            assert_eq!(install.route(&targeting(target), &moved), ("webhook".to_owned(), 8443));
        }
    }
}
