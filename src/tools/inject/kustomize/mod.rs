//! The changes as a Kustomize component, which fails the build if the base has lost anything that it relies on.
//!
//! A merge patch would put failopen first among the containers, and so make it the pod's default one. So only the
//! record goes in a merge patch, and the rest are JSON patches.

mod by_name;
mod operations;
mod relied_on;

use serde_json::{Value, json};

use super::plan::Plan;
use super::record::ANNOTATION;
use super::refusal::Result;
use super::route::Route;
use crate::policy::yaml::to_yaml;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Manifests, Object};
use by_name::{Edit, patch};

pub(super) fn component(given: &Manifests, plan: &Plan<'_>, routes: &[Route]) -> Result<String> {
    if plan.earlier.values().any(|record| record.generated_for.is_some()) {
        return Err("the input has objects that inject made, and a component needs the base without them".into());
    }
    let [mut generators, mut patches, mut replacements, mut transformers]: [Vec<Value>; 4] = Default::default();
    let hooks = relied_on::covered_hooks(given, plan);
    for id in given.ids() {
        let (before, after) = (given.object(id), plan.manifests.object(id));
        let mut operations = relied_on::tests(given, id, plan, routes, &hooks);
        operations::differ("", before.0, after.0, &mut operations);
        let mut edit = Edit::new(before, operations);
        edit.direct.extend(relied_on::no_new_hook(given, id, plan, &hooks));
        patches.extend((!edit.direct.is_empty()).then(|| patch(before, &edit.direct)));
        patches.extend((after.annotation(ANNOTATION) != before.annotation(ANNOTATION)).then(|| record(after)));
        replacements.extend(edit.copies_out());
        for (kind, fields) in edit.transformers() {
            let metadata = json!({"name": format!("failopen-{}", transformers.len() + 1)});
            let mut transformer = json!({"apiVersion": "builtin", "kind": kind, "metadata": metadata});
            json_patch::merge(&mut transformer, &fields);
            transformers.push(to_yaml(&transformer).into());
        }
    }
    for id in plan.records.keys().filter(|&&id| plan.manifests.place(id).is_none()) {
        let (generator, patch) = new_object(plan.manifests.object(*id));
        generators.push(generator);
        patches.push(patch);
    }
    let mut component = json!({"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"});
    set(&mut component, "configMapGenerator", Some(generators).filter(|list| !list.is_empty()));
    set(&mut component, "patches", patches);
    set(&mut component, "replacements", Some(replacements).filter(|list| !list.is_empty()));
    set(&mut component, "transformers", Some(transformers).filter(|list| !list.is_empty()));
    Ok(to_yaml(&component))
}

/// With no `target`, a merge patch fails the build if its object is gone. It keeps the base's other annotations.
fn record(object: Object<'_>) -> Value {
    let mut metadata = json!({"name": object.name()});
    set(&mut metadata, "namespace", Some(object.namespace()).filter(|namespace| !namespace.is_empty()));
    set(&mut metadata, "annotations", json!({ANNOTATION: object.annotation(ANNOTATION)}));
    json!({"patch": to_yaml(&json!({"apiVersion": object.api_version(), "kind": object.kind_name(), "metadata": metadata}))})
}

/// A component takes new objects only from other files. So it generates an empty ConfigMap, and patches that into one.
fn new_object(object: Object<'_>) -> (Value, Value) {
    let name = [object.name(), object.namespace(), object.kind_name()].join("-").to_lowercase();
    let generator = json!({"name": name, "options": {"disableNameSuffixHash": true}});
    let fields = object.0.as_object().into_iter().flatten();
    let operations = fields.map(|(key, value)| json!({"op": "add", "path": format!("/{key}"), "value": value}));
    (
        generator,
        patch(Object(&json!({"kind": "ConfigMap", "metadata": {"name": name}})), &operations.collect::<Vec<_>>()),
    )
}
