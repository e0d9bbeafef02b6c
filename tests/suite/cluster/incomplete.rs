//! One webhook adds a mount, and another its volume.

use serde_json::{Value, json};

use super::plane::{Hook, Plane};
use super::subject::{admitted, collection};
use crate::hazards::add;
use crate::incomplete::mount;
use crate::support::http::Message;
use crate::support::review::{self, pod};
use crate::support::sidecar::Sidecar;
use crate::support::wait_until;
use crate::support::webhook::Webhook;

fn webhooks() -> [Webhook; 2] {
    let [mounts, provides] = [Webhook::start(), Webhook::start()];
    mounts.script(|request| if is_pod(request) { review::patch(request, &mount()) } else { review::allow(request) });
    provides.script(|request| {
        let volume = add("/spec/volumes", json!([{"name": "shared", "emptyDir": {}}]));
        if request.text().contains("/shared") { review::patch(request, &volume) } else { review::allow(request) }
    });
    [mounts, provides]
}

fn is_pod(request: &Message) -> bool {
    request.json()["request"]["kind"]["kind"] == "Pod"
}

/// Whether the pod has the mount, or why it was refused.
fn create(plane: &Plane, namespace: &str) -> Result<bool, String> {
    let created = admitted(plane.call("POST", &(collection(&pod(), namespace) + "?dryRun=All"), &pod()))?;
    Ok(created["spec"]["containers"][0]["volumeMounts"] != Value::Null)
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_pod_gets_both_under_either_policy() {
    let (plane, [mounts, provides]) = (Plane::start(), webhooks());
    let sidecar = Sidecar::start(&mounts, &[]);
    for policy in ["Fail", "Ignore"] {
        let lane = plane.register(Hook::new(sidecar.port, policy));
        plane.register_in(&lane, Hook::new(provides.port, "Fail"));
        assert_eq!(create(&plane, &lane), Ok(true), "{policy}");
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn with_service_the_patch_is_bad_only_where_no_webhook_can_follow() {
    let (plane, [mounts, provides]) = (Plane::start(), webhooks());
    let (kubeconfig, port) = (plane.admin_kubeconfig(), crate::support::free_port());
    let (service, listen) = (format!("default/hook:{port}"), format!("127.0.0.1:{port}"));
    let sidecar =
        Sidecar::start(&mounts, &[("KUBECONFIG", &kubeconfig), ("SERVICE", &service), ("LISTEN_ADDR", &listen)]);
    let ours = || Hook::new(sidecar.port, "Ignore");
    let other = |reinvocation_policy| Hook { reinvocation_policy, ..Hook::new(provides.port, "Fail") };

    let [after, reinvoked, before] = [ours(), other(Some("IfNeeded")), other(None)].map(|hook| plane.register(hook));
    plane.register_in(&after, other(None));
    plane.register_in(&reinvoked, ours());
    plane.register_in(&before, ours());
    // The sidecar has seen every hook once it acts on the last.
    wait_until("the mount to be dropped", || {
        let created = plane.call("POST", &(collection(&pod(), &before) + "?dryRun=All"), &pod());
        created.header("warning").is_some_and(|warning| warning.contains("dropped the webhook's patch"))
    });
    assert_eq!([after, reinvoked, before].map(|lane| create(&plane, &lane)), [Ok(true), Ok(true), Ok(false)]);
}
