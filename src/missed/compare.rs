//! What the dry runs of one group show.

use serde_json::Value;

use super::groups::Group;
use super::parts::Parts;
use crate::manifest::value::{list, text};
use crate::policy::reply;
use crate::telemetry::shorten_tokens;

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

pub(crate) struct Comparison {
    pub(super) group: Group,
    /// What the webhooks add, less what differs between two runs.
    pub(super) added: Parts,
    /// Why that may not be all.
    pub(super) doubt: Option<String>,
}

pub(crate) async fn compare(group: Group, dry_run: impl AsyncFn(&str, &Value) -> DryRun) -> Comparison {
    let run = async |number| {
        let sent = group.pod(number);
        match dry_run(&group.namespace, &sent).await {
            DryRun::Admitted { pod, warnings } => {
                let skipped = warnings.into_iter().find(|warning| reply::is_skip_warning(warning));
                (
                    Parts::added(&sent, &pod),
                    skipped.map(|warning| format!("a webhook was skipped in the dry run: {warning}")),
                )
            }
            DryRun::Refused(status) => {
                (Parts::default(), Some(format!("the dry run was refused: {}", refusal(&status))))
            }
            DryRun::Unanswered(cause) => (Parts::default(), Some(cause)),
        }
    };
    let (mut added, mut doubt) = run(1).await;
    // A second run can only take away, so there is none where nothing is missing.
    if group.pods.keys().any(|parts| parts.lacking(&added).next().is_some()) {
        let (again, second_doubt) = run(2).await;
        added.0.retain(|part| again.0.contains(part));
        doubt = doubt.or(second_doubt);
    }
    Comparison { group, added, doubt }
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
