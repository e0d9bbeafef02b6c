//! One rate-limited log line per fault, and what `/status` keeps of them, by cause and by workload.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use serde::{Deserialize, Serialize};

use super::fair_map::FairMap;
use super::incident::{About, Incident};
use super::metrics::Metrics;
use super::recent::CallHistory;
use crate::verdict::{Reason, Removed};

const KEPT: usize = 50;
const MAX_GROUPS: usize = 1000;
/// Per reason, so that a flood of one does not hide another.
const LINES_PER_SECOND: u32 = 10;

/// A warning with the fields of an [`About`], and then these.
macro_rules! warn_about {
    ($about:expr, $($rest:tt)*) => {{
        let About { path, uid, operation, resource, namespace, name, generate_name, owner, user, dry_run, .. } = $about;
        tracing::warn!(uid, operation, resource, namespace, name, generate_name, owner, user, dry_run, path, $($rest)*);
    }};
}

pub(crate) struct Faults {
    state: Mutex<State>,
    suppressed: Counter,
    pub calls: CallHistory,
}

struct State {
    /// By their number, which `reported` counts.
    last: FairMap<u64, Incident>,
    reported: u64,
    workloads: Workloads,
    windows: HashMap<&'static str, Window>,
}

struct Window {
    opened: Instant,
    lines: u32,
    suppressed: u64,
}

impl Faults {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            state: Mutex::new(State {
                last: FairMap::new(KEPT),
                reported: 0,
                workloads: Workloads::new(MAX_GROUPS),
                windows: HashMap::new(),
            }),
            suppressed: metrics.dropped_lines.get_or_create_owned(&[("cause", "rate_limit")]),
            calls: CallHistory::new(),
        }
    }

    pub fn report(&self, reason: &'static str, incident: Incident) {
        self.if_within_rate(reason, |suppressed| {
            let Incident { outcome, reason, policy, rule, file_rule, about, message, .. } = &incident;
            warn_about!(about, reason, outcome, policy, rule, file_rule, suppressed, "{message}");
        });
        let mut state = self.state.lock();
        state.workloads.count(&incident);
        state.reported += 1;
        let number = state.reported;
        state.last.insert(&incident.about.namespace.clone(), number, incident);
    }

    /// No fault, since the patch is forwarded. But the object has lost something, and nobody else will say so.
    pub fn report_removed(&self, about: impl FnOnce() -> About, removed: &[Removed]) {
        self.if_within_rate(Reason::Ok.label(), |suppressed| {
            let removed = removed.iter().map(|removed| removed.pointer.as_str()).collect::<Vec<_>>().join(", ");
            warn_about!(about(), removed, suppressed, "the webhook's patch removes fields");
        });
    }

    /// The last faults, oldest first.
    pub fn last(&self) -> Vec<Incident> {
        let state = self.state.lock();
        state.last.iter().collect::<BTreeMap<_, _>>().into_values().cloned().collect()
    }

    /// The faults by workload, and the number of groups that have been dropped.
    pub fn workloads(&self) -> (Vec<Group>, u64) {
        let state = self.state.lock();
        (state.workloads.groups(), state.workloads.dropped)
    }

    /// `write` is told how many lines were held back before its own.
    fn if_within_rate(&self, reason: &'static str, write: impl FnOnce(Option<u64>)) {
        let fresh = || Window { opened: Instant::now(), lines: 0, suppressed: 0 };
        let admitted = self.state.lock().windows.entry(reason).or_insert_with(fresh).admit();
        match admitted {
            Some(suppressed) => write((suppressed > 0).then_some(suppressed)),
            None => _ = self.suppressed.inc(),
        }
    }
}

impl Window {
    /// If a line may be written now, how many were held back before it.
    fn admit(&mut self) -> Option<u64> {
        if self.opened.elapsed() >= Duration::from_secs(1) {
            (self.opened, self.lines) = (Instant::now(), 0);
        }
        if self.lines == LINES_PER_SECOND {
            self.suppressed += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.suppressed))
    }
}

// Faults by workload, which say after an incident what is running without its mutation.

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
