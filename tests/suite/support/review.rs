//! Reviews, and answers to them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::http::Message;

pub fn pod() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "web", "labels": {"app": "web"}},
        "spec": {"containers": [{"name": "app", "image": "app:1"}]},
    })
}

/// The creation of [`pod`], with its keys in the apiserver's order.
pub fn review(uid: &str) -> Value {
    json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
        "uid": uid,
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "name": "web",
        "namespace": "shop",
        "operation": "CREATE",
        "userInfo": {},
        "object": pod(),
        "oldObject": null,
    }})
}

/// A review with about `bytes` of padding in its object.
pub fn padded(uid: &str, bytes: usize) -> Value {
    let mut review = review(uid);
    review["request"]["object"]["spec"]["containers"][0]["args"] = json!(["x".repeat(bytes)]);
    review
}

pub fn post(review: &Value) -> Message {
    Message::request("POST", "/mutate?timeout=30s", review.to_string())
}

pub fn post_to(target: &str) -> Message {
    Message::request("POST", target, review("u").to_string())
}

/// Whether a reply is the webhook's own denial.
pub fn is_denial(reply: &Message) -> bool {
    reply.status() == 200 && reply.json()["response"]["status"]["message"] == "not today"
}

pub fn good_patch() -> Value {
    json!([{"op": "add", "path": "/metadata/labels/mesh", "value": "on"}])
}

/// Adds a key under annotations that are not there.
pub fn bad_patch() -> Value {
    json!([{"op": "add", "path": "/metadata/annotations/webhook-test", "value": "hunter2"}])
}

/// The first string under this key. Only the start is read, since a test can send a great deal.
fn first_string(request: &Message, key: &str) -> String {
    let start = String::from_utf8_lossy(&request.body[..request.body.len().min(300)]);
    let rest = start.split_once(&format!("\"{key}\":\"")).map_or("", |(_, rest)| rest);
    rest.split('"').next().unwrap().to_owned()
}

pub fn uid(request: &Message) -> String {
    first_string(request, "uid")
}

/// An allow of `request`, with the members of `extra` laid over its `response`.
pub fn answer(request: &Message, extra: Value) -> Message {
    let mut response = json!({"uid": uid(request), "allowed": true});
    response.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let review =
        json!({"apiVersion": first_string(request, "apiVersion"), "kind": "AdmissionReview", "response": response});
    Message::response(200, review.to_string()).with("content-type", "application/json")
}

pub fn allow(request: &Message) -> Message {
    answer(request, json!({}))
}

pub fn deny(request: &Message, code: u16) -> Message {
    answer(request, json!({"allowed": false, "status": {"code": code, "message": "not today"}}))
}

pub fn patch(request: &Message, patch: &impl ToString) -> Message {
    answer(request, json!({"patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())}))
}

/// What the sidecar did, going by its reply: the `outcome` that it should have counted.
pub fn outcome(reply: &Message) -> &'static str {
    let body = reply.json();
    let says = |text: &Value| text.as_str().is_some_and(|text| text.starts_with("failopen: "));
    let response = &body["response"];
    match response["warnings"].as_array().is_some_and(|warnings| warnings.iter().any(says)) {
        true if response["allowed"] != true || reply.status() != 200 => "garbled",
        true if response.get("patch").is_some() => "repaired",
        true => "allowed",
        false if reply.status() == 502 && says(&body["message"]) => "errored",
        false => "forwarded",
    }
}
