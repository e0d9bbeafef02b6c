//! Puts a patch to the real apiserver, with no sidecar, and then puts the same review and patch to the sidecar.

use std::sync::Arc;

use serde_json::{Value, json};

use super::plane::{Hook, NODE_TOKEN, Plane, TOKEN};
use crate::support::http::{Connection, Message};
use crate::support::sidecar::{Settings, Sidecar};
use crate::support::webhook::Webhook;
use crate::support::{repository, review, wait_until};

pub struct Bench {
    pub plane: Plane,
    pub webhook: Webhook,
    pub sidecar: Sidecar,
    pub namespace: String,
    connection: Connection,
}

/// A request that passes when it is not patched, and can be sent again and again.
pub struct Subject {
    token: &'static str,
    method: &'static str,
    path: String,
    body: Value,
    /// What the webhook is sent for it.
    pub review: Arc<Message>,
}

/// The entries of `tests/cases/subjects.json`.
pub fn subjects() -> Value {
    serde_json::from_slice(&std::fs::read(repository("tests/cases/subjects.json")).unwrap()).unwrap()
}

pub fn collection(object: &Value, namespace: &str) -> String {
    let api_version = object["apiVersion"].as_str().unwrap();
    let root = if api_version == "v1" { "api" } else { "apis" };
    format!("/{root}/{api_version}/namespaces/{namespace}/{}s", object["kind"].as_str().unwrap().to_lowercase())
}

impl Bench {
    pub fn start(settings: Settings<'_>) -> Self {
        Self::on(Plane::start(), settings)
    }

