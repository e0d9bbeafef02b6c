//! What users feel: dry-run pod creations a second on a real apiserver, and the CPU of a Go webhook's pod, with the
//! sidecar and without it. nginx shows the least that any proxy costs. `docs/performance.md` has the method.
//!
//! It needs `KUBEBUILDER_ASSETS`, Go and nginx. `ROUNDS` sets the rounds, and `BASELINE` names another failopen binary
//! to compare.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/suite/cluster/plane.rs"]
mod plane;
#[allow(dead_code, reason = "shared with the other benchmarks")]
#[path = "../process.rs"]
mod process;
#[allow(dead_code, reason = "shared with the other benchmarks")]
#[path = "../proxies.rs"]
mod proxies;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/suite/support/mod.rs"]
mod support;

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};

use plane::{Hook, Plane};
use process::cpu_time;
use proxies::Place;
use support::sidecar::{Process, Sidecar, Volume, succeed};
use support::{count, free_port, pki, repository};

/// In one round, for each way of calling the webhook.
const CREATIONS: usize = 1000;

/// One way of calling the webhook.
struct Route<'r> {
    name: &'static str,
    /// Its hook selects this namespace.
    namespace: String,
    proxy: Option<&'r Process>,
}

fn main() {
    support::raise_descriptor_limit();
    let pair = pki::CA.issue_for(rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap(), |_| {});
    let (plane, files, direct) = (Plane::start(), proxies::pair_folder(&pair), free_port());
    let webhook = start_webhook(&files, direct);
    let place = || Place { port: free_port(), files: &files, webhook: direct };
    let floor = place();
    let nginx = proxies::start(&mut floor.nginx(), floor.port);
    let (kubeconfig, ours) = (plane.admin_kubeconfig(), env!("CARGO_BIN_EXE_failopen").to_owned());
    let start = |program: String| Sidecar::spawn(&mut place().recommended(&program, &kubeconfig), Volume::empty());
    let sidecars: Vec<_> = [ours].into_iter().chain(std::env::var("BASELINE")).map(start).collect();

    let route = |name, port, proxy| Route { name, namespace: plane.register(Hook::new(port, "Ignore")), proxy };
    let mut routes = vec![route("none", direct, None), route("nginx", floor.port, Some(&nginx))];
    let named = ["failopen", "baseline"].into_iter().zip(&sidecars);
    routes.extend(named.map(|(name, sidecar)| route(name, sidecar.port, Some(&sidecar.process))));

    let columns = "Creations a second | Of those with none | CPU of the webhook's pod, µs | Of that with none";
    println!("| Writers | Proxy | {columns} |\n{}|", "| --- ".repeat(6));
    for writers in [4, 200] {
        let round = |_| routes.iter().map(|route| measure(&plane, &webhook, route, writers)).collect::<Vec<_>>();
        // The first round only warms up.
        let rounds: Vec<_> = (0..=count("ROUNDS", 9)).map(round).collect::<Vec<_>>().split_off(1);
        for (index, Route { name, .. }) in routes.iter().enumerate() {
            let [rate, cpu] = [0, 1].map(|figure| {
                let own = median(rounds.iter().map(|round| round[index][figure]).collect());
                let ratio = median(rounds.iter().map(|round| round[index][figure] / round[0][figure]).collect());
                format!("{own:.0} | {ratio:.2}")
            });
            println!("| {writers} | {name} | {rate} | {cpu} |");
        }
    }
    assert_eq!(sidecars[0].metric("spliced_connections_total", ""), 0.0, "some calls were not judged");
}

fn start_webhook(files: &Volume, port: u16) -> Process {
    let (build, source) = (Volume::empty(), repository("benches/apiserver/webhook.go"));
    succeed(Command::new("go").args(["build", "-o", &build.path("webhook")]).arg(source).env("CGO_ENABLED", "0"), "");
    let mut command = Command::new(build.file("webhook"));
    command.args([format!("127.0.0.1:{port}"), files.path("tls.crt"), files.path("tls.crt.key")]);
    proxies::start(command.arg(repository("benches/workloads/inject.response.json")), port)
}

/// The pod of the `inject` exchange, as a controller would send it.
fn pod() -> Value {
    let review = std::fs::read(repository("benches/workloads/inject.request.json")).unwrap();
    let pod = serde_json::from_slice::<Value>(&review).unwrap()["request"]["object"].take();
    let [labels, annotations] = ["labels", "annotations"].map(|field| &pod["metadata"][field]);
    json!({"metadata": {"generateName": "web-", "labels": labels, "annotations": annotations}, "spec": pod["spec"]})
}

/// Creations a second, and the microseconds of CPU that the webhook and its proxy spend on each. Every pod must come
/// back patched, which it would not if the call had failed.
fn measure(plane: &Plane, webhook: &Process, route: &Route<'_>, writers: usize) -> [f64; 2] {
    let (path, pod) = (format!("/api/v1/namespaces/{}/pods?dryRun=All", route.namespace), pod());
    let containers = |pod: &Value| pod["spec"]["containers"].as_array().unwrap().len();
    let cpu = || route.proxy.into_iter().chain([webhook]).map(cpu_time).sum::<f64>();
    let (sent, cpu_before, start) = (AtomicUsize::new(0), cpu(), Instant::now());
    let write = || {
        while sent.fetch_add(1, SeqCst) < CREATIONS {
            assert!(containers(&plane.must("POST", &path, &pod)) > containers(&pod));
        }
    };
    thread::scope(|scope| (0..writers).for_each(|_| drop(scope.spawn(write))));
    [CREATIONS as f64 / start.elapsed().as_secs_f64(), (cpu() - cpu_before) * 1e6 / CREATIONS as f64]
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
