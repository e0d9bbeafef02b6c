//! The objects as they are being changed, and what is to be said about them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::options::{Options, Request};
use super::record::{self, ANNOTATION, Record};
use super::refusal::{Refusal, Result};
use super::report::Notes;
use super::undo::{forget_stale_targets, undo};
use crate::tools::manifest::value::at;
use crate::tools::manifest::{ANNOTATIONS, Hook, Id, Kind, Manifests, NetworkPolicy, Object};

pub(super) struct Plan<'r> {
    pub request: &'r Request,
    pub manifests: Manifests,
    /// The hooks of the input, each with where its calls go before any change.
    pub hooks: Vec<Hook>,
    /// What an earlier run did, and what this one does.
    pub earlier: BTreeMap<Id, Record>,
    pub records: BTreeMap<Id, Record>,
    /// There is more than one port to cover, so a flag for one of them must name its Service.
    pub has_several: bool,
    /// The workloads and containers that get a Secret that was given with no Service. `None` is all of them.
    pub unscoped_secret_takers: Option<Vec<(Id, String)>>,
    /// What may yet keep calls from failopen in a workload's pods.
    pub obstacles: BTreeMap<Id, String>,
    pub notes: Notes,
    /// The Services that are left out, since an earlier plan for the same input could not cover them.
    pub refused: &'r BTreeMap<Id, Refusal>,
    /// The objects that an earlier run made, by name.
    generated_earlier: Vec<String>,
}

impl<'r> Plan<'r> {
    /// Starts from the objects as they were before any earlier run.
    pub fn new(request: &'r Request, mut manifests: Manifests, refused: &'r BTreeMap<Id, Refusal>) -> Result<Self> {
        forget_stale_targets(&mut manifests)?;
        let (mut earlier, mut injected, mut workloads) = (BTreeMap::new(), Vec::new(), Vec::new());
        for id in manifests.ids() {
            let object = manifests.object(id);
            if record::is_injected(object) {
                injected.push((id, object.0.clone()));
                if manifests.kind(id) == Some(Kind::Workload) {
                    // A workload that had no namespace when it was injected has one when it is read from a cluster.
                    workloads.extend([record::identity(object), format!("/{}", object.name())]);
                }
            }
            if let Some(record) = undo(&mut manifests, id)? {
                if !record.runtime_labels.is_empty() {
                    manifests.assume_labels(id, record.runtime_labels.clone());
                }
                earlier.insert(id, record);
            }
        }
        let (hooks, records, has_several, unscoped_secret_takers, obstacles, notes, generated_earlier) =
            Default::default();
        let mut plan = Self {
            request,
            manifests,
            hooks,
            earlier,
            records,
            has_several,
            unscoped_secret_takers,
            obstacles,
            notes,
            refused,
            generated_earlier,
        };
        plan.assume_recorded_workloads();
        plan.manifests.assume_labels_of_pods();
        for (id, value) in injected {
            if plan.is_out_of_reach(id, &workloads) {
                *plan.value_mut(id)? = value;
                plan.earlier.remove(&id);
            } else if plan.earlier.get(&id).is_some_and(|record| record.generated_for.is_some()) {
                plan.generated_earlier.push(Object(&value).to_string());
            }
        }
        plan.hooks = plan.manifests.hooks();
        Ok(plan)
    }

    /// A standalone Deployment leaves the webhook's workload as it is, so its own record holds `--workload`.
    fn assume_recorded_workloads(&mut self) {
        for service in self.manifests.within("", Kind::Service) {
            if let Some(name) = self.earlier_standalone(service).and_then(|record| record.workload.clone()) {
                self.manifests.assume_selected(service, &name);
            }
        }
    }

    /// A Service, a policy or a role whose workload is not in the input cannot be planned again, so it stays injected.
    fn is_out_of_reach(&self, id: Id, injected_workloads: &[String]) -> bool {
        let all = &self.manifests;
        match all.kind(id) {
            Some(Kind::ClusterRole | Kind::ClusterRoleBinding) => {
                let workload = self.earlier.get(&id).and_then(|record| record.generated_for.as_ref());
                workload.is_none_or(|workload| !injected_workloads.contains(workload))
            }
            _ if all.object(id).0.is_null() => false,
            Some(Kind::Service) => all.selected_by(id).is_empty() && self.earlier_standalone(id).is_none(),
            Some(Kind::NetworkPolicy) => {
                let selector = NetworkPolicy(all.object(id).0).selector();
                !all.beside(id, Kind::Workload).into_iter().any(|workload| all.selects(&selector, workload))
            }
            _ => false,
        }
    }

