//! Replies in HTTP: what the webhook's says, and every one that is our own.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use serde_json::{Map, Value, json};

use crate::verdict::envelope::{Answer, Remarks};
use crate::verdict::review::Head;
use crate::verdict::{Fault, Reason, printable};

/// The apiserver may cut a longer warning short.
const MAX_WARNING: usize = 256;
/// For the webhook's host, and for its path.
const MAX_NAME: usize = 64;
const MAX_QUOTE: usize = 3000;
const REPAIRED: &str = "repaired the webhook's patch";

/// The parts of a webhook's response that bear on its meaning.
pub(crate) fn answer<R, B>(response: &Response<R>, body: B) -> Answer<B> {
    Answer {
        status: response.status().as_u16(),
        retry_after: response.headers().contains_key(RETRY_AFTER),
        compressed: response.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity"),
        body,
    }
}

/// What an allow can carry.
#[derive(Clone, Copy)]
pub(crate) enum Patch<'p> {
    Mended(&'p str),
    Mark(&'p str),
}

/// An allow in place of an answer, with its `remarks`. The apiserver does not say whose warning it shows, so ours names
/// the webhook's `host` and `path`.
pub(crate) fn allow(
    head: &Head,
    (host, path): (&str, &str),
    remarks: Remarks,
    fault: &Fault,
    patch: Option<Patch<'_>>,
) -> Response<String> {
    let is_mended = matches!(patch, Some(Patch::Mended(_)));
    let did = match fault.reason {
        _ if is_mended => REPAIRED,
        reason if reason.is_bad_patch() => "dropped the webhook's patch",
        Reason::ErrorCode | Reason::HttpError | Reason::BadEnvelope => "dropped the webhook's answer",
        _ => "allowed without the webhook's answer",
    };
    let Remarks { mut warnings, audit_annotations } = remarks;
    let [host, path] = [host, path].map(|name| printable(name, MAX_NAME));
    warnings.push(printable(&format!("failopen: {did} ({host}{path}): {fault}"), MAX_WARNING) + &quote(fault));
    let mut annotations: Map<_, _> = audit_annotations.into_iter().map(|(key, value)| (key, value.into())).collect();
    annotations.insert("failopen-reason".to_owned(), fault.reason.label().into());

    let mut response = Map::from_iter([("uid".to_owned(), json!(head.uid)), ("allowed".to_owned(), json!(true))]);
    annotations.extend(is_mended.then(|| ("failopen-repaired".to_owned(), "true".into())));
    if let Some(Patch::Mended(patch) | Patch::Mark(patch)) = patch {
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

/// Whether a warning is that of an [`allow`] which went without the webhook's patch.
pub(crate) fn is_skip_warning(warning: &str) -> bool {
    warning.strip_prefix("failopen: ").is_some_and(|did| !did.starts_with(REPAIRED))
}

/// A failed call, whose message the apiserver shows word for word. `Retry-After` would make it try again.
pub(crate) fn error(fault: &Fault) -> Response<String> {
    let about = if fault.reason.is_bad_patch() { "the webhook sent a bad patch: " } else { "" };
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

fn reply(status: StatusCode, body: &Value) -> Response<String> {
    let mut response = Response::new(body.to_string());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
