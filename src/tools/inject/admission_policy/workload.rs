//! A workload that the plan gives sidecars, before and after.

use serde_json::Value;

use super::policy;
use crate::tools::inject::plan::Plan;
use crate::tools::inject::record::{Record, Sidecar};
use crate::tools::inject::refusal::Result;
use crate::tools::inject::undo::undo;
use crate::tools::manifest::{Container, Id, Manifests, Object, Pod, PortRef, Workload};

pub(super) struct Covered<'p> {
    pub id: Id,
    pub namespace: &'p str,
    pub record: &'p Record,
    pub injected: Workload<'p>,
    original: Value,
}

impl<'p> Covered<'p> {
    pub fn all(plan: &'p Plan<'_>) -> Result<Vec<Self>> {
        let covered = plan.records.iter().filter(|(_, record)| !record.sidecars.is_empty());
        covered.map(|(&id, record)| Self::new(plan, id, record)).collect()
    }

    fn new(plan: &'p Plan<'_>, id: Id, record: &'p Record) -> Result<Self> {
        let (injected, object) = (plan.manifests.workload(id), plan.manifests.object(id));
        let hooks = plan.hooks.iter().filter(|hook| hook.targets.iter().any(|target| target.workload == id));
        let unknown = || format!("{object}: its policy needs to know the namespace: give --service NAMESPACE/NAME");
        let namespace = plan.namespace_of(id, hooks).ok_or_else(unknown)?;
        let mut alone = Manifests::read([injected.0]);
        let only = alone.ids().next().ok_or("a workload went missing")?;
        undo(&mut alone, only)?;
        Ok(Self { id, namespace, record, injected, original: alone.object(only).0.clone() })
    }

    pub fn original(&self) -> Pod<'_> {
        Workload(&self.original).pod()
    }

    pub fn object(&self) -> Object<'p> {
        Object(self.injected.0)
    }

    /// The name of the objects that are written for it.
    pub fn policy_name(&self) -> String {
        policy::name(self.namespace, self.object().kind_name(), self.object().name())
    }

    pub fn container(&self, name: &str) -> Container<'p> {
        self.injected.pod().container(name).unwrap_or(Container(&Value::Null))
    }

    /// The name of the port that a sidecar takes calls on.
    pub fn port_name(&self, sidecar: &Sidecar) -> &'p str {
        self.container(&sidecar.name).tcp_port(PortRef::Number(sidecar.listen)).map_or("", |port| port.name())
    }
}
