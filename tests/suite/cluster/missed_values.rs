//! Which changes of a value `failopen missed` takes for skipped, and which it must not.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::plane::Plane;
use super::tenant::{CONTROLLERS, Tenant, add, crash, patching, pod, role, workload};
use crate::support::chart::object;
use crate::support::wait_until;

const APP: &str = "/spec/containers/0";

fn app() -> Value {
    let (variables, limits) = (json!([{"name": "OPTIONS", "value": "a"}]), json!({"cpu": "1", "memory": "1Gi"}));
    json!({"name": "app", "image": "app:1", "args": ["a"], "env": variables, "resources": {"limits": limits}})
}

fn with_app(kind: &str, name: &str) -> Value {
    let mut object = if kind == "Pod" { pod(name, "yes") } else { workload(kind, name, "yes") };
    let spec = object.pointer_mut(if kind == "Pod" { "/spec" } else { "/spec/template/spec" }).unwrap();
    spec["containers"] = json!([app()]);
    object
}

/// What one release of a webhook does, with the name that the report has for each change.
fn changes(release: u8) -> Vec<(&'static str, Value)> {
    let (value, in_app) =
        (format!("hunter2-{release}"), |field: &str, value: Value| add(&format!("{APP}/{field}"), value));
    let term = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [value]}]});
    let preferred = json!([{"weight": 1, "preference": term}]);
    let probe = if release == 1 { json!({"exec": {"command": [value]}}) } else { json!({"tcpSocket": {"port": 80}}) };
    let proxy = json!({"name": "proxy", "image": value, "env": [{"name": format!("NEW_{release}"), "value": "b"}]});
    vec![
        ("container proxy", add("/spec/containers/-", proxy)),
        ("variable OPTIONS in app", in_app("env/0/value", json!(value))),
        ("mount /agent in app", in_app("volumeMounts", json!([{"name": value, "mountPath": "/agent"}]))),
        ("", add("/spec/volumes", json!([{"name": value}]))),
        ("args in app", in_app("args/-", json!(value))),
        ("image in app", in_app("image", json!(value))),
        ("livenessProbe in app", in_app("livenessProbe", probe)),
        ("resources.limits.cpu in app", in_app("resources/limits", json!({"memory": "1Gi"}))),
        ("resources.requests.memory in app", in_app("resources/requests/memory", json!(format!("{release}Mi")))),
        ("securityContext.runAsUser in app", in_app("securityContext", json!({"runAsUser": release}))),
        (
            "affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution",
            add("/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution", preferred),
        ),
        ("enableServiceLinks", add("/spec/enableServiceLinks", false)),
        ("imagePullSecrets", add("/spec/imagePullSecrets", json!([{"name": value}]))),
        ("nodeSelector.pool", add("/spec/nodeSelector", json!({"pool": value}))),
        ("schedulerName", add("/spec/schedulerName", json!(value))),
        ("tolerations", add("/spec/tolerations/-", json!({"key": value, "operator": "Exists"}))),
        ("", add("/spec/schedulingGates", json!([{"name": "example.test/queue"}]))),
    ]
}

