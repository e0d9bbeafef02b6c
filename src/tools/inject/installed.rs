//! The failopen containers that injected manifests have for a Service's port, going by their records.

use super::certificate::WebhookServer;
use super::record::{Record, Sidecar, identity, is_injected};
use crate::tools::manifest::{Container, Id, Kind, Manifests, ServicePortId, Target};

pub(super) struct Installed<'m> {
    pub service: Id,
    pub is_targeted_by_name: bool,
    /// The workload that failopen runs in, with its record and failopen's entry there.
    pub workload: Id,
    pub record: Record,
    pub sidecar: Sidecar,
    pub failopen: Container<'m>,
    pub webhook: WebhookServer<'m>,
}

impl<'m> Installed<'m> {
    /// Whether the Service has been switched to them or not.
    pub fn all_for(manifests: &'m Manifests, service_port: ServicePortId) -> Vec<Self> {
        let ServicePortId { service, port } = service_port;
        let target_port = manifests.service(service).target_port(port);
        let new = |workload: Id, record: &Record, sidecar: &Sidecar, behind: Option<&Target>| {
            Some(Self {
                service,
                is_targeted_by_name: target_port.is_some_and(|it| it.name().is_some()),
                workload,
                record: record.clone(),
                sidecar: sidecar.clone(),
                failopen: manifests.workload(workload).pod().container(&sidecar.name)?,
                webhook: WebhookServer::new(manifests, behind, vec![service_port])?,
            })
        };
        let standalone = || {
            let (deployment, record) = generated_for(manifests, service, Kind::Workload)?;
            let (upstream, _) = generated_for(manifests, service, Kind::Service)?;
            let behind = manifests.targets(ServicePortId { service: upstream, port }).unwrap_or_default();
            new(deployment, &record, record.sidecars.first()?, behind.first())
        };
        let beside = |target: Target| {
            let record = Record::read(manifests.object(target.workload)).ok()??;
            let sidecar = record.sidecars.iter().find(|it| it.name == target.container || it.port == target.port)?;
            let behind = Target { container: sidecar.container.clone(), port: sidecar.port, ..target };
            new(target.workload, &record, sidecar, Some(&behind))
        };
        match standalone() {
            Some(installed) => vec![installed],
            None => manifests.targets(service_port).unwrap_or_default().into_iter().filter_map(beside).collect(),
        }
    }

    pub fn is_standalone(&self) -> bool {
        self.record.is_deployment()
    }

    /// The chart's own objects that failopen needs changed.
    pub fn changed(&self) -> impl Iterator<Item = Id> {
        let is_switched = is_injected(self.webhook.manifests.object(self.service));
        let ids = [(self.workload, !self.is_standalone()), (self.service, self.is_standalone() || is_switched)];
        ids.into_iter().filter_map(|(id, is_changed)| is_changed.then_some(id))
    }
}

/// The object of a kind that `--standalone` made for a Service.
fn generated_for(manifests: &Manifests, service: Id, kind: Kind) -> Option<(Id, Record)> {
    let identity = Some(identity(manifests.object(service)));
    let mut records = (manifests.beside(service, kind).into_iter())
        .filter_map(|id| Some((id, Record::read(manifests.object(id)).ok()??)));
    records.find(|(_, record)| record.generated_for == identity)
}
