//! Hazards, against the harm that the apiserver and the Deployment controller then show.

use serde_json::{Value, json};

use super::plane::{Hook, Plane};
use super::subject::{collection, subjects};
use crate::hazards::add;
use crate::support::sidecar::Sidecar;
use crate::support::webhook::Webhook;
use crate::support::{review, wait_for, wait_until};

/// Makes a Deployment whose ReplicaSets get this patch. Says whether it settles on one, and if a hazard was counted.
fn roll_out(plane: &Plane, patch: Value, dropped: &str) -> (bool, bool) {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("DROP_HAZARDS", dropped)]);
    let lane = plane.register(Hook::new(sidecar.port, "Ignore"));
    webhook.script(move |request| {
        if request.json()["request"]["kind"]["kind"] == "ReplicaSet" {
            review::patch(request, &patch)
        } else {
            review::allow(request)
        }
    });
    let mut deployment = subjects()["deployment"].take();
    deployment["spec"]["replicas"] = 0.into();
    deployment["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "1"}});
    let path = format!("{}/{}", collection(&deployment, &lane), deployment["metadata"]["name"].as_str().unwrap());
    plane.must("POST", &collection(&deployment, &lane), &deployment);
    let is_settled = wait_for("a second ReplicaSet, or the controller's second look at the first", || {
        let status = plane.get(&path).json()["status"].take();
        let sets = plane.get(&format!("/apis/apps/v1/namespaces/{lane}/replicasets")).json()["items"].take();
        // A new minReadySeconds has the controller look for its ReplicaSet again, and is copied to the one it finds.
        plane.must("PATCH", &path, &json!({"spec": {"minReadySeconds": sets.as_array().unwrap().len()}}));
        let is_found_again = sets[0]["spec"]["minReadySeconds"] == 1 && sets[1].is_null();
        (is_found_again || !status["collisionCount"].is_null()).then(|| status["collisionCount"].is_null())
    });
    plane.must("DELETE", &path, &Value::Null);
    (is_settled, sidecar.metric("hazards_total", "replica_set_template") > 0.0)
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_replica_set_patch_is_a_hazard_exactly_when_the_controller_loops() {
    let plane = Plane::start();
    let _controllers = plane.start_controllers("deployment,replicaset");
    let in_container = |field, value| add(&format!("/spec/template/spec/containers/0/{field}"), value);
    for (patch, loops) in [
        (in_container("image", json!("cache.example.test/app:1")), true),
        (add("/spec/template/metadata/annotations", json!({"seen": "yes"})), true),
        (add("/spec/template/spec/schedulingGates", json!([{"name": "example.test/wait"}])), true),
        (add("/metadata/labels/seen", json!("yes")), false),
        (in_container("resources", json!({"limits": {"cpu": "1000m"}})), false),
        (in_container("envFrom", json!([])), false),
        (in_container("misspelt", json!(1)), false),
        (json!([{"op": "remove", "path": "/spec/template/spec/dnsPolicy"}]), false),
    ] {
        assert_eq!(roll_out(&plane, patch.clone(), ""), (!loops, loops), "{patch}");
    }
    assert_eq!(roll_out(&plane, in_container("image", json!("app:2")), "replica_set_template"), (true, true));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn an_object_whose_finalizer_is_put_back_stays_until_the_hazard_is_dropped() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    for (dropped, status) in [("", 200), ("finalizer_restored", 404)] {
        let sidecar = Sidecar::start(&webhook, &[("DROP_HAZARDS", dropped)]);
        webhook.script(review::allow);
        let maps = format!("/api/v1/namespaces/{}/configmaps", plane.register(Hook::new(sidecar.port, "Ignore")));
        let finalizers = json!(["example.test/hold"]);
        plane.must("POST", &maps, &json!({"metadata": {"name": "a", "finalizers": finalizers}}));
        plane.must("DELETE", &format!("{maps}/a"), &Value::Null);
        webhook.script(move |request| {
            if request.json()["request"]["operation"] == "UPDATE" {
                review::patch(request, &add("/metadata/finalizers", finalizers.clone()))
            } else {
                review::allow(request)
            }
        });
        plane.must("PATCH", &format!("{maps}/a"), &json!({"metadata": {"finalizers": null}}));
        assert_eq!(plane.get(&format!("{maps}/a")).status(), status);
        wait_until("the count", || sidecar.metric("hazards_total", "finalizer_restored") > 0.0);
    }
}
