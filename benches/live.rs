//! The time and memory of `inject --live` and `audit --live` on a large cluster. It needs `NEWEST_ASSETS`, and `OBJECTS` sets the size.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/cluster/plane.rs"]
mod plane;
#[allow(dead_code, reason = "shared with the other benchmarks")]
mod process;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use plane::Plane;
use support::chart::{secret, unmounted};
use support::pki::{self, Pair};
use support::sidecar::command;

const HOOKS: usize = 50;
const WRITERS: usize = 8;
/// Each with what its output has once for each hook.
const COMMANDS: [(&[&str], &str); 2] = [
    (&["inject", "--live", "--strict", "--image", "failopen:1", "--output", "admission-policy"], "FAILOPEN_UPSTREAM"),
    (&["audit", "--live", "--output", "json"], "\"uncovered\""),
];

fn main() {
    println!("| Layout | Command | Seconds | Peak, MiB |\n{}|", "| --- ".repeat(4));
    for (layout, stem, namespaces) in [
        ("The other objects are in other namespaces", "app", HOOKS),
        ("They are in the webhooks' namespaces", "hook", HOOKS),
        ("Everything is in one namespace", "hook", 1),
    ] {
        let plane = Plane::with_policies();
        fill(&plane, stem, namespaces);
        for (arguments, per_hook) in COMMANDS {
            let mut runs: Vec<_> = (0..5).map(|_| measure(&plane, arguments, per_hook)).collect();
            runs.sort_by(|a, b| a.0.total_cmp(&b.0));
            println!("| {layout} | `{}` | {:.1} | {:.0} |", arguments[0], runs[2].0, runs[2].1);
        }
    }
}

/// The webhooks share this many namespaces, and the other objects as many whose names start with `stem`.
fn fill(plane: &Plane, stem: &str, namespaces: usize) {
    let create = |path: &str, namespace: &str, object: &Value| {
        let object =
            serde_json::from_str(&object.to_string().replace("\"demo\"", &format!("\"{namespace}\""))).unwrap();
        plane.must("POST", &path.replace('*', &format!("namespaces/{namespace}")), &object);
    };
    let create_workload = |namespace: &str, name: &str, Pair { cert, key }: &Pair| {
        create("/apis/apps/v1/*/deployments", namespace, &unmounted(name, json!({}))[1]);
        create("/api/v1/*/secrets", namespace, &secret(name, json!({"tls.crt": cert, "tls.key": key})));
    };
    for name in (0..namespaces).flat_map(|index| [format!("hook-{index}"), format!("app-{index}")]) {
        plane.must("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    }
    for index in 0..HOOKS {
        let (name, namespace) = (format!("hook-{index}"), format!("hook-{}", index % namespaces));
        let [service, _, mut hook] = unmounted(&name, json!({})).try_into().unwrap();
        hook["webhooks"][0]["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(pki::CA.pem()).into();
        let host = rcgen::SanType::DnsName(format!("{name}.{namespace}.svc").try_into().unwrap());
        create_workload(&namespace, &name, &pki::CA.issue(|params| params.subject_alt_names = vec![host]));
        create("/api/v1/*/services", &namespace, &service);
        create("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", &namespace, &hook);
    }
    let write = |first: usize| {
        for index in (first..support::count("OBJECTS", 10_000)).step_by(WRITERS) {
            create_workload(&format!("{stem}-{}", index % namespaces), &format!("web-{index}"), &pki::LEAF);
        }
    };
    thread::scope(|scope| (0..WRITERS).for_each(|first| drop(scope.spawn(move || write(first)))));
}

/// Seconds, and MiB.
fn measure(plane: &Plane, arguments: &[&str], per_hook: &str) -> (f64, f64) {
    let (measured, output) =
        process::time_and_peak(command(&[]).args(arguments).env("KUBECONFIG", plane.admin_kubeconfig()));
    assert_eq!(output.matches(per_hook).count(), HOOKS);
    measured
}
