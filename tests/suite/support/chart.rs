//! Small manifests for one fault each, and the commands that `inject` prints for them.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::manifest::{named, pod, setting};
use super::sidecar::{Output, run};

/// A Service, a Deployment and a mutating Ignore hook, all called `name`, in the namespace `demo`.
///
/// `container` and `pod` are merged into the webhook's container and its pod's spec.
pub fn chart(name: &str, container: Value, pod: Value) -> Vec<Value> {
    let mut webhook = json!({
        "name": "webhook",
        "image": "webhook:1",
        "ports": [{"name": "https", "containerPort": 9443}],
        "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
    });
    json_patch::merge(&mut webhook, &container);
    let mut spec = json!({"containers": [webhook], "volumes": [secret_volume("tls", &format!("{name}-tls"), false)]});
    json_patch::merge(&mut spec, &pod);
    let labels = json!({"app": name});
    let deployment =
        json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
    vec![service(name, name, 9443), object("apps/v1", "Deployment", name, json!({"spec": deployment})), hook(name)]
}

/// A chart whose webhook mounts nothing.
pub fn unmounted(name: &str, mut container: Value) -> Vec<Value> {
    container["volumeMounts"] = Value::Null;
    chart(name, container, json!({"volumes": null}))
}

pub fn plain() -> Vec<Value> {
    chart("hook", json!({}), json!({}))
}

pub fn object(api_version: &str, kind: &str, name: &str, fields: Value) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": "demo"}});
    json_patch::merge(&mut object, &fields);
    object
}

pub fn service(name: &str, app: &str, target: u16) -> Value {
    object(
        "v1",
        "Service",
        name,
        json!({"spec": {"selector": {"app": app}, "ports": [{"port": 443, "targetPort": target}]}}),
    )
}

pub fn hook(service: &str) -> Value {
    let webhook = json!({
        "name": format!("{service}.example.test"),
        "failurePolicy": "Ignore",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": "demo", "name": service, "path": "/mutate"}},
    });
    let fields = json!({"metadata": {"namespace": null}, "webhooks": [webhook]});
    object("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", service, fields)
}

pub fn validating(mut hook: Value) -> Value {
    hook["kind"] = "ValidatingWebhookConfiguration".into();
    hook
}

pub fn secret(name: &str, data: Value) -> Value {
    object("v1", "Secret", name, json!({"stringData": data}))
}

pub fn secret_volume(name: &str, secret: &str, is_optional: bool) -> Value {
    json!({"name": name, "secret": {"secretName": secret, "optional": is_optional}})
}

/// The chart and some more objects, as a stream of YAML documents.
pub fn text(chart: &[Value], more: &[Value]) -> String {
    chart.iter().chain(more).map(|object| format!("---\n{object}\n")).collect()
}

/// The `secret` of the volume that a container of a Deployment takes its certificate from.
#[track_caller]
pub fn served_secret(output: &str, deployment: &str, container: &str) -> Value {
    let pod = pod(output, "Deployment", deployment);
    let sidecar = named(&pod["containers"], container);
    let path = ["TLS_DIR", "TLS_CA_DIR", "TLS_CERT"].map(|name| setting(sidecar, name)).concat();
    let mounts = sidecar["volumeMounts"].as_array().unwrap();
    let mount = mounts.iter().find(|mount| path.starts_with(mount["mountPath"].as_str().unwrap())).unwrap();
    named(&pod["volumes"], mount["name"].as_str().unwrap())["secret"].clone()
}

/// The command that a report ends with.
pub fn next_command(output: &Output) -> Option<&str> {
    output.stderr.lines().last().filter(|line| line.starts_with("failopen inject "))
}

/// Has a real shell run the command that a report ends with, which must succeed.
#[track_caller]
pub fn run_next(output: &Output, input: &str) -> Output {
    let command = next_command(output).unwrap_or_else(|| panic!("no command in: {}", output.stderr));
    let path = Path::new(env!("CARGO_BIN_EXE_failopen")).parent().unwrap();
    let next = run(Command::new("/bin/sh").env_clear().env("PATH", path).args(["-c", command]), input);
    assert_eq!(next.code, 0, "{command}: {}", next.stderr);
    next
}
