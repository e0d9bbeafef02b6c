//! failopen against nginx and HAProxy, which check nothing. `docs/performance.md` has the method.
//!
//! It needs Linux, two cores, and Debian's nginx-light, haproxy and nghttp2-client. `ROUNDS` sets the rounds,
//! and `BASELINE` names another failopen binary to compare.

#[allow(dead_code, reason = "shared with the other benchmark")]
mod process;
mod proxies;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::process::Command;
use std::time::Instant;

use serde_json::json;
use tokio_rustls::rustls::version::TLS13;

use process::{cpu_time, memory};
use proxies::{Place, SUITE};
use support::http::{Connection, Message};
use support::sidecar::{Process, Volume, run, succeed};
use support::webhook::Webhook;
use support::{count, free_port, kubeconfig, pki, repository};

/// Each with the requests of one round under load, and on one connection.
const EXCHANGES: [(&str, usize, usize); 3] = [("allow", 10_000, 1000), ("inject", 10_000, 1000), ("large", 300, 100)];
const TARGET: &str = "/mutate?timeout=10s";

struct Proxy {
    name: &'static str,
    port: u16,
    process: Process,
    ready_ms: f64,
    idle_mib: f64,
    _files: [Volume; 2],
}

#[derive(Default)]
struct Samples {
    cpu: Vec<f64>,
    p50: Vec<f64>,
    p99: Vec<f64>,
}

fn main() {
    // The webhook and the load share core 1.
    pin_to("1");
    let webhook = Webhook::with_tls(Some(pki::LEAF.server(&[&TLS13], None)));
    let baseline = std::env::var_os("BASELINE").map(|_| "baseline");
    let names = ["nginx", "haproxy", "failopen", "recommended"].into_iter().chain(baseline);
    let proxies: Vec<_> = names.map(|name| start(name, webhook.port)).collect();

    let columns = "CPU per request, µs | Of the better peer | Added p50, µs | Added p99, µs | Peak so far, MiB";
    println!("| Exchange | Proxy | {columns} |\n{}|", "| --- ".repeat(7));
    for (name, loaded, single) in EXCHANGES {
        let file = |side| repository(&format!("benches/workloads/{name}.{side}.json"));
        let request = Message::request("POST", TARGET, std::fs::read(file("request")).unwrap());
        let answer =
            Message::response(200, std::fs::read(file("response")).unwrap()).with("content-type", "application/json");
        let reply = answer.clone();
        webhook.script(move |_| reply.clone());

        let mut samples: Vec<_> = proxies.iter().map(|_| Samples::default()).collect();
        for _ in 0..count("ROUNDS", 15) {
            let direct = latency(webhook.port, &request, &answer, single);
            for (proxy, samples) in proxies.iter().zip(&mut samples) {
                let before = cpu_time(&proxy.process);
                load(proxy.port, &file("request").to_string_lossy(), loaded, answer.body.len());
                samples.cpu.push((cpu_time(&proxy.process) - before) * 1e6 / loaded as f64);
                let [p50, p99] = latency(proxy.port, &request, &answer, single);
                samples.p50.push(p50 - direct[0]);
                samples.p99.push(p99 - direct[1]);
            }
        }
        let medians = |Samples { cpu, p50, p99 }| [cpu, p50, p99].map(|mut values| quantile(&mut values, 0.5));
        let medians: Vec<_> = samples.into_iter().map(medians).collect();
        for (proxy, [cpu, p50, p99]) in proxies.iter().zip(&medians) {
            let (ratio, peak) = (cpu / medians[0][0].min(medians[1][0]), memory(&proxy.process, "VmHWM"));
            println!("| {name} | {} | {cpu:.1} | {ratio:.2} | {p50:.0} | {p99:.0} | {peak:.1} |", proxy.name);
        }
    }
    println!("\n| Proxy | Listening after, ms | Idle RssAnon, MiB |\n| --- | --- | --- |");
    proxies.iter().for_each(|proxy| println!("| {} | {:.0} | {:.1} |", proxy.name, proxy.ready_ms, proxy.idle_mib));
}

/// The proxy gets core 0, and so do the threads that it starts.
fn start(name: &'static str, webhook: u16) -> Proxy {
    let (files, ours) = (proxies::pair_folder(&pki::LEAF), env!("CARGO_BIN_EXE_failopen"));
    let place = Place { port: free_port(), files: &files, webhook };
    // Nothing listens there, so the cluster's hooks and schemas stay unknown.
    let cluster = Volume::with(&[("kubeconfig", &kubeconfig(free_port(), json!({})))]);
    let mut command = match name {
        "nginx" => place.nginx(),
        "haproxy" => place.haproxy(),
        "failopen" => place.failopen(ours),
        "recommended" => place.recommended(ours, &cluster.path("kubeconfig")),
        _ => place.failopen(&std::env::var("BASELINE").unwrap()),
    };
    pin_to("0");
    let (port, started) = (place.port, Instant::now());
    let process = proxies::start(&mut command, port);
    let ready_ms = started.elapsed().as_secs_f64() * 1e3;
    pin_to("1");
    Proxy { name, port, ready_ms, idle_mib: memory(&process, "RssAnon"), process, _files: [files, cluster] }
}

/// Moves the main thread to a core. What it starts afterwards stays there.
fn pin_to(core: &str) {
    succeed(Command::new("taskset").args(["-cp", core, &std::process::id().to_string()]), "");
}

/// Every answer must be a 200 of the webhook's length, which a replaced one is not.
fn load(port: u16, body: &str, requests: usize, answer_length: usize) {
    let mut h2load = Command::new("h2load");
    h2load.args(["--h1", "-c16", "-t1", &format!("-n{requests}"), &format!("--tls13-ciphers={SUITE}"), "-d", body]);
    let report =
        run(h2load.args(["-H", "content-type: application/json", &format!("https://127.0.0.1:{port}{TARGET}")]), "")
            .stdout;
    assert!(
        report.contains(&format!("{requests} 2xx")) && report.contains(&format!("({}) data", requests * answer_length)),
        "{report}"
    );
}

/// p50 and p99 on one connection, in microseconds.
fn latency(port: u16, request: &Message, answer: &Message, requests: usize) -> [f64; 2] {
    let (mut connection, bytes) = (Connection::tls(port).unwrap(), request.to_bytes());
    let once = |_| {
        let start = Instant::now();
        connection.write(&bytes).unwrap();
        assert!(connection.read().unwrap().body == answer.body, "the answer is not the webhook's own");
        start.elapsed().as_secs_f64() * 1e6
    };
    let mut times: Vec<_> = (0..requests).map(once).collect();
    [0.5, 0.99].map(|rank| quantile(&mut times, rank))
}

fn quantile(values: &mut [f64], rank: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * rank).round() as usize]
}
