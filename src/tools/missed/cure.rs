//! The command that has a pod made again, and so sent to the webhooks again.

use serde_json::{Value, json};

use crate::policy::MARK;
use crate::tools::manifest::Object;
use crate::tools::manifest::value::{at, list, set};
use crate::tools::shell::{kubectl, to_shell};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cure {
    /// Of a workload, such as `deployment/web`.
    Restart(String),
    /// The pod's controller replaces it.
    Delete,
    /// A Job counts a deleted pod as a failure, and can take `retries` more of those.
    Job { reference: String, retries: u64 },
    /// Of a bare pod, with a merge patch for what the new one must not have.
    Recreate(Option<String>),
}

impl Cure {
    pub fn for_job(job: Object<'_>) -> Self {
        let count = |field| at(job.0, field).as_u64().unwrap_or(0);
        let has_own_rules =
            ["/spec/podFailurePolicy", "/spec/backoffLimitPerIndex"].iter().any(|it| !at(job.0, it).is_null());
        let retries =
            if has_own_rules { 0 } else { count("/spec/backoffLimit").saturating_sub(count("/status/failed")) };
        Self::Job { reference: job.reference(), retries }
    }

    pub fn for_bare_pod(pod: Object<'_>) -> Self {
        let mut patch = json!({});
        set(&mut patch, "metadata", pod.label(MARK).map(|_| json!({"labels": {MARK: null}})));
        let is_debugged = list(pod.0, "/spec/ephemeralContainers").len() > 0;
        set(&mut patch, "spec", is_debugged.then(|| json!({"ephemeralContainers": null})));
        Self::Recreate(Some(patch).filter(|patch| *patch != json!({})).as_ref().map(Value::to_string))
    }

    /// `flags` tell kubectl which cluster is meant.
    pub fn command(&self, namespace: &str, pods: &[&str], flags: &[String]) -> String {
        let run = |arguments: &[&str]| to_shell(&[kubectl(namespace, arguments), flags.to_vec()].concat());
        match self {
            Self::Restart(workload) => run(&["rollout", "restart", workload]),
            // The pods that suspending removes do not count as failures.
            Self::Job { reference, retries } if *retries < pods.len() as u64 => {
                let suspend =
                    |is_on: bool| run(&["patch", reference, "-p", &json!({"spec": {"suspend": is_on}}).to_string()]);
                [suspend(true), run(&["wait", reference, "--for=condition=Suspended"]), suspend(false)].join(" && ")
            }
            Self::Delete | Self::Job { .. } => run(&[&["delete", "pod"], pods].concat()),
            // The file stays, since the pod is gone by the time that the new one could be refused.
            Self::Recreate(patch) => {
                let pod = pods.first().unwrap_or(&"");
                let get = match patch {
                    None => run(&["get", "pod", pod, "-o", "yaml"]),
                    Some(patch) => {
                        run(&["patch", "pod", pod, "--dry-run=client", "--type=merge", "-p", patch, "-o", "yaml"])
                    }
                };
                let file = format!("pod.{namespace}.{pod:.180}.yaml");
                format!(
                    "{get} > {} && {}",
                    to_shell(std::slice::from_ref(&file)),
                    run(&["replace", "--force", "-f", &file])
                )
            }
        }
    }
}
