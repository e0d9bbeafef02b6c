//! What `failopen check` is given in files, or makes up, as the review and the answer that the server would see.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::{Value, json};

use crate::policy::yaml::line_at;
use crate::tools::input::{Input, is_stdin};
use crate::tools::manifest::Object;
use crate::verdict::json::{Json, Scan, ScanError};
use crate::verdict::review::{Gvk, Head};
use crate::verdict::types::Table;

#[derive(Args)]
pub(crate) struct Files {
    /// The AdmissionReview that the apiserver sent. Without --response, it must hold its own, as a capture does
    #[arg(long, value_name = "FILE")]
    review: Option<PathBuf>,
    /// The AdmissionReview that the webhook answered with
    #[arg(long, value_name = "FILE", requires = "review", conflicts_with = "object")]
    response: Option<PathBuf>,
    /// An object, as the webhook gets it
    #[arg(long, value_name = "FILE", requires = "patch")]
    object: Option<PathBuf>,
    /// A JSON patch for it
    #[arg(long, value_name = "FILE", requires = "object", conflicts_with = "review")]
    patch: Option<PathBuf>,
    /// The stored object, which makes the request an update
    #[arg(long, value_name = "FILE", requires = "object", conflicts_with = "review")]
    old_object: Option<PathBuf>,
}

/// The review and the answer to it, as JSON.
pub(crate) fn read(Files { review, response, object, patch, old_object }: &Files) -> Result<(String, String), String> {
    if [review, response, object, patch, old_object].into_iter().flatten().filter(|path| is_stdin(path)).count() > 1 {
        return Err("only one file can be standard input".to_owned());
    }
    if let Some(review) = review {
        let (review, response) = (Document::read(review)?, response.as_deref().map(Document::read).transpose()?);
        Head::read(review.json.as_bytes())
            .ok_or_else(|| review.input.unusable("this is not an AdmissionReview with a request"))?;
        let has_own = || Scan::STRICT.read(&review.json).is_ok_and(|tokens| Json(&tokens).has("response"));
        let response = response.map(|response| response.json).or_else(|| has_own().then(|| review.json.clone()));
        let response = response.ok_or_else(|| review.input.unusable("this has no response: give --response"))?;
        return Ok((review.json, response));
    }
    let (Some(object), Some(patch)) = (object, patch) else {
        return Err("give --review and --response, or --object and --patch".to_owned());
    };
    let old = old_object.as_deref().map(Document::read).transpose()?;
    let request = review_of(&Document::read(object)?, old.as_ref())?;
    Ok((request, of_patch("check", &Document::read(patch)?.json)))
}

/// The review that the apiserver would send for these objects.
fn review_of(object: &Document, old: Option<&Document>) -> Result<String, String> {
    let [api_version, kind, name, namespace] = object.identity()?;
    if let Some(old) = old {
        let [_, old_kind, ..] = old.identity()?;
        if old_kind != kind {
            return Err(old.input.unusable("the old object is of another kind than the new one"));
        }
    }
    let attributes = Attributes {
        uid: "check",
        api_version: &api_version,
        kind: &kind,
        plural: None,
        name: &name,
        namespace: &namespace,
    };
    Ok(of_objects(&attributes, &object.json, old.map(|old| &*old.json)))
}

/// A file that holds one value.
struct Document {
    input: Input,
    json: String,
}

impl Document {
    fn read(path: &Path) -> Result<Self, String> {
        let input = Input::read(path)?;
        // JSON is kept as written: 80.0 is not 80 to the apiserver, and a repeated key has a meaning.
        let syntax_error = match Scan::STRICT.read(&input.text) {
            Ok(_) | Err(ScanError::Limit) => return Ok(Self { json: input.text.clone(), input }),
            Err(ScanError::Syntax(at)) => at,
        };
        let documents = input.documents()?;
        let mut documents = documents.iter().filter(|document| !document.value.is_null());
        match (documents.next(), documents.next()) {
            (None, _) => Err(input.unusable("this is empty")),
            (_, Some(second)) => Err(input.unusable(format!("line {}: a second document; give only one", second.line))),
            (Some(only), None) if matches!(only.value, Value::Object(_) | Value::Array(_)) => {
                Ok(Self { json: only.value.to_string(), input })
            }
            _ => {
                let line = line_at(input.text.as_bytes(), syntax_error);
                Err(input.unusable(format!("line {line}: this is neither a map nor a list, in JSON or YAML")))
            }
        }
    }

    /// `apiVersion`, `kind`, name and namespace.
    fn identity(&self) -> Result<[String; 4], String> {
        let tokens = Scan::STRICT
            .read(&self.json)
            .map_err(|_| self.input.unusable("this is nested too deeply, or too large, to check"))?;
        let paths: [&[&str]; 4] = [&["apiVersion"], &["kind"], &["metadata", "name"], &["metadata", "namespace"]];
        match paths.map(|path| Json(&tokens).at(path).text().into_owned()) {
            [api_version, kind, ..] if api_version.is_empty() || kind.is_empty() => {
                Err(self.input.unusable("an object needs an apiVersion and a kind"))
            }
            identity => Ok(identity),
        }
    }
}

// An AdmissionReview around one or two objects, or around a patch.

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
