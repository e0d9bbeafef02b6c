//! Schemas from the cluster. `/openapi/v3` cannot be watched, so each is asked for again from time to time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};

use super::connect::Connector;
use crate::telemetry::Metrics;
use crate::verdict::printable;
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::types::Table;

const MAX_GROUP_VERSIONS: usize = 256;
/// A stale schema can fault a good patch, and an unchanged one costs the apiserver only a 304.
const REFRESH: Duration = Duration::from_secs(10);
/// However often a schema is doubted.
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Schemas {
    shared: Arc<Shared>,
    entries: Mutex<HashMap<(String, String), Arc<Entry>>>,
    runtime: Handle,
}

struct Shared {
    connector: Arc<Connector>,
    metrics: Arc<Metrics>,
    /// Documents are large, so few are in memory at once.
    fetches: Semaphore,
}

#[derive(Default)]
struct Entry {
    published: RwLock<Option<Arc<Published>>>,
    doubted: Notify,
}

impl Schemas {
    pub fn new(connector: Arc<Connector>, metrics: Arc<Metrics>) -> Self {
        let shared = Arc::new(Shared { connector, metrics, fetches: Semaphore::new(2) });
        Self { shared, entries: Mutex::default(), runtime: Handle::current() }
    }

    fn entry(&self, gvk: &Gvk<'_>) -> Option<Arc<Entry>> {
        let key = (gvk.group.to_string(), gvk.version.to_string());
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if !entries.contains_key(&key) && entries.len() < MAX_GROUP_VERSIONS && key.0.len() + key.1.len() < 320 {
            let entry = entries.entry(key.clone()).or_default();
            self.runtime.spawn(keep_current(self.shared.clone(), entry.clone(), key.clone()));
        }
        entries.get(&key).cloned()
    }

    /// Starts on a custom resource's schema before its first patch. Built-in kinds have the embedded table till then.
    pub fn notice(&self, gvk: &Gvk<'_>) {
        if !Table::embedded().has_group(&gvk.group) {
            self.entry(gvk);
        }
    }

    pub fn lookup(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>> {
        let published =
            self.entry(gvk).and_then(|entry| entry.published.read().unwrap_or_else(PoisonError::into_inner).clone());
        let found = published.filter(|published| published.has(gvk));
        if found.is_none() {
            self.shared.metrics.schema_fallbacks.inc();
            self.doubt(gvk);
        }
        found
    }

    pub fn doubt(&self, gvk: &Gvk<'_>) {
        self.entry(gvk).inspect(|entry| entry.doubted.notify_one());
    }
}

async fn keep_current(shared: Arc<Shared>, entry: Arc<Entry>, (group, version): (String, String)) {
    let (mut etag, mut failing) = (None, false);
    let store = |published: Option<Published>| {
        let mut held = entry.published.write().unwrap_or_else(PoisonError::into_inner);
        shared.metrics.schemas_loaded.inc_by(i64::from(published.is_some()) - i64::from(held.is_some()));
        *held = published.map(Arc::new);
    };
    loop {
        let permit = shared.fetches.acquire().await;
        let fetched = shared.connector.schema(&group, &version, etag.as_ref()).await;
        drop(permit);
        let was_failing = std::mem::replace(&mut failing, fetched.is_err());
        match fetched {
            Ok(None) => {}
            Ok(Some(fetched)) => {
                etag = fetched.etag;
                store(Some(fetched.published));
            }
            // What we hold may be out of date, and when in doubt we forward.
            Err(error) => {
                etag = None;
                store(None);
                shared.metrics.schema_fetch_failures.inc();
                if !was_failing {
                    let [group, version, error] =
                        [&group, &version, &error.to_string()].map(|text| printable(text, 253));
                    tracing::warn!(group, version, error, "cannot read the cluster's schema; using the embedded table");
                }
            }
        }
        tokio::time::sleep(PAUSE).await;
        // A new CustomResourceDefinition takes a moment to be published, so try again at once the first time.
        if was_failing || !failing {
            let _ = tokio::time::timeout(REFRESH - PAUSE, entry.doubted.notified()).await;
        }
    }
}
