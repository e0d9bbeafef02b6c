//! The changes as a Kustomize component.
//!
//! A merge patch would put failopen first among the containers, and so make it the pod's default one. These JSON
//! patches append instead, and test each name that they rely on, so that a changed base fails the build.

use serde_json::{Value, json};

use super::Result;
use super::object::{Object, kind, name, namespace, set};
use crate::yaml::to_yaml;

pub(super) fn component(given: &[Object], planned: &[Object]) -> Result<String> {
    if planned.iter().any(|object| object.record.as_ref().is_some_and(|record| record.generated_for.is_some())) {
        return Err(
            "a component is one file of patches, and cannot hold the objects of --standalone: use --output yaml"
                .to_owned(),
        );
    }
    let patch = |(before, after): (&Object, &Object)| {
        let mut operations = Vec::new();
        differ("", &before.value, &after.value, &mut operations);
        // A target's name is a regular expression.
        let mut target = json!({"kind": kind(&before.value), "name": name(&before.value).replace('.', "\\.")});
        set(&mut target, "namespace", Some(namespace(&before.value)).filter(|namespace| !namespace.is_empty()));
        (!operations.is_empty()).then(|| {
            let indented =
                |text: String, indent: &str| text.lines().map(|line| format!("{indent}{line}\n")).collect::<String>();
            format!(
                "- target:\n{}  patch: |\n{}",
                indented(to_yaml(&target), "    "),
                indented(to_yaml(&operations.into()), "    ")
            )
        })
    };
    let patches: String = given.iter().zip(planned).filter_map(patch).collect();
    let heading = "apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component\npatches:";
    Ok(if patches.is_empty() { format!("{heading} []\n") } else { format!("{heading}\n{patches}") })
}

fn differ(path: &str, before: &Value, after: &Value, operations: &mut Vec<Value>) {
    match (before, after) {
        _ if before == after => {}
        (Value::Object(old), Value::Object(new)) => {
            let child = |key: &String| format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
            operations.extend(
                old.keys().filter(|key| !new.contains_key(*key)).map(|key| json!({"op": "remove", "path": child(key)})),
            );
            for (key, value) in new {
                match old.get(key).filter(|old| !old.is_null()) {
                    Some(old) => differ(&child(key), old, value, operations),
                    None if value.is_null() => {}
                    None => operations.push(json!({"op": "add", "path": child(key), "value": value})),
                }
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() <= new.len() => {
            for (index, (old, new)) in old.iter().zip(new).enumerate().filter(|(_, (old, new))| old != new) {
                if let Some((key, value)) = ["name", "port"].into_iter().find_map(|key| Some((key, old.get(key)?))) {
                    operations.push(json!({"op": "test", "path": format!("{path}/{index}/{key}"), "value": value}));
                }
                differ(&format!("{path}/{index}"), old, new, operations);
            }
            operations.extend(
                new.iter().skip(old.len()).map(|item| json!({"op": "add", "path": format!("{path}/-"), "value": item})),
            );
        }
        _ => operations.push(json!({"op": "replace", "path": path, "value": after})),
    }
}
