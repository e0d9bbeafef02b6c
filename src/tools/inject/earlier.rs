//! What earlier runs did, going by their records, and the `--no-` flags, which edit those records as if that run had not
//! been given the option. Everything is planned afresh from them, so whatever the option added goes with it.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

use super::options::{Flag, Options, StoredOptions};
use super::record::{ANNOTATION, Record, Sidecar, identity};
use super::refusal::{Problem, Result};
use super::report::Notes;
use crate::tools::manifest::{Hook, Id, Kind, Manifests, PodPort, ServicePortId, Target, Topology, TrafficRule};

#[derive(Default)]
pub(super) struct Earlier {
    /// Under a workload that has no record of its own, this has that of its admission policy.
    pub records: BTreeMap<Id, Record>,
    /// The objects that an earlier run made, as they display.
    pub generated: BTreeMap<String, Id>,
    /// The Service or the workload that each of those was made for, if that is in the input.
    pub owners: HashMap<Id, Id>,
    /// Rules that were added to a NetworkPolicy for pods that this run may not see, and that must therefore stay.
    pub kept_rules: Vec<(Id, Value)>,
    /// Each Deployment of `--standalone`, by the identity of its Service.
    deployments: HashMap<String, Id>,
    /// The workloads whose admission policy does not show its options, each with that policy.
    pub unreadable_policies: HashMap<Id, Id>,
}

impl Earlier {
    /// Gives each object the form that it had before any run.
    pub fn undo(manifests: &mut Manifests) -> Result<Self> {
        let mut this = Self::default();
        // A policy's record says what is done to pods, and not to the policy.
        for id in manifests.ids().filter(|&id| manifests.kind(id) != Some(Kind::AdmissionPolicy)) {
            let Some(mut record) = Record::read(manifests.object(id))? else { continue };
            if record.selector.is_none() {
                record.target_ports.retain(|target| !is_stale(manifests, id, target));
            }
            if let Some(owner) = &record.generated_for {
                this.generated.insert(manifests.object(id).to_string(), id);
                let is_role = matches!(manifests.kind(id), Some(Kind::ClusterRole | Kind::ClusterRoleBinding));
                let (namespace, name) = owner.split_once('/').unwrap_or_default();
                let mut found =
                    manifests.named(namespace, if is_role { Kind::Workload } else { Kind::Service }, name).into_iter();
                this.owners
                    .extend(found.find(|&it| record.is_generated_for(manifests.object(it))).map(|owner| (id, owner)));
                this.deployments.extend(record.is_deployment().then(|| (owner.clone(), id)));
            }
            this.records.insert(id, record);
        }
        for (&id, record) in &this.records {
            manifests.value_mut(id).into_iter().for_each(|object| record.undo(object));
        }
        Ok(this)
    }

    /// Gives each workload the labels that `--workload` said its pods give themselves.
    pub fn assume_labels(&self, manifests: &mut Manifests) {
        self.records.iter().for_each(|(&id, record)| manifests.assume_labels(id, &record.runtime_labels));
        for service in manifests.within("", Kind::Service) {
            // A standalone Deployment leaves the webhook's workload as it is, so its own record holds the name.
            if let Some(name) = self.standalone(manifests, service).and_then(|(_, record)| record.workload.as_ref()) {
                manifests.assume_selected(service, name);
            }
        }
    }

    /// The Deployment that stands in front of this Service, with its record.
    pub fn standalone(&self, manifests: &Manifests, service: Id) -> Option<(Id, &Record)> {
        let &id = self.deployments.get(&identity(manifests.object(service)))?;
        Some((id, self.records.get(&id).filter(|record| record.is_deployment())?))
    }

    pub fn sidecar(&self, target: &Target) -> Option<&Sidecar> {
        self.records.get(&target.workload)?.sidecars.iter().find(|sidecar| sidecar.port == target.port)
    }

    /// A cluster is never read whole, and a file may have a NetworkPolicy without each workload that it selects.
    pub fn keep_rules_of_others(&mut self, topology: &Topology<'_>, is_live: bool) {
        let sidecars = self
            .records
            .iter()
            .flat_map(|(&id, record)| record.sidecars.iter().flat_map(move |it| [(id, it.listen), (id, it.port)]));
        let behind_standalones = self.standalones(topology).into_iter().flat_map(|(_, _, it)| topology.targets(it));
        let mut planned = HashMap::<_, HashSet<_>>::new();
        for (workload, port) in sidecars.chain(behind_standalones.map(|it| (it.workload, it.port))).filter(|_| !is_live)
        {
            for policy in topology.selecting(workload, Kind::NetworkPolicy) {
                planned.entry(policy).or_default().insert(port);
            }
        }
        for (&policy, record) in &self.records {
            let is_planned = |rule: &Value| {
                planned
                    .get(&policy)
                    .into_iter()
                    .flatten()
                    .any(|&number| TrafficRule(rule).admits(PodPort { number, name: None }))
            };
            self.kept_rules
                .extend(record.ingress.iter().filter(|rule| !is_planned(rule)).map(|rule| (policy, rule.clone())));
        }
    }

