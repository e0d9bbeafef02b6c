//! `missed --restart`: evicts the pods that missed a webhook, one at a time. This is our only write to a cluster.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use kube::api::ListParams;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::api::{Eviction, Evictor};
use super::pods::{PodChecker, UNFINISHED};
use super::reader::optional;
use crate::tools::manifest::{Object, Workload};
use crate::tools::missed::{Groups, Missed, OwnerName, Replicated, WorkloadRow};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// As for `kubectl drain`.
const ASK_BUDGET_EVERY: Duration = Duration::from_secs(5);

/// What the command line asks for.
pub(crate) struct Restart<'r> {
    /// Empty for every workload.
    pub only: &'r [OwnerName],
    /// How long one pod may take, from the first try to evict it until its replacement is ready.
    pub timeout: Duration,
    /// Takes a line for each step.
    pub say: &'r dyn Fn(&str),
}

/// The restart of one workload.
struct Restarter<'r> {
    restart: &'r Restart<'r>,
    checker: &'r PodChecker<'r>,
    evictor: &'r Evictor,
    row: &'r WorkloadRow,
    workload: &'r Replicated,
}

/// A workload's pods at one moment, less those that are stopping.
struct Replicas {
    /// As many as its controller keeps, or as it has if those are more.
    wanted: u64,
    pods: Vec<Value>,
}

impl Restart<'_> {
    /// A misspelt name must not read as "nothing to do", and one name must not reach into several namespaces.
    pub(super) fn check_names(&self, groups: &Groups) -> Result<(), String> {
        self.only.iter().try_for_each(|name| {
            let named = groups.workloads().filter(|(_, owner)| name.is(owner));
            match &Vec::from_iter(named.map(|(namespace, _)| namespace).collect::<BTreeSet<_>>())[..] {
                [] => Err(format!("no running pod has the owner {name}")),
                [_] => Ok(()),
                several => Err(format!("{name} is in the namespaces {}: give --namespace", several.join(", "))),
            }
        })
    }

    pub(super) async fn run(&self, checker: &PodChecker<'_>, evictor: &Evictor, found: &Missed) {
        let is_chosen = |row: &&WorkloadRow| self.only.is_empty() || self.only.iter().any(|name| name.is(&row.owner));
        for row in found.workloads.iter().filter(is_chosen) {
            for cure in &row.cures {
                let result = match cure.evictable() {
                    Ok(workload) => Restarter { restart: self, checker, evictor, row, workload }.run().await,
                    Err(why) => Err(why.to_owned()),
                };
                self.say_of(row, &result.map_or_else(|why| format!("not finished: {why}"), |()| "done".to_owned()));
            }
        }
    }

    fn say_of(&self, WorkloadRow { owner, namespace, .. }: &WorkloadRow, line: &str) {
        (self.say)(&format!("{owner} in {namespace}: {line}"));
    }
}

