//! What the dry runs of one group show.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

use super::groups::Group;
use super::parts::{Part, Parts};
use crate::policy::reply;
use crate::sidecar::telemetry::shorten_tokens;
use crate::tools::manifest::value::{list, text};
use crate::tools::manifest::{Hook, Manifests, Match, Object, PODS, Request};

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
    pub(super) doubt: Option<String>,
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

// The hooks that cannot have answered a dry run. An Ignore hook's failure leaves no trace in the apiserver's answer.

/// The apiserver's count of the failed calls that it has ignored, for each mutating hook.
pub(crate) struct FailedCalls {
    /// When the process started, which tells one apiserver of a cluster from another.
    started: Option<String>,
    counts: BTreeMap<String, u64>,
}

impl FailedCalls {
    /// From the text of `/metrics`.
    pub fn read(metrics: &str) -> Self {
        let count = |line: &str| {
            let rest = line.strip_prefix(r#"apiserver_admission_webhook_fail_open_count{name=""#)?;
            let (name, count) = rest.split_once(r#"",type="admit"} "#)?;
            // Past a million, it has an exponent.
            Some((name.to_owned(), count.parse::<f64>().ok()? as u64))
        };
        Self {
            started: metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds ")).map(Into::into),
            counts: metrics.lines().filter_map(count).collect(),
        }
    }

    /// The calls that have failed since `earlier`, by the name of their hook. Two apiservers cannot be compared.
    pub fn since(self, earlier: &Self) -> BTreeMap<String, u64> {
        let since = |(name, count): (String, u64)| {
            let more = count.saturating_sub(earlier.counts.get(&name).copied().unwrap_or(0));
            (more > 0 && self.started == earlier.started).then_some((name, more))
        };
        self.counts.into_iter().filter_map(since).collect()
    }
}

pub(crate) struct FailingHooks<'m> {
    /// Each with what is wrong with it.
    hooks: Vec<(Hook<'m>, String)>,
    manifests: &'m Manifests,
}

impl<'m> FailingHooks<'m> {
    /// `manifests` has the configurations, their Services and the namespaces. `slices` is `None` if it is not known.
    pub fn find(manifests: &'m Manifests, slices: Option<&[Value]>, failed: &BTreeMap<String, u64>) -> Self {
        let problem = |hook: Hook<'m>| {
            let failures = failed.get(hook.name()).filter(|_| hook.ignores());
            let problem = slices.and_then(|slices| no_backend(manifests, slices, hook));
            let problem =
                problem.or(failures.map(|count| format!("failed {count} of its calls while the dry runs were made")))?;
            Some((hook, format!("the hook {} {problem}", hook.name())))
        };
        let on_new_pods = manifests.hooks().filter(|hook| hook.has_rule_for(PODS, "CREATE", true));
        Self { hooks: on_new_pods.filter_map(problem).collect(), manifests }
    }

    /// What is wrong with each hook that the dry run may have matched.
    fn doubts(&self, Comparison { group, added, .. }: &Comparison) -> Vec<String> {
        if self.hooks.is_empty() {
            return Vec::new();
        }
        let pod = group.pod(1);
        // An earlier webhook's label may be what selects the pod.
        let label = |key: &str| (!added.0.contains(&Part::Label(key.to_owned()))).then(|| Object(&pod).label(key));
        let request = Request { resource: PODS, operation: "CREATE", namespace: Some(&group.namespace), label: &label };
        let matching = self.hooks.iter().filter(|(hook, _)| self.manifests.matches(*hook, &request) != Match::No);
        matching.map(|(_, problem)| problem.clone()).collect()
    }
}

fn no_backend(manifests: &Manifests, slices: &[Value], hook: Hook<'_>) -> Option<String> {
    let called = hook.called_service()?;
    let who = format!("the Service {}/{}", called.namespace, called.name);
    let Some(service) = manifests.services_named(&called).first().map(|&id| manifests.service(id)) else {
        return Some(format!("calls {who}, which does not exist"));
    };
    let is_down = !service.is_external_name() && !service.is_ready(called.port(), slices);
    is_down.then(|| format!("has no ready endpoint behind {who}"))
}

// What `failopen missed` comes to. These are the fields of `--output json`.

#[derive(Default, Serialize)]
pub(crate) struct Missed {
    /// The number of pods that were looked at.
    pub checked: usize,
    pub workloads: Vec<WorkloadRow>,
    pub unknowns: Vec<Unknown>,
}

#[derive(Serialize)]
pub(crate) struct WorkloadRow {
    pub namespace: String,
    pub owner: String,
    /// Those that lack something.
    pub pods: Vec<String>,
    pub missing: Vec<String>,
    pub cure: String,
}

/// Only the message is there if it concerns no workload in particular.
#[derive(Default, Serialize)]
pub(crate) struct Unknown {
    pub namespace: Option<String>,
    pub owner: Option<String>,
    pub pods: Vec<String>,
    pub message: String,
}

impl Missed {
    /// `flags` tell kubectl which cluster is meant.
    pub fn new(
        mut comparisons: Vec<Comparison>,
        hooks: &FailingHooks<'_>,
        unread: Vec<String>,
        flags: &[String],
    ) -> Self {
        let unknowns = unread.into_iter().map(|message| Unknown { message, ..Unknown::default() }).collect();
        let mut this = Self { unknowns, ..Self::default() };
        comparisons.sort_by(|a, b| a.group.workload().cmp(&b.group.workload()));
        for of_owner in comparisons.chunk_by(|a, b| a.group.workload() == b.group.workload()) {
            this.checked += of_owner.iter().map(|it| it.group.names().count()).sum::<usize>();
            this.workloads.extend(row(of_owner, flags));
            this.unknowns.extend(unknowns_of(of_owner, hooks));
        }
        this
    }
}

fn row(of_owner: &[Comparison], flags: &[String]) -> Option<WorkloadRow> {
    let (mut missing, mut cures) = (BTreeSet::new(), BTreeMap::<_, BTreeSet<&str>>::new());
    for Comparison { group, added, .. } in of_owner {
        for (parts, names) in group.pods.iter().filter(|(parts, _)| parts.lacking(added).next().is_some()) {
            missing.extend(parts.lacking(added));
            cures.entry(&group.cure).or_default().extend(names.iter().map(String::as_str));
        }
    }
    let group = &of_owner.first().filter(|_| !missing.is_empty())?.group;
    let commands =
        cures.iter().map(|(cure, pods)| cure.command(&group.namespace, &Vec::from_iter(pods.clone()), flags));
    Some(WorkloadRow {
        namespace: group.namespace.clone(),
        owner: group.owner.clone(),
        pods: sorted(cures.values().flatten().copied()),
        missing: missing.iter().map(ToString::to_string).collect(),
        cure: commands.collect::<Vec<_>>().join(" && "),
    })
}

fn unknowns_of(of_owner: &[Comparison], hooks: &FailingHooks<'_>) -> Vec<Unknown> {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for comparison @ Comparison { group, doubt, .. } in of_owner {
        for message in BTreeSet::from_iter(hooks.doubts(comparison).into_iter().chain(doubt.clone())) {
            pods.entry((&group.namespace, &group.owner, message)).or_default().extend(group.names());
        }
    }
    let unknown = |((namespace, owner, message), pods): ((&String, &String, String), Vec<&str>)| Unknown {
        namespace: Some(namespace.clone()),
        owner: Some(owner.clone()),
        pods: sorted(pods),
        message,
    };
    pods.into_iter().map(unknown).collect()
}

fn sorted<'n>(names: impl IntoIterator<Item = &'n str>) -> Vec<String> {
    BTreeSet::from_iter(names).into_iter().map(str::to_owned).collect()
}
