//! An AdmissionReview around one or two objects, or around a patch.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::tools::manifest::Object;
use crate::verdict::review::Gvk;
use crate::verdict::types::Table;

/// What a review says of its object.
pub(crate) struct Attributes<'a> {
    pub uid: &'a str,
    pub api_version: &'a str,
    pub kind: &'a str,
    /// The kind's resource, if it is known. Otherwise it is guessed.
    pub plural: Option<&'a str>,
    pub name: &'a str,
    pub namespace: &'a str,
}

/// The objects go in as text, since a `test` operation sees how they are spelt. With an `old` one, it is an update.
pub(crate) fn of_objects(
    Attributes { uid, api_version, kind, plural, name, namespace }: &Attributes<'_>,
    object: &str,
    old: Option<&str>,
) -> String {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = json!({"group": group, "version": version, "resource": plural.map_or_else(|| guess_plural(kind), str::to_owned)});
    let kind = json!({"group": group, "version": version, "kind": kind});
    let mut attributes = json!({
        "uid": uid,
        "kind": kind,
        "resource": resource,
        "requestKind": kind,
        "requestResource": resource,
        "name": name,
        "namespace": namespace,
        "operation": if old.is_some() { "UPDATE" } else { "CREATE" },
        "userInfo": {"username": "failopen-check", "groups": ["system:authenticated"]},
    });
    attributes.as_object_mut().into_iter().for_each(|map| map.retain(|_, value| value != ""));
    let options =
        json!({"kind": if old.is_some() { "UpdateOptions" } else { "CreateOptions" }, "apiVersion": "meta.k8s.io/v1"});
    format!(
        r#"{{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{},"object":{object},"oldObject":{},"dryRun":false,"options":{options}}}}}"#,
        attributes.to_string().strip_suffix('}').unwrap_or_default(),
        old.unwrap_or("null"),
    )
}

/// The answer of a webhook that sends this patch.
pub(crate) fn of_patch(uid: &str, patch: &str) -> String {
    let patch = BASE64_STANDARD.encode(patch);
    let response = json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch});
    json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "response": response}).to_string()
}

/// Go escapes these wherever it writes JSON.
pub(super) fn text(object: &Value) -> String {
    object.to_string().replace('<', r"\u003c").replace('>', r"\u003e").replace('&', r"\u0026")
}

pub(crate) fn is_built_in(object: &Value) -> bool {
    Table::embedded().kind(&gvk(object)).is_some()
}

pub(super) fn gvk(object: &Value) -> Gvk<'static> {
    let api_version = Object(object).api_version();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let [group, version, kind] = [group, version, Object(object).kind_name()].map(|part| part.to_owned().into());
    Gvk { group, version, kind }
}

/// The resource of a kind, as Kubernetes guesses it when it has no discovery.
fn guess_plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    match kind.strip_suffix('y').filter(|stem| !stem.ends_with(['a', 'e', 'o'])) {
        Some(stem) => format!("{stem}ies"),
        None if kind == "endpoints" => kind,
        None if kind.ends_with('s') => kind + "es",
        None => kind + "s",
    }
}