    /// The Deployment that an earlier run put in front of this Service, with its record.
    pub fn earlier_deployment(&self, service: Id) -> Option<(&Id, &Record)> {
        let identity = Some(record::identity(self.manifests.object(service)));
        self.earlier.iter().find(|(_, record)| record.is_deployment() && record.generated_for == identity)
    }

    pub fn earlier_standalone(&self, service: Id) -> Option<&Record> {
        self.earlier_deployment(service).map(|(_, record)| record)
    }

    pub fn has_changed(&self, id: Id) -> bool {
        self.earlier.contains_key(&id) || self.records.contains_key(&id)
    }

    /// This run's options over the `earlier` ones of one failopen.
    pub fn options_over(&self, earlier: Option<&Record>) -> Options {
        self.request.options.over(earlier.and_then(|record| record.options.as_ref()))
    }

    /// A chart often leaves the namespace out of its objects, but never out of its hooks.
    pub fn namespace_of<'p>(&'p self, object: Id, hooks: impl IntoIterator<Item = &'p Hook>) -> Option<&'p str> {
        let called = hooks.into_iter().filter_map(|hook| Some(hook.service.as_ref()?.namespace.as_str()));
        let asked = self.request.services.iter().map(|service| service.namespace.as_str());
        [self.manifests.object(object).namespace()].into_iter().chain(called).chain(asked).find(|it| !it.is_empty())
    }

    /// Names each object that an earlier run made, and this one does not.
    pub fn warn_of_leftovers(&mut self) {
        let made: Vec<_> = self.records.keys().map(|&id| self.manifests.object(id).to_string()).collect();
        for name in self.generated_earlier.iter().filter(|name| !made.contains(name)) {
            self.notes.warn(name, "no longer needed. kubectl apply leaves it in the cluster, so delete it afterwards");
        }
    }

    pub fn record(&mut self, id: Id) -> &mut Record {
        self.records.entry(id).or_default()
    }

    pub fn value_mut(&mut self, id: Id) -> Result<&mut Value> {
        self.manifests.value_mut(id).ok_or_else(|| "an object went missing".into())
    }

    /// Appends to the list at `pointer`, which need not exist yet.
    pub fn push(&mut self, id: Id, pointer: &str, item: Value) -> Result<()> {
        let who = self.manifests.object(id).to_string();
        let list = self.make(id, pointer, json!([]))?.as_array_mut();
        list.ok_or_else(|| format!("{who}: {pointer} is not a list"))?.push(item);
        Ok(())
    }

    /// Adds an object of our own, in the place that it had if an earlier run made it too.
    pub fn generate(&mut self, value: Value, record: Record) -> Result<Id> {
        let object = Object(&value);
        let kind = object.kind().ok_or("an object has no kind")?;
        if !self.manifests.named(object.namespace(), kind, object.name()).is_empty() {
            return Err(format!("{object} is in the input already").into());
        }
        let is_vacant = |(id, earlier): &(&Id, &Record)| {
            self.manifests.kind(**id) == Some(kind)
                && earlier.generated_for == record.generated_for
                && !self.records.contains_key(id)
        };
        let id = match self.earlier.iter().find(is_vacant) {
            Some((&id, _)) => self.value_mut(id).map(|vacant| *vacant = value).map(|()| id)?,
            None => self.manifests.add(kind, value, None),
        };
        self.records.insert(id, record);
        Ok(id)
    }

    /// Puts each of this run's records on its object.
    pub fn write_records(&mut self) -> Result<()> {
        for id in self.records.keys().copied().collect::<Vec<_>>() {
            // The annotations are made first, since the record must say whether they were there.
            self.make(id, ANNOTATIONS, json!({}))?;
            let (text, who) = (self.record(id).to_text(), self.manifests.object(id).to_string());
            let annotations = self.make(id, ANNOTATIONS, json!({}))?.as_object_mut();
            annotations.ok_or(format!("{who}: annotations is not a map"))?.insert(ANNOTATION.to_owned(), text.into());
        }
        Ok(())
    }

    fn make(&mut self, id: Id, pointer: &str, empty: Value) -> Result<&mut Value> {
        let object = self.manifests.object(id);
        let who = object.to_string();
        if at(object.0, pointer).is_null()
            && let Some((parent, key)) = pointer.rsplit_once('/')
        {
            let map = self.make(id, parent, json!({}))?.as_object_mut();
            let was_null =
                map.ok_or_else(|| format!("{who}: {parent} is not a map"))?.insert(key.to_owned(), empty).is_some();
            let record = self.record(id);
            if was_null { &mut record.nulls } else { &mut record.created }.push(pointer.to_owned());
        }
        self.value_mut(id)?.pointer_mut(pointer).ok_or_else(|| format!("{who}: {pointer} cannot be set").into())
    }
}
