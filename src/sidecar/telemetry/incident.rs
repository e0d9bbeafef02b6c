//! One fault, and the names of what it was about.

use serde::{Deserialize, Serialize};

use super::log::shorten_tokens;
use crate::policy::{Action, Choice};
use crate::verdict::json::{self, Json};
use crate::verdict::review::{Gvk, Review};
use crate::verdict::{Fault, printable};

/// The apiserver writes what names a review before the bulk of its object, so this much is enough, and quick to read.
const DESCRIBED_FROM: usize = 128 * 1024;
/// Only `dryRun` and the options come after the objects.
const TAIL: usize = 4096;

/// Every text in it is printable and of bounded length.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Incident {
    pub time: String,
    pub outcome: String,
    pub reason: String,
    pub policy: String,
    /// The index of the rule that chose the policy, in `FAILOPEN_RULES` or in `FAILOPEN_RULES_FILE`.
    pub rule: Option<usize>,
    pub file_rule: Option<usize>,
    #[serde(flatten)]
    pub about: About,
    pub message: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct About {
    pub path: String,
    pub uid: String,
    pub operation: String,
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub generate_name: String,
    /// The object's controller, as `Kind/name`.
    pub owner: String,
    pub user: String,
    pub dry_run: bool,
    /// What an Event about the request goes on.
    #[serde(skip)]
    pub(super) subject: Option<ObjectReference>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ObjectReference {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// Empty for an object that is being created.
    pub uid: String,
}

impl Incident {
    pub fn new(about: About, choice: &Choice, action: Action, reason: &str, fault: &Fault) -> Self {
        Self {
            time: jiff::Timestamp::now().strftime("%FT%T%.6fZ").to_string(),
            outcome: action.outcome().to_owned(),
            reason: reason.to_owned(),
            policy: choice.policy.name().to_owned(),
            rule: choice.rule,
            file_rule: choice.file_rule,
            about,
            message: fault.to_string(),
        }
    }
}

impl About {
    /// `request` is the review, or as much of its start as there is.
    pub fn new(path: &str, request: &[u8]) -> Self {
        let text = json::lossy(request.get(..DESCRIBED_FROM).unwrap_or(request));
        let review = Review::read_start(&text);
        let field = |name| short(&review.field(name).text());
        let metadata =
            review.field(if review.field("object").exists() { "object" } else { "oldObject" }).get("metadata");
        let controller = metadata.get("ownerReferences").items().find(|owner| owner.get("controller").is_true());
        let tail = request.get(request.len().saturating_sub(TAIL)..).unwrap_or_default();
        let last = |flag: &str| memchr::memmem::rfind(tail, format!(r#""dryRun":{flag}"#).as_bytes());
        Self {
            path: printable(&shorten_tokens(path), 200),
            uid: field("uid"),
            operation: field("operation"),
            resource: short(&review.resource()),
            namespace: field("namespace"),
            name: field("name"),
            generate_name: short(&metadata.get("generateName").text()),
            owner: controller
                .map(|it| short(&format!("{}/{}", it.get("kind").text(), it.get("name").text())))
                .unwrap_or_default(),
            user: short(&review.field("userInfo").get("username").text()),
            dry_run: if request.len() > DESCRIBED_FROM {
                last("true") > last("false")
            } else {
                review.field("dryRun").is_true()
            },
            subject: ObjectReference::for_event(&review, metadata, controller),
        }
    }

    /// A pod from a controller has no name at admission.
    pub fn workload(&self) -> &str {
        [&self.owner, &self.name, &self.generate_name].into_iter().find(|name| !name.is_empty()).map_or("", |name| name)
    }
}

impl ObjectReference {
    /// The object's controller, or else the object. `None` if it has no name, or is itself an Event, since an Event about
    /// that would be reviewed in turn.
    fn for_event(review: &Review<'_>, metadata: Json<'_>, controller: Option<Json<'_>>) -> Option<Self> {
        let text = |json: Json<'_>| short(&json.text());
        let resource = review.field("resource");
        let (api_version, kind) =
            match (&*resource.get("group").text(), &*resource.get("resource").text(), review.gvk()) {
                ("" | "events.k8s.io", "events", _) => return None,
                // The review of an exec, a binding or an eviction has a kind of its own.
                ("", "pods", _) => ("v1".to_owned(), "Pod".to_owned()),
                (.., Gvk { group, version, kind }) => {
                    (short(format!("{group}/{version}").trim_start_matches('/')), short(&kind))
                }
            };
        // The review of a Namespace gives it as its own namespace.
        let namespace = if (&*api_version, &*kind) == ("v1", "Namespace") {
            String::new()
        } else {
            text(review.field("namespace"))
        };
        if let Some(owner) = controller {
            let [api_version, kind, name, uid] = ["apiVersion", "kind", "name", "uid"].map(|it| text(owner.get(it)));
            return Some(Self { api_version, kind, namespace, name, uid });
        }
        let name =
            [review.field("name"), metadata.get("generateName")].map(text).into_iter().find(|it| !it.is_empty())?;
        Some(Self { api_version, kind, namespace, name, uid: text(metadata.get("uid")) })
    }
}

fn short(text: &str) -> String {
    printable(text, 253)
}
