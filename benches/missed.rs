//! The time and memory of `failopen missed` as a cluster grows. It needs `KUBEBUILDER_ASSETS`.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/cluster/plane.rs"]
mod plane;
#[allow(dead_code, reason = "shared with the other benchmarks")]
mod process;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::thread;

use serde_json::{Value, json};

use plane::{Hook, Plane};
use support::http::Message;
use support::review;
use support::sidecar::command;
use support::webhook::Webhook;

const WRITERS: usize = 8;
const REPLICAS: usize = 10;

fn main() {
    println!("| Pods | Owners | Seconds | Peak, MiB |\n{}|", "| --- ".repeat(4));
    for (is_bare, sizes) in [(false, &[2_500, 5_000, 10_000, 20_000][..]), (true, &[10_000])] {
        let (plane, webhook) = (Plane::start(), Webhook::start());
        let (namespace, mut filled) = (plane.register(Hook::new(webhook.port, "Ignore")), 0);
        for &pods in sizes {
            webhook.script(review::allow);
            thread::scope(|scope| {
                for first in 0..WRITERS {
                    let (plane, namespace) = (&plane, &namespace);
                    let indices = (filled / REPLICAS + first..pods / REPLICAS).step_by(WRITERS);
                    scope.spawn(move || indices.for_each(|index| create_workload(plane, namespace, index, is_bare)));
                }
            });
            filled = pods;
            // Every pod lacks the sidecar, so every dry run is made twice.
            webhook.script(inject);
            let mut runs: Vec<_> = (0..3).map(|_| measure(&plane, pods)).collect();
            runs.sort_by(|a, b| a.0.total_cmp(&b.0));
            let owners = if is_bare { "None".to_owned() } else { format!("{} Deployments", pods / REPLICAS) };
            println!("| {pods} | {owners} | {:.1} | {:.0} |", runs[1].0, runs[1].1);
        }
    }
}

fn inject(request: &Message) -> Message {
    let sidecar = json!({"name": "injected", "image": "proxy:1"});
    review::patch(request, &json!([{"op": "add", "path": "/spec/containers/-", "value": sidecar}]))
}

fn create_workload(plane: &Plane, namespace: &str, index: usize, is_bare: bool) {
    let (name, labels) = (format!("web-{index}"), json!({"app": format!("web-{index}")}));
    let variables: Vec<_> =
        (0..20).map(|it| json!({"name": format!("SETTING_{it}"), "value": "x".repeat(40)})).collect();
    let mounts = json!([{"name": "scratch", "mountPath": "/scratch"}]);
    let container = |name| json!({"name": name, "image": "app:1", "env": variables, "volumeMounts": mounts});
    let spec = json!({"containers": [container("app"), container("helper")], "volumes": [{"name": "scratch"}]});
    let mut pod = json!({"metadata": {"labels": labels}, "spec": spec});
    let (spec, mut owners) = (json!({"selector": {"matchLabels": labels}, "template": pod}), json!([]));
    for kind in ["Deployment", "ReplicaSet"].into_iter().filter(|_| !is_bare) {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/{}s", kind.to_lowercase());
        let stored =
            plane.must("POST", &path, &json!({"metadata": {"name": name, "ownerReferences": owners}, "spec": spec}));
        let uid = &stored["metadata"]["uid"];
        owners = json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": true}]);
    }
    pod["metadata"]["ownerReferences"] = owners;
    pod["metadata"]["generateName"] = format!("{name}-").into();
    (0..REPLICAS).for_each(|_| drop(plane.must("POST", &format!("/api/v1/namespaces/{namespace}/pods"), &pod)));
}

/// Seconds, and MiB.
fn measure(plane: &Plane, pods: usize) -> (f64, f64) {
    let mut missed = command(&[]);
    let (measured, output) =
        process::time_and_peak(missed.args(["missed", "-o", "json"]).env("KUBECONFIG", plane.admin_kubeconfig()));
    let report: Value = serde_json::from_str(&output).unwrap();
    let found = report["workloads"].as_array().unwrap().iter().map(|row| row["pods"].as_array().unwrap().len());
    assert_eq!((found.sum::<usize>(), &report["unknowns"]), (pods, &json!([])));
    measured
}
