//! failopen against nginx and HAProxy, which check nothing. `docs/performance.md` has the method.
//!
//! It needs Linux, two cores, and Debian's nginx-light, haproxy and nghttp2-client. `ROUNDS` sets the rounds,
//! and `BASELINE` names another failopen binary to compare.

#[allow(dead_code, reason = "shared with the other benchmark")]
mod process;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::process::{Command, Stdio};
use std::time::Instant;

use tokio_rustls::rustls::version::TLS13;

use process::{cpu_time, memory};
use support::http::{Connection, Message};
use support::sidecar::{Process, Volume, run};
use support::webhook::Webhook;
use support::{count, free_port, pki, repository, wait_until};

/// Each with the requests of one round under load, and on one connection.
const EXCHANGES: [(&str, usize, usize); 3] = [("allow", 10_000, 1000), ("inject", 10_000, 1000), ("large", 300, 100)];
const TARGET: &str = "/mutate?timeout=10s";
const SUITE: &str = "TLS_AES_128_GCM_SHA256";

struct Proxy {
    name: &'static str,
    port: u16,
    process: Process,
    ready_ms: f64,
    idle_mib: f64,
}

#[derive(Default)]
struct Samples {
    cpu: Vec<f64>,
    p50: Vec<f64>,
    p99: Vec<f64>,
}

fn main() {
    // The proxies get core 0. The webhook and the load, which inherit this, get core 1.
    assert_eq!(run(Command::new("taskset").args(["-acp", "1", &std::process::id().to_string()]), "").code, 0);
    let webhook = Webhook::with_tls(Some(pki::LEAF.server(&[&TLS13], None)));
    let files = Volume::with(&[("tls.crt", &pki::LEAF.cert), ("tls.crt.key", &pki::LEAF.key)]);
    let names = ["nginx", "haproxy", "failopen"].into_iter().chain(std::env::var_os("BASELINE").map(|_| "baseline"));
    let proxies: Vec<_> = names.map(|name| start(name, &files, webhook.port)).collect();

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

fn start(name: &'static str, files: &Volume, webhook: u16) -> Proxy {
    let (port, cert, key, directory) = (free_port(), files.path("tls.crt"), files.path("tls.crt.key"), files.path(""));
    let configured = |template: &str| {
        let pairs = [
            ("@PORT@", port.to_string()),
            ("@WEBHOOK@", webhook.to_string()),
            ("@DIRECTORY@", directory.clone()),
            ("@SUITE@", SUITE.to_owned()),
        ];
        std::fs::write(
            files.file(name),
            pairs.iter().fold(template.to_owned(), |text, (from, to)| text.replace(from, to)),
        )
        .unwrap();
        files.path(name)
    };
    let baseline = std::env::var("BASELINE").ok().filter(|_| name == "baseline");
    let mut command = Command::new("taskset");
    command.args(["-c", "0"]).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").stderr(Stdio::null());
    match name {
        "nginx" => command.args(["nginx", "-e", "stderr", "-c", &configured(include_str!("peers/nginx.conf"))]),
        "haproxy" => command.args(["haproxy", "-f", &configured(include_str!("peers/haproxy.cfg"))]),
        _ => command.arg(baseline.as_deref().unwrap_or(env!("CARGO_BIN_EXE_failopen"))).envs([
            ("FAILOPEN_UPSTREAM", &*format!("https://127.0.0.1:{webhook}")),
            ("FAILOPEN_LISTEN_ADDR", &format!("127.0.0.1:{port}")),
            ("FAILOPEN_ADMIN_ADDR", "127.0.0.1:0"),
            ("FAILOPEN_TLS_CERT", &cert),
            ("FAILOPEN_TLS_KEY", &key),
            ("FAILOPEN_POLICY", "Ignore"),
            ("FAILOPEN_WORKERS", "1"),
        ]),
    };
    let (started, mut process) = (Instant::now(), Process(command.spawn().unwrap()));
    wait_until(name, || {
        assert!(process.0.try_wait().unwrap().is_none(), "{name} did not start: is it installed?");
        Connection::tls(port).is_ok()
    });
    Proxy {
        name,
        port,
        ready_ms: started.elapsed().as_secs_f64() * 1e3,
        idle_mib: memory(&process, "RssAnon"),
        process,
    }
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
