//! How the time and memory of `audit` grow with its input.

#[allow(dead_code, reason = "shared with the other benchmarks")]
mod process;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/support/mod.rs"]
mod support;

use serde_json::{Value, json};

use support::chart::{plain, text};
use support::manifest::inject;
use support::sidecar::{Volume, command};

fn main() {
    const SIZES: [usize; 3] = [500, 1000, 2000];
    println!("| Hooks | {} |\n{}|", SIZES.map(|it| it.to_string()).join(" | "), "| --- ".repeat(SIZES.len() + 1));
    type Input = fn(usize) -> String;
    let inputs: [(&str, Input); 4] = [
        ("All on one webhook", on_one_webhook),
        ("The same, covered", |count| inject(&on_one_webhook(count), &[]).stdout),
        ("Each with its own webhook, and Fail on the pods of all others", |count| fleet(count, "NotIn")),
        ("The same, on its own pods alone", |count| fleet(count, "In")),
    ];
    for (name, input) in inputs {
        println!("| {name} | {} |", SIZES.map(|count| measure(&input(count), count)).join(" | "));
    }
}

fn rules(resource: &str) -> Value {
    json!([{"apiGroups": ["*"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods", resource]}])
}

fn on_one_webhook(count: usize) -> String {
    let mut chart = plain();
    let hook = |index| {
        let mut hook = chart[2]["webhooks"][0].clone();
        (hook["name"], hook["rules"]) = (format!("h{index}.example.test").into(), rules(&format!("things{index}")));
        hook["clientConfig"]["service"]["path"] = format!("/{index}").into();
        hook
    };
    chart[2]["webhooks"] = (0..count).map(hook).collect();
    text(&chart, &[])
}

/// `operator` says how each hook's namespaceSelector treats its own namespace.
fn fleet(count: usize, operator: &str) -> String {
    let mut chart = plain();
    let hook = &mut chart[2]["webhooks"][0];
    (hook["failurePolicy"], hook["rules"]) = ("Fail".into(), rules("things"));
    let own = json!({"key": "kubernetes.io/metadata.name", "operator": operator, "values": ["demo"]});
    hook["namespaceSelector"] = json!({"matchExpressions": [own]});
    (0..count).map(|index| text(&chart, &[]).replace("\"demo\"", &format!("\"home-{index}\""))).collect()
}

/// The median of three runs.
fn measure(input: &str, hooks: usize) -> String {
    let file = Volume::with(&[("input", input)]);
    let mut runs = [(); 3].map(|()| {
        let (measured, output) =
            process::time_and_peak(command(&[]).args(["audit", "-o", "json", &file.path("input")]));
        assert_eq!(serde_json::from_str::<Value>(&output).unwrap()["hooks"].as_array().unwrap().len(), hooks);
        measured
    });
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    format!("{:.2} s, {:.0} MiB", runs[1].0, runs[1].1)
}
