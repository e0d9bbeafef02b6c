//! The answer's envelope, read as the apiserver reads it.

use base64::Engine;
use base64::engine::{self, GeneralPurposeConfig};

use super::fault::{Fault, Reason};
use super::json::{self, Json, Kind, Scan, ScanError};
use super::review::{Head, Version};

/// Go's decoder wants the padding, and lets stray bits in the last character pass.
const GO: GeneralPurposeConfig = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static BASE64: std::sync::LazyLock<engine::Simd> = std::sync::LazyLock::new(|| engine::Simd::standard(GO));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static BASE64: engine::GeneralPurpose = engine::GeneralPurpose::new(&base64::alphabet::STANDARD, GO);

/// Many webhooks echo the request, which says nothing about their answer. An envelope is read at once, so that a denial
/// never waits, and its tokens must therefore fit in the base of the memory formula.
const SCAN: Scan = Scan { unread: &[(2, "object"), (2, "oldObject")], max_tokens: 60_000, ..Scan::STRICT };

/// The parts of an HTTP response that bear on its meaning.
#[derive(Clone, Copy)]
pub(crate) struct Answer<B> {
    pub status: u16,
    pub retry_after: bool,
    pub compressed: bool,
    pub body: B,
}

impl<B: std::ops::Deref<Target = [u8]>> Answer<B> {
    pub fn ok(body: B) -> Self {
        Self { status: 200, retry_after: false, compressed: false, body }
    }

    pub fn borrow(&self) -> Answer<&[u8]> {
        Answer { status: self.status, retry_after: self.retry_after, compressed: self.compressed, body: &self.body }
    }
}

#[derive(Debug)]
pub(crate) enum Envelope {
    /// The patch is empty if there is none.
    Allowed { patch: Vec<u8> },
    /// Anything that can be read as a no, with its `status.code` and the text that the requester is shown.
    Denied { code: Option<i64>, message: String },
    /// A redirect, a request to retry, or a form that only the apiserver reads.
    Opaque,
    /// What the apiserver counts as a failed call.
    Failed(Fault),
    /// Too deep or too large to read.
    Limit,
}

pub(crate) fn read(head: &Head, answer: Answer<&[u8]>) -> Envelope {
    let text = json::lossy(answer.body);
    let is_json = text.trim_start().starts_with('{');
    let tokens = if is_json { SCAN.read(&text) } else { Err(ScanError::Syntax(0)) };
    let root = tokens.as_deref().map_or(Json::ABSENT, Json);
    let response = Response::merged(root);

    if tokens.as_ref().is_err_and(|error| *error == ScanError::Limit) {
        return Envelope::Limit;
    }
    if response.present && !response.allowed {
        return Envelope::Denied { code: response.code, message: response.message.text().into() };
    }
    if is_json && !response.present && (response.withdrawn_no || says_no(answer.body) || starts_as_denial(&text)) {
        return Envelope::Denied { code: None, message: String::new() };
    }
    let answered = (200..=206).contains(&answer.status);
    if (300..400).contains(&answer.status) || (!answered && answer.retry_after) || (!is_json && is_opaque(answer)) {
        return Envelope::Opaque;
    }
    if !answered {
        return Envelope::Failed(Fault::plain(
            Reason::HttpError,
            format!("the webhook answered HTTP {}", answer.status),
        ));
    }
    if !root.exists() {
        return Envelope::Failed(broken("not-json", "the answer is not JSON"));
    }
    verify(head, root, &response).map_or_else(Envelope::Failed, |patch| Envelope::Allowed { patch })
}

/// Whether an answer that stopped short could have been a denial.
pub(crate) fn may_be_denial(head: &Head, partial: &[u8]) -> bool {
    let whole = read(head, Answer::ok(partial));
    !partial.is_empty() && matches!(whole, Envelope::Denied { .. } | Envelope::Opaque | Envelope::Limit)
}

/// What a webhook says beside its decision, and what a replacement for its answer keeps.
#[derive(Default)]
pub(crate) struct Remarks {
    pub warnings: Vec<String>,
    pub audit_annotations: Vec<(String, String)>,
}

