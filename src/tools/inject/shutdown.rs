//! The order in which a pod stops: failopen drains, and only then does the webhook get its SIGTERM.

use serde_json::{Value, json};

use super::edit;
use super::record::Slot;
use crate::sidecar::telemetry::admin::DRAINED;
use crate::tools::manifest::value::{at, set};
use crate::tools::manifest::{Container, Pod, PreStop};

/// Seconds without a call, by which the pod has left the Service: kube-proxy syncs each second.
const QUIET: u64 = 2;
/// A preStop whose length cannot be seen is taken to last this long.
const UNKNOWN_PRE_STOP: u64 = 15;

/// Seconds of quiet to wait for, and of serving in all. `webhook` is `None` if it is in another pod.
///
/// A preStop of the webhook's own says how long calls may go on coming, so failopen outlasts it.
pub(super) fn delay_and_timeout(pod: Pod<'_>, webhook: Option<Container<'_>>) -> (u64, u64) {
    let grace = pod.grace_seconds().min(86_400);
    let delay = match webhook.map(own_pre_stop) {
        None => 5,
        Some(None) => QUIET,
        Some(Some(PreStop::Sleep { seconds })) => seconds.saturating_add(1).max(QUIET),
        Some(Some(PreStop::Other)) => UNKNOWN_PRE_STOP + 1,
    };
    let timeout = grace.saturating_sub((grace / 6).clamp(1, 5)).max(delay).min(grace.saturating_sub(1));
    (delay.min(timeout), timeout)
}

/// The shortest grace period in which the wait for quiet fits, with a second for calls and one to exit.
pub(super) fn least_grace_seconds(webhook: Container<'_>) -> u64 {
    match own_pre_stop(webhook) {
        Some(PreStop::Sleep { seconds }) => seconds.max(QUIET).saturating_add(2),
        _ => QUIET + 2,
    }
}

/// The webhook's preStop, unless that is ours.
pub(super) fn own_pre_stop(webhook: Container<'_>) -> Option<PreStop> {
    webhook.pre_stop().filter(|_| held_by(webhook).is_none())
}

/// The admin port of the sidecar that the webhook's preStop waits for.
pub(super) fn held_by(webhook: Container<'_>) -> Option<u16> {
    let get = at(webhook.0, "/lifecycle/preStop/httpGet");
    at(get, "/port").as_u64().filter(|_| at(get, "/path") == DRAINED)?.try_into().ok()
}

/// A native sidecar gets its SIGTERM last, but its preStop runs at once.
pub(super) fn native_lifecycle() -> Value {
    json!({"preStop": {"exec": {"command": ["failopen", "drain"]}}})
}

/// Has the webhook's preStop wait for this sidecar, unless it has one of its own. The kubelet makes the request, so the
/// webhook's image needs no program for it.
///
/// A container has only one preStop, so a later sidecar takes it over, and waits for the earlier one in its turn.
pub(super) fn hold(webhook: &mut Value, admin: u16, is_on_host_network: bool) -> Option<Slot> {
    let mut get = json!({"path": DRAINED, "port": admin});
    // On the host's network, the kubelet knows no address for a pod that is stopping (kubernetes/kubernetes#134285).
    set(&mut get, "host", is_on_host_network.then_some("127.0.0.1"));
    let is_free = own_pre_stop(Container(webhook)).is_none();
    is_free.then(|| edit::fill(webhook, "lifecycle", json!({}), |it| set(it, "preStop", json!({"httpGet": get}))))
}

/// A preStop that someone has put in the place of ours stays.
pub(super) fn release(webhook: &mut Value, slot: Slot) {
    edit::vacate(webhook, "lifecycle", slot, |lifecycle| {
        if lifecycle.pointer("/preStop/httpGet/path").is_some_and(|path| path == DRAINED) {
            set(lifecycle, "preStop", Value::Null);
        }
    });
}
