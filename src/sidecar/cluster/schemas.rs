//! Schemas from the cluster. `/openapi/v3` cannot be watched, so each is asked for again from time to time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, ETAG, HeaderValue, IF_NONE_MATCH};
use hyper::{Request, Response, StatusCode};
use kube::client::Body;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connect::{ClusterError, Connector, without_secrets};
use crate::sidecar::telemetry::{Counted, Metrics};
use crate::verdict::names::{is_dns_label, is_dns_subdomain};
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::types::Table;
use crate::verdict::{json, printable};

const MAX_GROUP_VERSIONS: usize = 256;
/// A stale schema can fault a good patch, and an unchanged one costs the apiserver only a 304.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// The shortest time between two fetches of one schema.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);
/// A schema that no request has needed for this long is dropped, and no longer fetched.
const MAX_UNUSED: Duration = Duration::from_secs(3600);

pub(super) struct Schemas {
    fetcher: Arc<Fetcher>,
    cache: Arc<Mutex<Cache>>,
    runtime: Handle,
    _eviction: AbortOnDropHandle<()>,
}

struct Fetcher {
    connector: Arc<Connector>,
    metrics: Arc<Metrics>,
    /// Documents are large, so few are in memory at once.
    fetches: Semaphore,
}

type GroupVersion = (String, String);

#[derive(Default)]
struct Cache(HashMap<GroupVersion, Entry>);

struct Entry {
    schema: Arc<Schema>,
    last_used: Instant,
    _fetching: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Schema {
    published: ArcSwapOption<Published>,
    refresh_requests: Notify,
}

impl Schemas {
    pub fn new(connector: Arc<Connector>, metrics: Arc<Metrics>) -> Self {
        let (fetcher, cache) = (Arc::new(Fetcher { connector, metrics, fetches: Semaphore::new(2) }), Arc::default());
        let _eviction = AbortOnDropHandle::new(tokio::spawn(evict_unused(Arc::clone(&cache))));
        Self { fetcher, cache, runtime: Handle::current(), _eviction }
    }

    /// Starts on a custom resource's schema before its first patch. Built-in kinds have the embedded table till then.
    pub fn prefetch(&self, gvk: &Gvk<'_>) {
        if !Table::embedded().has_group(&gvk.group) {
            self.schema(gvk);
        }
    }

    pub fn lookup(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>> {
        let published = self.schema(gvk).and_then(|schema| schema.published.load_full());
        let found = published.filter(|published| published.has(gvk));
        if found.is_none() {
            self.fetcher.metrics.schema_fallbacks.inc();
            self.request_refresh(gvk);
        }
        found
    }

    pub fn request_refresh(&self, gvk: &Gvk<'_>) {
        self.schema(gvk).inspect(|schema| schema.refresh_requests.notify_one());
    }

    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Schema>> {
        let (group, version) = gvk.published_in();
        // A group has 253 characters at most, and a version 63.
        let key = (group.len() + version.len() < 320).then(|| (group.to_owned(), version.to_owned()))?;
        let fetch =
            |schema, key| AbortOnDropHandle::new(self.runtime.spawn(keep_current(self.fetcher.clone(), schema, key)));
        self.cache.lock().get_or_start(key, fetch)
    }
}

impl Cache {
    fn get_or_start(
        &mut self,
        key: GroupVersion,
        fetch: impl FnOnce(Arc<Schema>, GroupVersion) -> AbortOnDropHandle<()>,
    ) -> Option<Arc<Schema>> {
        if !self.0.contains_key(&key) && self.0.len() >= MAX_GROUP_VERSIONS {
            // Any pod can send us made-up kinds. They go first, and cannot turn the cache over faster than it refreshes.
            let evictable = self.0.iter().filter(|(_, entry)| entry.last_used.elapsed() >= REFRESH_INTERVAL);
            let (oldest, _) = evictable.min_by_key(|(_, it)| (it.schema.published.load().is_some(), it.last_used))?;
            self.0.remove(&oldest.clone());
        }
        let entry = self.0.entry(key).or_insert_with_key(|key| {
            let schema = Arc::new(Schema::default());
            Entry { _fetching: fetch(schema.clone(), key.clone()), schema, last_used: Instant::now() }
        });
        entry.last_used = Instant::now();
        Some(entry.schema.clone())
    }
}

async fn evict_unused(cache: Arc<Mutex<Cache>>) {
    loop {
        sleep(MAX_UNUSED / 10).await;
        cache.lock().0.retain(|_, entry| entry.last_used.elapsed() < MAX_UNUSED);
    }
}

async fn keep_current(fetcher: Arc<Fetcher>, schema: Arc<Schema>, (group, version): GroupVersion) {
    let (mut etag, mut is_failing, mut loaded) = (None, false, None);
    loop {
        let permit = fetcher.fetches.acquire().await;
        let fetched = fetcher.connector.schema(&group, &version, etag.as_ref()).await;
        drop(permit);
        let was_failing = std::mem::replace(&mut is_failing, fetched.is_err());
        match fetched {
            Ok(None) => {}
            Ok(Some(fetched)) => {
                etag = fetched.etag;
                schema.published.store(Some(fetched.published.into()));
                loaded.get_or_insert_with(|| Counted::new(&fetcher.metrics.schemas_loaded));
            }
            // What we hold may be out of date, and a stale schema could fault a good patch.
            Err(error) => {
                (etag, loaded) = (None, None);
                schema.published.store(None);
                fetcher.metrics.schema_fetch_failures.inc();
                if !was_failing {
                    let [group, version, error] =
                        [&group, &version, &error.to_string()].map(|text| printable(text, 253));
                    tracing::warn!(group, version, error, "cannot read the cluster's schema; using the embedded table");
                }
            }
        }
        sleep(MIN_FETCH_INTERVAL).await;
        // A new CustomResourceDefinition takes a moment to be published, so try again at once the first time.
        if was_failing || !is_failing {
            let _ = timeout(REFRESH_INTERVAL - MIN_FETCH_INTERVAL, schema.refresh_requests.notified()).await;
        }
    }
}

// Single reads: the apiserver's version, and `/openapi/v3` for a group and version.

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT: usize = 16 * 1024 * 1024;

pub(crate) struct Fetched {
    pub published: Published,
    pub etag: Option<HeaderValue>,
}

impl Connector {
    /// `None` if the document still has this `etag`.
    pub async fn schema(
        &self,
        group: &str,
        version: &str,
        etag: Option<&HeaderValue>,
    ) -> Result<Option<Fetched>, ClusterError> {
        let path = match group {
            _ if !is_dns_label(version) => return Err("not an API version".into()),
            "" => format!("api/{version}"),
            _ if is_dns_subdomain(group) => format!("apis/{group}/{version}"),
            _ => return Err("not an API group".into()),
        };
        let (head, body) = self.get(&format!("/openapi/v3/{path}"), etag).await?.into_parts();
        if head.status == StatusCode::NOT_MODIFIED {
            return Ok(None);
        }
        let group = group.to_owned();
        let published = tokio::task::spawn_blocking(move || Published::read(&group, &json::lossy(&body))).await?;
        let published = published.map_err(|_| "the document is not JSON, or is too large")?;
        Ok(Some(Fetched { published, etag: head.headers.get(ETAG).cloned() }))
    }

