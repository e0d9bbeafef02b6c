//! Seeded random edits to realistic pods and workloads: our verdict against the apiserver's.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use super::plane::{Plane, assets};
use super::random::{NUMBERS, STRINGS, edit, graft, pointers};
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
    // The pod spec of a StatefulSet's update is forwarded on purpose.
    missed.retain(|line| !(line.starts_with("missed: statefulset:update") && line.contains("spec.template.spec")));
    assert!(missed.len() * 40 <= blocked, "over 2.5% of the others were missed");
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

/// The stored object has been defaulted since, and the plugins run again, so much that looks like a change is none.
#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_patch_that_is_sent_again_on_an_update_is_not_wrongly_blamed() {
    let is_newest = Plane::start().minor_version() >= 34;
    let gates = if is_newest {
        "EnvFiles=true,ImageVolume=true,ContainerRestartRules=true,HostnameOverride=true,ContainerStopSignals=true"
    } else {
        "InPlacePodVerticalScaling=true"
    };
    let flags = [
        &*format!("--feature-gates={gates}"),
        "--enable-admission-plugins=AlwaysPullImages,ExtendedResourceToleration,PodTolerationRestriction",
    ];
    let mut bench = Bench::on(Plane::start_from(&assets("KUBEBUILDER_ASSETS"), &flags), &[]);
    let limits = json!({"metadata": {"name": "gpu"}, "spec": {"limits": [{"type": "Container", "default": {"example.test/gpu": "1"}}]}});
    bench.plane.must("POST", &format!("/api/v1/namespaces/{}/limitranges", bench.namespace), &limits);
    let gated = json!({
        "terminationGracePeriodSeconds": -1,
        "resources": {"limits": {"cpu": "64", "memory": "64Gi"}},
        "hostnameOverride": "other",
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "volumes": [{"name": "data", "emptyDir": {}}, {"name": "model", "image": {"reference": "${REGISTRY}/model"}}],
        "initContainers": [{"name": "setup", "image": "Setup", "imagePullPolicy": "Never", "resources": {"requests": {"example.test/gpu": "1"}}}],
        "containers": [{"name": "app", "image": "app", "env": [{"name": "A", "valueFrom": {"fileKeyRef": {"volumeName": "data", "path": "a", "key": "A"}}}]}],
    });
    let (donors, mut random) = ([subjects()["rich"]["spec"].take(), gated], Rng::with_seed(count("SEED", 1) as u64));
    let kinds =
        [("pod", "/spec"), ("rich", "/spec"), ("job", "/spec/template/spec"), ("statefulset", "/spec/template/spec")];
    let creations = kinds.map(|(name, _)| bench.subject(name));
    let (total, mut passed, mut dropped) = (count("EDITS", 3000) / 4, 0, Vec::new());
    for _ in 0..total {
        let (kind, donor) = (random.usize(..kinds.len()), random.choice(&donors).unwrap());
        let ((name, spec), object) = (kinds[kind], creations[kind].review.json()["request"]["object"].take());
        let whole = random
            .choice(donor.as_object().unwrap())
            .map(|(key, value)| json!({"op": "add", "path": format!("{spec}/{key}"), "value": value}));
        // Types are the newest, so a wrong one in a field that this cluster lacks is a fault. The manual says so.
        let patch = json!([if random.bool() || !is_newest {
            whole.unwrap()
        } else {
            graft(&mut random, &object, spec, donor)
        }])
        .to_string();
        let update = bench.stored_with(name, &patch);
        for subject in [&creations[kind]].into_iter().chain(&update) {
            if let (Ok(_), fault) = bench.play(subject, &patch) {
                passed += 1;
                dropped.extend(fault.map(|fault| format!("{name} {patch:.300}\n  {fault}")));
            }
        }
    }
    println!("{total} patches on a create and an update: {passed} accepted, of which {} dropped", dropped.len());
    assert!(dropped.is_empty() && passed > total / 2, "dropped good patches:\n{}", dropped.join("\n"));
}
