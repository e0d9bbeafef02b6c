//! Pods that webhooks often get wrong, for an author who gives none.

use serde_json::{Value, json};

use crate::tools::manifest::value::set;

/// `hardened` ones meet the restricted Pod Security level, so that only a patch can break it.
pub(crate) fn samples(hardened: bool) -> Vec<Value> {
    let container = |name: &str, more: Value| {
        let mut container = json!({"name": name, "image": format!("{name}:1")});
        let context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        set(&mut container, "securityContext", hardened.then_some(context));
        super::fill::set_absent(&mut container, more);
        container
    };
    let pod = |metadata: Value, mut spec: Value| {
        let context = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        super::fill::set_absent(
            &mut spec,
            json!({"containers": [container("app", json!({}))], "securityContext": hardened.then_some(context)}),
        );
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let named =
        |name: &str| json!({"name": name, "labels": {"app": "web"}, "annotations": {"example.test/note": "sample"}});
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d4f", "uid": "1", "controller": true});
    vec![
        pod(json!({"name": "no-labels"}), json!({})),
        pod(json!({"generateName": "web-5d4f-", "labels": {"app": "web"}, "ownerReferences": [owner]}), json!({})),
        pod(
            named("native-sidecar"),
            json!({"initContainers": [container("helper", json!({"restartPolicy": "Always"}))]}),
        ),
        pod(named("ephemeral-container"), json!({"ephemeralContainers": [container("debugger", json!({}))]})),
    ]
}
