//! CustomResourceDefinitions from files, which stand in for a cluster's.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::tools::manifest::value::{at, list, text};
use crate::tools::manifest::{Definition, Object};
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::{pointer, printable};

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
                plural: text(definition.0, "/spec/names/plural").to_owned(),
                is_namespaced: at(definition.0, "/spec/scope") != "Cluster",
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
