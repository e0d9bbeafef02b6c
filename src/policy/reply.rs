//! Every reply that is not the webhook's own.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Map, Value, json};

use crate::verdict::envelope::Remarks;
use crate::verdict::review::Head;
use crate::verdict::{Fault, Reason, printable};

/// The apiserver may cut a longer warning short.
const MAX_WARNING: usize = 256;
const MAX_QUOTE: usize = 3000;

/// An allow in place of an answer, with its `remarks`, and with a mended patch or none.
pub(crate) fn allow(head: &Head, remarks: Remarks, fault: &Fault, mended: Option<&str>) -> Response<String> {
    let did = match fault.reason {
        _ if mended.is_some() => "repaired the webhook's patch",
        reason if is_about_patch(reason) => "dropped the webhook's patch",
        Reason::ErrorCode | Reason::HttpError | Reason::BadEnvelope => "dropped the webhook's answer",
        _ => "allowed without the webhook's answer",
    };
    let Remarks { mut warnings, audit_annotations } = remarks;
    warnings.push(printable(&format!("failopen: {did}: {fault}"), MAX_WARNING) + &quote(fault));
    let mut annotations: Map<_, _> = audit_annotations.into_iter().map(|(key, value)| (key, value.into())).collect();
    annotations.insert("failopen-reason".to_owned(), fault.reason.label().into());

    let mut response = Map::from_iter([("uid".to_owned(), json!(head.uid)), ("allowed".to_owned(), json!(true))]);
    if let Some(patch) = mended {
        annotations.insert("failopen-repaired".to_owned(), "true".into());
        response.insert("patchType".to_owned(), "JSONPatch".into());
        response.insert("patch".to_owned(), BASE64_STANDARD.encode(patch).into());
    }
    response.insert("warnings".to_owned(), warnings.into());
    response.insert("auditAnnotations".to_owned(), annotations.into());
    reply(
        StatusCode::OK,
        &json!({"apiVersion": head.version.api_version(), "kind": "AdmissionReview", "response": response}),
    )
}

/// A failed call, whose message the apiserver shows word for word. `Retry-After` would make it try again.
pub(crate) fn error(fault: &Fault) -> Response<String> {
    let about = if is_about_patch(fault.reason) { "the webhook sent a bad patch: " } else { "" };
    let message = format!("failopen: {about}{fault}{}", quote(fault));
    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "code": 502,
    });
    reply(StatusCode::BAD_GATEWAY, &status)
}

/// The apiserver discards a warning that has a line break, and cuts all of them short past 4,096 characters in all.
fn quote(fault: &Fault) -> String {
    let message = fault.for_requester.as_deref().unwrap_or_default().trim();
    let line: String = message.chars().take(MAX_QUOTE).map(|c| if c.is_control() { ' ' } else { c }).collect();
    if line.is_empty() { line } else { format!(": {line}") }
}

fn is_about_patch(reason: Reason) -> bool {
    matches!(reason, Reason::PatchUndecodable | Reason::PatchApply | Reason::PatchDecode | Reason::PatchInvalid)
}

fn reply(status: StatusCode, body: &Value) -> Response<String> {
    let mut response = Response::new(body.to_string());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
