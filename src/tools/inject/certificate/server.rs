//! A webhook, as far as its certificate goes.

use serde_json::Value;

use crate::tools::manifest::{Container, Id, Manifests, Pod, ServicePortId, Target};

pub(in crate::tools::inject) struct WebhookServer<'m> {
    pub manifests: &'m Manifests,
    /// With no workload in the input, this is the Service, which lends its namespace; and the container is null.
    pub workload: Id,
    pub container: Container<'m>,
    /// The ports of the Services that lead to it, as far as the input has them.
    pub service_ports: Vec<ServicePortId>,
}

impl<'m> WebhookServer<'m> {
    /// `None` if there is neither a target nor a Service.
    pub fn new(manifests: &'m Manifests, target: Option<&Target>, service_ports: Vec<ServicePortId>) -> Option<Self> {
        let workload = target.map(|it| it.workload).or(service_ports.first().map(|it| it.service))?;
        let container = target.and_then(|it| manifests.workload(workload).pod().container(&it.container));
        Some(Self { manifests, workload, container: container.unwrap_or(Container(&Value::Null)), service_ports })
    }

    pub fn pod(&self) -> Pod<'m> {
        self.manifests.workload(self.workload).pod()
    }

    pub fn service_names(&self) -> impl Iterator<Item = &'m str> {
        self.service_ports.iter().map(|it| self.manifests.object(it.service).name())
    }
}
