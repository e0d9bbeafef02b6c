//! The objects that the checks go by, kept current by watches. After any error they are unknown until listed again.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, WatchEvent, WatchParams};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Value, json};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout_at};

use super::connect::{ClusterError, Connector, without_secrets};
use crate::sidecar::config::ServiceName;
use crate::sidecar::telemetry::{Counted, Metrics, Occasional};
use crate::verdict::cluster_view::{Facts, Known, LimitRange, PriorityClass, Quota, RuntimeClass, Security};
use crate::verdict::hook_rules::{NAME_LABEL, Resource, has_rule_for};
use crate::verdict::json::Json;
use crate::verdict::review::Review;
use crate::verdict::{HookPolicies, HooksOnPath, Selector, printable};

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

struct Watched<T> {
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

// `SERVICE`: the hooks that call our Service, as they are now, and the mutating hooks that may run after them.

const GROUP: &str = "admissionregistration.k8s.io";

/// The hooks of each configuration. The apiserver calls mutating ones in this order: by the configuration's name, and
/// then as they are listed.
pub(super) struct Hooks {
    mutating: Arc<Watched<Vec<Hook>>>,
    /// Only those that are ours.
    validating: Arc<Watched<Vec<Hook>>>,
}

struct Hook {
    /// The path that it calls, with no slash at either end, if it calls our Service.
    our_path: Option<String>,
    policies: HookPolicies,
    /// A hook with nothing but its `rules` and `matchPolicy`.
    rules: Value,
    namespaces: Selector,
    objects: Selector,
}

impl Hooks {
    pub fn start(connector: &Arc<Connector>, metrics: &Arc<Metrics>, service: &ServiceName) -> Self {
        let watch = |plural, is_mutating: bool| {
            let service = service.clone();
            Watched::start(connector, metrics, (GROUP, plural), move |configuration| {
                let webhooks = configuration.data.get("webhooks")?.as_array()?.iter();
                let hooks = webhooks.map(|webhook| Hook::read(webhook, is_mutating, &service));
                Some(hooks.filter(|hook| is_mutating || hook.our_path.is_some()).collect())
                    .filter(|hooks: &Vec<_>| !hooks.is_empty())
            })
        };
        Self {
            mutating: watch("mutatingwebhookconfigurations", true),
            validating: watch("validatingwebhookconfigurations", false),
        }
    }

    /// No hook is known while either list is not.
    pub fn on_path(&self, path: &str) -> HooksOnPath {
        let (mutating, validating) = (self.mutating.all(), self.validating.all());
        let lists = mutating.iter().zip(&validating).flat_map(|(mutating, validating)| [mutating, validating]);
        let hooks = lists.flat_map(|list| list.values()).flat_map(|hooks| hooks.iter());
        HooksOnPath::of(hooks.filter(|hook| hook.calls(path)).map(|hook| hook.policies))
    }

    /// A review does not say which hook sent it, so it is taken for the first that could have. Another then runs later if
    /// it comes after that one, or if it is reinvoked.
    pub fn is_last_to_mutate(&self, path: &str, review: &Review<'_>, patched: Json<'_>) -> bool {
        let (Ok(old), Some(configurations)) = (review.scan_old_object(), self.mutating.all()) else { return false };
        let (requested, old) = (review.field("object"), Json(&old));
        let hooks = || configurations.values().flat_map(|hooks| hooks.iter()).enumerate();
        let caller = hooks().find(|(_, hook)| hook.calls(path) && hook.may_match(review, requested, old));
        caller.is_some_and(|(ours, _)| {
            let mut later =
                hooks().filter(|(index, hook)| *index > ours || (*index < ours && hook.policies.is_reinvoked));
            !later.any(|(_, hook)| hook.may_match(review, patched, old))
        })
    }
}

impl Hook {
    fn read(webhook: &Value, is_mutating: bool, ours: &ServiceName) -> Self {
        let field = |name| webhook.get(name).unwrap_or(&Value::Null);
        let (called, path) = ServiceName::called_by(field("clientConfig"));
        let (ignores, is_reinvoked) = (field("failurePolicy") == "Ignore", field("reinvocationPolicy") == "IfNeeded");
        Self {
            our_path: called.filter(|called| ours.covers(called)).map(|_| path.to_owned()),
            policies: HookPolicies { is_mutating, ignores, is_reinvoked },
            rules: json!({"rules": field("rules"), "matchPolicy": field("matchPolicy")}),
            namespaces: Selector::from_value(field("namespaceSelector"), Selector::read),
            objects: Selector::from_value(field("objectSelector"), Selector::read),
        }
    }

