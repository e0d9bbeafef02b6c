//! What the apiserver itself gives a new pod, by its defaults and by its own admission plugins.
//!
//! A dry run does not say who made a change. These values are no webhook's, so a pod that lacks one has missed nothing,
//! and a pod that has one may still have missed a webhook's change to it.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::fields::{Field, Fields};
use crate::tools::manifest::value::{at, list, text};
use crate::tools::manifest::{Object, Pod};

/// For PodNodeSelector, and for OpenShift's plugin of the same purpose.
const NODE_SELECTORS: [&str; 2] = ["scheduler.alpha.kubernetes.io/node-selector", "openshift.io/node-selector"];
/// For PodTolerationRestriction.
const TOLERATIONS: &str = "scheduler.alpha.kubernetes.io/defaultTolerations";

#[derive(Default)]
pub(crate) struct Plugins {
    /// Parts of a pod's spec, by the pods that get them.
    specs: HashMap<Scope, Vec<Value>>,
    /// The default `resources` of a container, by namespace.
    resources: HashMap<String, Vec<Value>>,
    /// Each resource that could not be listed, with the fields that its objects set.
    unread: Vec<(&'static str, &'static [&'static str])>,
}

#[derive(PartialEq, Eq, Hash)]
enum Scope {
    Cluster,
    Namespace(String),
    /// With its namespace first.
    Account(String, String),
    RuntimeClass(String),
}

impl Plugins {
    /// Takes a Namespace, ServiceAccount, LimitRange, PriorityClass or RuntimeClass.
    pub fn add(&mut self, value: &Value) {
        let (object, own) = (Object(value), |field| at(value, field));
        let (namespace, name) = (object.namespace().to_owned(), object.name().to_owned());
        let (scope, spec) = match object.kind_name() {
            "Namespace" => (Scope::Namespace(name), of_namespace(object)),
            "ServiceAccount" if !own("/imagePullSecrets").is_null() => {
                (Scope::Account(namespace, name), json!({"imagePullSecrets": own("/imagePullSecrets")}))
            }
            "PriorityClass" if own("/globalDefault") == true => (Scope::Cluster, json!({"priorityClassName": name})),
            "RuntimeClass" => (Scope::RuntimeClass(name), own("/scheduling").clone()),
            "LimitRange" => {
                let of_containers = list(value, "/spec/limits").filter(|it| text(it, "/type") == "Container");
                let defaults = |it| json!({"limits": at(it, "/default"), "requests": at(it, "/defaultRequest")});
                return self.resources.entry(namespace).or_default().extend(of_containers.map(defaults));
            }
            _ => return,
        };
        self.specs.entry(scope).or_default().push(spec);
    }

    /// Says that the objects of `resource`, which set these fields, could not be listed.
    pub fn lacks(&mut self, resource: &'static str, fields: &'static [&'static str]) {
        self.unread.push((resource, fields));
    }

    /// The resource that could not be listed, if one of its objects may be what sets this field.
    pub(super) fn unread_for(&self, field: &Field) -> Option<&'static str> {
        let first = field.path().split('.').next()?;
        self.unread.iter().find(|(_, fields)| fields.contains(&first)).map(|(resource, _)| *resource)
    }

    /// The values that `pod`, whose fields are `own`, may get. A field has several where two LimitRanges differ.
    pub(super) fn additions(&self, namespace: &str, pod: &Value, own: &Fields) -> Fields {
        let spec = Pod(at(pod, "/spec"));
        let scopes = [
            Scope::Cluster,
            Scope::Namespace(namespace.to_owned()),
            Scope::Account(namespace.to_owned(), spec.service_account().to_owned()),
            Scope::RuntimeClass(text(spec.0, "/runtimeClassName").to_owned()),
        ];
        let mut specs: Vec<_> = scopes.iter().filter_map(|scope| self.specs.get(scope)).flatten().cloned().collect();
        specs.push(json!({"serviceAccountName": "default", "enableServiceLinks": true}));
        for container in spec.every_container() {
            let from_limits = json!({"requests": at(container.0, "/resources/limits")});
            let defaults = self.resources.get(namespace).into_iter().flatten().chain([&from_limits]);
            specs.extend(defaults.map(|it| json!({"containers": [{"name": container.name(), "resources": it}]})));
        }
        let mut all = Fields::default();
        for (field, values) in specs.into_iter().flat_map(|spec| Fields::of(&json!({"spec": spec})).0) {
            // Tolerations are merged. Anything else is only a default.
            if !own.0.contains_key(&field) || field.path() == "tolerations" {
                all.0.entry(field).or_default().extend(values);
            }
        }
        all
    }
}

fn of_namespace(namespace: Object<'_>) -> Value {
    let annotation = |key| namespace.annotation(key).and_then(Value::as_str).unwrap_or_default();
    let pairs =
        NODE_SELECTORS.into_iter().flat_map(|key| annotation(key).split(',')).filter_map(|it| it.split_once('='));
    let selector: Map<_, _> = pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().into())).collect();
    json!({"nodeSelector": selector, "tolerations": serde_json::from_str::<Value>(annotation(TOLERATIONS)).ok()})
}
