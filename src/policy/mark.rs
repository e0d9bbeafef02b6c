//! A rule's `mark`: the label by which an operator finds what was let through.

use serde_json::json;

use crate::verdict::json::{self, Kind};
use crate::verdict::review::{Reach, Review};
use crate::verdict::{Reason, pointer};

pub(crate) const MARK: &str = "failopen/skipped";

/// The patch that adds it, wherever that cannot be what blocks the request.
pub(super) fn patch(request: &[u8], reason: Reason) -> Option<String> {
    let text = json::lossy(request);
    let review = Review::read(&text, Reach::Outline).ok()?;
    let metadata = review.field("object").get("metadata");
    // A question to the apiserver is not stored, and some must have no metadata.
    let is_question = matches!(&*review.gvk().group, "authentication.k8s.io" | "authorization.k8s.io");
    if !review.field("operation").is("CREATE")
        || !review.field("subResource").is_empty()
        || is_question
        || metadata.kind() != Kind::Map
    {
        return None;
    }
    let (path, value) = match metadata.get("labels").kind() {
        Kind::Null => ("/metadata/labels".to_owned(), json!({MARK: reason.label()})),
        Kind::Map => (pointer::child("/metadata/labels", MARK), json!(reason.label())),
        _ => return None,
    };
    Some(json!([{"op": "add", "path": path, "value": value}]).to_string())
}
