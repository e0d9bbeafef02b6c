//! What the cluster tells us, and the Events that we write to it. All of it is done in the background, and no request
//! waits for any.

mod connect;
mod events;
mod schemas;
mod watched;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::sidecar::config::Judging;
use crate::sidecar::telemetry::{Events, Metrics};
use crate::verdict::cluster_view::Facts;
use crate::verdict::json::Json;
use crate::verdict::review::{Gvk, Review};
use crate::verdict::schema::Published;
use crate::verdict::{ClusterView, HooksOnPath};
pub(crate) use connect::{Connector, config_as_kubectl, without_secrets};
use schemas::Schemas;
pub(crate) use schemas::minor_of;
pub(crate) use watched::Admission;
use watched::Hooks;

/// How often the apiserver is asked for its version, which an upgrade changes.
const VERSION_REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct Cluster {
    connector: Arc<Connector>,
    metrics: Arc<Metrics>,
    runtime: Handle,
    minor_version: Arc<Mutex<Option<u32>>>,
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
            minor_version: Arc::default(),
            schemas: Schemas::new(connector.clone(), metrics.clone()),
            hooks: judging.service.as_ref().map(|service| Hooks::start(&connector, metrics, service)),
            connector,
            metrics: metrics.clone(),
            runtime: Handle::current(),
            admission: OnceLock::new(),
        };
        tokio::spawn(keep_version_current(this.connector.clone(), this.minor_version.clone()));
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

async fn keep_version_current(connector: Arc<Connector>, minor_version: Arc<Mutex<Option<u32>>>) {
    loop {
        let fetched = connector.minor_version().await;
        *minor_version.lock() = fetched;
        tokio::time::sleep(if fetched.is_some() { VERSION_REFRESH } else { VERSION_REFRESH / 10 }).await;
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
        Some(self.admission().facts(namespace, self.minor_version()))
    }

    fn minor_version(&self) -> Option<u32> {
        *self.minor_version.lock()
    }

    fn hooks(&self, path: &str) -> HooksOnPath {
        self.hooks.as_ref().map(|hooks| hooks.on_path(path)).unwrap_or_default()
    }

    fn is_last_to_mutate(&self, path: &str, review: &Review<'_>, patched: Json<'_>) -> bool {
        self.hooks.as_ref().is_some_and(|hooks| hooks.is_last_to_mutate(path, review, patched))
    }
}
