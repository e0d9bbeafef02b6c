//! The objects of one resource, kept current by a watch. After any error they are unknown until listed again.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, WatchEvent, WatchParams};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout_at};

use super::connect::{ClusterError, Connector, without_secrets};
use crate::sidecar::telemetry::{Counted, Metrics, Occasional};
use crate::verdict::facts::Known;
use crate::verdict::printable;

/// A page is held whole, with all the fields that we then drop.
const PAGE: u32 = 100;
/// Each watch is asked to end after this long, so that the apiserver has to answer again well before it is stale.
const WATCH_SECONDS: u32 = 20;
/// What we hold is dropped this long after the apiserver last answered.
const STALE_AFTER: Duration = Duration::from_secs(30);
pub(super) const MIN_BACKOFF: Duration = Duration::from_secs(1);
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// A namespace and a name.
pub(super) type Key = (Box<str>, Box<str>);
type Read<T> = Box<dyn Fn(&DynamicObject) -> Option<T> + Send + Sync>;

pub(super) struct Watched<T> {
    /// A group, and a resource of its version `v1`.
    resource: (&'static str, &'static str),
    /// Takes what we need of an object, or gives `None` if that is nothing.
    read: Read<T>,
    objects: RwLock<Option<BTreeMap<Key, Arc<T>>>>,
    /// Set once the first list has ended, with its error if it had one.
    pub first_list: SetOnce<Option<String>>,
}

impl<T: Send + Sync + 'static> Watched<T> {
    pub fn start(
        connector: &Arc<Connector>,
        metrics: &Arc<Metrics>,
        resource: (&'static str, &'static str),
        read: impl Fn(&DynamicObject) -> Option<T> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let this =
            Arc::new(Self { resource, read: Box::new(read), objects: RwLock::default(), first_list: SetOnce::new() });
        tokio::spawn(this.clone().keep_current(connector.clone(), metrics.clone()));
        this
    }

    /// The objects of a namespace, or with `""` those that have none.
    pub fn within(&self, namespace: &str) -> Known<T> {
        let objects = self.objects.read();
        let found =
            objects.as_ref()?.range((namespace.into(), "".into())..).take_while(|((it, _), _)| **it == *namespace);
        Some(found.map(|((_, name), object)| (name.clone(), object.clone())).collect())
    }

    /// Every object, in the order of their names. The watch waits for as long as this is held.
    pub fn all(&self) -> Option<MappedRwLockReadGuard<'_, BTreeMap<Key, Arc<T>>>> {
        RwLockReadGuard::try_map(self.objects.read(), Option::as_ref).ok()
    }

    /// The cluster-scoped object of this name.
    pub fn named(&self, name: &str) -> Option<Arc<T>> {
        self.objects.read().as_ref()?.get(&("".into(), name.into())).cloned()
    }

    async fn keep_current(self: Arc<Self>, connector: Arc<Connector>, metrics: Arc<Metrics>) {
        let resource = self.resource.1;
        let is_current = metrics.watch_current.get_or_create_owned(&[("resource", resource)]);
        let failures = metrics.watch_failures.get_or_create_owned(&[("resource", resource)]);
        let (mut backoff, warning) = (MIN_BACKOFF, Occasional::default());
        loop {
            let started = Instant::now();
            let ended = self.list_and_watch(&connector, &is_current).await;
            *self.objects.write() = None;
            if let Err(error) = ended {
                let error = printable(&error.to_string(), 300);
                let _ = self.first_list.set(Some(format!("{resource}: {error}")));
                connector.forget();
                failures.inc();
                if warning.is_due() {
                    tracing::warn!(resource, error, "cannot watch the cluster: doing without what it would say");
                }
            }
            backoff = if started.elapsed() > MAX_BACKOFF { MIN_BACKOFF } else { backoff };
            sleep(backoff).await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    /// kube's own watcher is not used, since it says neither when the apiserver last answered nor when a watch ended.
    async fn list_and_watch(&self, connector: &Connector, is_current: &Gauge) -> Result<(), ClusterError> {
        let (group, plural) = self.resource;
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", ""), plural);
        let mut silence = Silence::new();
        let api = Api::all_with(silence.wait(connector.client()).await??, &resource);

        let (mut listed, mut next) = (BTreeMap::new(), ListParams::default().limit(PAGE));
        let mut version = loop {
            let page = silence.answer(api.list(&next)).await?;
            page.items.iter().for_each(|object| self.put(&mut listed, object));
            next.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if next.continue_token.is_none() {
                break page.metadata.resource_version.ok_or("the list has no resourceVersion")?;
            }
        };
        *self.objects.write() = Some(listed);
        let _current = Counted::new(is_current);
        let _ = self.first_list.set(None);

        let parameters = WatchParams::default().timeout(WATCH_SECONDS);
        loop {
            let started = Instant::now();
            let mut events = pin!(silence.answer(api.watch(&parameters, &version)).await?);
            // kube also ends the stream when its connection breaks, so only an event counts as an answer.
            while let Some(event) = silence.wait(events.try_next()).await?.map_err(without_secrets)? {
                silence = Silence::new();
                let (object, is_deleted) = match event {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
                    WatchEvent::Deleted(object) => (object, true),
                    WatchEvent::Bookmark(bookmark) => {
                        version = bookmark.metadata.resource_version;
                        continue;
                    }
                    // Our version has been compacted away, which is routine.
                    WatchEvent::Error(status) if status.code == 410 => return Ok(()),
                    WatchEvent::Error(status) => return Err(status.message.into()),
                };
                if let Some(objects) = &mut *self.objects.write() {
                    if is_deleted { drop(objects.remove(&key(&object))) } else { self.put(objects, &object) }
                }
                version = object.metadata.resource_version.unwrap_or(version);
            }
            if started.elapsed() < MIN_BACKOFF {
                return Err("the watch ended at once".into());
            }
        }
    }

    fn put(&self, objects: &mut BTreeMap<Key, Arc<T>>, object: &DynamicObject) {
        match (self.read)(object) {
            Some(kept) => objects.insert(key(object), Arc::new(kept)),
            None => objects.remove(&key(object)),
        };
    }
}

fn key(object: &DynamicObject) -> Key {
    [&object.metadata.namespace, &object.metadata.name].map(|part| part.as_deref().unwrap_or_default().into()).into()
}

/// The time since the apiserver last answered.
struct Silence {
    stale_at: Instant,
}

impl Silence {
    fn new() -> Self {
        Self { stale_at: Instant::now() + STALE_AFTER }
    }

    async fn wait<F: Future>(&self, future: F) -> Result<F::Output, ClusterError> {
        timeout_at(self.stale_at, future).await.map_err(|_| "the apiserver has stopped answering".into())
    }

    async fn answer<T>(&mut self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ClusterError> {
        let answer = self.wait(request).await?.map_err(without_secrets)?;
        *self = Self::new();
        Ok(answer)
    }
}
