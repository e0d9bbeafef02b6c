//! What the plugin ServiceAccount gives a pod. It runs again after a webhook, for the containers that the webhook added.

use serde_json::{Value, json};

use super::fill::set_absent;
use crate::sidecar::config::TOKEN_FOLDER;
use crate::tools::manifest::value::{list_mut, set};
use crate::tools::manifest::{Container, Pod};

const VOLUME_PREFIX: &str = "kube-api-access-";

pub(super) fn admit(spec: &mut Value) {
    set_absent(spec, json!({"serviceAccountName": Pod(spec).service_account()}));
    if Pod(spec).automounts_token() == Some(false) {
        return;
    }
    let existing = Pod(spec).volumes().map(|it| it.name().to_owned()).find(|name| name.starts_with(VOLUME_PREFIX));
    let (name, mut is_mounted) = (existing.clone().unwrap_or(format!("{VOLUME_PREFIX}x7k2p")), false);
    for field in ["/initContainers", "/containers"] {
        for container in list_mut(spec, field).filter(|it| Container(it).mounts().all(|it| it.path() != TOKEN_FOLDER)) {
            append(container, "volumeMounts", json!({"name": name, "readOnly": true, "mountPath": TOKEN_FOLDER}));
            is_mounted = true;
        }
    }
    if is_mounted && existing.is_none() {
        let namespace = json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
        let sources = json!([
            {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [namespace]}},
        ]);
        append(spec, "volumes", json!({"name": name, "projected": {"sources": sources}}));
    }
}

fn append(owner: &mut Value, field: &str, item: Value) {
    match owner.get_mut(field) {
        Some(Value::Array(items)) => items.push(item),
        None | Some(Value::Null) => set(owner, field, json!([item])),
        // The checks refuse such an object, and name the field.
        Some(_) => {}
    }
}
