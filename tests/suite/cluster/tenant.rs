//! A namespace with a webhook on it, and the workloads that the tests of `failopen missed` put there.

use serde_json::{Value, json};

use super::plane::{Hook, Plane};
use super::subject::collection;
use crate::support::chart::object;
use crate::support::http::Message;
use crate::support::manifest::objects;
use crate::support::review;
use crate::support::sidecar::{Output, command, run};
use crate::support::webhook::Webhook;
use crate::support::{repository, wait_until};

/// A namespace with an Ignore hook on it, and an account that has the role in `deploy/`.
pub struct Tenant {
    pub plane: Plane,
    pub webhook: Webhook,
    pub namespace: String,
    pub kubeconfig: String,
}

impl Tenant {
    pub fn start() -> Self {
        Self::on(Plane::start(), &role("role"))
    }

    pub fn on(plane: Plane, role: &Value) -> Self {
        let webhook = Webhook::start();
        let (namespace, kubeconfig) = (plane.register(Hook::new(webhook.port, "Ignore")), plane.kubeconfig_with(role));
        Self { plane, webhook, namespace, kubeconfig }
    }

    pub fn create(&self, mut object: Value) -> Value {
        object["metadata"]["namespace"] = (&*self.namespace).into();
        self.plane.must("POST", &collection(&object, &self.namespace), &object)
    }

    pub fn patch(&self, object: &Value, subresource: &str, patch: Value) {
        let name = object["metadata"]["name"].as_str().unwrap();
        self.plane.must("PATCH", &format!("{}/{name}{subresource}", collection(object, &self.namespace)), &patch);
    }

    pub fn wait_for_pods(&self, count: usize) {
        wait_until(&format!("{count} pods"), || self.pods().len() == count);
    }

    pub fn pods(&self) -> Vec<Value> {
        self.plane.get(&collection(&review::pod(), &self.namespace)).json()["items"].as_array().unwrap().clone()
    }

    pub fn run(&self, flags: &[&str]) -> Output {
        run(command(&[]).env("KUBECONFIG", &self.kubeconfig).arg("missed").args(flags), "")
    }

    /// The workloads by their owner, and a line for each unknown.
    #[track_caller]
    pub fn missed(&self) -> (Value, Vec<String>) {
        let output = self.run(&["-o", "json"]);
        let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
        let [workloads, unknowns] = ["workloads", "unknowns"].map(|list| report[list].as_array().unwrap());
        assert_eq!(output.code, if workloads.is_empty() { 2 * i32::from(!unknowns.is_empty()) } else { 1 });
        assert!(!output.stdout.contains("hunter2") && output.stderr.is_empty(), "{}", output.stdout);
        let text = |it: &Value| it.as_str().unwrap_or_default().to_owned();
        let workloads = workloads.iter().map(|it| (text(&it["owner"]), it.clone())).collect();
        (workloads, unknowns.iter().map(|it| format!("{}: {}", text(&it["owner"]), text(&it["message"]))).collect())
    }

    #[track_caller]
    pub fn assert_nothing_missed(&self) {
        assert_eq!(self.missed(), (json!({}), vec![]));
    }

    #[track_caller]
    pub fn assert_unknown(&self, start: &str) {
        let (workloads, unknowns) = self.missed();
        assert!(workloads == json!({}) && unknowns.iter().any(|it| it.starts_with(start)), "{unknowns:?}");
    }
}

/// From a file in `deploy/missed`.
pub fn role(file: &str) -> Value {
    objects(&std::fs::read_to_string(repository(&format!("deploy/missed/{file}.yaml"))).unwrap()).remove(0)
}

pub fn add(path: &str, value: impl Into<Value>) -> Value {
    json!({"op": "add", "path": path, "value": value.into()})
}

/// A script that answers the creation of each pod with these operations.
pub fn patching(operations: impl Fn(&Value) -> Vec<Value>) -> impl Fn(&Message) -> Message {
    move |request| {
        let asked = request.json()["request"].take();
        let is_new_pod = asked["object"]["kind"] == "Pod" && asked["operation"] == "CREATE";
        if is_new_pod { review::patch(request, &json!(operations(&asked["object"]))) } else { review::allow(request) }
    }
}

/// Injects the pods that ask for it. It never looks before it adds, and one of its labels is new each time.
pub fn injector(request: &Message) -> Message {
    inject_with_label(request, &review::uid(request))
}

pub fn inject_with_label(request: &Message, label: &str) -> Message {
    let object = request.json()["request"]["object"].take();
    let is_new_pod = object["kind"] == "Pod" && request.json()["request"]["operation"] == "CREATE";
    if !is_new_pod || object["metadata"]["labels"]["inject"] != "yes" {
        return review::allow(request);
    }
    let variables = json!([{"name": "TOKEN", "value": "hunter2"}]);
    let in_each = (0..object["spec"]["containers"].as_array().unwrap().len())
        .map(|index| add(&format!("/spec/containers/{index}/env"), variables.clone()));
    let others = [
        add("/spec/containers/-", json!({"name": "proxy", "image": "proxy:1", "env": [{"name": "A", "value": "b"}]})),
        add(&format!("/metadata/labels/{label}"), json!("hunter2")),
    ];
    review::patch(request, &in_each.chain(others).collect::<Value>())
}

pub fn crash(_: &Message) -> Message {
    Message::response(500, "")
}

pub fn template(name: &str, inject: &str) -> Value {
    let spec = json!({"containers": [{"name": "app", "image": "app:1"}]});
    json!({"metadata": {"labels": {"app": name, "inject": inject}}, "spec": spec})
}

pub fn pod(name: &str, inject: &str) -> Value {
    let mut pod = object("v1", "Pod", name, json!({"spec": template(name, inject)["spec"]}));
    pod["metadata"]["labels"] = json!({"inject": inject});
    pod
}

/// With one pod, which no rollout replaces while it is not ready.
pub fn workload(kind: &str, name: &str, inject: &str) -> Value {
    let mut spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template(name, inject)});
    match kind {
        "Deployment" => spec["strategy"] = json!({"rollingUpdate": {"maxUnavailable": 0}}),
        "DaemonSet" => spec["updateStrategy"] = json!({"type": "OnDelete"}),
        "StatefulSet" => {
            let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
            spec["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
            spec["template"]["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
            spec["serviceName"] = name.into();
        }
        "Job" => {
            spec = json!({"template": template(name, inject)});
            spec["template"]["spec"]["restartPolicy"] = "Never".into();
        }
        _ => {}
    }
    object(if kind == "Job" { "batch/v1" } else { "apps/v1" }, kind, name, json!({"spec": spec}))
}

pub fn owned(mut object: Value, kind: &str, name: &str) -> Value {
    let owner = json!({"apiVersion": "batch/v1", "kind": kind, "name": name, "uid": "1", "controller": true});
    object["metadata"]["ownerReferences"] = json!([owner]);
    object
}

pub const CONTROLLERS: &str = "deployment,replicaset,statefulset,daemonset,job";
