//! What the dry runs of one group show of its pods.

use std::collections::BTreeSet;

use serde_json::Value;

use super::fields::{Digest, Field, Fields, Values};
use super::groups::Group;
use super::hooks::PodHooks;
use super::plugins::Plugins;
use crate::policy::reply;
use crate::sidecar::telemetry::shorten_tokens;
use crate::tools::manifest::value::{at, list, text};
use crate::tools::manifest::{Container, Pod};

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
    /// The hooks that may match its pods, by their index in [`PodHooks`].
    pub(super) hooks: Vec<usize>,
    /// Whether its pods answer any of those hooks, matching or not.
    pub(super) is_webhook: bool,
    /// The fields in which any of its pods has missed a change.
    pub(super) missing: BTreeSet<Field>,
    /// The names of those pods.
    pub(super) lacking: Vec<String>,
    /// Why that may not be all.
    pub(super) unknowns: BTreeSet<String>,
}

/// What the webhooks do to one field.
struct Change {
    field: Field,
    /// The dry runs' values that neither the template nor the apiserver accounts for. Empty if the runs differ.
    added: Values,
    /// The template's values that they lack. Empty too if they differ.
    removed: Values,
    /// Only the dry runs have the field, though its value may be another each time.
    is_new: bool,
    /// Every value that is accounted for. Any other means that a webhook did act, and would now choose otherwise.
    known: Values,
}

pub(crate) async fn compare(
    group: Group,
    hooks: &PodHooks<'_>,
    plugins: &Plugins,
    dry_run: impl AsyncFn(&str, &Value) -> DryRun,
) -> Comparison {
    let mut unknowns = BTreeSet::new();
    let mut run = async |pod: &Value| match dry_run(&group.namespace, pod).await.admitted() {
        Ok((pod, warnings)) => {
            let skipped = warnings.iter().find(|warning| reply::is_skip_warning(warning));
            unknowns.extend(skipped.map(|warning| format!("a webhook was skipped in the dry run: {warning}")));
            Some(pod)
        }
        Err(why) => {
            unknowns.insert(why);
            None
        }
    };
    let sent = group.first_pod();
    let first = run(&sent).await;
    let matching = hooks.matching(&group.namespace, &sent, first.as_ref());
    // With no hook to miss, any change is the apiserver's own.
    let has_hook = !matching.is_empty() || !hooks.is_complete;
    let mut changes = Vec::new();
    if let Some(first) = first.filter(|_| has_hook) {
        let baseline = Baseline::new(&group.namespace, &sent, plugins);
        let once = baseline.changes(&first, &first);
        // A second run can only take away, so there is none where nothing is missing.
        if group.pods.keys().any(|pod| once.iter().any(|change| change.is_missed_by(pod))) {
            changes = run(&group.second_pod(&first)).await.map(|it| baseline.changes(&first, &it)).unwrap_or_default();
        }
    }
    unknowns.retain(|_| has_hook);
    let (mut missing, mut lacking) = (BTreeSet::new(), Vec::new());
    for (pod, names) in &group.pods {
        let mut is_lacking = false;
        for Change { field, .. } in changes.iter().filter(|change| change.is_missed_by(pod)) {
            if let Some(resource) = plugins.unread_for(field) {
                unknowns.insert(format!("you lack the permission to list {resource}, which may be what sets {field}"));
            } else {
                is_lacking = true;
                missing.insert(field.clone());
            }
        }
        lacking.extend(names.iter().filter(|_| is_lacking).cloned());
    }
    let is_webhook = hooks.are_served_by(&group.namespace, &sent);
    Comparison { group, hooks: matching, is_webhook, missing, lacking, unknowns }
}

/// A pod as it would be with no webhook.
struct Baseline {
    template: Fields,
    from_apiserver: Fields,
}

impl Baseline {
    fn new(namespace: &str, sent: &Value, plugins: &Plugins) -> Self {
        let template = Fields::of(sent);
        Self { from_apiserver: plugins.additions(namespace, sent, &template), template }
    }

    /// What two dry runs agree on.
    fn changes(&self, first: &Value, second: &Value) -> Vec<Change> {
        let Self { template, from_apiserver } = self;
        let runs = [first, second].map(Fields::of);
        let is_everywhere = |container: &str| runs.iter().chain([template]).all(|it| it.has_container(container));
        let mounts = Pod(at(first, "/spec")).every_container().flat_map(Container::mounts);
        let mounted: BTreeSet<_> = mounts.map(|mount| mount.name()).collect();
        // A new container stands for all that is in it, and a mount for its new volume.
        let is_on_its_own = |field: &&Field| match field {
            Field::Container(name) | Field::InitContainer(name) => !is_everywhere(name),
            Field::Inside(container, _) => is_everywhere(container),
            Field::Volume(name) => template.0.contains_key(field) || !mounted.contains(&**name),
            _ => true,
        };
        let change = |field: &Field| {
            let (own, [one, other]) = (template.values(field), runs.each_ref().map(|run| run.values(field)));
            let expected = &own | &from_apiserver.values(field);
            let (added, removed) = if one == other { (&one - &expected, &own - &one) } else { Default::default() };
            let is_new = expected.is_empty() && !one.is_empty() && !other.is_empty();
            let known = &(&one | &other) | &expected;
            (is_new || !added.is_empty() || !removed.is_empty()).then(|| Change {
                field: field.clone(),
                added,
                removed,
                is_new,
                known,
            })
        };
        let [first, _] = &runs;
        let differing = first.0.iter().filter(|(field, values)| template.0.get(field) != Some(values));
        let dropped = template.0.keys().filter(|field| !first.0.contains_key(field));
        differing.map(|(field, _)| field).chain(dropped).filter(is_on_its_own).filter_map(change).collect()
    }
}

impl Change {
    fn is_missed_by(&self, pod: &Digest) -> bool {
        let has = pod.values(&self.field);
        let is_as_the_template = if self.removed.is_empty() {
            !self.added.is_subset(&has) || (self.is_new && has.is_empty())
        } else {
            !self.removed.is_disjoint(&has)
        };
        is_as_the_template && has.is_subset(&self.known)
    }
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
