//! Timeouts and policies, as a client of the apiserver meets them.

use std::sync::{Mutex, mpsc};

use serde_json::{Value, json};

use super::plane::{Hook, Plane};
use super::subject::{admitted, collection};
use crate::support::review::{self, bad_patch, pod};
use crate::support::sidecar::Sidecar;
use crate::support::wait_until;
use crate::support::webhook::{Act, Webhook};

fn lease() -> Value {
    json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "leader"}})
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_hung_webhook_costs_no_lease() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    let lanes = [webhook.port, sidecar.port].map(|port| plane.register(Hook::new(port, "Ignore")));
    webhook.script(|_| Act::Hang(Vec::new()));
    let lease = lease();
    let [without, with] = lanes.map(|lane| plane.call("POST", &(collection(&lease, &lane) + "?timeout=3s"), &lease));
    // A 504, or a closed connection if the handler had begun to write when the time ran out.
    assert!(without.status() >= 500, "{}", without.text());
    assert_eq!(with.status(), 201);
    assert!(with.header("warning").unwrap().contains("failopen: allowed without the webhook's answer"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn under_inherit_a_fail_hook_still_rejects_with_our_message() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let sidecar = Sidecar::start(&webhook, &[]);
    let lane = plane.register(Hook::new(sidecar.port, "Fail"));
    webhook.script(|request| review::patch(request, &bad_patch()));
    let refusal = admitted(plane.call("POST", &collection(&pod(), &lane), &pod())).unwrap_err();
    assert!(
        refusal.contains("failopen: the webhook sent a bad patch: operation 0 at /metadata/annotations/webhook-test"),
        "{refusal}"
    );
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn neither_a_short_timeout_nor_padding_gets_past_a_denial() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    let lane = plane.register(Hook::new(sidecar.port, "Ignore"));
    let pods = collection(&pod(), &lane);

    // However long the webhook thinks within the client's second, failopen does not answer for it.
    webhook.script(|_| Act::Hang(Vec::new()));
    assert!(plane.call("POST", &format!("{pods}?timeout=1s"), &pod()).status() >= 500);
    webhook.script(|request| review::deny(request, 403));
    let refusal = admitted(plane.call("POST", &format!("{pods}?timeout=1s"), &pod())).unwrap_err();
    assert!(refusal.contains("denied the request"), "{refusal}");

    // Go writes each of these as six bytes, which takes the review past 16 MiB.
    let mut padded = pod();
    padded["spec"]["containers"][0]["args"] = Value::from(vec!["<".repeat(3_000_000)]);
    let refusal = admitted(plane.call("POST", &pods, &padded)).unwrap_err();
    assert!(refusal.contains("denied the request"), "{refusal:.200}");
    sidecar.wait_for_metric("requests_total", "too_large", 1.0);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_validating_hook_has_the_requesters_whole_timeout_but_for_a_lease() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let sidecar = Sidecar::start(&webhook, &[("KUBECONFIG", &plane.admin_kubeconfig()), ("SERVICE", "default/hook")]);
    let lane = plane.register(Hook { validating: true, ..Hook::new(sidecar.port, "Ignore") });
    webhook.script(|_| Act::Close(Vec::new()));
    wait_until("the policy", || review::outcome(&sidecar.call(&review::post_to("/mutate"))) == "allowed");

    // The pod's denial is held back until the margin has ended a later call, for a lease.
    let ((called, was_called), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    webhook.script(move |request| {
        if request.json()["request"]["object"]["kind"] == "Lease" {
            return Act::Hang(Vec::new());
        }
        called.send(()).unwrap();
        let _ = released.lock().unwrap().recv();
        review::deny(request, 403).into()
    });
    let write = |object: &Value| admitted(plane.call("POST", &(collection(object, &lane) + "?timeout=5s"), object));
    std::thread::scope(|scope| {
        let denied = scope.spawn(|| write(&pod()));
        was_called.recv().unwrap();
        let lease = write(&lease());
        drop(release);
        assert_eq!(lease.err(), None);
        assert!(denied.join().unwrap().unwrap_err().contains("denied the request"));
    });
}
