//! The verdict alone: on the recorded workloads, and stage by stage as the object or the patch grows.

use std::hint::black_box;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use failopen::harness::Judge;
use serde_json::{Value, json};

fn workload(name: &str) -> [Vec<u8>; 2] {
    ["request", "response"].map(|side| {
        std::fs::read(format!("{}/benches/workloads/{name}.{side}.json", env!("CARGO_MANIFEST_DIR"))).unwrap()
    })
}

fn recorded(criterion: &mut Criterion) {
    let judge = Judge::new(&[]).unwrap();
    for name in ["allow", "inject", "large"] {
        let [request, answer] = workload(name);
        assert_eq!(judge.judge(&request, 200, &answer).unwrap().reason, "ok");
        criterion.bench_function(&format!("workload/{name}"), |bench| {
            bench.iter(|| judge.judge(black_box(&request), 200, &answer))
        });
    }
}

/// The inject workload with `size` times the containers, and a patch that adds `operations` of them.
fn scaled(size: usize, operations: usize, allowed: bool) -> [Vec<u8>; 2] {
    let [mut request, mut answer] = workload("inject").map(|bytes| serde_json::from_slice::<Value>(&bytes).unwrap());
    let containers = &mut request["request"]["object"]["spec"]["containers"];
    let model = containers[0].clone();
    let named = |name: String| {
        let mut container = model.clone();
        container["name"] = name.into();
        container
    };
    *containers = (0..2 * size).map(|index| named(format!("own-{index}"))).collect();
    let patch = (0..operations)
        .map(|index| json!({"op": "add", "path": "/spec/containers/-", "value": named(format!("added-{index}"))}));
    answer["response"]["patch"] = BASE64_STANDARD.encode(Value::from_iter(patch).to_string()).into();
    answer["response"]["allowed"] = allowed.into();
    [request, answer].map(|value| value.to_string().into())
}

/// Each stage's time includes those before it. A denial ends at the envelope.
fn growth(criterion: &mut Criterion) {
    for (stage, checks) in [("envelope", "apply"), ("apply", "apply"), ("decode", "decode"), ("validate", "validate")] {
        let judge = Judge::new(&[("FAILOPEN_CHECKS", checks)]).unwrap();
        let mut group = criterion.benchmark_group(stage);
        for factor in [1, 10, 100] {
            for (axis, size, operations) in [("object", factor, 1), ("operations", 1, factor)] {
                let [request, answer] = scaled(size, operations, stage != "envelope");
                assert_eq!(judge.judge(&request, 200, &answer).unwrap().fault, None);
                group.throughput(Throughput::Elements(factor as u64));
                group.bench_function(BenchmarkId::new(axis, factor), |bench| {
                    bench.iter(|| judge.judge(black_box(&request), 200, &answer))
                });
            }
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = recorded, growth
}
criterion_main!(benches);
