//! Seeded random edits to realistic pods and workloads: our verdict against the apiserver's.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use super::subject::{Bench, subjects};
use crate::support::count;

/// Each subject, with the pointer of its pod spec.
const SUBJECTS: &[(&str, &str)] = &[
    ("pod", "/spec"),
    ("rich", "/spec"),
    ("rich", "/spec"),
    ("pod:update", "/spec"),
    ("rich:update", "/spec"),
    ("gated:update", "/spec"),
    ("pod:finalize", "/spec"),
    ("pod:ephemeralcontainers", "/spec"),
    ("deployment", "/spec/template/spec"),
    ("deployment:update", "/spec/template/spec"),
    ("daemonset", "/spec/template/spec"),
    ("statefulset", "/spec/template/spec"),
    ("statefulset:update", "/spec/template/spec"),
    ("job", "/spec/template/spec"),
    ("job:update", "/spec/template/spec"),
    ("suspended:update", "/spec/template/spec"),
    ("cronjob", "/spec/jobTemplate/spec/template/spec"),
];

const STRINGS: &[&str] = &[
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
const NUMBERS: &[i64] = &[0, 1, -1, 2, 30, 101, 420, 512, 8080, 65536, 1 << 31];

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn no_good_patch_is_dropped_and_few_bad_ones_are_missed() {
    let mut bench = Bench::start(&[]);
    let mut random = Rng::with_seed(count("SEED", 1) as u64);
    let prepared: BTreeMap<_, _> = SUBJECTS.iter().copied().collect();
    let prepared: BTreeMap<_, _> = prepared.into_keys().map(|name| (name, bench.subject(name))).collect();
    let donor = subjects()["rich"]["spec"].clone();
    let (total, mut blocked, mut dropped, mut missed) = (count("EDITS", 3000), 0, Vec::new(), Vec::new());
    for _ in 0..total {
        let (name, spec) = *random.choice(SUBJECTS).unwrap();
        let object = prepared[name].review.json()["request"]["object"].take();
        let edits = (0..*random.choice(&[1, 1, 1, 2]).unwrap()).map(|_| edit(&mut random, &object, spec, &donor));
        let patch = Value::from_iter(edits).to_string();
        match bench.play(&prepared[name], &patch) {
            (Ok(_), None) => {}
            (Ok(_), Some(fault)) => dropped.push(format!("{name} {patch}\n  {fault}")),
            (Err(refusal), fault) => {
                blocked += 1;
                missed.extend(fault.is_none().then(|| format!("missed: {name} {patch:.200}\n  {refusal:.260}")));
            }
        }
    }
    let caught = 100.0 * (blocked - missed.len()) as f64 / blocked as f64;
    println!("{}", missed.join("\n"));
    println!(
        "{total} edits: {} accepted, of which {} dropped; {blocked} blocked, of which {} missed ({caught:.2}% caught)",
        total - blocked,
        dropped.len(),
        missed.len()
    );
    assert!(dropped.is_empty(), "dropped good patches:\n{}", dropped.join("\n"));
    assert!(caught >= 95.0);
}

/// Chance rarely meets a given field with a given value, so this tries them all, or every `STRIDE`th.
#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn no_single_value_in_a_pod_spec_is_wrongly_blamed() {
    let mut bench = Bench::start(&[]);
    let (donor, stride, mut tried, mut dropped) =
        (subjects()["rich"]["spec"].clone(), count("STRIDE", 23), 0, Vec::new());
    for (name, spec) in [
        ("rich", "/spec"),
        ("rich:update", "/spec"),
        ("statefulset", "/spec/template/spec"),
        ("job", "/spec/template/spec"),
    ] {
        let subject = bench.subject(name);
        let mut start = subject.review.json()["request"]["object"].pointer(spec).unwrap().clone();
        if spec != "/spec" {
            start.as_object_mut().unwrap().extend(donor.as_object().unwrap().clone());
        }
        let edits = pointers(&start, "").into_iter().flat_map(|path| {
            let values: Vec<Value> = match start.pointer(&path).unwrap() {
                Value::String(_) => STRINGS.iter().map(|text| json!(text)).chain([json!("a".repeat(64))]).collect(),
                Value::Number(_) => NUMBERS.iter().map(|number| json!(number)).collect(),
                Value::Bool(flag) => vec![json!(!flag)],
                other => vec![if other.is_array() { json!([]) } else { json!({}) }],
            };
            values
                .into_iter()
                .chain([Value::Null])
                .map(move |value| json!({"op": "replace", "path": format!("{spec}{path}"), "value": value}))
        });
        for edit in edits.step_by(stride) {
            let patch = json!([{"op": "replace", "path": spec, "value": start}, edit]);
            tried += 1;
            if let (Ok(_), Some(fault)) = bench.play(&subject, &patch.to_string()) {
                dropped.push(format!("{name} {edit}\n  {fault}"));
            }
        }
    }
    println!("{tried} single values, {} wrongly blamed", dropped.len());
    assert!(dropped.is_empty(), "dropped good patches:\n{}", dropped.join("\n"));
}

fn edit(random: &mut Rng, object: &Value, spec: &str, donor: &Value) -> Value {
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
fn graft(random: &mut Rng, object: &Value, spec: &str, donor: &Value) -> Value {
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
fn pointers(value: &Value, prefix: &str) -> Vec<String> {
    let members =
        value.as_object().into_iter().flatten().map(|(key, child)| (key.replace('~', "~0").replace('/', "~1"), child));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, child)| (index.to_string(), child));
    let children = members
        .chain(items)
        .filter(|(key, _)| key != "managedFields")
        .map(|(key, child)| (format!("{prefix}/{key}"), child));
    children.flat_map(|(pointer, child)| [pointers(child, &pointer), vec![pointer]].concat()).collect()
}
