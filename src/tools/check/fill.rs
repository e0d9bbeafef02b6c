//! What the apiserver and its usual plugins fill in before a webhook sees an object, as of Kubernetes 1.34.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::sidecar::config::TOKEN_FOLDER;
use crate::tools::manifest::value::{at, list_mut, set};
use crate::tools::manifest::{Container, Object, Pod};
use crate::verdict::defaults::{self, Scalar};

/// Fills in one struct, by the name of its Go type. Those inside it come afterwards.
pub(super) fn defaults(ty: &str, value: &mut Value) {
    match ty {
        "Pod" => value.get_mut("spec").into_iter().for_each(pod),
        "Secret" => secret(value),
        // The StorageObjectInUseProtection plugin adds this to a new claim, and not to a StatefulSet's template.
        "PersistentVolumeClaim" if value.pointer("/metadata/managedFields").is_some() && !Object(value).has_uid() => {
            set_absent(
                value.get_mut("metadata").unwrap_or(&mut Value::Null),
                json!({"finalizers": ["kubernetes.io/pvc-protection"]}),
            );
        }
        "DaemonSet" => add_to_metadata(value, "annotations", json!({"deprecated.daemonset.template.generation": "0"})),
        "Namespace" => {
            add_to_metadata(value, "labels", json!({"kubernetes.io/metadata.name": at(value, "/metadata/name")}))
        }
        "ReplicationController" | "Job" => inherit_labels(value),
        _ => {}
    }
    let constant = |&(field, default): &(&'static str, Scalar)| match default {
        Scalar::Text(text) => (field, json!(text)),
        Scalar::Int(number) => (field, json!(number)),
        Scalar::Bool(flag) => (field, json!(flag)),
    };
    set_absent(value, defaults::of(ty).iter().map(constant).collect());
    let others = of_pods(ty, value).or_else(|| of_workloads(ty, value)).or_else(|| of_others(ty, value));
    set_absent(value, others.unwrap_or_default());
}

/// Sets each member of `defaults` that is absent.
pub(super) fn set_absent(value: &mut Value, defaults: Value) {
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if value.get(key).is_none_or(Value::is_null) {
            set(value, key, default.clone());
        }
    }
}

fn of_pods(ty: &str, value: &Value) -> Option<Value> {
    let field = |name: &str| value.get(name);
    Some(match ty {
        "PodSpec" => {
            let account = field("serviceAccountName").or(field("serviceAccount"));
            json!({"serviceAccountName": account, "serviceAccount": account, "securityContext": {}})
        }
        "Container" | "EphemeralContainer" => {
            json!({"imagePullPolicy": defaults::pull_policy(field("image").and_then(Value::as_str).unwrap_or_default())})
        }
        "GRPCAction" => json!({"service": ""}),
        "ResourceFieldSelector" => json!({"divisor": "0"}),
        "Volume" if value.as_object()?.keys().all(|key| key == "name") => json!({"emptyDir": {}}),
        "HostPathVolumeSource" => json!({"type": ""}),
        _ => return None,
    })
}

fn of_workloads(ty: &str, value: &Value) -> Option<Value> {
    let rolls = value.get("type").is_none_or(|sort| sort == "RollingUpdate");
    Some(match ty {
        "DeploymentStrategy" | "DaemonSetUpdateStrategy" if rolls => {
            json!({"type": "RollingUpdate", "rollingUpdate": {}})
        }
        "StatefulSetUpdateStrategy" if value.get("type").is_none() => {
            json!({"type": "RollingUpdate", "rollingUpdate": {}})
        }
        "ReplicationControllerSpec" => json!({"selector": at(value, "/template/metadata/labels")}),
        "StatefulSetSpec" => json!({"serviceName": "", "persistentVolumeClaimRetentionPolicy": {}}),
        "ReplicaSetStatus" | "ReplicationControllerStatus" => json!({"replicas": 0}),
        "StatefulSetStatus" => json!({"replicas": 0, "availableReplicas": 0}),
        "DaemonSetStatus" => {
            json!({"currentNumberScheduled": 0, "numberMisscheduled": 0, "desiredNumberScheduled": 0, "numberReady": 0})
        }
        _ => return None,
    })
}

