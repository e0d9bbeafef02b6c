//! An object as Go writes it, once it has been decoded into its type and given its defaults.

use serde_json::{Value, json};

use super::definitions::Definitions;
use super::fill;
use super::review::gvk;
use crate::tools::manifest::Object;
use crate::tools::manifest::value::set;
use crate::verdict::quantity::Quantity;
use crate::verdict::types::{Struct, Table, Type};
use crate::verdict::{MIRROR_ANNOTATION, pointer, printable};

/// The numbers and flags that are no pointer, so that Go leaves out a zero. OpenAPI does not say which those are.
const PLAIN: [&str; 18] = [
    "hostNetwork",
    "hostPID",
    "hostIPC",
    "stdin",
    "stdinOnce",
    "tty",
    "readOnly",
    "paused",
    "publishNotReadyAddresses",
    "hostPort",
    "nodePort",
    "healthCheckNodePort",
    "minReadySeconds",
    "initialDelaySeconds",
    "timeoutSeconds",
    "periodSeconds",
    "successThreshold",
    "failureThreshold",
];
/// The strings that Go writes even when they are empty.
const KEPT_EMPTY: [&str; 4] = ["storageClassName", "ingressClassName", "apiGroup", "runtimeClassName"];

/// Returns the pointers of the fields that are dropped as unknown. Of a custom resource with no definition, only the
/// metadata is known.
pub(super) fn encode(object: &mut Value, definitions: &Definitions) -> Vec<String> {
    let (table, mut unknown) = (Table::embedded(), Vec::new());
    fill::set_absent(object, json!({"metadata": {}}));
    let view = Object(object);
    let has_account =
        (view.api_version(), view.kind_name()) == ("v1", "Pod") && view.annotation(MIRROR_ANNOTATION).is_none();
    object.get_mut("spec").filter(|_| has_account).into_iter().for_each(fill::admit);
    if let Some(version) = definitions.of(object) {
        version.coerce(object, &mut unknown);
    }
    match (table.kind(&gvk(object)), object.get_mut("metadata")) {
        (Some(ty), _) => walk(ty, object, "", &mut unknown),
        (None, Some(metadata)) => walk(table.object_meta(), metadata, "/metadata", &mut unknown),
        _ => {}
    }
    unknown
}

fn walk(ty: &Type, value: &mut Value, pointer: &str, unknown: &mut Vec<String>) {
    match (ty, &mut *value) {
        (Type::Struct(_), Value::Object(_)) => {
            Table::embedded().as_struct(ty).into_iter().for_each(|ty| fields(ty, value, pointer, unknown))
        }
        (Type::List(item), Value::Array(items)) => {
            items
                .iter_mut()
                .enumerate()
                .for_each(|(index, value)| walk(item, value, &format!("{pointer}/{index}"), unknown));
        }
        (Type::Map(member), Value::Object(map)) => {
            map.sort_keys();
            map.iter_mut().for_each(|(key, value)| walk(member, value, &pointer::child(pointer, key), unknown));
        }
        (Type::Quantity, Value::Number(_) | Value::String(_)) => {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            *value = Quantity::canonical(text.trim()).unwrap_or(text).into();
        }
        (Type::String, Value::Null) => *value = "".into(),
        _ => {}
    }
}

fn fields(ty: &Struct, value: &mut Value, pointer: &str, unknown: &mut Vec<String>) {
    let field = |key: &str| ty.fields.iter().find(|field| *field.name == *key);
    let is_empty = |member: &Value| *member == json!([]) || *member == json!({});
    let Some(map) = value.as_object_mut() else { return };
    map.retain(|key, member| match field(key).map(|field| &field.ty) {
        _ if member.is_null() => false,
        None => {
            unknown.extend((!is_empty(member)).then(|| printable(&pointer::child(pointer, key), 200)));
            false
        }
        Some(Type::String) => member != "" || KEPT_EMPTY.contains(&key.as_str()) || *ty.name == *"HTTPHeader",
        Some(Type::List(_) | Type::Map(_)) => !is_empty(member),
        Some(_) => !(PLAIN.contains(&key.as_str()) && (member == false || member == 0)),
    });
    fill::set_absent(
        value,
        ty.fields.iter().filter(|field| field.by_value).map(|field| (&*field.name, json!({}))).collect(),
    );
    fill::defaults(&ty.name, value);
    for field in &ty.fields {
        let Some(member) = value.get_mut(&*field.name) else { continue };
        walk(&field.ty, member, &pointer::child(pointer, &field.name), unknown);
        if matches!(field.ty, Type::List(_) | Type::Map(_)) && is_empty(member) {
            set(value, &field.name, Value::Null);
        }
    }
}
