//! What `inject` writes, and `deploy/`, under the real kubectl, controller manager, Helm and Kustomize.

use std::path::Path;

use serde_json::{Value, json};

use super::plane::{self, Hook, Plane, assets};
use super::subject::collection;
use crate::support::chart::{chart, text};
use crate::support::manifest::{inject, manifest, named, object, objects, sorted, uninject};
use crate::support::review::{self, bad_patch, pod};
use crate::support::sidecar::{self, Sidecar, Volume, run, succeed};
use crate::support::webhook::Webhook;
use crate::support::{free_port, manual_block, pki, repository, wait_for};

const OPERATOR: &str = "/apis/apps/v1/namespaces/default/deployments/operator";

/// Without the Service that the other tests call through.
fn empty_plane() -> Plane {
    let plane = Plane::start();
    plane.must("DELETE", "/api/v1/namespaces/default/services/hook", &Value::Null);
    plane
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_apiserver_accepts_every_shape_and_the_sidecar_is_restricted() {
    let plane = empty_plane();
    let dry_run = |input: &str, flags: &[&str]| {
        plane.kubectl(&["apply", "--dry-run=server"], &inject(input, flags).stdout).stderr
    };
    dry_run(
        &manifest("chart"),
        &["--switch-service", "--service", "guard", "--tls-secret", "guard", "--set", "KUBECONFIG=in-cluster"],
    );
    plane.must(
        "PATCH",
        "/api/v1/namespaces/default",
        &json!({"metadata": {"labels": {"pod-security.kubernetes.io/warn": "restricted"}}}),
    );
    assert!(dry_run(&manifest("chart"), &[]).contains("would violate PodSecurity"));
    for flags in [&[][..], &["--native", "--port", "443"], &["--standalone", "--switch-service"]] {
        assert_eq!(dry_run(&manifest("operator"), flags), "", "{flags:?}");
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_pod_with_resources_of_its_own_is_valid_and_reserves_no_less() {
    let plane = empty_plane();
    let create = |manifests: &str| {
        let mut pod = object(manifests, "Deployment", "hook")["spec"]["template"].take();
        pod["metadata"]["name"] = "hook".into();
        plane.must("POST", "/api/v1/namespaces/default/pods?dryRun=All", &pod)
    };
    let amounts = json!({"cpu": "100m", "memory": "128Mi"});
    let shapes =
        [json!({"limits": amounts}), json!({"requests": amounts}), json!({"requests": amounts, "limits": amounts})];
    for own in &shapes {
        for webhook in [&json!({}), own] {
            let input = text(&chart("hook", json!({"resources": webhook}), json!({"resources": own})), &[]);
            let requested = |manifests: &str| {
                let memory = create(manifests)["spec"]["resources"]["requests"]["memory"].take();
                memory.as_str().map(|amount| amount.trim_end_matches("Mi").parse::<u32>().unwrap())
            };
            // An apiserver before 1.34 drops the field, and so gives None for both.
            assert!(requested(&inject(&input, &[]).stdout) >= requested(&input), "{own} {webhook}");
        }
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_container_as_stored_rescues_a_bad_patch() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let (port, admin) = (free_port().to_string(), format!("ADMIN_ADDR=:{}", free_port()));
    // The volume is a directory of this machine, mounted where it already is.
    let volume = Volume::empty();
    volume.publish_pair(&pki::LEAF);
    let input = manifest("operator")
        .replace("9443", &webhook.port.to_string())
        .replace("/tmp/k8s-webhook-server/serving-certs", &volume.path(""));
    let injected = inject(&input, &["--policy", "Ignore", "--port", &port, "--set", &admin]).stdout;
    plane.kubectl(&["apply"], &object(&injected, "Deployment", "operator").to_string());

    let stored = plane.get(OPERATOR).json();
    let container = named(&stored["spec"]["template"]["spec"]["containers"], "failopen");
    let variables = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|variable| (variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap()));
    let sidecar = Sidecar::spawn(sidecar::command(&[]).envs(variables), volume);
    assert_eq!(named(&container["ports"], "webhook-server")["containerPort"], sidecar.port);
    assert_eq!(container["readinessProbe"]["httpGet"]["port"], sidecar.admin);
    assert_eq!(sidecar.get(container["readinessProbe"]["httpGet"]["path"].as_str().unwrap()).status(), 200);

    let lane = plane.register(Hook::new(sidecar.port, "Ignore"));
    webhook.script(|request| review::patch(request, &bad_patch()));
    let reply = plane.call("POST", &collection(&pod(), &lane), &pod());
    assert!(
        reply.status() == 201 && reply.header("warning").unwrap().contains("failopen: dropped"),
        "{}",
        reply.text()
    );
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn during_a_rollout_the_service_reaches_the_webhook_in_old_pods_and_failopen_in_new_ones() {
    let plane = empty_plane();
    let _controllers = plane.start_controllers("endpointslice");
    // Nothing dials these addresses, which are reserved for documentation.
    let start_pod = |address: &str| {
        let mut pod = plane.get(OPERATOR).json()["spec"]["template"].take();
        pod["metadata"]["name"] = address.into();
        pod["spec"]["nodeName"] = "node".into();
        plane.must("POST", "/api/v1/namespaces/default/pods", &pod);
        let ready = json!({"type": "Ready", "status": "True"});
        let status = json!({"status": {"podIP": address, "podIPs": [{"ip": address}], "conditions": [ready]}});
        plane.must("PATCH", &format!("/api/v1/namespaces/default/pods/{address}/status"), &status);
    };
    let wait_for_ports = |expected: Value| {
        wait_for(&format!("the endpoints {expected}"), || {
            let all = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
            let slices = plane.get(&format!("{all}?labelSelector=kubernetes.io/service-name=hook")).json();
            let endpoints = slices["items"].as_array()?.iter().flat_map(|slice| {
                let endpoints = slice["endpoints"].as_array().into_iter().flatten();
                endpoints.map(|endpoint| {
                    (endpoint["addresses"][0].as_str().unwrap().to_owned(), slice["ports"][0]["port"].clone())
                })
            });
            (endpoints.collect::<Value>() == expected).then_some(())
        });
    };

    // As Helm does, this leaves no record for `kubectl apply` of what to remove.
    plane.kubectl(&["create"], &manifest("operator"));
    start_pod("192.0.2.1");
    let injected = inject(&manifest("operator"), &[]).stdout;
    plane.kubectl(&["apply"], &injected);
    start_pod("192.0.2.2");
    wait_for_ports(json!({"192.0.2.1": 9443, "192.0.2.2": 10250}));

    plane.kubectl(&["apply"], &uninject(&injected).stdout);
    start_pod("192.0.2.3");
    wait_for_ports(json!({"192.0.2.1": 9443, "192.0.2.2": 9443, "192.0.2.3": 9443}));
    assert_eq!(plane.get(OPERATOR).json()["spec"]["template"]["spec"]["containers"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs kustomize in KUBEBUILDER_ASSETS"]
fn kustomize_builds_the_example_and_what_inject_wrote_for_it_is_current() {
    let (plane, example) = (empty_plane(), repository("deploy/kustomize"));
    let build = |directory: &Path| succeed(plane.tool("kustomize").arg("build").arg(directory), "").stdout;
    let (base, flags) = (build(&example.join("webhook")), ["--image", "failopen", "--policy", "Ignore"]);
    let component = inject(&base, &[&flags[..], &["--output", "kustomize"]].concat()).stdout;
    assert_is_current("deploy/kustomize/failopen/kustomization.yaml", &component);
    assert_eq!(sorted(&build(&example)), sorted(&inject(&base, &flags).stdout));
    // This apiserver has no cert-manager.
    let built_in = objects(&build(&example)).into_iter().filter(|object| object["apiVersion"] != "cert-manager.io/v1");
    assert_eq!(plane.kubectl(&["apply"], &built_in.map(|object| format!("{object}\n")).collect::<String>()).stderr, "");

    let flags = ["--image", "failopen", "--cluster", "--output", "admission-policy", "--kube-version", "1.34"];
    assert_is_current("deploy/admission-policy/example-webhook.yaml", &inject(&base, &flags).stdout);
}

#[track_caller]
fn assert_is_current(path: &str, text: &str) {
    if super::updates_fixtures() {
        std::fs::write(repository(path), text).unwrap();
    }
    assert_eq!(std::fs::read_to_string(repository(path)).unwrap(), text);
}

#[test]
#[ignore = "needs kubectl in KUBEBUILDER_ASSETS"]
fn the_manuals_command_gives_the_monitoring_objects_their_release_label() {
    let (manual, home) = (std::fs::read_to_string(repository("docs/metrics.md")).unwrap(), Volume::empty());
    let command = manual.lines().find(|line| line.starts_with("kubectl label --local")).unwrap();
    let words = command.split(" |").next().unwrap().split(' ').skip(1);
    let mut kubectl = plane::tool(&assets("KUBEBUILDER_ASSETS"), &home, "kubectl");
    let labelled = objects(&succeed(kubectl.current_dir(repository("")).args(words), "").stdout);
    let releases: Vec<_> = labelled.iter().map(|object| &object["metadata"]["labels"]["release"]).collect();
    assert_eq!(releases, ["kube-prometheus-stack"; 3]);
}

fn write_chart(home: &Volume) {
    std::fs::create_dir_all(home.file("chart/templates")).unwrap();
    std::fs::write(home.file("chart/Chart.yaml"), "apiVersion: v2\nname: operator\nversion: 1.0.0\n").unwrap();
    std::fs::write(home.file("chart/templates/all.yaml"), manifest("operator")).unwrap();
}

#[test]
#[ignore = "needs Helm 4 in KUBEBUILDER_ASSETS"]
fn the_next_helm_upgrade_undoes_the_runbooks_reinject() {
    let plane = empty_plane();
    write_chart(&plane.files);
    plane.shell(&format!("helm plugin install {}", repository("deploy/helm").display()));
    let (plain, flags) =
        ("helm upgrade --install operator chart", "--post-renderer-args=--image=f:1 --post-renderer-args=--mark");
    let injected = &format!("{plain} --post-renderer failopen {flags}");
    let variables = "NS=default WORKLOAD=deployment/operator IMAGE=f:1";
    let function = manual_block("runbooks", "reinject()");
    let reinject = &format!("{variables}\n{function}\nreinject --set MAX_BUFFERED=128Mi --tls-secret other");
    let state_after = |script: &str| {
        plane.shell(script);
        let role = plane.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/failopen-default-operator").json();
        (plane.get(OPERATOR).json()["spec"].take(), role["metadata"]["labels"].clone())
    };
    let (without, with) = (state_after(plain), state_after(injected));
    for (upgrade, expected) in [(&**injected, &with), (plain, &without)] {
        let (spec, role) = state_after(reinject);
        assert!(spec.to_string().contains("FAILOPEN_MAX_BUFFERED") && role == with.1, "{spec}");
        assert_eq!(state_after(upgrade), *expected, "{upgrade}");
    }
}

#[test]
#[ignore = "needs Helm 4 in KUBEBUILDER_ASSETS"]
fn helm_runs_the_post_renderer() {
    let (assets, home) = (assets("KUBEBUILDER_ASSETS"), Volume::empty());
    write_chart(&home);
    let helm = |arguments: &[&str]| {
        let path = Path::new(env!("CARGO_BIN_EXE_failopen")).parent().unwrap();
        run(plane::tool(&assets, &home, "helm").env("PATH", path).args(arguments), "")
    };
    helm(&["plugin", "install", repository("deploy/helm").to_str().unwrap()]);
    let render = |flag| helm(&["template", "chart", "--post-renderer", "failopen", "--post-renderer-args", flag]);
    let (sidecar::Output { stdout: rendered, stderr: report, .. }, refused) =
        (render("--image=failopen:1"), render("--image="));
    assert!(report.contains("Service default/hook (") && report.contains("): covered"), "{report}");
    assert!(refused.code != 0 && refused.stderr.contains("--image must be"), "{}", refused.stderr);
    // Helm passes the objects through with an annotation of its own, so their records differ.
    let specs = |text: &str| sorted(text).iter().map(|object| object["spec"].clone()).collect::<Vec<_>>();
    assert_eq!(specs(&rendered), specs(&inject(&manifest("operator"), &[]).stdout));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn what_kubectl_gets_can_be_injected_and_restored_as_the_report_says() {
    for verb in ["apply", "create"] {
        let plane = empty_plane();
        let containers = || plane.get(OPERATOR).json()["spec"]["template"]["spec"]["containers"].take();
        let live = || plane.kubectl(&["get", "-o", "yaml"], &manifest("operator")).stdout;
        plane.kubectl(&["create"], &manifest("operator"));
        let (original, injected) = (containers(), inject(&live(), &[]).stdout);
        // As a controller's write to the status would, this makes the version that was read a stale one.
        plane.must("PATCH", &format!("{OPERATOR}/status"), &json!({"status": {"replicas": 1}}));
        plane.kubectl(&[if verb == "apply" { verb } else { "replace" }], &injected);
        assert_eq!(containers()[1]["name"], "failopen");
        let restored = uninject(&live());
        assert_eq!(restored.stderr.contains("kubectl replace"), verb == "create");
        plane.kubectl(&[if verb == "apply" { verb } else { "replace" }], &restored.stdout);
        assert_eq!(containers(), original, "{verb}");
    }
}