fn of_others(ty: &str, value: &Value) -> Option<Value> {
    Some(match ty {
        "ServiceSpec" => {
            let sort = value.get("type").and_then(Value::as_str).unwrap_or("ClusterIP");
            let is_external = matches!(sort, "NodePort" | "LoadBalancer") || value.get("externalIPs").is_some();
            json!({
                "type": sort,
                "sessionAffinity": "None",
                "externalTrafficPolicy": is_external.then_some("Cluster"),
                "allocateLoadBalancerNodePorts": (sort == "LoadBalancer").then_some(true),
                "internalTrafficPolicy": (sort != "ExternalName").then_some("Cluster"),
            })
        }
        "ServicePort" => json!({"targetPort": value.get("port")}),
        "PersistentVolumeClaim" => json!({"kind": "PersistentVolumeClaim", "apiVersion": "v1"}),
        "PersistentVolumeClaimStatus" => json!({"phase": "Pending"}),
        "NamespaceStatus" => json!({"phase": "Active"}),
        "NetworkPolicySpec" => {
            json!({"policyTypes": if value.get("egress").is_some() { &["Ingress", "Egress"][..] } else { &["Ingress"] }})
        }
        _ => return None,
    })
}

/// What a Pod gets and a template does not.
fn pod(spec: &mut Value) {
    let is_on_host = at(spec, "/hostNetwork") == true;
    for field in ["/containers", "/initContainers"] {
        for container in list_mut(spec, field) {
            let limits = at(container, "/resources/limits").clone();
            if let Some(resources) = container.get_mut("resources").filter(|_| limits.is_object()) {
                set_absent(resources, json!({"requests": {}}));
                resources.get_mut("requests").into_iter().for_each(|requests| set_absent(requests, limits.clone()));
            }
            list_mut(container, "/ports")
                .filter(|_| is_on_host)
                .for_each(|port| set_absent(port, json!({"hostPort": port.get("containerPort")})));
        }
    }
    let plugins = json!({"tolerations": [], "priority": 0, "preemptionPolicy": "PreemptLowerPriority"});
    set_absent(spec, json!({"enableServiceLinks": true}));
    set_absent(spec, plugins);
    let Some(Value::Array(tolerations)) = spec.get_mut("tolerations") else { return };
    for key in ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"] {
        let covers = |it: &Value| {
            it.get("key").is_none_or(|own| own == key) && it.get("effect").is_none_or(|own| own == "NoExecute")
        };
        if !tolerations.iter().any(covers) {
            tolerations
                .push(json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}));
        }
    }
}

fn add_to_metadata(object: &mut Value, field: &str, entries: Value) {
    if let Some(metadata) = object.get_mut("metadata") {
        set_absent(metadata, json!({field: {}}));
        set_absent(metadata.get_mut(field).unwrap_or(&mut Value::Null), entries);
    }
}

fn inherit_labels(workload: &mut Value) {
    let labels = json!({"labels": at(workload, "/spec/template/metadata/labels")});
    workload.get_mut("metadata").into_iter().for_each(|metadata| set_absent(metadata, labels.clone()));
    let is_job = workload.get("kind").is_some_and(|kind| kind == "Job");
    // A CronJob's template of a Job gets none of these.
    if let Some(spec) = workload.get_mut("spec").filter(|_| is_job) {
        let completions = spec.get("parallelism").is_none().then_some(1);
        let replacement = if spec.get("podFailurePolicy").is_some() { "Failed" } else { "TerminatingOrFailed" };
        set_absent(
            spec,
            json!({"parallelism": 1, "completions": completions, "backoffLimit": 6, "manualSelector": false}),
        );
        set_absent(
            spec,
            json!({"completionMode": "NonIndexed", "suspend": false, "podReplacementPolicy": replacement}),
        );
    }
}

fn secret(secret: &mut Value) {
    let texts = secret.get("stringData").and_then(Value::as_object).cloned().unwrap_or_default();
    set(secret, "stringData", Value::Null);
    set_absent(secret, json!({"type": "Opaque", "data": {}}));
    for (key, text) in texts {
        secret
            .get_mut("data")
            .into_iter()
            .for_each(|data| set(data, &key, BASE64_STANDARD.encode(text.as_str().unwrap_or_default())));
    }
}

// What the plugin ServiceAccount gives a pod. It runs again after a webhook, for the containers that the webhook added.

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
