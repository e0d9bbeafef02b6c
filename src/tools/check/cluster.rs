//! What `failopen check` asks the cluster. Unlike the server, it waits for the answer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use tokio::runtime::Runtime;

use super::definitions::Definitions;
use crate::sidecar::cluster::{Admission, Connector};
use crate::sidecar::config::Kubeconfig;
use crate::sidecar::telemetry::Metrics;
use crate::verdict::ClusterView;
use crate::verdict::facts::{Facts, Level, NEWEST, Security};
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;

pub(crate) struct OnDemand {
    connector: Arc<Connector>,
    runtime: Runtime,
    warn: fn(&str),
    /// The schemas fetched so far, by group and version, since `--url` judges many patches.
    schemas: Mutex<HashMap<String, Option<Arc<Published>>>>,
    admission: OnceLock<Admission>,
    minor_version: OnceLock<Option<u32>>,
}

impl OnDemand {
    /// `None`, with a warning, if the credentials are unusable.
    pub fn new(source: Kubeconfig, runtime: Runtime, warn: fn(&str)) -> Option<Self> {
        let connector = runtime.block_on(async { Connector::new(source) });
        let connector = connector.map_err(|error| warn(&format!("{error}; checking without the cluster"))).ok()?.into();
        let (schemas, admission, minor_version) = Default::default();
        Some(Self { connector, runtime, warn, schemas, admission, minor_version })
    }

    fn warn_of(&self, error: &dyn std::fmt::Display, lacking: &str) {
        (self.warn)(&format!("FAILOPEN_KUBECONFIG: {error}; checking without {lacking}"));
    }
}

impl ClusterView for OnDemand {
    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>> {
        let (group, version) = gvk.published_in();
        let fetch = || {
            let fetched = self.runtime.block_on(self.connector.schema(group, version, None));
            Some(Arc::new(fetched.map_err(|error| self.warn_of(&error, "the cluster's schema")).ok()??.published))
        };
        self.schemas.lock().ok()?.entry(format!("{group}/{version}")).or_insert_with(fetch).clone()
    }

    fn facts(&self, namespace: &str) -> Option<Facts> {
        let load = async {
            let admission = Admission::start(&self.connector, &Arc::new(Metrics::new()));
            admission.loaded().await.iter().for_each(|error| self.warn_of(error, "them"));
            admission
        };
        Some(self.admission.get_or_init(|| self.runtime.block_on(load)).facts(namespace, self.minor_version()))
    }

    fn minor_version(&self) -> Option<u32> {
        *self.minor_version.get_or_init(|| self.runtime.block_on(self.connector.minor_version()))
    }
}

/// The cluster, if there is one, with what the command line says of it laid over that.
pub(crate) struct Assumed {
    /// Every namespace has this level, at the newest version that we know.
    pub level: Option<Level>,
    pub definitions: Arc<Definitions>,
    pub cluster: Option<Arc<dyn ClusterView>>,
}

impl ClusterView for Assumed {
    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>> {
        self.definitions.schema(gvk).or_else(|| self.cluster.as_ref()?.schema(gvk))
    }

    fn facts(&self, namespace: &str) -> Option<Facts> {
        match self.level {
            Some(level) => Some(Facts::newest(Security { level, version: None })),
            None => self.cluster.as_ref()?.facts(namespace),
        }
    }

    /// With no cluster to ask, the webhook must also suit the newest.
    fn minor_version(&self) -> Option<u32> {
        self.cluster.as_ref().map_or(Some(NEWEST), |cluster| cluster.minor_version())
    }
}
