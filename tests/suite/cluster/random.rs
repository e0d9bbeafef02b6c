//! Random edits, of the sorts that webhooks make.

use fastrand::Rng;
use serde_json::{Value, json};

pub const STRINGS: &[&str] = &[
    "",
    "app",
    "data",
    "proxy",
    "Bad_Name",
    "a.b",
    "a b",
    "x-",
    "/abs",
    "../up",
    "1",
    "100m",
    "2Gi",
    "-1",
    "1.5",
    "Always",
    "Never",
    "None",
    "TCP",
    "udp",
    "Exists",
    "In",
    "NoSchedule",
    "example.test/x",
    "metadata.name",
    "10.0.0.1",
    " x",
    "app:latest",
    "windows",
];
pub const NUMBERS: &[i64] = &[0, 1, -1, 2, 30, 101, 420, 512, 8080, 65536, 1 << 31];

pub fn edit(random: &mut Rng, object: &Value, spec: &str, donor: &Value) -> Value {
    let places = pointers(object, "");
    let path = random.choice(&places).unwrap();
    let here = object.pointer(path).unwrap();
    match random.u8(..10) {
        0 | 1 => json!({"op": "remove", "path": path}),
        2..=4 => json!({"op": "replace", "path": path, "value": altered(random, here.clone())}),
        5 if here.is_array() => {
            json!({"op": "add", "path": format!("{path}/-"), "value": maybe_altered(random, here[0].clone())})
        }
        5 => json!({"op": *random.choice(&["copy", "move"]).unwrap(), "from": path, "path": random.choice(&places)}),
        _ => graft(random, object, spec, donor),
    }
}

/// Adds a piece of the donor's pod spec at the same place, as an injector would: at the first level that is missing.
pub fn graft(random: &mut Rng, object: &Value, spec: &str, donor: &Value) -> Value {
    let chosen = random.choice(pointers(donor, "")).unwrap();
    let mut ends = chosen.match_indices('/').map(|(at, _)| at).skip(1);
    let piece = ends
        .find(|&end| object.pointer(&format!("{spec}{}", &chosen[..end])).is_none())
        .map_or(&*chosen, |end| &chosen[..end]);
    let (parent, last) = piece.rsplit_once('/').unwrap();
    let last = if last.parse::<u8>().is_ok() { "-" } else { last };
    let value = maybe_altered(random, donor.pointer(piece).unwrap().clone());
    json!({"op": "add", "path": format!("{spec}{parent}/{last}"), "value": value})
}

fn maybe_altered(random: &mut Rng, value: Value) -> Value {
    if random.bool() { altered(random, value) } else { value }
}

/// The value with one thing in it changed, mostly to another of the same type.
fn altered(random: &mut Rng, mut value: Value) -> Value {
    let inside = random.choice(pointers(&value, "")).unwrap_or_default();
    let target = value.pointer_mut(&inside).unwrap();
    *target = match &*target {
        _ if random.u8(..10) == 0 => {
            random.choice([json!(null), json!({}), json!([]), json!(7), json!("text"), json!(true)]).unwrap()
        }
        Value::String(_) if random.u8(..12) == 0 => "a".repeat(*random.choice(&[16, 63, 64, 254]).unwrap()).into(),
        Value::String(_) => json!(random.choice(STRINGS)),
        Value::Number(_) => json!(random.choice(NUMBERS)),
        Value::Bool(flag) => json!(!flag),
        Value::Array(items) => items.iter().chain(items.first()).skip(random.usize(..3)).cloned().collect(),
        Value::Object(map) => map.clone().into_iter().filter(|_| random.u8(..4) > 0).collect(),
        Value::Null => json!({}),
    };
    value
}

/// Every place inside a value, less the bookkeeping that no webhook writes.
pub fn pointers(value: &Value, prefix: &str) -> Vec<String> {
    let members =
        value.as_object().into_iter().flatten().map(|(key, child)| (key.replace('~', "~0").replace('/', "~1"), child));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, child)| (index.to_string(), child));
    let children = members
        .chain(items)
        .filter(|(key, _)| key != "managedFields")
        .map(|(key, child)| (format!("{prefix}/{key}"), child));
    children.flat_map(|(pointer, child)| [pointers(child, &pointer), vec![pointer]].concat()).collect()
}
