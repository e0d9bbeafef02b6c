//! The changes as a Kustomize component.
//!
//! A merge patch would put failopen first among the containers, and so make it the pod's default one. These JSON
//! patches append instead, and test what they rely on, so that a changed base fails the build. Only the record goes
//! in a merge patch, which keeps whatever annotations the base comes to have.

use serde_json::{Value, json};

use super::plan::Plan;
use super::record::{ANNOTATION, Sidecar};
use super::refusal::Result;
use super::route::Route;
use crate::manifest::value::set;
use crate::manifest::{ANNOTATIONS, Id, Manifests, Object, PortRef, SERVICE_PORTS};
use crate::yaml::to_yaml;

pub(super) fn component(given: &Manifests, plan: &Plan<'_>, routes: &[Route]) -> Result<String> {
    if plan.earlier.values().any(|record| record.generated_for.is_some()) {
        return Err("the input has objects that inject made, and a component needs the base without them".into());
    }
    let mut patches = String::new();
    for id in given.ids() {
        let (before, after) = (given.object(id), plan.manifests.object(id));
        let sidecars = plan.records.get(&id).into_iter().flat_map(|record| &record.sidecars);
        let relied_on =
            sidecars.flat_map(|sidecar| webhook_port(given, id, sidecar)).chain(service_ports(given, id, routes));
        let mut operations: Vec<_> = relied_on.map(|path| test(&path, before.0.pointer(&path))).collect();
        differ("", before.0, after.0, &mut operations);
        if !operations.is_empty() {
            patches += &entry(before, &operations.into());
        }
        if after.annotation(ANNOTATION) != before.annotation(ANNOTATION) {
            let metadata = json!({"name": before.name(), "annotations": {ANNOTATION: after.annotation(ANNOTATION)}});
            patches += &entry(
                before,
                &json!({"apiVersion": before.api_version(), "kind": before.kind_name(), "metadata": metadata}),
            );
        }
    }
    let mut generators = String::new();
    for id in plan.records.keys().filter(|&&id| plan.manifests.place(id).is_none()) {
        let (generator, patch) = new_object(plan.manifests.object(*id));
        generators += &generator;
        patches += &patch;
    }
    let generators = if generators.is_empty() { generators } else { format!("configMapGenerator:\n{generators}") };
    let heading = format!("apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component\n{generators}patches:");
    Ok(if patches.is_empty() { format!("{heading} []\n") } else { format!("{heading}\n{patches}") })
}

/// A component takes new objects only from other files. So it generates an empty ConfigMap, and patches that into one.
fn new_object(object: Object<'_>) -> (String, String) {
    let name = [object.name(), object.namespace(), object.kind_name()].join("-").to_lowercase();
    let generator = to_yaml(&json!([{"name": name, "options": {"disableNameSuffixHash": true}}]));
    let fields = object.0.as_object().into_iter().flatten();
    let patch = fields.map(|(key, value)| json!({"op": "add", "path": format!("/{key}"), "value": value})).collect();
    (generator, entry(Object(&json!({"kind": "ConfigMap", "metadata": {"name": name}})), &patch))
}

/// Pointers to wherever the webhook's container gives the number of its port.
fn webhook_port(given: &Manifests, workload: Id, sidecar: &Sidecar) -> Vec<String> {
    let pod = given.workload(workload).pod();
    let Some((container, start)) = pod.container(&sidecar.container).zip(pod.container_pointer(&sidecar.container))
    else {
        return Vec::new();
    };
    let declared = container.ports().position(|port| port.is(PortRef::Number(sidecar.port)));
    let mut pointers = vec![format!("{start}/name")];
    pointers.extend(declared.map(|index| format!("{start}/ports/{index}/containerPort")));
    let number = sidecar.port.to_string();
    let states = |item: &Value| item.to_string().split(|c: char| !c.is_ascii_digit()).any(|digits| digits == number);
    for field in ["command", "args", "env"] {
        let items = container.0.get(field).and_then(Value::as_array).into_iter().flatten().enumerate();
        pointers.extend(items.filter(|(_, item)| states(item)).map(|(index, _)| format!("{start}/{field}/{index}")));
    }
    pointers
}

/// Pointers to the `targetPort` of each of this Service's routes.
fn service_ports(given: &Manifests, service: Id, routes: &[Route]) -> Vec<String> {
    let served = routes.iter().map(|route| route.service_port).filter(|service_port| service_port.service == service);
    let index = |number| given.service(service).ports().position(|port| port.tcp_number() == Some(number));
    served
        .filter_map(|service_port| index(service_port.port))
        .map(|index| format!("{SERVICE_PORTS}/{index}/targetPort"))
        .collect()
}

/// A test for null passes only where there is nothing.
fn test(path: &str, value: Option<&Value>) -> Value {
    json!({"op": "test", "path": path, "value": value})
}

fn entry(object: Object<'_>, patch: &Value) -> String {
    // A target's name is a regular expression.
    let mut target = json!({"kind": object.kind_name(), "name": object.name().replace('.', "\\.")});
    set(&mut target, "namespace", Some(object.namespace()).filter(|namespace| !namespace.is_empty()));
    let indented = |value: &Value| to_yaml(value).lines().map(|line| format!("    {line}\n")).collect::<String>();
    format!("- target:\n{}  patch: |\n{}", indented(&target), indented(patch))
}

fn differ(path: &str, before: &Value, after: &Value, operations: &mut Vec<Value>) {
    let mut guard = |path: &str, value| {
        if !operations.contains(&test(path, value)) {
            operations.push(test(path, value));
        }
    };
    match (before, after) {
        _ if before == after || path == ANNOTATIONS => {}
        (Value::Null, _) => {
            guard(path, None);
            operations.push(json!({"op": "add", "path": path, "value": after}));
        }
        (_, Value::Null) => operations.push(json!({"op": "remove", "path": path})),
        (Value::Object(old), Value::Object(new)) => {
            for key in new.keys().chain(old.keys().filter(|key| !new.contains_key(*key))) {
                let [old, new] = [old, new].map(|map| map.get(key).unwrap_or(&Value::Null));
                differ(&crate::verdict::pointer::child(path, key), old, new, operations);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() <= new.len() => {
            let changed = || old.iter().zip(new).enumerate().filter(|(_, (old, new))| old != new);
            for (index, (old, _)) in changed() {
                if let Some(key) = ["name", "port"].into_iter().find(|key| old.get(key).is_some()) {
                    guard(&format!("{path}/{index}/{key}"), old.get(key));
                }
            }
            changed().for_each(|(index, (old, new))| differ(&format!("{path}/{index}"), old, new, operations));
            operations.extend(
                new.iter().skip(old.len()).map(|item| json!({"op": "add", "path": format!("{path}/-"), "value": item})),
            );
        }
        _ => {
            guard(path, Some(before));
            operations.push(json!({"op": "replace", "path": path, "value": after}));
        }
    }
}
