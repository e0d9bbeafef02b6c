//! What `failopen missed` comes to. These are the fields of `--output json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::compare::Comparison;
use super::cure::Cure;
use super::hooks::PodHooks;
use crate::policy::MARK;

#[derive(Default, Serialize)]
pub(crate) struct Missed {
    /// The number of pods that were looked at.
    pub checked: usize,
    pub workloads: Vec<WorkloadRow>,
    pub unknowns: Vec<Unknown>,
    /// The number of pods that have failopen's mark, and that the webhooks would not have changed.
    #[serde(skip)]
    pub marked_and_whole: usize,
}

#[derive(Serialize)]
pub(crate) struct WorkloadRow {
    pub namespace: String,
    pub owner: String,
    /// Those that lack something.
    pub pods: Vec<String>,
    pub missing: Vec<String>,
    /// The mutating hooks that may match them.
    pub hooks: Vec<String>,
    pub cure: String,
    /// Whether its pods answer a mutating hook on pods.
    #[serde(skip)]
    pub is_webhook: bool,
    /// An owner that failopen does not know may have several ReplicaSets.
    #[serde(skip)]
    pub cures: BTreeSet<Cure>,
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
    /// `problems` is from [`PodHooks::problems`]. `flags` tell a command which cluster is meant.
    pub fn new(
        mut comparisons: Vec<Comparison>,
        hooks: &PodHooks<'_>,
        problems: &[Option<String>],
        unread: Vec<String>,
        flags: &[String],
    ) -> Self {
        let has_unread = !unread.is_empty();
        let unknowns = unread.into_iter().map(|message| Unknown { message, ..Unknown::default() }).collect();
        let mut this = Self { unknowns, ..Self::default() };
        for Comparison { hooks, unknowns, .. } in &mut comparisons {
            unknowns.extend(hooks.iter().filter_map(|&index| problems.get(index)?.clone()));
        }
        comparisons.sort_by(|a, b| a.group.workload().cmp(&b.group.workload()));
        for of_owner in comparisons.chunk_by(|a, b| a.group.workload() == b.group.workload()) {
            let is_unknown = has_unread || of_owner.iter().any(|it| !it.unknowns.is_empty());
            this.checked += of_owner.iter().map(|it| it.group.names().count()).sum::<usize>();
            this.marked_and_whole += if is_unknown { 0 } else { of_owner.iter().flat_map(only_marked).count() };
            this.workloads.extend(row(of_owner, hooks, is_unknown, flags));
            this.unknowns.extend(unknowns_of(of_owner));
        }
        this
    }
}

/// The pods that have failopen's mark, and in which the dry runs showed nothing.
fn only_marked(Comparison { group, lacking, .. }: &Comparison) -> impl Iterator<Item = &String> {
    let lacking = BTreeSet::from_iter(lacking);
    group.marked.iter().filter(move |name| !lacking.contains(name))
}

/// Only a dry run that every webhook answered can clear a marked pod, so while there `is_unknown`, the mark counts.
fn row(of_owner: &[Comparison], hooks: &PodHooks<'_>, is_unknown: bool, flags: &[String]) -> Option<WorkloadRow> {
    let marked = |it| only_marked(it).filter(move |_| is_unknown);
    let found = || of_owner.iter().filter(|it| !it.lacking.is_empty() || marked(*it).next().is_some());
    let group = &found().next()?.group;
    let fields: BTreeSet<_> = found().flat_map(|it| &it.missing).collect();
    let by_mark = found().flat_map(marked).next().map(|_| format!("not known (labelled {MARK})"));
    let cures: BTreeSet<_> = found().map(|it| it.group.cure.clone()).collect();
    Some(WorkloadRow {
        namespace: group.namespace.clone(),
        owner: group.owner.clone(),
        pods: sorted(found().flat_map(|it| it.lacking.iter().chain(marked(it))).map(String::as_str)),
        missing: fields.iter().map(ToString::to_string).chain(by_mark).collect(),
        hooks: sorted(found().flat_map(|it| &it.hooks).filter_map(|&index| hooks.name(index))),
        cure: cures.first()?.line(group.workload(), is_unknown, flags),
        is_webhook: found().any(|it| it.is_webhook),
        cures,
    })
}

fn unknowns_of(of_owner: &[Comparison]) -> Vec<Unknown> {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for Comparison { group, unknowns, .. } in of_owner {
        for message in unknowns {
            pods.entry((group.workload(), message)).or_default().extend(group.names());
        }
    }
    let unknown = |(((namespace, owner), message), pods): (((&str, &str), &String), Vec<&str>)| Unknown {
        namespace: Some(namespace.to_owned()),
        owner: Some(owner.to_owned()),
        pods: sorted(pods),
        message: message.clone(),
    };
    pods.into_iter().map(unknown).collect()
}

fn sorted<'n>(names: impl IntoIterator<Item = &'n str>) -> Vec<String> {
    BTreeSet::from_iter(names).into_iter().map(str::to_owned).collect()
}