    pub async fn minor_version(&self) -> Option<u32> {
        minor_of(&serde_json::from_slice(self.get("/version", None).await.ok()?.body()).ok()?)
    }

    async fn get(&self, path: &str, etag: Option<&HeaderValue>) -> Result<Response<Bytes>, ClusterError> {
        let mut request = Request::get(path).header(ACCEPT, "application/json").body(Body::empty())?;
        request.headers_mut().extend(etag.map(|etag| (IF_NONE_MATCH, etag.clone())));
        let get = async {
            let response = self.client().await?.send(request).await.inspect_err(|_| self.forget());
            let (head, body) = response.map_err(without_secrets)?.into_parts();
            match head.status {
                StatusCode::OK | StatusCode::NOT_MODIFIED => {
                    Ok(Response::from_parts(head, Limited::new(body, MAX_DOCUMENT).collect().await?.to_bytes()))
                }
                status => {
                    (status == StatusCode::UNAUTHORIZED).then(|| self.forget());
                    Err(format!("the apiserver answered {status}").into())
                }
            }
        };
        tokio::time::timeout(TIMEOUT, get).await.map_err(|_| "the apiserver did not answer in time")?
    }
}

/// From the answer to `/version`. An apiserver that emulates an older version behaves as that one. Providers add a `+`.
pub(crate) fn minor_of(version: &serde_json::Value) -> Option<u32> {
    ["emulationMinor", "minor"].into_iter().find_map(|it| version.get(it)?.as_str()?.trim_end_matches('+').parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(cache: &Mutex<Cache>, group: impl ToString) -> Option<Arc<Schema>> {
        let fetch = |_, _| AbortOnDropHandle::new(tokio::spawn(std::future::pending()));
        cache.lock().get_or_start((group.to_string(), "v1".to_owned()), fetch)
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_cache_makes_room_and_keeps_what_is_in_use() {
        let cache = Mutex::default();
        let all: Vec<_> = (0..MAX_GROUP_VERSIONS).map(|group| get(&cache, group).unwrap()).collect();
        assert!(get(&cache, "new").is_none());
        sleep(REFRESH_INTERVAL).await;
        get(&cache, 0);
        assert!(get(&cache, "new").is_some() && Arc::ptr_eq(&get(&cache, 0).unwrap(), &all[0]));
        assert_eq!(cache.lock().0.len(), MAX_GROUP_VERSIONS);
    }

    #[tokio::test(start_paused = true)]
    async fn an_unused_schema_is_dropped() {
        let cache = Arc::default();
        tokio::spawn(evict_unused(Arc::clone(&cache)));
        get(&cache, "unused");
        for _ in 0..3 {
            get(&cache, "used");
            sleep(MAX_UNUSED / 2).await;
        }
        assert_eq!(cache.lock().0.keys().map(|(group, _)| &**group).collect::<Vec<_>>(), ["used"]);
    }
}
