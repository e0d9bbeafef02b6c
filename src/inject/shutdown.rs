//! The order in which a pod stops: failopen drains, and only then does the webhook get its SIGTERM.

use serde_json::{Value, json};

use super::edit;
use super::record::Slot;
use crate::manifest::value::set;
use crate::manifest::{Container, Pod, PreStop};
use crate::telemetry::admin::DRAINED;

/// Seconds without a call, by which the pod has left the Service: kube-proxy syncs each second.
const QUIET: u64 = 2;
/// A preStop whose length cannot be seen is taken to last this long.
const UNKNOWN_PRE_STOP: u64 = 15;

/// Seconds of quiet to wait for, and of serving in all. `webhook` is `None` if it is in another pod.
///
/// A preStop of the webhook's own says how long calls may go on coming, so failopen outlasts it.
pub(super) fn delay_and_timeout(pod: Pod<'_>, webhook: Option<Container<'_>>) -> (u64, u64) {
    let grace = pod.grace_seconds().min(86_400);
    let delay = match webhook.map(Container::pre_stop) {
        None => 5,
        Some(None) => QUIET,
        Some(Some(PreStop::Sleep { seconds })) => seconds.saturating_add(1).max(QUIET),
        Some(Some(PreStop::Other)) => UNKNOWN_PRE_STOP + 1,
    };
    let timeout = grace.saturating_sub((grace / 6).clamp(1, 5)).max(delay).min(grace.saturating_sub(1));
    (delay.min(timeout), timeout)
}

/// A native sidecar gets its SIGTERM last, but its preStop runs at once.
pub(super) fn native_lifecycle() -> Value {
    json!({"preStop": {"exec": {"command": ["failopen", "drain"]}}})
}

/// The kubelet makes the request, so the webhook's image needs no program for it. `None` if it has a preStop already.
pub(super) fn hold(webhook: &mut Value, admin: u16) -> Option<Slot> {
    let hook = json!({"httpGet": {"path": DRAINED, "port": admin}});
    let is_free = Container(webhook).pre_stop().is_none();
    is_free.then(|| edit::fill(webhook, "lifecycle", json!({}), |lifecycle| set(lifecycle, "preStop", hook)))
}

/// A preStop that someone has put in the place of ours stays.
pub(super) fn release(webhook: &mut Value, slot: Slot) {
    edit::vacate(webhook, "lifecycle", slot, |lifecycle| {
        if lifecycle.pointer("/preStop/httpGet/path").is_some_and(|path| path == DRAINED) {
            set(lifecycle, "preStop", Value::Null);
        }
    });
}
