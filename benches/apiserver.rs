//! What users feel: dry-run pod creations a second on a real apiserver, with the sidecar and without it.
//!
//! It needs `KUBEBUILDER_ASSETS`. `ROUNDS` sets the rounds, and `BASELINE` names another failopen binary to compare.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/cluster/plane.rs"]
mod plane;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use serde_json::json;
use tokio_rustls::rustls::ALL_VERSIONS;

use plane::{Hook, Plane};
use support::manifest::{inject, manifest, objects};
use support::pki::{self, Pair};
use support::sidecar::{Sidecar, Volume};
use support::webhook::Webhook;
use support::{count, review};

/// In one round, for each way of calling the webhook.
const CREATIONS: usize = 2000;

fn main() {
    support::raise_descriptor_limit();
    let pair = pki::CA.issue_for(rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap(), |_| {});
    let (plane, webhook) = (Plane::start(), Webhook::with_tls(Some(pair.server(ALL_VERSIONS, None))));
    let programs = [env!("CARGO_BIN_EXE_failopen").to_owned()].into_iter().chain(std::env::var("BASELINE"));
    let sidecars: Vec<_> = programs.map(|program| start(&program, &pair, &webhook)).collect();
    let ports = [webhook.port].into_iter().chain(sidecars.iter().map(|sidecar| sidecar.port));
    let namespaces: Vec<_> = ports.map(|port| plane.register(Hook::new(port, "Ignore"))).collect();
    let patch = json!([{"op": "add", "path": "/spec/containers/-", "value": {"name": "mesh", "image": "mesh:1"}}]);
    webhook.script(move |request| review::patch(request, &patch));

    println!("| Writers | Sidecar | Creations a second | Of those with none |\n{}|", "| --- ".repeat(4));
    for writers in [4, 200] {
        let round = |_| namespaces.iter().map(|namespace| rate(&plane, namespace, writers)).collect::<Vec<_>>();
        // The first round only warms up.
        let rounds: Vec<_> = (0..=count("ROUNDS", 9)).map(round).collect::<Vec<_>>().split_off(1);
        for (index, name) in ["none", "failopen", "baseline"].into_iter().enumerate().take(namespaces.len()) {
            let rate = median(rounds.iter().map(|rates| rates[index]).collect());
            let ratio = median(rounds.iter().map(|rates| rates[index] / rates[0]).collect());
            println!("| {writers} | {name} | {rate:.0} | {ratio:.2} |");
        }
    }
    assert_eq!(sidecars[0].metric("spliced_connections_total", ""), 0.0, "some calls were not judged");
}

/// With the settings that `inject` writes for a stock operator, but for the addresses and the folder.
fn start(program: &str, pair: &Pair, webhook: &Webhook) -> Sidecar {
    let injected = objects(&inject(&manifest("operator"), &[]).stdout);
    let containers = injected.iter().filter_map(|object| object["spec"]["template"]["spec"]["containers"].as_array());
    let container = containers.flatten().find(|container| container["name"] == "failopen").unwrap();
    let (mut command, volume) = (Command::new(program), Volume::empty());
    volume.publish_pair(pair);
    let variables = container["env"].as_array().unwrap().iter();
    command.env_clear().envs(variables.map(|it| (it["name"].as_str().unwrap(), it["value"].as_str().unwrap())));
    command.envs([
        ("FAILOPEN_UPSTREAM", &*format!("https://127.0.0.1:{}", webhook.port)),
        ("FAILOPEN_LISTEN_ADDR", "127.0.0.1:0"),
        ("FAILOPEN_ADMIN_ADDR", "127.0.0.1:0"),
        ("FAILOPEN_TLS_DIR", &volume.path("")),
    ]);
    Sidecar::spawn(&mut command, volume)
}

/// Every pod must come back patched, which it would not if the call had failed.
fn rate(plane: &Plane, namespace: &str, writers: usize) -> f64 {
    let (path, pod) = (format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), review::pod());
    let (sent, start) = (AtomicUsize::new(0), Instant::now());
    let write = || {
        while sent.fetch_add(1, SeqCst) < CREATIONS {
            assert_eq!(plane.must("POST", &path, &pod)["spec"]["containers"][1]["name"], "mesh");
        }
    };
    thread::scope(|scope| (0..writers).for_each(|_| drop(scope.spawn(write))));
    CREATIONS as f64 / start.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