    pub fn take_back(&mut self, topology: &Topology<'_>, options: &Options, notes: &mut Notes) -> Result<()> {
        if options.takes_back(Flag::Service) || options.takes_back(Flag::Workload) {
            self.drop_unwanted(topology, options, notes)?;
        }
        if options.takes_back(Flag::Standalone) {
            self.standalone_to_sidecars(topology)?;
        }
        for Record { options: stored, sidecars, .. } in self.records.values_mut() {
            let Some(stored) = stored else { continue };
            for &flag in &options.taken_back.0 {
                for sidecar in &mut *sidecars {
                    sidecar.needs_new_ports |= flag == Flag::Port && stored.port.is_some();
                    sidecar.secrets.tls_secret.take_if(|_| flag == Flag::TlsSecret);
                    sidecar.secrets.ca_secret.take_if(|_| flag == Flag::CaSecret);
                }
                stored.settings.retain(|name, _| StoredOptions::flag_of(name) != flag);
                stored.copy(flag, &StoredOptions::default());
            }
        }
        Ok(())
    }

    /// Each standalone Deployment whose Service is in the input, with the port that it stands in front of.
    fn standalones(&self, topology: &Topology<'_>) -> Vec<(Id, Record, ServicePortId)> {
        let of_service = |service: Id| {
            let (id, record) = self.standalone(topology, service)?;
            Some((id, record.clone(), ServicePortId { service, port: record.sidecars.first()?.port }))
        };
        topology.within("", Kind::Service).into_iter().filter_map(of_service).collect()
    }

    /// Forgets a standalone Deployment, and the switch of its Service.
    fn retire(&mut self, deployment: Id, service: Id) {
        self.records.entry(service).and_modify(|record| *record = Record::default());
        self.records.entry(deployment).and_modify(|record| record.options = None);
    }

    /// The sidecars inherit the Deployment's options, but for its port.
    fn standalone_to_sidecars(&mut self, topology: &Topology<'_>) -> Result<()> {
        for (deployment, Record { options, sidecars, .. }, service_port) in self.standalones(topology) {
            if topology.targets(service_port).is_empty() {
                return Err(Problem::NowhereForSidecar(topology.object(service_port.service).to_string()).into());
            }
            self.retire(deployment, service_port.service);
            for Target { workload, container, port } in topology.targets(service_port).iter().cloned() {
                let record = self.records.entry(workload).or_default();
                record.options = options.clone().map(|options| StoredOptions { port: None, ..options });
                let moved =
                    |it: &Sidecar| Sidecar { container: container.clone(), port, needs_new_ports: true, ..it.clone() };
                record.sidecars.extend(sidecars.iter().map(moved));
            }
        }
        Ok(())
    }

    /// Forgets each failopen that is there only because of `--service` or `--workload`.
    fn drop_unwanted(&mut self, topology: &Topology<'_>, options: &Options, notes: &mut Notes) -> Result<()> {
        let [no_service, no_workload] = [Flag::Service, Flag::Workload].map(|flag| options.takes_back(flag));
        // The first format does not say whether a Service was named, but it was if none of the hooks here is mutating.
        let is_unwanted = |record: &Record, sidecar: &Sidecar, service_ports: &[ServicePortId]| {
            let was_named = sidecar.paths.is_named || !topology.hooks.is_empty();
            (no_service && was_named && !topology.hooks_on(service_ports).into_iter().any(Hook::is_mutating))
                || (no_workload && (record.workload.is_some() || !record.runtime_labels.is_empty()))
        };
        for (deployment, record, service_port) in self.standalones(topology) {
            if record.sidecars.iter().any(|sidecar| is_unwanted(&record, sidecar, &[service_port])) {
                self.retire(deployment, service_port.service);
            }
        }
        for (workload, record) in self.records.clone().into_iter().filter(|(_, it)| it.generated_for.is_none()) {
            for sidecar in &record.sidecars {
                let (who, service_ports) =
                    (topology.object(workload), topology.service_ports_to(workload, sidecar.port));
                if !is_unwanted(&record, sidecar, &service_ports) {
                    continue;
                }
                if service_ports.is_empty() {
                    return Err(Problem::SidecarWithoutService.about(who));
                }
                notes.warn(who, "loses a failopen container; apply the Service first, and then the workload");
                self.records.entry(workload).and_modify(|it| it.sidecars.retain(|it| it.port != sidecar.port));
                for ServicePortId { service, port } in service_ports {
                    self.records.entry(service).and_modify(|it| it.target_ports.retain(|(other, _)| *other != port));
                }
            }
        }
        self.records.values_mut().flat_map(|it| &mut it.sidecars).for_each(|it| it.paths.is_named &= !no_service);
        Ok(())
    }
}

/// An admission policy puts a record on a Service, which can outlast the policy and the chart's port. So where the
/// chart's own pods have the Service's target on another number, the target that it `was` is not to be restored.
fn is_stale(manifests: &Manifests, service: Id, (port, was): &(u16, Value)) -> bool {
    let now = manifests.service(service).target_port(*port);
    let workloads = manifests.selected_by(service).into_iter();
    let uninjected = workloads.filter(|&workload| manifests.object(workload).annotation(ANNOTATION).is_none());
    let mut declared = uninjected.filter_map(|workload| manifests.declared(workload, now?));
    declared.any(|target| u64::from(target.port) != was.as_u64().unwrap_or((*port).into()))
}
