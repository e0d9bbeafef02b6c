//! Where `failopen check` learns of kinds: from CustomResourceDefinitions in files, or from a cluster.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::{Map, Value};
use tokio::runtime::Runtime;

use crate::sidecar::cluster::{Admission, Connector};
use crate::sidecar::config::Kubeconfig;
use crate::sidecar::telemetry::Metrics;
use crate::tools::manifest::value::{at, list, text};
use crate::tools::manifest::{Definition, Object};
use crate::verdict::cluster_view::{Facts, Level, NEWEST, Security};
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::{ClusterView, pointer, printable};

/// By `apiVersion` and `kind`.
#[derive(Default)]
pub(crate) struct Definitions(HashMap<(String, String), Version>);

/// One served version of a custom resource.
pub(super) struct Version {
    pub plural: String,
    pub is_namespaced: bool,
    schema: Value,
    published: Arc<Published>,
}

impl Definitions {
    /// A later definition of a kind replaces an earlier one, as it would in a cluster.
    pub fn add(&mut self, definition: Definition<'_>) -> Result<(), String> {
        let (group, kind) = (definition.group(), definition.kind());
        if Object(definition.0).api_version() != "apiextensions.k8s.io/v1" || group.is_empty() || kind.is_empty() {
            return Err("it must be of version v1, with spec.group and spec.names.kind".to_owned());
        }
        for version in list(definition.0, "/spec/versions").filter(|version| at(version, "/served") != false) {
            let (name, schema) = (text(version, "/name"), at(version, "/schema/openAPIV3Schema"));
            let has_status = at(version, "/subresources/status").is_object();
            let published = Published::of_definition(kind, &schema.to_string(), has_status);
            let version = Version {
                plural: definition.plural().to_owned(),
                is_namespaced: definition.is_namespaced(),
                schema: schema.clone(),
                published: published
                    .filter(|_| schema.is_object())
                    .ok_or(format!("{name} has no usable schema"))?
                    .into(),
            };
            self.0.insert((format!("{group}/{name}"), kind.to_owned()), version);
        }
        Ok(())
    }

    pub fn has(&self, object: &Value) -> bool {
        self.of(object).is_some()
    }

    pub fn schema(&self, Gvk { group, version, kind }: &Gvk<'_>) -> Option<Arc<Published>> {
        Some(self.0.get(&(format!("{group}/{version}"), kind.to_string()))?.published.clone())
    }

    pub(super) fn of(&self, object: &Value) -> Option<&Version> {
        self.0.get(&(Object(object).api_version().to_owned(), Object(object).kind_name().to_owned()))
    }
}

impl Version {
    /// Prunes an object and fills in its defaults. The pointers of the fields that are pruned go to `unknown`.
    pub fn coerce(&self, object: &mut Value, unknown: &mut Vec<String>) {
        coerce(&self.schema, object, "", unknown);
    }
}

fn coerce(schema: &Value, value: &mut Value, pointer: &str, unknown: &mut Vec<String>) {
    match value {
        Value::Object(map) => members(schema, map, pointer, unknown),
        Value::Array(items) if schema.get("items").is_some() => {
            for (index, item) in items.iter_mut().enumerate() {
                replace_null(at(schema, "/items"), item);
                coerce(at(schema, "/items"), item, &format!("{pointer}/{index}"), unknown);
            }
        }
        _ => {}
    }
}

fn members(schema: &Value, map: &mut Map<String, Value>, pointer: &str, unknown: &mut Vec<String>) {
    for (key, property) in at(schema, "/properties").as_object().into_iter().flatten() {
        if let Some(default) = property.get("default") {
            map.entry(key).or_insert_with(|| default.clone());
        }
    }
    let is_resource = pointer.is_empty() || at(schema, "/x-kubernetes-embedded-resource") == true;
    let keeps_unknown = at(schema, "/x-kubernetes-preserve-unknown-fields") == true;
    map.retain(|key, member| {
        let pointer = pointer::child(pointer, key);
        match at(schema, "/properties").get(key).or(schema.get("additionalProperties")) {
            _ if is_resource && matches!(key.as_str(), "apiVersion" | "kind" | "metadata") => true,
            Some(own) => {
                replace_null(own, member);
                coerce(own, member, &pointer, unknown);
                !member.is_null() || at(own, "/nullable") == true
            }
            None => {
                unknown.extend((!keeps_unknown).then(|| printable(&pointer, 200)));
                keeps_unknown
            }
        }
    });
    map.sort_keys();
}

fn replace_null(schema: &Value, value: &mut Value) {
    if value.is_null() && at(schema, "/nullable") != true {
        *value = at(schema, "/default").clone();
    }
}

// What `failopen check` asks the cluster. Unlike the server, it waits for the answer.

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
