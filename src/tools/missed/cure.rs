//! How to have a pod made again, and so sent to the webhooks again, with no harm to its workload.

use std::rc::Rc;

use serde_json::{Value, json};

use crate::policy::MARK;
use crate::tools::manifest::value::{at, list, set, text};
use crate::tools::manifest::{Object, Workload};
use crate::tools::shell::{failopen, kubectl, to_shell};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cure {
    Replace(Rc<Replicated>),
    Job,
    UnknownController,
    /// Of a bare pod, with a merge patch for what the new one must not have.
    Recreate(Option<String>),
}

/// A Deployment, StatefulSet, DaemonSet or ReplicaSet, whose controller replaces a pod that has gone.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Replicated {
    /// Its resource, in the group `apps`.
    pub plural: &'static str,
    pub name: String,
    pub uid: String,
    has_one_pod: bool,
    /// A rolling update would reach every pod, stop only one at a time, and leave another that runs.
    rolls_safely: bool,
}

impl Replicated {
    pub(super) fn new(object: Object<'_>) -> Self {
        let (workload, kind) = (Workload(object.0), object.kind_name());
        let wanted = workload.wanted_pods();
        // An operator would take the restart's annotation out again.
        let rolls = kind != "ReplicaSet" && workload.rolls_by_itself() && object.controller().is_none();
        // Such a StatefulSet stops its last pod without looking at the others.
        let is_short = text(object.0, "/spec/podManagementPolicy") == "Parallel"
            && at(object.0, "/status/readyReplicas").as_u64().unwrap_or(0) < wanted;
        // A DaemonSet's pod is the only one on its node however it is replaced.
        let leaves_one = |stopped: u64| stopped <= 1 && (stopped < wanted || kind == "DaemonSet");
        Self {
            plural: match kind {
                "Deployment" => "deployments",
                "StatefulSet" => "statefulsets",
                "DaemonSet" => "daemonsets",
                _ => "replicasets",
            },
            name: object.name().to_owned(),
            uid: object.uid().to_owned(),
            has_one_pod: wanted == 1,
            rolls_safely: rolls && !is_short && leaves_one(workload.most_unavailable()),
        }
    }
}

impl Cure {
    pub(super) fn for_bare_pod(pod: Object<'_>) -> Self {
        let mut patch = json!({});
        set(&mut patch, "metadata", pod.label(MARK).map(|_| json!({"labels": {MARK: null}})));
        let is_debugged = list(pod.0, "/spec/ephemeralContainers").len() > 0;
        set(&mut patch, "spec", is_debugged.then(|| json!({"ephemeralContainers": null})));
        Self::Recreate(Some(patch).filter(|patch| *patch != json!({})).as_ref().map(Value::to_string))
    }

    /// The workload whose pods `--restart` may evict, or why it leaves them.
    pub fn evictable(&self) -> Result<&Replicated, &'static str> {
        match self {
            Self::Replace(workload) => Ok(workload),
            Self::Job => Err("a Job loses its work if its pod is stopped, so let it finish"),
            Self::UnknownController => {
                Err("failopen does not know if this controller replaces a pod, so restart them as its manual says")
            }
            Self::Recreate(_) => Err("nothing would replace a pod that has no controller"),
        }
    }

    /// One line for a shell. Where no command is safe, it is only a comment.
    ///
    /// `flags` tell which cluster is meant. While there `is_unknown`, a new pod may lose more than it gains.
    pub(super) fn line(&self, (namespace, owner): (&str, &str), is_unknown: bool, flags: &[String]) -> String {
        let on_cluster = |words: Vec<String>| to_shell(&[words, flags.to_vec()].concat());
        let run = |arguments: &[&str]| on_cluster(kubectl(namespace, arguments));
        match self {
            Self::Replace(workload) if workload.rolls_safely && !is_unknown => {
                run(&["rollout", "restart", &format!("{}/{}", workload.plural.trim_end_matches('s'), workload.name)])
            }
            // This looks for unknowns again before it stops anything.
            Self::Replace(workload) => {
                let command = on_cluster(failopen(&["missed", "-n", namespace, "--restart", owner]));
                if workload.has_one_pod { format!("{command} # this means downtime: it has one pod") } else { command }
            }
            Self::Job | Self::UnknownController => format!("# {}", self.evictable().err().unwrap_or_default()),
            Self::Recreate(_) if is_unknown => "# settle the unknowns first, or the new pod may lack more".to_owned(),
            // The file stays, since the pod is gone by the time that the new one could be refused.
            Self::Recreate(patch) => {
                let pod = owner.trim_start_matches("Pod/");
                let get = match patch {
                    None => run(&["get", "pod", pod, "-o", "yaml"]),
                    Some(patch) => {
                        run(&["patch", "pod", pod, "--dry-run=client", "--type=merge", "-p", patch, "-o", "yaml"])
                    }
                };
                let file = format!("pod.{namespace}.{pod:.180}.yaml");
                let (saved, replace) =
                    (to_shell(std::slice::from_ref(&file)), run(&["replace", "--force", "-f", &file]));
                format!("{get} > {saved} && {replace} # this means downtime")
            }
        }
    }
}