/// A DaemonSet's pod has an affinity already, which says what node it is for.
fn release(number: u8, pod: &Value) -> Vec<Value> {
    let affinity = pod["spec"]["affinity"].is_null().then(|| add("/spec/affinity", json!({"nodeAffinity": {}})));
    affinity.into_iter().chain(changes(number).into_iter().map(|(_, operation)| operation)).collect()
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_value_is_missed_where_the_pod_has_that_of_its_template_and_not_where_it_has_a_third() {
    let tenant = Tenant::start();
    let _controllers = tenant.plane.start_controllers(CONTROLLERS);
    let kinds = ["Deployment", "ReplicaSet", "DaemonSet", "Job"];
    tenant.webhook.script(patching(|pod| release(1, pod)));
    kinds.into_iter().for_each(|kind| drop(tenant.create(with_app(kind, &format!("old-{}", kind.to_lowercase())))));
    tenant.wait_for_pods(4);
    let mut ungated = tenant.pods().remove(0);
    (ungated["apiVersion"], ungated["kind"]) = ("v1".into(), "Pod".into());
    tenant.patch(&ungated, "", json!({"spec": {"schedulingGates": null}}));
    tenant.webhook.script(patching(|pod| release(2, pod)));
    tenant.assert_nothing_missed();

    tenant.webhook.script(crash);
    kinds.into_iter().chain(["Pod"]).for_each(|kind| drop(tenant.create(with_app(kind, &kind.to_lowercase()))));
    tenant.wait_for_pods(9);
    tenant.webhook.script(patching(|pod| release(2, pod)));
    let (found, unknowns) = tenant.missed();
    let expected: Value = changes(2).into_iter().map(|(name, _)| name).filter(|name| !name.is_empty()).collect();
    assert_eq!((found.as_object().unwrap().len(), unknowns), (5, vec![]), "{found:#}");
    for (owner, row) in found.as_object().unwrap() {
        assert_eq!(row["missing"], expected, "{owner}");
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_value_that_is_another_each_time_or_that_is_changed_again_is_no_alarm() {
    let (tenant, count) = (Tenant::start(), AtomicUsize::new(0));
    let _controllers = tenant.plane.start_controllers(CONTROLLERS);
    tenant.webhook.script(patching(move |pod| {
        let image = format!("mirror/{}", pod["spec"]["containers"][0]["image"].as_str().unwrap());
        let noise = format!("x{}", count.fetch_add(1, SeqCst));
        let operations = [("image", image), ("args/-", noise.clone()), ("env/0/value", noise)];
        operations.map(|(field, value)| add(&format!("{APP}/{field}"), value)).into()
    }));
    ["Deployment", "Pod"].into_iter().for_each(|kind| drop(tenant.create(with_app(kind, "web"))));
    tenant.wait_for_pods(2);
    tenant.assert_nothing_missed();
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn of_two_webhooks_that_add_to_one_list_only_one_may_have_been_skipped() {
    let tenant = Tenant::start();
    let tolerating = |keys: &'static [&str]| {
        patching(|_| {
            keys.iter().map(|key| add("/spec/tolerations/-", json!({"key": key, "operator": "Exists"}))).collect()
        })
    };
    tenant.webhook.script(tolerating(&["a"]));
    tenant.create(pod("web", "yes"));
    tenant.assert_nothing_missed();
    tenant.webhook.script(tolerating(&["a", "b"]));
    assert_eq!(tenant.missed().0["Pod/web"]["missing"], json!(["tolerations"]));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn what_the_plugins_of_the_apiserver_have_come_to_add_is_no_miss_and_hides_none() {
    let tenant = Tenant::on(Plane::with_accounts_and("PodNodeSelector,PodTolerationRestriction"), &role("role"));
    let (plane, namespace) = (&tenant.plane, &tenant.namespace);
    let class = json!({"metadata": {"name": "sandbox"}, "handler": "sandbox"});
    plane.must("POST", "/apis/node.k8s.io/v1/runtimeclasses", &class);
    let sandboxed = |name| {
        let mut pod = pod(name, "yes");
        (pod["metadata"]["namespace"], pod["spec"]["runtimeClassName"]) = (namespace.as_str().into(), "sandbox".into());
        pod
    };
    let try_pod =
        || plane.call("POST", &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), &sandboxed("probe"));
    wait_until("the class", || try_pod().status() == 201);
    tenant.create(sandboxed("older"));

    let limits = json!({"spec": {"limits": [{"type": "Container", "default": {"cpu": "1"}}]}});
    tenant.create(object("v1", "LimitRange", "later", limits));
    plane.shell(&format!(
        r#"kubectl create priorityclass later --value=1 --global-default
        kubectl -n {namespace} patch serviceaccount default -p '{{"imagePullSecrets": [{{"name": "later"}}]}}'
        kubectl patch runtimeclass sandbox -p '{{"scheduling": {{"nodeSelector": {{"a": "later"}}, "tolerations": [{{"key": "a", "value": "later"}}]}}}}'
        kubectl annotate namespace {namespace} scheduler.alpha.kubernetes.io/node-selector=b=later \
            scheduler.alpha.kubernetes.io/defaultTolerations='[{{"key": "b", "value": "later"}}]'"#
    ));
    wait_until("each plugin", || try_pod().json()["spec"].to_string().matches("later").count() == 6);
    tenant.create(sandboxed("newer"));
    tenant.assert_nothing_missed();

    let mut narrower = role("role");
    narrower["metadata"]["name"] = "narrower".into();
    narrower["rules"].as_array_mut().unwrap().retain(|rule| !rule.to_string().contains("limitranges"));
    let (kubeconfig, tenant) =
        (tenant.kubeconfig.clone(), Tenant { kubeconfig: plane.kubeconfig_with(&narrower), ..tenant });
    wait_until("the role", || tenant.missed().1.iter().all(|it| it.starts_with("Pod/older")));
    tenant.assert_unknown("Pod/older: you lack the permission to list limitranges, which may be what sets resources");

    let tenant = Tenant { kubeconfig, ..tenant };
    tenant.webhook.script(patching(|_| vec![add(&format!("{APP}/resources/requests/cpu"), "5m")]));
    let (found, _) = tenant.missed();
    assert!(
        ["Pod/older", "Pod/newer"].iter().all(|it| found[it]["missing"] == json!(["resources.requests.cpu in app"])),
        "{found:#}"
    );
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_pod_that_no_hook_matches_has_missed_nothing() {
    let tenant = Tenant::start();
    let full = json!({"pods": "1"});
    tenant.create(pod("web", "yes"));
    let quota = tenant.create(object("v1", "ResourceQuota", "full", json!({"spec": {"hard": full}})));
    tenant.patch(&quota, "/status", json!({"status": {"hard": full, "used": full}}));
    tenant.plane.shell("kubectl delete mutatingwebhookconfigurations --all");
    tenant.assert_nothing_missed();
}
