//! Faults by workload, which say after an incident what is running without its mutation.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::incident::Incident;

const MAX_GROUPS: usize = 1000;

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

#[derive(Default, Serialize, Deserialize)]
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

#[derive(Default)]
pub(super) struct Workloads {
    groups: HashMap<Key, Tally>,
    /// Groups that made room for newer ones.
    pub dropped: u64,
}

impl Workloads {
    /// A dry run leaves nothing behind.
    pub fn count(&mut self, Incident { about, reason, outcome, time, .. }: &Incident) {
        if about.dry_run {
            return;
        }
        let [namespace, owner, resource, path, reason, outcome] =
            [&about.namespace, about.workload(), &about.resource, &about.path, reason, outcome].map(str::to_owned);
        let key = Key { namespace, owner, resource, path, reason, outcome };
        if self.groups.len() == MAX_GROUPS && !self.groups.contains_key(&key) {
            let stalest = self.groups.iter().min_by_key(|(_, tally)| &tally.last).map(|(key, _)| key.clone());
            self.dropped += u64::from(stalest.and_then(|key| self.groups.remove(&key)).is_some());
        }
        let tally = self.groups.entry(key).or_insert_with(|| Tally { first: time.clone(), ..Tally::default() });
        tally.count += 1;
        tally.last.clone_from(time);
    }

    /// The groups, with the largest count first.
    pub fn groups(&self) -> Vec<Group> {
        let mut groups: Vec<_> =
            self.groups.iter().map(|(key, tally)| Group { key: key.clone(), tally: tally.clone() }).collect();
        groups.sort_by(|a, b| (b.tally.count, &b.tally.last).cmp(&(a.tally.count, &a.tally.last)));
        groups
    }
}