    /// `KUBECONFIG` is `admin`, or else that of an account with no role.
    pub fn on(plane: Plane, settings: Settings<'_>) -> Self {
        let webhook = Webhook::start();
        plane.must("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &subjects()["definition"]);
        wait_until("the definition", || plane.get("/openapi/v3/apis/example.test/v1").status() == 200);
        let is_admin = settings.contains(&("KUBECONFIG", "admin"));
        let kubeconfig = if is_admin { plane.admin_kubeconfig() } else { plane.unprivileged_kubeconfig() };
        // No other webhook follows this one.
        let settings: Vec<_> = [("DROP_HAZARDS", "incomplete")]
            .iter()
            .chain(settings)
            .map(|&(name, value)| (name, if name == "KUBECONFIG" { &*kubeconfig } else { value }))
            .collect();
        let sidecar = Sidecar::start(&webhook, &settings);
        Self {
            namespace: plane.register(Hook::new(webhook.port, "Fail")),
            connection: sidecar.connect(),
            plane,
            webhook,
            sidecar,
        }
    }

    /// `name` is an object's, and then perhaps `:update`, `:finalize`, `:attach`, `:kubelet` or a subresource.
    pub fn subject(&self, name: &str) -> Subject {
        let (object, action) = name.split_once(':').unwrap_or((name, "create"));
        let mut body = subjects()[object].clone();
        assert!(body.is_object(), "no subject {object}");
        if action != "create" {
            body["metadata"]["name"] = name.replace(':', "-").into();
        }
        let collection = collection(&body, &self.namespace);
        let item = format!("{collection}/{}", body["metadata"]["name"].as_str().unwrap());
        self.webhook.script(review::allow);
        if action == "finalize" {
            body["metadata"]["finalizers"] = json!(["example.test/a", "example.test/b"]);
        }
        if !matches!(action, "create" | "kubelet") {
            body = self.plane.must("POST", &collection, &body);
        }
        let (method, path) = match action {
            "create" => ("POST", format!("{collection}?dryRun=All")),
            "kubelet" => {
                let uid = self.plane.must("POST", "/api/v1/nodes", &json!({"metadata": {"name": "node"}}))["metadata"]
                    ["uid"]
                    .take();
                body["metadata"]["ownerReferences"] =
                    json!([{"apiVersion": "v1", "kind": "Node", "name": "node", "uid": uid, "controller": true}]);
                let path = format!("{collection}?dryRun=All");
                // NodeRestriction looks the Node up in a cache, which follows the write.
                wait_until("the plugin to know the Node", || {
                    self.plane.call_as(NODE_TOKEN, "POST", &path, &body).status() == 201
                });
                ("POST", path)
            }
            "scale" => {
                body = self.plane.must("GET", &format!("{item}/scale"), &Value::Null);
                ("PUT", format!("{item}/scale?dryRun=All"))
            }
            "eviction" | "token" => {
                body = json!({"metadata": {"name": body["metadata"]["name"]}});
                ("POST", format!("{item}/{action}?dryRun=All"))
            }
            "update" => ("PUT", format!("{item}?dryRun=All")),
            "attach" => ("POST", format!("{item}/attach?container=app&stdout=true")),
            "finalize" => {
                body = self.plane.must("DELETE", &item, &Value::Null);
                body["metadata"]["finalizers"] = json!(["example.test/b"]);
                ("PUT", format!("{item}?dryRun=All"))
            }
            "ephemeralcontainers" => {
                let path = format!("{item}/{action}");
                body["spec"]["ephemeralContainers"] = json!([{"name": "first", "image": "debug:1"}]);
                body = self.plane.must("PUT", &path, &body);
                body["spec"]["ephemeralContainers"]
                    .as_array_mut()
                    .unwrap()
                    .push(json!({"name": "second", "image": "debug:1"}));
                ("PUT", path + "?dryRun=All")
            }
            subresource => ("PUT", format!("{item}/{subresource}?dryRun=All")),
        };
        let body = if action == "attach" { Value::Null } else { body };
        let token = if action == "kubelet" { NODE_TOKEN } else { TOKEN };
        admitted(self.plane.call_as(token, method, &path, &body)).unwrap_or_else(|refusal| panic!("{name}: {refusal}"));
        Subject { token, method, path, body, review: self.webhook.take_last().unwrap() }
    }

    /// The creation of any object, whether or not it passes when it is not patched.
    pub fn creation(&self, body: Value) -> Subject {
        self.send("POST", format!("{}?dryRun=All", collection(&body, &self.namespace)), body)
    }

    /// Stores an object with a patch, and gives an update of it that changes nothing. `None` if it is refused.
    pub fn stored_with(&self, name: &str, patch: &str) -> Option<Subject> {
        let (mut body, patch) = (subjects()[name].clone(), patch.to_owned());
        body["metadata"]["name"] = self.plane.unique_name("stored").into();
        let collection = collection(&body, &self.namespace);
        self.webhook.script(move |request| review::patch(request, &patch));
        let stored = admitted(self.plane.call("POST", &collection, &body)).ok()?;
        Some(self.send("PUT", format!("{collection}/{}?dryRun=All", stored["metadata"]["name"].as_str()?), stored))
    }

    fn send(&self, method: &'static str, path: String, body: Value) -> Subject {
        self.webhook.script(review::allow);
        self.plane.call(method, &path, &body);
        Subject { token: TOKEN, method, path, body, review: self.webhook.take_last().unwrap() }
    }

    /// The patched object or the apiserver's refusal, and the fault that we find.
    pub fn play(&mut self, subject: &Subject, patch: &str) -> (Result<Value, String>, Option<String>) {
        let patch = patch.to_owned();
        self.webhook.script(move |request| review::patch(request, &patch));
        let theirs = admitted(self.plane.call_as(subject.token, subject.method, &subject.path, &subject.body));
        let ours = self.connection.call(&self.webhook.take_last().unwrap()).unwrap();
        (theirs, (review::outcome(&ours) == "errored").then(|| ours.json()["message"].as_str().unwrap().to_owned()))
    }
}

/// With no kubelet, an attach that has passed admission stops at the missing node.
pub fn admitted(reply: Message) -> Result<Value, String> {
    let message = reply.json()["message"].as_str().map_or_else(|| reply.text(), str::to_owned);
    if reply.status() < 300 || message.contains("does not have a host assigned") {
        Ok(reply.json())
    } else {
        Err(message)
    }
}
