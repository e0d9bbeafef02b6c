//! What `failopen check` asks the cluster. Unlike the server, it waits for the answer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use tokio::runtime::Runtime;

use crate::cli::process::{Failure, runtime, tell};
use crate::sidecar::cluster::{Admission, Connector};
use crate::sidecar::config::Kubeconfig;
use crate::sidecar::telemetry::Metrics;
use crate::verdict::ClusterView;
use crate::verdict::facts::Facts;
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;

pub(super) struct OnDemand {
    connector: Arc<Connector>,
    runtime: Runtime,
    /// The schemas fetched so far, by group and version, since `--url` judges many patches.
    schemas: Mutex<HashMap<String, Option<Arc<Published>>>>,
    admission: OnceLock<Admission>,
    minor_version: OnceLock<Option<u32>>,
}

impl OnDemand {
    /// `None`, with a warning, if the credentials are unusable.
    pub fn new(source: Kubeconfig) -> Result<Option<Self>, Failure> {
        let runtime = runtime(1)?;
        let connector = runtime.block_on(async { Connector::new(source) });
        let connector =
            connector.map_err(|error| tell(&format!("failopen: warning: {error}; checking without the cluster"))).ok();
        Ok(connector.map(|connector| Self {
            connector: connector.into(),
            runtime,
            schemas: Mutex::default(),
            admission: OnceLock::new(),
            minor_version: OnceLock::new(),
        }))
    }
}

impl ClusterView for OnDemand {
    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>> {
        let (group, version) = gvk.published_in();
        let fetch = || {
            let fetched = self.runtime.block_on(self.connector.schema(group, version, None));
            Some(Arc::new(fetched.map_err(|error| warn(&error, "the cluster's schema")).ok()??.published))
        };
        self.schemas.lock().ok()?.entry(format!("{group}/{version}")).or_insert_with(fetch).clone()
    }

    fn facts(&self, namespace: &str) -> Option<Facts> {
        let load = async {
            let admission = Admission::start(&self.connector, &Arc::new(Metrics::new()));
            admission.loaded().await.iter().for_each(|error| warn(error, "them"));
            admission
        };
        Some(self.admission.get_or_init(|| self.runtime.block_on(load)).facts(namespace, self.minor_version()))
    }

    fn minor_version(&self) -> Option<u32> {
        *self.minor_version.get_or_init(|| self.runtime.block_on(self.connector.minor_version()))
    }
}

fn warn(error: &dyn std::fmt::Display, lacking: &str) {
    tell(&format!("failopen: warning: FAILOPEN_KUBECONFIG: {error}; checking without {lacking}"));
}
