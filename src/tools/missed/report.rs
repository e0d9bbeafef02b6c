//! What `failopen missed` comes to. These are the fields of `--output json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::compare::Comparison;
use super::hooks::FailingHooks;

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
    for comparison @ Comparison { group, unknown, .. } in of_owner {
        for message in BTreeSet::from_iter(hooks.problems(comparison).into_iter().chain(unknown.clone())) {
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
