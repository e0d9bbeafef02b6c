//! The cures of `failopen missed`, with the real controllers. There is no kubelet, so a test says when a pod is ready.

use std::fs::File;

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::plane::{Hook, Plane};
use super::tenant::{CONTROLLERS, Tenant, crash, injector, owned, pod, role, workload};
use crate::support::chart::object;
use crate::support::review;
use crate::support::sidecar::{Process, command};
use crate::support::wait_until;
use crate::support::webhook::Webhook;

/// An account with both roles, and these workloads with `pods` in all, which are ready and have missed the injector.
fn skipped(workloads: &[Value], pods: usize) -> (Tenant, Process) {
    let mut both = role("role");
    both["rules"].as_array_mut().unwrap().extend(role("restart-role")["rules"].as_array().unwrap().clone());
    let tenant = Tenant::on(Plane::start(), &both);
    let controllers = tenant.plane.start_controllers(&format!("{CONTROLLERS},disruption"));
    workloads.iter().for_each(|workload| drop(tenant.create(workload.clone())));
    wait_until("the pods", || (tenant.pods().len(), make_ready(&tenant)) == (pods, 0));
    tenant.webhook.script(injector);
    (tenant, controllers)
}

fn replicated(kind: &str, name: &str, replicas: u8, changes: Value) -> Value {
    let mut object = workload(kind, name, "yes");
    object["spec"]["replicas"] = (kind != "DaemonSet").then_some(replicas).into();
    object["spec"]["strategy"].take();
    json_patch::merge(&mut object["spec"], &changes);
    object
}

/// Returns how many were not.
fn make_ready(tenant: &Tenant) -> usize {
    let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    let pending: Vec<_> = tenant.pods().into_iter().filter(|pod| pod["status"]["phase"] != "Running").collect();
    for pod in &pending {
        let name = pod["metadata"]["name"].as_str().unwrap();
        tenant.plane.must("PATCH", &format!("/api/v1/namespaces/{}/pods/{name}/status", tenant.namespace), &ready);
    }
    pending.len()
}

/// How many pods have no sidecar.
fn old_pods(tenant: &Tenant) -> usize {
    tenant.pods().iter().filter(|pod| pod["spec"]["containers"][1].is_null()).count()
}

struct Restart<'t>(&'t Tenant, Process);

