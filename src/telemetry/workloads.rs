//! Faults by workload, which say after an incident what is running without its mutation.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::eviction::first_to_drop;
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

#[derive(Default)]
pub(crate) struct Workloads {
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
        self.add(Group { key, tally: Tally { count: 1, first: time.clone(), last: time.clone() } });
        if self.groups.len() > MAX_GROUPS {
            let stalest = first_to_drop(self.groups.iter().map(|(key, tally)| (&*key.namespace, &tally.last, key)));
            self.dropped += u64::from(stalest.cloned().and_then(|key| self.groups.remove(&key)).is_some());
        }
    }

    /// Adds to the group with the same key, with no bound on the number of groups.
    pub fn add(&mut self, Group { key, tally: Tally { count, first, last } }: Group) {
        let sum = self.groups.entry(key).or_insert_with(|| Tally { first: first.clone(), ..Tally::default() });
        sum.count = sum.count.saturating_add(count);
        sum.first = first.min(std::mem::take(&mut sum.first));
        sum.last = last.max(std::mem::take(&mut sum.last));
    }

    /// The groups, with the largest count first.
    pub fn groups(&self) -> Vec<Group> {
        let mut groups: Vec<_> =
            self.groups.iter().map(|(key, tally)| Group { key: key.clone(), tally: tally.clone() }).collect();
        groups.sort_by(|a, b| (b.tally.count, &b.tally.last).cmp(&(a.tally.count, &a.tally.last)));
        groups
    }
}
