//! `failopen missed` on a real apiserver, with the real controllers and no kubelet.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::plane::Hook;
use super::tenant::{CONTROLLERS, Tenant, add, crash, inject_with_label, injector, owned, patching, pod, workload};
use crate::support::chart::{object, plain, text};
use crate::support::http::Message;
use crate::support::recording::Recording;
use crate::support::review::{self, bad_patch};
use crate::support::sidecar::Sidecar;
use crate::support::wait_until;
use crate::support::webhook::Webhook;

const HOOKS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

const ROLLED: [&str; 4] = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"];

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn every_kind_of_owner_is_found_with_its_cure() {
    let tenant = Tenant::start();
    let _controllers = tenant.plane.start_controllers(CONTROLLERS);
    for (name, script, pods) in [("skipped", crash as fn(&Message) -> _, 8), ("fine", injector, 16)] {
        tenant.webhook.script(script);
        for kind in ROLLED.into_iter().chain(["Job"]) {
            tenant.create(workload(kind, &format!("{name}-{}", kind.to_lowercase()), "yes"));
        }
        tenant.create(owned(workload("Job", &format!("{name}-29000"), "yes"), "CronJob", name));
        tenant.create(pod(name, "yes"));
        tenant.create(owned(pod(&format!("{name}-step"), "yes"), "Workflow", name));
        tenant.wait_for_pods(pods);
    }
    let (found, unknowns) = tenant.missed();
    assert_eq!((found.as_object().unwrap().len(), unknowns), (8, vec![]), "{found:#}");
    let (kubectl, evict) =
        (format!("kubectl -n {}", tenant.namespace), format!("failopen missed -n {}", tenant.namespace));
    for (owner, cure) in [
        ("Deployment/skipped-deployment", format!("{kubectl} rollout restart deployment/skipped-deployment")),
        (
            "StatefulSet/skipped-statefulset",
            format!("{evict} --restart StatefulSet/skipped-statefulset # this means down"),
        ),
        ("DaemonSet/skipped-daemonset", format!("{evict} --restart DaemonSet/skipped-daemonset")),
        ("ReplicaSet/skipped-replicaset", format!("{evict} --restart ReplicaSet/skipped-replicaset # this means down")),
        ("Job/skipped-job", "# a Job loses its work".to_owned()),
        ("CronJob/skipped", "# a Job loses its work".to_owned()),
        ("Workflow/skipped", "# failopen does not know".to_owned()),
        ("Pod/skipped", format!("{kubectl} get pod skipped -o yaml > ")),
    ] {
        let row = &found[owner];
        assert_eq!(row["missing"], json!(["container proxy", "variable TOKEN in app"]), "{owner}");
        assert_eq!(row["hooks"], json!(["hook-0001.example.test"]));
        assert!(row["pods"].as_array().unwrap().len() == 1 && row["namespace"] == *tenant.namespace, "{row}");
        assert!(row["cure"].as_str().unwrap().starts_with(&cure), "{row}");
    }
    let text = tenant.run(&["--context", "test"]).stdout;
    assert!(text.contains("skipped-deployment --context test\n") && text.ends_with(": 8 of 16\n"), "{text}");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_pod_is_compared_with_the_template_that_it_came_from() {
    let tenant = Tenant::start();
    let _controllers = tenant.plane.start_controllers(CONTROLLERS);
    let create = |stem: &str, inject: &str| {
        ROLLED.map(|kind| tenant.create(workload(kind, &format!("{stem}-{}", kind.to_lowercase()), inject)))
    };
    let relabel = |workloads: &[Value], inject: &str| {
        let patch = json!({"spec": {"template": {"metadata": {"labels": {"inject": inject, "new": "label"}}}}});
        workloads.iter().for_each(|workload| tenant.patch(workload, "", patch.clone()));
    };
    tenant.webhook.script(injector);
    let opting_in = create("in", "no");
    tenant.wait_for_pods(4);
    relabel(&opting_in, "yes");
    tenant.wait_for_pods(5);
    tenant.assert_nothing_missed();

    tenant.webhook.script(crash);
    let opting_out = create("out", "yes");
    tenant.wait_for_pods(9);
    relabel(&opting_out, "no");
    tenant.wait_for_pods(10);
    // A copy of these pods would now show nothing, so only their old templates can.
    let pods = "app in (out-deployment, out-statefulset, out-daemonset)";
    tenant.plane.shell(&format!("kubectl -n {} label pods -l '{pods}' --overwrite inject=no", tenant.namespace));
    tenant.webhook.script(injector);
    let (found, _) = tenant.missed();
    let pods: Vec<_> = found.as_object().unwrap().values().flat_map(|it| it["pods"].as_array().unwrap()).collect();
    assert!(pods.len() == 4 && pods.iter().all(|pod| pod.as_str().unwrap().starts_with("out-")), "{found:#}");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn what_only_the_first_replica_gets_is_not_missing_from_the_others() {
    let tenant = Tenant::start();
    let _controllers = tenant.plane.start_controllers(CONTROLLERS);
    tenant.webhook.script(|request| {
        let pod = request.json()["request"]["object"].take();
        let is_first =
            pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] == "0" || pod["spec"]["hostname"] == "db-0";
        if is_first { injector(request) } else { review::allow(request) }
    });
    let mut database = workload("StatefulSet", "db", "yes");
    (database["spec"]["replicas"], database["spec"]["podManagementPolicy"]) = (3.into(), "Parallel".into());
    tenant.create(database);
    tenant.wait_for_pods(3);
    tenant.assert_nothing_missed();
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn what_befell_a_pod_since_its_creation_is_no_alarm_and_a_bare_pod_can_be_cured() {
    let tenant = Tenant::start();
    tenant.webhook.script(crash);
    let finished = tenant.create(pod("finished", "yes"));
    tenant.patch(&finished, "/status", json!({"status": {"phase": "Failed"}}));
    let mut others = [pod("ending", "yes"), pod("static", "yes")];
    others[0]["metadata"]["finalizers"] = json!(["example.test/hold"]);
    others[1]["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "1"});
    others[1]["spec"]["nodeName"] = "node".into();
    others.into_iter().for_each(|pod| drop(tenant.create(pod)));
    tenant.webhook.script(injector);
    let injected = tenant.create(pod("injected", "yes"));
    let mut applied = pod("applied", "yes");
    applied["metadata"]["namespace"] = (&*tenant.namespace).into();
    tenant.plane.kubectl(&["apply", "--server-side"], &applied.to_string());
    let debug = json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "debug:1"}]}});
    tenant.patch(&injected, "/ephemeralcontainers", debug.clone());
    tenant.plane.shell(&format!(
        "kubectl -n {0} set image pod/injected proxy=proxy:2 && kubectl -n {0} delete pod ending --wait=false",
        tenant.namespace
    ));
    let limits = json!({"spec": {"limits": [{"type": "Container", "default": {"cpu": "1"}}]}});
    tenant.create(object("v1", "LimitRange", "later", limits));
    tenant.assert_nothing_missed();

    tenant.webhook.script(crash);
    let mut marked = pod("marked", "yes");
    marked["metadata"]["labels"]["failopen/skipped"] = "http_error".into();
    tenant.patch(&tenant.create(marked), "/ephemeralcontainers", debug);
    tenant.create(pod("plain", "yes"));
    tenant.webhook.script(injector);
    let (found, _) = tenant.missed();
    ["Pod/marked", "Pod/plain"]
        .iter()
        .for_each(|owner| drop(tenant.plane.shell(found[owner]["cure"].as_str().unwrap())));
    tenant.assert_nothing_missed();
    let cured = tenant.plane.get(&format!("/api/v1/namespaces/{}/pods/marked", tenant.namespace)).json();
    assert!(
        cured["spec"]["containers"][1]["name"] == "proxy"
            && !cured["metadata"]["labels"].to_string().contains("failopen")
    );
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_dry_run_that_proves_nothing_is_an_unknown() {
    let tenant = Tenant::start();
    tenant.create(pod("web", "yes"));
    tenant.webhook.script(crash);
    tenant.assert_unknown("Pod/web: the hook hook-0001.example.test failed 1 of its calls");
    tenant.webhook.script(|request| review::deny(request, 403));
    tenant.assert_unknown("Pod/web: the dry run was refused: admission webhook");
    let invalid = json!([{"op": "add", "path": "/metadata/labels/key", "value": "hunter2!"}]);
    tenant.webhook.script(move |request| review::patch(request, &invalid));
    tenant.assert_unknown("Pod/web: the dry run was refused: the pod is invalid at metadata.labels");

    tenant.webhook.script(review::allow);
    let (broken, full) = (Webhook::start(), json!({"pods": "1"}));
    let sidecar = Sidecar::start(&broken, &[("POLICY", "Ignore")]);
    tenant.plane.register_in(&tenant.namespace, Hook::new(sidecar.port, "Ignore"));
    broken.script(|request| review::patch(request, &bad_patch()));
    tenant.assert_unknown("Pod/web: a webhook was skipped in the dry run: failopen: dropped the webhook's patch");
    broken.script(review::allow);
    tenant.assert_nothing_missed();

    let quota = tenant.create(object("v1", "ResourceQuota", "full", json!({"spec": {"hard": full}})));
    tenant.patch(&quota, "/status", json!({"status": {"hard": full, "used": full}}));
    tenant.assert_unknown("Pod/web: the dry run was refused: exceeded quota");
    assert!(!tenant.run(&[]).stdout.contains("Nothing is missing"));

    let misspelt = tenant.run(&["-n", "absent"]);
    assert!(misspelt.code == 2 && misspelt.stderr.contains("no namespace absent"), "{}", misspelt.stderr);
    Tenant { kubeconfig: tenant.plane.unprivileged_kubeconfig(), ..tenant }
        .assert_unknown(": you lack the permission to list pods");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_marked_pod_counts_until_a_dry_run_has_cleared_it() {
    let tenant = Tenant::start();
    let sidecar = Sidecar::start(&tenant.webhook, &[("RULES", "[{paths: [/mutate], policy: Ignore, mark: true}]")]);
    tenant.plane.must("DELETE", HOOKS, &Value::Null);
    tenant.plane.register_in(&tenant.namespace, Hook::new(sidecar.port, "Ignore"));
    tenant.create(pod("before", "no"));
    tenant.webhook.script(crash);
    [pod("in", "yes"), pod("out", "no")].into_iter().for_each(|pod| drop(tenant.create(pod)));
    let (found, unknowns) = tenant.missed();
    assert_eq!(found.as_object().unwrap().keys().collect::<Vec<_>>(), ["Pod/in", "Pod/out"], "{unknowns:?}");
    assert_eq!(found["Pod/in"]["missing"], json!(["not known (labelled failopen/skipped)"]));
    assert!(found["Pod/in"]["cure"].as_str().unwrap().starts_with("# settle the unknowns first"));
    assert!(tenant.run(&[]).stdout.ends_with(": 2 of 3, and the unknowns may hide more\n"));

    tenant.webhook.script(injector);
    let text = tenant.run(&[]).stdout;
    assert!(text.ends_with("would not have changed: 1\nPods that lack something: 1 of 3\n"), "{text}");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_hook_with_no_ready_endpoint_is_an_unknown_for_the_pods_that_it_matches() {
    let tenant = Tenant::start();
    [pod("in", "yes"), pod("out", "no")].into_iter().for_each(|pod| drop(tenant.create(pod)));
    let mut hooks = tenant.plane.get(&format!("{HOOKS}/hook-0001.example.test")).json();
    hooks["webhooks"][0]["objectSelector"] = json!({"matchLabels": {"inject": "yes"}});
    hooks["webhooks"][0]["clientConfig"]["service"]["namespace"] = (&*tenant.namespace).into();
    tenant.plane.must("PUT", &format!("{HOOKS}/hook-0001.example.test"), &hooks);
    let problem = || {
        let (_, unknowns) = tenant.missed();
        assert!(unknowns.len() == 1 && unknowns[0].starts_with("Pod/in: "), "{unknowns:?}");
        unknowns[0].clone()
    };
    assert!(problem().ends_with("/hook, which does not exist"));
    // The Service's address is on loopback, and nothing listens there.
    let port = json!([{"name": "https", "port": tenant.webhook.port}]);
    tenant.create(object("v1", "Service", "hook", json!({"spec": {"ports": port}})));
    let endpoints = |ready: bool| json!([{"addresses": ["192.0.2.1"], "conditions": {"ready": ready}}]);
    let fields = json!({"addressType": "IPv4", "ports": port, "endpoints": endpoints(false)});
    let mut slice = object("discovery.k8s.io/v1", "EndpointSlice", "hook", fields);
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": "hook"});
    let slice = tenant.create(slice);
    assert!(problem().contains("has no ready endpoint"));
    tenant.patch(&slice, "", json!({"endpoints": endpoints(true)}));
    assert!(problem().contains("failed 1 of its calls"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn dry_runs_are_few_at_once_and_are_tried_again_after_a_429() {
    let tenant = Tenant::start();
    (0..30).for_each(|index| drop(tenant.create(pod(&format!("web-{index}"), "yes"))));
    let counts = Arc::new([0; 3].map(AtomicUsize::new));
    let shared = counts.clone();
    tenant.webhook.script(move |request| {
        let [calls, in_flight, most] = &*shared;
        most.fetch_max(in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
        wait_until("eight dry runs at once", || most.load(SeqCst) >= 8);
        in_flight.fetch_sub(1, SeqCst);
        // The apiserver answers with a denial's own code.
        if calls.fetch_add(1, SeqCst) < 20 { review::deny(request, 429) } else { injector(request) }
    });
    let (found, unknowns) = tenant.missed();
    assert_eq!((found.as_object().unwrap().len(), unknowns, counts[0].load(SeqCst)), (30, vec![], 80));
    assert_eq!(counts[2].load(SeqCst), 8);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_recording_of_the_apiserver_gives_the_same_reports() {
    let tenant = Tenant::start();
    let _controllers = tenant.plane.start_controllers(CONTROLLERS);
    tenant.webhook.script(crash);
    let skipped = ["Deployment", "StatefulSet", "Job"].map(|kind| workload(kind, "skipped", "yes"));
    skipped.into_iter().chain([pod("bare", "yes")]).for_each(|object| drop(tenant.create(object)));
    tenant.wait_for_pods(4);
    // A recording has one answer to each request.
    tenant.webhook.script(|request| inject_with_label(request, "injected"));
    let (mirror, mirroring) =
        (Webhook::start(), |prefix| patching(move |_| vec![add("/spec/containers/0/image", prefix)]));
    tenant.plane.register_in(&tenant.namespace, Hook::new(mirror.port, "Ignore"));
    mirror.script(mirroring("old.example.test/app:1"));
    tenant.create(workload("Deployment", "fine", "yes"));
    tenant.wait_for_pods(5);
    mirror.script(mirroring("hunter2.example.test/app:1"));
    tenant.create(pod("unasked", "no"));
    tenant.plane.must("POST", "/api/v1/namespaces", &json!({"metadata": {"name": "demo"}}));
    let mut webhook = plain();
    webhook[1]["spec"]["replicas"] = 0.into();
    tenant.plane.kubectl(&["create"], &text(&webhook, &[]));

    let recording =
        Recording::of(|method, target, body| tenant.plane.call(method, target, body), crate::recorded::check);
    crate::recorded::check(&recording.serve().1);
    if super::updates_fixtures() {
        recording.save();
    }
}
