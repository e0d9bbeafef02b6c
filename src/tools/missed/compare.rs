//! What the dry runs of one group show.

use serde_json::Value;

use super::groups::Group;
use super::parts::Parts;
use crate::policy::reply;
use crate::sidecar::telemetry::shorten_tokens;
use crate::tools::manifest::value::{list, text};

/// The apiserver's answer to the creation of a pod.
pub(crate) enum DryRun {
    Admitted {
        pod: Value,
        warnings: Vec<String>,
    },
    /// With its `Status`.
    Refused(Value),
    /// With the cause.
    Unanswered(String),
}

impl DryRun {
    /// The pod with the warnings, or why there is none.
    pub fn admitted(self) -> Result<(Value, Vec<String>), String> {
        match self {
            Self::Admitted { pod, warnings } => Ok((pod, warnings)),
            Self::Refused(status) => Err(format!("the dry run was refused: {}", refusal(&status))),
            Self::Unanswered(cause) => Err(cause),
        }
    }
}

pub(crate) struct Comparison {
    pub(super) group: Group,
    /// What the webhooks add, less what differs between two runs.
    pub(super) added: Parts,
    /// Why that may not be all.
    pub(super) unknown: Option<String>,
}

pub(crate) async fn compare(group: Group, dry_run: impl AsyncFn(&str, &Value) -> DryRun) -> Comparison {
    let run = async |number| {
        let sent = group.pod(number);
        match dry_run(&group.namespace, &sent).await.admitted() {
            Ok((pod, warnings)) => {
                let skipped = warnings.into_iter().find(|warning| reply::is_skip_warning(warning));
                (
                    Parts::added(&sent, &pod),
                    skipped.map(|warning| format!("a webhook was skipped in the dry run: {warning}")),
                )
            }
            Err(why) => (Parts::default(), Some(why)),
        }
    };
    let (mut added, mut unknown) = run(1).await;
    // A second run can only take away, so there is none where nothing is missing.
    if group.pods.keys().any(|parts| parts.lacking(&added).next().is_some()) {
        let (again, second_unknown) = run(2).await;
        added.0.retain(|part| again.0.contains(part));
        unknown = unknown.or(second_unknown);
    }
    Comparison { group, added, unknown }
}

/// Why the pod was refused, with neither its made-up name nor a value from it.
fn refusal(status: &Value) -> String {
    let message = text(status, "/message");
    if text(status, "/details/kind") == "Pod" && text(status, "/reason") == "Invalid" {
        let cause = |cause| format!("{} ({})", text(cause, "/field"), text(cause, "/reason"));
        return format!(
            "the pod is invalid at {}",
            list(status, "/details/causes").map(cause).collect::<Vec<_>>().join(", ")
        );
    }
    let cause = message.split_once(" is forbidden: ").filter(|(start, _)| start.starts_with("pods"));
    shorten_tokens(cause.map_or(message, |(_, cause)| cause)).into()
}
