//! The pod that a workload's controller would create.

use serde_json::{Value, json};

use super::fill::set_absent;
use super::stages::{UID, job_labels};
use crate::tools::manifest::value::{at, list, set};
use crate::tools::manifest::{ANNOTATIONS, LABELS, Object, POD_INDEX_LABEL, POD_NAME_LABEL, REVISION_LABEL, Volume};

const HASH: &str = "5d4f8c7b6";

/// `None` if the object is no workload.
pub(crate) fn pod_of(workload: &Value) -> Option<Value> {
    let object = Object(workload);
    let own = Some(object.name()).filter(|name| !name.is_empty()).unwrap_or("example");
    let (kind, name, labels) = match (object.api_version(), object.kind_name()) {
        ("apps/v1", "Deployment") => ("ReplicaSet", format!("{own}-{HASH}"), json!({"pod-template-hash": HASH})),
        ("apps/v1", kind @ "ReplicaSet") | ("v1", kind @ "ReplicationController") => (kind, own.to_owned(), json!({})),
        ("apps/v1", kind @ "DaemonSet") => {
            (kind, own.to_owned(), json!({REVISION_LABEL: HASH, "pod-template-generation": "1"}))
        }
        ("apps/v1", kind @ "StatefulSet") => {
            let (revision, pod) = (format!("{own}-{HASH}"), format!("{own}-0"));
            (kind, own.to_owned(), json!({REVISION_LABEL: revision, POD_NAME_LABEL: pod, POD_INDEX_LABEL: "0"}))
        }
        ("batch/v1", "Job") => ("Job", own.to_owned(), job_labels(own)),
        ("batch/v1", "CronJob") => ("Job", format!("{own}-29000000"), job_labels(&format!("{own}-29000000"))),
        _ => return None,
    };
    let template = workload.pointer("/spec/template").or(workload.pointer("/spec/jobTemplate/spec/template"))?;
    let mut all_labels = Value::from(at(template, LABELS).as_object().cloned().unwrap_or_default());
    set_absent(&mut all_labels, labels);
    let owner = json!({"apiVersion": object.api_version(), "kind": kind, "name": name, "uid": UID, "controller": true, "blockOwnerDeletion": true});
    let mut metadata = json!({
        "generateName": format!("{name}-"),
        "namespace": at(workload, "/metadata/namespace"),
        "labels": all_labels,
        "annotations": at(template, ANNOTATIONS),
        "finalizers": (kind == "Job").then_some(["batch.kubernetes.io/job-tracking"]),
        "ownerReferences": [owner],
    });
    let mut spec = at(template, "/spec").clone();
    if kind == "StatefulSet" {
        set(&mut metadata, "name", format!("{own}-0"));
        give_identity(workload, &format!("{own}-0"), &mut spec);
    }
    Some(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

/// A StatefulSet's pod has a host name and claims of its own.
fn give_identity(stateful_set: &Value, pod: &str, spec: &mut Value) {
    let claims: Vec<_> = list(stateful_set, "/spec/volumeClaimTemplates").map(|claim| Object(claim).name()).collect();
    let volume = |claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": format!("{claim}-{pod}")}});
    let others = list(spec, "/volumes").filter(|volume| !claims.contains(&Volume(volume).name())).cloned();
    let volumes: Value = claims.iter().map(volume).chain(others).collect();
    set(spec, "volumes", volumes);
    set(spec, "hostname", pod);
    set(spec, "subdomain", at(stateful_set, "/spec/serviceName").clone());
}