impl Restarter<'_> {
    /// The error says why it stopped. Each eviction follows a check of its own, since a webhook can fail at any time.
    async fn run(&self) -> Result<(), String> {
        let (say, mut replicas) = (|line: &str| self.restart.say_of(self.row, line), self.read().await?);
        let original: HashSet<_> = replicas.pods.iter().map(|pod| Object(pod).uid().to_owned()).collect();
        let mut refused_until = None;
        loop {
            let lacking = self.lacking(&replicas).await?;
            if let Some(new) = lacking.iter().find(|pod| !original.contains(pod.uid())) {
                return Err(format!("its new pod {} lacks something too", new.name()));
            }
            let Some(&pod) = lacking.last() else { return Ok(()) };
            // The dry runs may have taken a while.
            let before = self.read().await?;
            if !before.has(pod) {
                replicas = before;
                continue;
            }
            before.check_ready()?;
            if self.row.is_webhook && before.pods.len() == 1 {
                return Err("its only pod is a webhook's, which every new pod would miss meanwhile".to_owned());
            }
            let deadline = refused_until.unwrap_or_else(|| {
                let rest = match before.pods.len() {
                    1 => "its only pod, which means downtime".to_owned(),
                    _ => format!("with {} more to go", lacking.len() - 1),
                };
                say(&format!("evicting {}, {rest}", pod.name()));
                Instant::now() + self.restart.timeout
            });
            replicas = match self.evictor.evict(pod).await? {
                Eviction::Done => {
                    refused_until = None;
                    self.wait_for_replacement(&before, pod, deadline).await?
                }
                Eviction::NotNow(why) if Instant::now() >= deadline => {
                    return Err(format!("{} could not be evicted within --timeout: {why}", pod.name()));
                }
                Eviction::NotNow(why) => {
                    if refused_until.replace(deadline).is_none() {
                        say(&format!("waiting: {why}"));
                    }
                    sleep_until(deadline.min(Instant::now() + ASK_BUDGET_EVERY)).await;
                    self.read().await?
                }
            };
        }
    }

    /// The pods that have missed a webhook. It is an error if that cannot be told.
    async fn lacking<'p>(&self, replicas: &'p Replicas) -> Result<Vec<Object<'p>>, String> {
        let mut groups = Groups::default();
        replicas.pods.iter().for_each(|pod| groups.add(&self.checker.owners, pod));
        let Missed { workloads, unknowns, .. } = self.checker.check(groups, &|_| ()).await?;
        if let Some(unknown) = unknowns.first() {
            return Err(format!("a new pod might lose more than it gains, since {}", unknown.message));
        }
        let names: HashSet<_> = workloads.iter().flat_map(|row| &row.pods).map(String::as_str).collect();
        Ok(replicas.pods.iter().map(Object).filter(|pod| names.contains(pod.name())).collect())
    }

    async fn wait_for_replacement(
        &self,
        before: &Replicas,
        evicted: Object<'_>,
        deadline: Instant,
    ) -> Result<Replicas, String> {
        loop {
            let now = self.read().await?;
            let replacement = now.ready().find(|&pod| !before.has(pod)).filter(|_| now.check_ready().is_ok());
            if let Some(new) = replacement {
                self.restart.say_of(self.row, &format!("{} is ready", new.name()));
                return Ok(now);
            }
            if Instant::now() >= deadline {
                return Err(format!("{} was evicted, and had no ready replacement within --timeout", evicted.name()));
            }
            sleep_until(deadline.min(Instant::now() + LOOK_EVERY)).await;
        }
    }

    async fn read(&self) -> Result<Replicas, String> {
        let (PodChecker { reader, owners, .. }, namespace) = (self.checker, &self.row.namespace);
        let Replicated { plural, name, uid, .. } = self.workload;
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let found = reader.list(optional("apps", plural), namespace, named, |it| Object(it).uid() == uid).await?;
        let workload = found.first().filter(|it| !Object(it).is_being_deleted()).map(Workload).ok_or("it has gone")?;
        let (selectors, mut pods) = (ListParams::default().labels(&workload.selector().to_string()), Vec::new());
        let take = |pod: Value| {
            let is_own = !Object(&pod).is_being_deleted() && owners.replaces(self.workload, Object(&pod));
            pods.extend(is_own.then_some(pod));
        };
        reader.for_each(optional("", "pods"), namespace, selectors.fields(UNFINISHED), take).await?;
        Ok(Replicas { wanted: workload.wanted_pods().max(pods.len() as u64), pods })
    }
}

impl Replicas {
    fn has(&self, pod: Object<'_>) -> bool {
        self.pods.iter().any(|own| Object(own).uid() == pod.uid())
    }

    fn ready(&self) -> impl Iterator<Item = Object<'_>> {
        self.pods.iter().map(Object).filter(|pod| pod.is_ready())
    }

    fn check_ready(&self) -> Result<(), String> {
        let (ready, wanted) = (self.ready().count() as u64, self.wanted);
        if ready < wanted { Err(format!("only {ready} of its {wanted} pods are ready")) } else { Ok(()) }
    }
}