impl Remarks {
    pub fn read(body: &[u8]) -> Self {
        let text = json::lossy(body);
        let tokens = SCAN.read(&text).unwrap_or_default();
        let response = Response::merged(Json(&tokens));
        let is_text = |value: &Json<'_>| value.kind() == Kind::String;
        let annotations = response.audit_annotations.iter().flat_map(|map| map.members());
        Self {
            warnings: response.warnings.items().filter(is_text).map(|warning| warning.text().into_owned()).collect(),
            audit_annotations: annotations
                .filter(|(_, value)| is_text(value))
                .map(|(key, value)| (key.text().into_owned(), value.text().into_owned()))
                .collect(),
        }
    }
}

/// Decodes a Go `[]byte`: base64, which may have line breaks, or a list of byte values.
pub(crate) fn bytes(value: Json<'_>) -> Option<Vec<u8>> {
    match value.kind() {
        Kind::Null => Some(Vec::new()),
        Kind::String => {
            let text = value.text();
            BASE64.decode(&*text).or_else(|_| BASE64.decode(text.replace(['\r', '\n'], ""))).ok()
        }
        Kind::List => {
            value.items().map(|item| if item.is_null() { Some(0) } else { item.int()?.try_into().ok() }).collect()
        }
        _ => None,
    }
}

/// `response` as Go leaves it: repeated objects merge, and null resets only pointers, lists and maps.
#[derive(Default)]
struct Response<'a> {
    present: bool,
    allowed: bool,
    /// A later `"response": null` wiped out a denial.
    withdrawn_no: bool,
    /// Some field has a type that Go cannot decode.
    mistyped: bool,
    code: Option<i64>,
    message: Json<'a>,
    uid: Json<'a>,
    patch: Json<'a>,
    patch_type: Json<'a>,
    warnings: Json<'a>,
    audit_annotations: Vec<Json<'a>>,
}

impl<'a> Response<'a> {
    fn merged(root: Json<'a>) -> Self {
        let mut response = Self::default();
        for (key, value) in root.members() {
            match (&*key.text(), value.kind()) {
                ("response", Kind::Map) => {
                    response.present = true;
                    value.members().for_each(|(key, value)| response.set(&key.text(), value));
                }
                ("response", Kind::Null) => {
                    let withdrawn_no = response.withdrawn_no || (response.present && !response.allowed);
                    response = Self { withdrawn_no, mistyped: response.mistyped, ..Self::default() };
                }
                ("response", _) => response.mistyped = true,
                ("kind" | "apiVersion", _) => response.mistyped |= !fits(value, Kind::String),
                ("request", _) => response.mistyped |= !is_request(value),
                _ => {}
            }
        }
        response
    }

    fn set(&mut self, key: &str, value: Json<'a>) {
        let fits = match key {
            "allowed" | "uid" if value.is_null() => true,
            "allowed" => {
                self.allowed = value.is_true();
                matches!(value.kind(), Kind::True | Kind::False)
            }
            "uid" => {
                self.uid = value;
                fits(value, Kind::String)
            }
            "status" => {
                self.code = value.last_member("code").int().or(self.code).filter(|_| !value.is_null());
                let mut texts = ["message", "reason"].into_iter().map(|field| value.last_member(field));
                self.message = texts.find(|text| !text.is_empty()).unwrap_or_default();
                is_status(value)
            }
            // The last one is decoded later, and only once.
            "patch" => bytes(std::mem::replace(&mut self.patch, value)).is_some(),
            "patchType" => {
                self.patch_type = value;
                fits(value, Kind::String)
            }
            "warnings" => {
                self.warnings = value;
                fits(value, Kind::List) && value.items().all(|item| fits(item, Kind::String))
            }
            "auditAnnotations" => {
                self.audit_annotations.retain(|_| !value.is_null());
                self.audit_annotations.push(value);
                fits(value, Kind::Map) && value.members().all(|(_, item)| fits(item, Kind::String))
            }
            _ => true,
        };
        self.mistyped |= !fits;
    }
}