    fn calls(&self, path: &str) -> bool {
        self.our_path.as_deref() == Some(path.trim_matches('/'))
    }

    /// For a namespaced `object`. Its `matchConditions`, and every label of the namespace but its name, may match.
    fn may_match(&self, review: &Review<'_>, object: Json<'_>, old: Json<'_>) -> bool {
        let ([group, version], name) =
            (["group", "version"].map(|field| review.field("resource").get(field).text()), review.resource());
        let (resource, namespace) =
            (Resource { group: &group, version: &version, name: &name }, review.field("namespace").text());
        let selects = |object: Json<'_>| object.exists() && self.objects.selects(object.at(&["metadata", "labels"]));
        has_rule_for(&self.rules, resource, &review.field("operation").text(), true)
            && self.namespaces.decide(|key| (key == NAME_LABEL).then_some(Some(&*namespace))) != Some(false)
            && (selects(object) || selects(old))
    }
}

// `CHECKS=admit`: the objects that the apiserver's own admission plugins go by.

pub(crate) struct Admission {
    namespaces: Arc<Watched<Security>>,
    limit_ranges: Arc<Watched<LimitRange>>,
    quotas: Arc<Watched<Quota>>,
    priority_classes: Arc<Watched<PriorityClass>>,
    runtime_classes: Arc<Watched<RuntimeClass>>,
}

impl Admission {
    pub fn start(connector: &Arc<Connector>, metrics: &Arc<Metrics>) -> Self {
        let security =
            |it: &DynamicObject| Security::of(|key| it.metadata.labels.as_ref()?.get(key).map(String::as_str));
        Self {
            namespaces: Watched::start(connector, metrics, ("", "namespaces"), security),
            limit_ranges: Watched::start(connector, metrics, ("", "limitranges"), |it| {
                Some(LimitRange::read(&it.data))
            }),
            quotas: Watched::start(connector, metrics, ("", "resourcequotas"), |it| Quota::read(&it.data)),
            priority_classes: Watched::start(connector, metrics, ("scheduling.k8s.io", "priorityclasses"), |it| {
                Some(PriorityClass::read(&it.data))
            }),
            runtime_classes: Watched::start(connector, metrics, ("node.k8s.io", "runtimeclasses"), |it| {
                Some(RuntimeClass::read(&it.data))
            }),
        }
    }

    /// For a command that judges one patch. Returns what could not be read.
    pub async fn loaded(&self) -> Vec<String> {
        let Self { namespaces, limit_ranges, quotas, priority_classes, runtime_classes } = self;
        let mut errors = Vec::new();
        for list in [
            &namespaces.first_list,
            &limit_ranges.first_list,
            &quotas.first_list,
            &priority_classes.first_list,
            &runtime_classes.first_list,
        ] {
            errors.extend(list.wait().await.clone());
        }
        errors
    }

    pub fn facts(&self, namespace: &str, minor: Option<u32>) -> Facts {
        Facts {
            minor,
            security: self.namespaces.named(namespace).as_deref().copied(),
            limit_ranges: self.limit_ranges.within(namespace),
            quotas: self.quotas.within(namespace),
            priority_classes: self.priority_classes.within(""),
            runtime_classes: self.runtime_classes.within(""),
        }
    }
}
