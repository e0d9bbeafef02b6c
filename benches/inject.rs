//! How the time of `inject` grows with its input.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::time::Instant;

use serde_json::{Value, json};

use support::chart::{chart, text};
use support::manifest::inject;

fn main() {
    println!("| Input | Manifests | Component | Policies |\n{}|", "| --- ".repeat(4));
    for count in [200, 2000] {
        let charts = (0..count).flat_map(|index| chart(&format!("hook-{index}"), json!({}), json!({})));
        measure(&format!("{count} webhooks in one namespace"), &charts.collect::<Vec<_>>(), count);
    }
    for count in [400, 4000] {
        let env: Value = (0..count).map(|index| json!({"name": format!("TLS_{index}"), "value": "x"})).collect();
        measure(&format!("One webhook with {count} variables"), &chart("hook", json!({"env": env}), json!({})), 1);
    }
}

/// Prints the median seconds of each output.
fn measure(name: &str, objects: &[Value], webhooks: usize) {
    let input = text(objects, &[]);
    let medians = ["yaml", "kustomize", "admission-policy"].map(|form| {
        let mut runs = [(); 5].map(|()| {
            let (start, output) = (Instant::now(), inject(&input, &["--output", form]));
            assert_eq!(output.stdout.matches("FAILOPEN_UPSTREAM").count(), webhooks);
            start.elapsed()
        });
        runs.sort();
        format!("{:.2}", runs[2].as_secs_f64())
    });
    println!("| {name} | {} |", medians.join(" | "));
}
