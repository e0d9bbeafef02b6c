//! One object at each stage of its life: new, stripped of all that is optional, stored, and being deleted.

use serde_json::{Value, json};

use super::definitions::Definitions;
use super::encode::encode;
use super::fill::set_absent;
use super::review::is_built_in;
use crate::tools::manifest::value::{at, list_mut, set, set_metadata};
use crate::tools::manifest::{Object, POD, is_cluster_scoped};

const TIME: &str = "2025-01-01T00:00:00Z";
pub(super) const UID: &str = "00000000-0000-4000-8000-000000000000";
const FINALIZER: &str = "failopen.example.test/check";

/// As it comes to a webhook on a create, with the pointers of any fields that the apiserver does not know.
pub(super) fn created(given: &Value, definitions: &Definitions) -> (Value, Vec<String>) {
    let (mut object, kind) = (given.clone(), Object(given).kind_name());
    set(&mut object, "status", Value::Null);
    set_absent(&mut object, json!({"metadata": {}}));
    remove(
        &mut object,
        "/metadata",
        &[
            "uid",
            "resourceVersion",
            "generation",
            "creationTimestamp",
            "deletionTimestamp",
            "deletionGracePeriodSeconds",
        ],
    );
    // A pod gets these only once it exists.
    if kind == "Pod" {
        remove(&mut object, "/spec", &["ephemeralContainers"]);
    }
    if let Some(metadata) = object.get_mut("metadata") {
        let guess = !is_cluster_scoped(kind) && !kind.starts_with("Cluster");
        let has_namespace = definitions.of(given).map_or(guess, |version| version.is_namespaced);
        let fields = json!({"manager": "failopen", "operation": "Update", "apiVersion": Object(given).api_version(), "time": TIME, "fieldsType": "FieldsV1", "fieldsV1": {}});
        set_absent(
            metadata,
            json!({"name": metadata.get("generateName").is_none().then_some("example"), "namespace": has_namespace.then_some("default")}),
        );
        set(metadata, "managedFields", json!([fields]));
    }
    let unknown = encode(&mut object, definitions);
    (object, unknown)
}

/// Without the maps and lists that it does not need, which a webhook must not count on.
pub(super) fn bare(given: &Value, definitions: &Definitions) -> Value {
    let mut object = given.clone();
    remove(&mut object, "/metadata", &["labels", "annotations", "finalizers", "ownerReferences"]);
    let spec = match Object(given).kind_name() {
        _ if !is_built_in(given) => None,
        "Pod" => {
            object.get_mut("spec").into_iter().for_each(|spec| set(spec, "automountServiceAccountToken", false));
            Some("/spec")
        }
        "CronJob" => Some("/spec/jobTemplate/spec/template/spec"),
        "ConfigMap" | "Secret" if at(given, "/type").as_str().is_none_or(|sort| sort == "Opaque") => {
            remove(&mut object, "", &["data", "binaryData", "stringData"]);
            None
        }
        _ => Some(POD),
    };
    if let Some(spec) = spec {
        // A template's labels are what its selector matches.
        remove(&mut object, &format!("{}/metadata", spec.strip_suffix("/spec").unwrap_or_default()), &["annotations"]);
        remove(
            &mut object,
            spec,
            &["initContainers", "volumes", "tolerations", "nodeSelector", "imagePullSecrets", "affinity"],
        );
        for container in list_mut(&mut object, &format!("{spec}/containers")) {
            remove(
                container,
                "",
                &["env", "envFrom", "ports", "command", "args", "volumeMounts", "volumeDevices", "resources"],
            );
        }
    }
    created(&object, definitions).0
}

/// As etcd holds it. `given` is what the operator wrote, which may have ephemeral containers.
pub(super) fn stored(admitted: &Value, given: &Value, definitions: &Definitions) -> Value {
    let (mut object, kind) = (admitted.clone(), Object(admitted).kind_name());
    let name = json!(format!("{}x7k2p", at(admitted, "/metadata/generateName").as_str().unwrap_or_default()));
    let mut fill_at = |pointer: &str, defaults| {
        object.pointer_mut(pointer).into_iter().zip([defaults]).for_each(|(it, defaults)| set_absent(it, defaults))
    };
    fill_at(
        "/metadata",
        json!({"name": name, "uid": UID, "resourceVersion": "1", "generation": 1, "creationTimestamp": TIME}),
    );
    match (Object(admitted).api_version(), kind) {
        ("v1", "Pod") => {
            fill_at("/spec", json!({"ephemeralContainers": at(given, "/spec/ephemeralContainers")}));
            fill_at("/status", json!({"phase": "Pending"}));
        }
        ("batch/v1", "Job") if at(admitted, "/spec/manualSelector") != true => {
            let name = admitted.pointer("/metadata/name").unwrap_or(&name);
            fill_at("/spec", json!({"selector": {"matchLabels": {"batch.kubernetes.io/controller-uid": UID}}}));
            fill_at("/spec/template/metadata", json!({"labels": {}}));
            fill_at("/spec/template/metadata/labels", job_labels(name.as_str().unwrap_or_default()));
        }
        ("v1", "Service") if at(admitted, "/spec/type") != "ExternalName" => {
            let address = at(admitted, "/spec/clusterIP").as_str().unwrap_or("192.0.2.1");
            fill_at(
                "/spec",
                json!({"clusterIP": address, "clusterIPs": [address], "ipFamilies": ["IPv4"], "ipFamilyPolicy": "SingleStack"}),
            );
        }
        _ => {}
    }
    encode(&mut object, definitions);
    object
}

/// The update that removes the finalizers during deletion: the new object, and the old one.
pub(super) fn finalized(stored: &Value) -> (Value, Value) {
    let mut new = stored.clone();
    new.get_mut("metadata")
        .into_iter()
        .for_each(|it| set_absent(it, json!({"deletionTimestamp": TIME, "deletionGracePeriodSeconds": 0})));
    let mut old = new.clone();
    set_metadata(&mut new, "finalizers", Value::Null);
    let others = at(stored, "/metadata/finalizers").as_array().into_iter().flatten().cloned();
    set_metadata(&mut old, "finalizers", Value::from_iter(others.chain([FINALIZER.into()])));
    (new, old)
}

/// What the apiserver adds to the template of the Job with this name.
pub(super) fn job_labels(name: &str) -> Value {
    json!({"batch.kubernetes.io/controller-uid": UID, "controller-uid": UID, "batch.kubernetes.io/job-name": name, "job-name": name})
}

fn remove(object: &mut Value, pointer: &str, fields: &[&str]) {
    if let Some(map) = object.pointer_mut(pointer) {
        fields.iter().for_each(|field| set(map, field, Value::Null));
    }
}
