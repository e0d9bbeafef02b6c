//! The objects of one resource, kept current by a watch. After any error they are unknown until listed again.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event, watcher};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

use super::connect::{Connector, Failure, WATCH_SECONDS};
use crate::telemetry::{Metrics, Occasional};
use crate::verdict::admit::Known;
use crate::verdict::printable;

/// A page is held whole, with all the fields that we then drop.
const PAGE: u32 = 100;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A namespace and a name.
type Key = (Box<str>, Box<str>);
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
        tokio::spawn(keep_watching(this.clone(), resource, connector.clone(), metrics.clone()));
        this
    }

    /// Those of a namespace, or with `""` those that have none.
    pub fn within(&self, namespace: &str) -> Known<T> {
        let objects = self.objects.read().unwrap_or_else(PoisonError::into_inner);
        let found =
            objects.as_ref()?.range((namespace.into(), "".into())..).take_while(|((it, _), _)| **it == *namespace);
        Some(found.map(|((_, name), object)| (name.clone(), object.clone())).collect())
    }

    /// One that has no namespace.
    pub fn named(&self, name: &str) -> Option<Arc<T>> {
        self.objects.read().unwrap_or_else(PoisonError::into_inner).as_ref()?.get(&("".into(), name.into())).cloned()
    }
}

/// So that the loop is compiled once, and not for each type of object.
trait Store: Send + Sync {
    /// Takes the events of one watcher.
    fn follow(&self) -> Box<dyn FnMut(Event<DynamicObject>) + Send + '_>;
    fn forget(&self, error: String);
}

impl<T: Send + Sync> Store for Watched<T> {
    fn follow(&self) -> Box<dyn FnMut(Event<DynamicObject>) + Send + '_> {
        let mut listed = BTreeMap::new();
        Box::new(move |event| {
            let key = |it: &DynamicObject| -> Key {
                [&it.metadata.namespace, &it.metadata.name]
                    .map(|part| part.as_deref().unwrap_or_default().into())
                    .into()
            };
            let put = |objects: &mut BTreeMap<Key, Arc<T>>, object: &DynamicObject| match (self.read)(object) {
                Some(kept) => drop(objects.insert(key(object), Arc::new(kept))),
                None => drop(objects.remove(&key(object))),
            };
            let mut objects = self.objects.write().unwrap_or_else(PoisonError::into_inner);
            match event {
                Event::Init => *objects = None,
                Event::InitApply(object) => put(&mut listed, &object),
                Event::InitDone => {
                    *objects = Some(std::mem::take(&mut listed));
                    let _ = self.first_list.set(None);
                }
                Event::Apply(object) => objects.iter_mut().for_each(|objects| put(objects, &object)),
                Event::Delete(object) => objects.iter_mut().for_each(|objects| drop(objects.remove(&key(&object)))),
            }
        })
    }

    fn forget(&self, error: String) {
        *self.objects.write().unwrap_or_else(PoisonError::into_inner) = None;
        let _ = self.first_list.set(Some(format!("{}: {error}", self.resource.1)));
    }
}

async fn keep_watching(
    store: Arc<dyn Store>,
    resource: (&'static str, &'static str),
    connector: Arc<Connector>,
    metrics: Arc<Metrics>,
) {
    let labels = [("resource", resource.1)];
    let (is_current, failures) =
        (metrics.watch_current.get_or_create_owned(&labels), metrics.watch_failures.get_or_create_owned(&labels));
    let (mut pause, warning) = (FIRST_PAUSE, Occasional::default());
    loop {
        let started = Instant::now();
        let ended = watch(&*store, resource, &connector, || _ = is_current.set(1)).await;
        is_current.set(0);
        let error = printable(&ended.as_ref().err().map(ToString::to_string).unwrap_or_default(), 300);
        store.forget(error.clone());
        if ended.is_err() {
            connector.forget();
            failures.inc();
            if warning.is_due() {
                tracing::warn!(
                    resource = resource.1,
                    error,
                    "cannot watch the cluster: doing without what it would say"
                );
            }
        }
        pause = if started.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause };
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// The watcher could resume after an error, but would not say when it has caught up. So each error ends it.
async fn watch(
    store: &dyn Store,
    (group, plural): (&str, &str),
    connector: &Connector,
    on_listed: impl Fn(),
) -> Result<(), Failure> {
    let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", ""), plural);
    let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
    let (mut events, mut take) = (pin!(watcher(Api::all_with(connector.client()?, &resource), config)), store.follow());
    loop {
        match events.try_next().await {
            Ok(Some(event)) => {
                let is_listed = matches!(event, Event::InitDone);
                take(event);
                is_listed.then(&on_listed);
            }
            // Our version has been compacted away, which is routine.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => return Ok(()),
            ended => return ended.map(drop).map_err(Into::into),
        }
    }
}
