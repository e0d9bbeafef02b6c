//! What the cluster tells us, and the Events that we write to it. All of it is done in the background, and no request
//! waits for any.

mod admission;
mod connect;
mod events;
mod fetch;
mod hooks;
mod schemas;
mod watched;

use std::sync::{Arc, OnceLock};

use tokio::runtime::Handle;

use crate::config::Judging;
use crate::telemetry::{Events, Metrics};
use crate::verdict::facts::Facts;
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::{ClusterView, HooksOnPath};
pub(crate) use admission::Admission;
pub(crate) use connect::{Connector, client_as_kubectl, without_secrets};
pub(crate) use fetch::minor_of;
use hooks::Hooks;
use schemas::Schemas;

pub(crate) struct Cluster {
    connector: Arc<Connector>,
    metrics: Arc<Metrics>,
    runtime: Handle,
    schemas: Schemas,
    hooks: Option<Hooks>,
    /// Started when it is first asked for, which a rule may do at any time.
    admission: OnceLock<Admission>,
}

impl Cluster {
    /// Call this inside a runtime. `None` with no `KUBECONFIG`.
    pub fn new(judging: &Judging, metrics: &Arc<Metrics>) -> Result<Option<Self>, String> {
        let Some(source) = judging.kubeconfig.clone() else { return Ok(None) };
        let connector = Arc::new(Connector::new(source)?);
        let this = Self {
            schemas: Schemas::new(connector.clone(), metrics.clone()),
            hooks: judging.service.as_ref().map(|service| Hooks::start(&connector, metrics, service)),
            connector,
            metrics: metrics.clone(),
            runtime: Handle::current(),
            admission: OnceLock::new(),
        };
        judging.judge.may_admit().then(|| this.admission());
        Ok(Some(this))
    }

    pub fn start_sending(&self, events: Arc<Events>) {
        self.runtime.spawn(events::send(events, self.connector.clone(), self.metrics.clone()));
    }

    fn admission(&self) -> &Admission {
        let _inside = self.runtime.enter();
        self.admission.get_or_init(|| Admission::start(&self.connector, &self.metrics))
    }
}

impl ClusterView for Cluster {
    fn prefetch(&self, gvk: &Gvk<'_>) {
        self.schemas.prefetch(gvk);
    }

    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>> {
        self.schemas.lookup(gvk)
    }

    fn request_refresh(&self, gvk: &Gvk<'_>) {
        self.schemas.request_refresh(gvk);
    }

    fn facts(&self, namespace: &str) -> Option<Facts> {
        Some(self.admission().facts(namespace))
    }

    fn hooks(&self, path: &str) -> HooksOnPath {
        self.hooks.as_ref().map(|hooks| hooks.on_path(path)).unwrap_or_default()
    }
}