/// Makes the apiserver's checks on an allow, and returns its patch.
fn verify(head: &Head, root: Json<'_>, response: &Response<'_>) -> Result<Vec<u8>, Fault> {
    if response.mistyped {
        return Err(broken("field-type", "a field of the AdmissionReview has the wrong type"));
    }
    if !response.present {
        return Err(broken("no-response", "the answer has no response"));
    }
    let patch = bytes(response.patch).ok_or_else(|| broken("patch-encoding", "response.patch is not base64"))?;

    let lenient = head.version == Version::V1beta1;
    let says = |name: &str, expected: &str| {
        let last = root.members().filter(|(key, value)| key.is(name) && !value.is_null()).last();
        last.map_or(lenient, |(_, value)| value.is(expected) || (lenient && value.is_empty()))
    };
    if !says("kind", "AdmissionReview") || !says("apiVersion", head.version.api_version()) {
        return Err(broken("review-kind", "the answer's kind or apiVersion is not the request's"));
    }
    if lenient {
        return Ok(patch);
    }
    if response.uid.text() != head.uid {
        return Err(broken("uid", "response.uid is not the request's"));
    }
    match (patch.is_empty(), response.patch_type) {
        (true, patch_type) if !patch_type.is_null() => {
            Err(broken("patch-type", "response has a patchType but no patch"))
        }
        (false, patch_type) if !patch_type.is("JSONPatch") => {
            Err(broken("patch-type", "response.patchType is not JSONPatch"))
        }
        _ => Ok(patch),
    }
}

fn broken(rule: &'static str, problem: &'static str) -> Fault {
    Fault::new(Reason::BadEnvelope, rule, problem).hint(
        "Answer with the request's apiVersion, kind and uid. A patch is base64, and comes with patchType: JSONPatch.",
    )
}

fn fits(value: Json<'_>, kind: Kind) -> bool {
    value.is_null() || value.kind() == kind
}

fn is_status(status: Json<'_>) -> bool {
    let code = status.get("code");
    has_fields(status, &["status", "message", "reason", "kind", "apiVersion"], &["metadata", "details"])
        && (code.is_null() || code.int().is_some_and(|code| i32::try_from(code).is_ok()))
}

fn is_request(request: Json<'_>) -> bool {
    let strings = ["uid", "name", "namespace", "operation", "subResource", "requestSubResource"];
    has_fields(request, &strings, &["kind", "resource", "requestKind", "requestResource", "userInfo"])
}

fn has_fields(value: Json<'_>, strings: &[&str], maps: &[&str]) -> bool {
    fits(value, Kind::Map)
        && strings.iter().all(|name| fits(value.get(name), Kind::String))
        && maps.iter().all(|name| fits(value.get(name), Kind::Map))
}

/// Whether a body that is not JSON may be a review in another form: YAML, protobuf, CBOR, UTF-16 or compressed.
fn is_opaque(answer: Answer<&[u8]>) -> bool {
    const MAGIC: [&[u8]; 6] = [b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", b"k8s\0", b"\xd9\xd9\xf7", b"\x1f\x8b"];
    answer.compressed || MAGIC.iter().any(|magic| answer.body.starts_with(magic)) || has_response_key(answer.body)
}

/// Whether `response` stands as a key, and not as a word in an error such as `could not encode response: EOF`.
fn has_response_key(body: &[u8]) -> bool {
    let significant = |byte: &&u8| !matches!(byte, b' ' | b'\t' | b'"' | b'\'');
    memchr::memmem::find_iter(body, b"response").filter_map(|at| body.split_at_checked(at)).any(|(before, from)| {
        matches!(before.iter().rfind(significant), None | Some(b'\n' | b'\r' | b'{' | b',' | b'?'))
            && matches!(from.iter().skip("response".len()).find(significant), Some(b':' | b'\n' | b'\r'))
    })
}

/// Go leaves out an `allowed` that is false, so in a body that runs on or is cut off, a `response` that has ended
/// without one is a no, and so is one that has come to its `status`.
fn starts_as_denial(text: &str) -> bool {
    let tokens = SCAN.read_start(text);
    let (response, last) = (Response::merged(Json(&tokens)), Json(&tokens).last_member("response"));
    response.withdrawn_no || (response.present && !response.allowed && (!last.is_cut_off() || last.has("status")))
}

/// Looks for `"allowed": false` in a body that the apiserver cannot use: cut off, run on, or oddly spelt.
fn says_no(body: &[u8]) -> bool {
    let body = body.to_ascii_lowercase();
    let significant = |byte: &&u8| !byte.is_ascii_whitespace() && !matches!(byte, b'"' | b'\'');
    memchr::memmem::find_iter(&body, b"allowed").filter_map(|at| body.split_at_checked(at)).any(|(before, from)| {
        let mut after = from.iter().skip("allowed".len()).filter(significant);
        let is_key = matches!(before.last(), Some(b'"' | b'\''))
            || matches!(before.iter().rfind(significant), Some(b'{' | b','));
        is_key && after.next() == Some(&b':') && after.next().is_some_and(|&first| first != b't')
    })
}