impl<'t> Restart<'t> {
    fn start(tenant: &'t Tenant, flags: &[&str]) -> Self {
        let log = File::create(tenant.plane.files.file("restart.log")).unwrap();
        let mut missed = command(&[]);
        missed.env("KUBECONFIG", &tenant.kubeconfig).args(["missed", "--restart"]).args(flags);
        Self(tenant, Process(missed.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()))
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.0.plane.files.file("restart.log")).unwrap()
    }

    /// Makes each new pod ready, of which there must never be two at once. Gives the exit code and all that it said.
    fn finish(mut self) -> (i32, String) {
        wait_until("the restart", || {
            assert!(make_ready(self.0) <= 1, "{}", self.log());
            self.1.0.try_wait().unwrap().is_some()
        });
        (self.1.exit_code().unwrap(), self.log())
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_rolling_update_is_the_cure_only_where_it_stops_one_pod_and_leaves_another() {
    let unavailable = |most: Value| json!({"strategy": {"rollingUpdate": {"maxUnavailable": most}}});
    let table = [
        (replicated("Deployment", "one", 1, json!({})), true),
        (replicated("Deployment", "few", 4, json!({})), true),
        (replicated("Deployment", "many", 8, json!({})), false),
        (replicated("Deployment", "only", 1, unavailable(json!(1))), false),
        (replicated("Deployment", "all", 2, unavailable(json!("100%"))), false),
        (replicated("Deployment", "recreate", 2, json!({"strategy": {"type": "Recreate"}})), false),
        (owned(replicated("Deployment", "operated", 1, json!({})), "Database", "a"), false),
        (replicated("StatefulSet", "rolling", 2, json!({})), true),
        (replicated("StatefulSet", "by-hand", 2, json!({"updateStrategy": {"type": "OnDelete"}})), false),
        (replicated("DaemonSet", "agent", 1, json!({"updateStrategy": null})), true),
    ];
    let (tenant, _controllers) = skipped(&table.clone().map(|(workload, _)| workload), 24);
    let (found, _) = tenant.missed();
    for (workload, rolls) in table {
        let owner = format!("{}/{}", workload["kind"], workload["metadata"]["name"]).replace('"', "");
        let cure = found[&owner]["cure"].as_str().expect(&owner);
        let expected =
            if rolls { format!("rollout restart {}", owner.to_lowercase()) } else { format!("--restart {owner}") };
        assert!(cure.contains(&expected), "{cure}");
        assert_eq!(cure.contains("downtime"), ["Deployment/only", "Deployment/operated"].contains(&&*owner), "{cure}");
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn pods_go_one_at_a_time_and_those_that_nothing_would_replace_stay() {
    let workloads = [
        replicated("Deployment", "web", 2, json!({"strategy": {"type": "Recreate"}})),
        replicated("StatefulSet", "db", 3, json!({"updateStrategy": {"type": "OnDelete"}})),
        workload("DaemonSet", "agent", "yes"),
        workload("Job", "batch", "yes"),
        owned(pod("step", "yes"), "Workflow", "flow"),
        pod("bare", "yes"),
    ];
    let (tenant, _controllers) = skipped(&workloads, 9);
    for (flags, says) in [
        (&["deployment/wbe"][..], "no running pod has the owner deployment/wbe"),
        (&["web"], "as in Deployment/web"),
        (&["--timeout", "0"], "more than 0"),
    ] {
        let (code, log) = Restart::start(&tenant, flags).finish();
        assert!(code == 2 && log.contains(says), "{log}");
    }
    let (code, log) = Restart::start(&tenant, &["sts/db"]).finish();
    let steps: Vec<_> =
        log.lines().filter_map(|line| line.strip_prefix("StatefulSet/db in ")?.split(": ").nth(1)).collect();
    assert_eq!(steps[..3], ["evicting db-2, with 2 more to go", "db-2 is ready", "evicting db-1, with 1 more to go"]);
    assert_eq!((code, steps.last(), old_pods(&tenant)), (1, Some(&"done"), 6), "{log}");

    let (code, log) = Restart::start(&tenant, &[]).finish();
    assert_eq!((code, log.matches("not finished").count(), old_pods(&tenant)), (1, 3, 3), "{log}");
    assert!(log.contains("its only pod, which means downtime") && log.ends_with(": 3 of 9\n"), "{log}");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn nothing_is_evicted_against_a_budget_or_an_unknown_or_without_the_role() {
    let (tenant, _controllers) = skipped(&[replicated("Deployment", "web", 3, json!({}))], 3);
    let is_refused = |tenant: &Tenant, says: &str| {
        let (code, log) = Restart::start(tenant, &["--timeout", "1s"]).finish();
        assert!(code == 1 && log.contains(says) && old_pods(tenant) == 3, "{log}");
    };
    let second = Webhook::start();
    tenant.plane.register_in(&tenant.namespace, Hook::new(second.port, "Ignore"));
    second.script(crash);
    assert!(tenant.missed().0["Deployment/web"]["cure"].as_str().unwrap().ends_with("--restart Deployment/web"));
    is_refused(&tenant, "a new pod might lose more than it gains, since the hook");
    second.script(review::allow);

    let spec = json!({"minAvailable": 3, "selector": {"matchLabels": {"app": "web"}}});
    let budget = tenant.create(object("policy/v1", "PodDisruptionBudget", "web", json!({"spec": spec})));
    is_refused(&tenant, "could not be evicted within --timeout: Cannot evict pod as it would violate");

    let mut narrower = role("role");
    narrower["metadata"]["name"] = "narrower".into();
    let (both, tenant) =
        (tenant.kubeconfig.clone(), Tenant { kubeconfig: tenant.plane.kubeconfig_with(&narrower), ..tenant });
    wait_until("the role", || tenant.missed().1.is_empty());
    is_refused(&tenant, r#"cannot create resource "pods/eviction""#);

    let tenant = Tenant { kubeconfig: both, ..tenant };
    let restart = Restart::start(&tenant, &[]);
    wait_until("the refusal", || restart.log().contains("waiting: "));
    tenant.patch(&budget, "", json!({"spec": {"minAvailable": 1}}));
    let (code, log) = restart.finish();
    assert!(code == 0 && log.ends_with("Nothing is missing. Pods checked: 3\n"), "{log}");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn it_stops_after_one_pod_if_that_goes_wrong_or_if_it_is_told_to() {
    let (tenant, _controllers) = skipped(&[replicated("StatefulSet", "db", 5, json!({}))], 5);
    let (unready, short) = (tenant.run(&["--restart", "--timeout", "1s"]), tenant.run(&["--restart"]));
    assert!(unready.code == 1 && unready.stderr.contains("db-4 was evicted, and had no ready"), "{}", unready.stderr);
    assert!(short.code == 1 && short.stderr.contains("only 4 of its 5 pods are ready"), "{}", short.stderr);

    for (signal, left) in [(Signal::INT, 3), (Signal::TERM, 2)] {
        wait_until("five ready pods", || tenant.pods().len() == 5 && make_ready(&tenant) == 0);
        let mut restart = Restart::start(&tenant, &[]);
        wait_until("an eviction", || old_pods(&tenant) == left);
        kill_process(restart.1.pid(), signal).unwrap();
        assert_eq!((restart.1.exit_code(), old_pods(&tenant)), (Some(1), left));
        assert!(restart.log().contains("Interrupted") && restart.log().contains(&format!("something: {left} of")));
    }

    // This webhook changes only dry runs.
    wait_until("five ready pods", || tenant.pods().len() == 5 && make_ready(&tenant) == 0);
    tenant.webhook.script(|it| if it.json()["request"]["dryRun"] == true { injector(it) } else { review::allow(it) });
    let (code, log) = Restart::start(&tenant, &[]).finish();
    assert!(code == 1 && log.matches("evicting").count() == 1 && log.contains("db-1 lacks something too"), "{log}");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_only_pod_of_a_webhook_stays() {
    let (tenant, _controllers) = skipped(&[replicated("Deployment", "hook", 1, json!({}))], 1);
    // Calls go to the ExternalName. The selector is for missed to follow.
    let spec = json!({"type": "ExternalName", "externalName": "localhost", "selector": {"app": "hook"}});
    tenant.create(object("v1", "Service", "own", json!({"spec": spec})));
    let mut hooks = tenant
        .plane
        .get("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/hook-0001.example.test")
        .json();
    hooks["metadata"] = json!({"name": "own"});
    hooks["webhooks"][0]["objectSelector"] = json!({"matchLabels": {"matches": "nothing"}});
    json_patch::merge(
        &mut hooks["webhooks"][0]["clientConfig"]["service"],
        &json!({"namespace": tenant.namespace, "name": "own"}),
    );
    tenant.plane.kubectl(&["create"], &hooks.to_string());
    let (code, log) = Restart::start(&tenant, &[]).finish();
    assert!(code == 1 && log.contains("its only pod is a webhook's") && old_pods(&tenant) == 1, "{log}");
}
