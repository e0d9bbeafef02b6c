//! Faults by workload, which say after an incident what is running without its mutation.

use serde::{Deserialize, Serialize};

use super::fair_map::FairMap;
use super::incident::Incident;

#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Key {
    pub namespace: String,
    /// The controller, or else the object's own name.
    pub owner: String,
    pub resource: String,
    pub path: String,
    pub reason: String,
    pub outcome: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Group {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tally {
    pub count: u64,
    pub first: String,
    pub last: String,
}

pub(crate) struct Workloads {
    groups: FairMap<Key, Tally>,
    /// Groups that made room for newer ones.
    pub dropped: u64,
}

impl Workloads {
    pub fn new(max_groups: usize) -> Self {
        Self { groups: FairMap::new(max_groups), dropped: 0 }
    }

    /// A dry run leaves nothing behind.
    pub fn count(&mut self, Incident { about, reason, outcome, time, .. }: &Incident) {
        if about.dry_run {
            return;
        }
        let [namespace, owner, resource, path, reason, outcome] =
            [&about.namespace, about.workload(), &about.resource, &about.path, reason, outcome].map(str::to_owned);
        let key = Key { namespace, owner, resource, path, reason, outcome };
        self.add(Group { key, tally: Tally { count: 1, first: time.clone(), last: time.clone() } });
    }

    /// Adds to the group with the same key.
    pub fn add(&mut self, Group { key, mut tally }: Group) {
        if let Some(Tally { count, first, last }) = self.groups.remove(&key.namespace, &key) {
            tally = Tally {
                count: count.saturating_add(tally.count),
                first: first.min(tally.first),
                last: last.max(tally.last),
            };
        }
        self.dropped += u64::from(self.groups.insert(&key.namespace.clone(), key, tally));
    }

    /// The groups, with the largest count first.
    pub fn groups(&self) -> Vec<Group> {
        let mut groups: Vec<_> =
            self.groups.iter().map(|(key, tally)| Group { key: key.clone(), tally: tally.clone() }).collect();
        groups.sort_by(|a, b| (b.tally.count, &b.tally.last).cmp(&(a.tally.count, &a.tally.last)));
        groups
    }
}
