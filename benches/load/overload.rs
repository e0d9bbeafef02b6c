//! More than the sidecar should ever be asked for, one kind at a time, each against a new process.

use std::sync::{Arc, Barrier, Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, prlimit};
use serde_json::json;

use crate::process::memory;
use crate::support::http::{self, Connection, Message};
use crate::support::review::{self, bad_patch, outcome, padded, post, review};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::{Act, Webhook};
use crate::support::{hostile, pki, wait_until};

/// `MAX_BUFFERED`, and 64 MiB more.
const MEMORY_BOUND: f64 = 128.0;

pub fn run() {
    println!("\n| Overload | Seconds | Peak, MiB | Unjudged | Slowest /livez, ms |\n| --- | --- | --- | --- | --- |");
    scenario("2,000 connections at once", |sidecar, webhook| all_at_once(sidecar, webhook, 2000, 9000));
    scenario("2,000 connections, 20 requests each", busy_throng);
    scenario("2,000 connections, and a webhook that hangs", hung_throng);
    scenario("1,500 connections, and a webhook that is slow to deny", slow_denials);
    scenario("200 requests of 3 MB at once", |sidecar, webhook| all_at_once(sidecar, webhook, 200, 3_000_000));
    scenario("200 connections, 5 requests of 3 MB each", busy_with_large_requests);
    scenario("200 requests of 3 MB, beside 2,000 idle connections", |sidecar, webhook| {
        let _idle: Vec<_> = (0..2000).map(|_| used_connection(sidecar)).collect();
        all_at_once(sidecar, webhook, 200, 3_000_000);
    });
    scenario("Slow senders, slow readers, silent handshakes", stalls);
    scenario("1,000 stalled senders", stalled_throng);
    scenario("20 answers that never end", endless_answers);
    scenario("Descriptors exhausted", few_descriptors);
    scenario("Hostile patches", hostile_patches);
    drain_in_a_throng();
}

/// `/livez` must answer throughout, and afterwards a bad patch must be caught again.
fn scenario(name: &str, work: impl FnOnce(&Sidecar, &Webhook) + Send) {
    let webhook = Webhook::start();
    webhook.script(scripted);
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    let (started, mut slowest) = (Instant::now(), Duration::ZERO);
    thread::scope(|scope| {
        let work = scope.spawn(|| work(&sidecar, &webhook));
        while !work.is_finished() {
            let asked = Instant::now();
            assert_eq!(sidecar.get("/livez").status(), 200);
            slowest = slowest.max(asked.elapsed());
            thread::sleep(Duration::from_millis(20));
        }
    });
    let (seconds, peak) = (started.elapsed().as_secs_f64(), memory(&sidecar.process, "VmHWM"));
    let unjudged: f64 =
        ["too_large", "buffer_full", "check_limit"].iter().map(|reason| sidecar.metric("requests_total", reason)).sum();
    println!("| {name} | {seconds:.1} | {peak:.0} | {unjudged} | {} |", slowest.as_millis());
    assert!(peak < MEMORY_BOUND);

    webhook.script(scripted);
    sidecar.wait_for_metric("buffered_bytes", "", 0.0);
    assert_is_judging(&sidecar);
}

fn scripted(request: &Message) -> Act {
    match &*review::uid(request) {
        "bad" => review::patch(request, &bad_patch()).into(),
        "wordy" => review::answer(request, json!({"warnings": ["x".repeat(8_000_000)]})).into(),
        "endless" => Act::Endless(b"HTTP/1.1 200 OK\r\n\r\n".to_vec()),
        _ => review::deny(request, 403).into(),
    }
}

fn assert_is_judging(sidecar: &Sidecar) {
    assert_eq!(outcome(&sidecar.call(&post(&review("bad")))), "allowed");
}

fn assert_denied(reply: &Message) {
    assert_eq!(reply.json()["response"]["allowed"], false, "{}", reply.text());
}

/// Opens `count` connections, and then has them all do their work at once.
fn together(sidecar: &Sidecar, count: usize, work: impl Fn(&mut Connection) + Sync) {
    let (connected, done) = (Barrier::new(count), Mutex::new(Vec::new()));
    let client = || {
        let mut connection = sidecar.connect();
        connected.wait();
        work(&mut connection);
        done.lock().unwrap().push(connection);
    };
    thread::scope(|scope| (0..count).for_each(|_| drop(scope.spawn(client))));
}

fn busy_throng(sidecar: &Sidecar, _: &Webhook) {
    let (denied, bad) = (post(&padded("deny", 9000)), post(&padded("bad", 9000)));
    together(sidecar, 2000, |connection| {
        for _ in 0..10 {
            assert_denied(&connection.call(&denied).unwrap());
            assert_eq!(outcome(&connection.call(&bad).unwrap()), "allowed");
        }
    });
}

fn busy_with_large_requests(sidecar: &Sidecar, _: &Webhook) {
    let request = post(&padded("deny", 3_000_000)).to_bytes();
    together(sidecar, 200, |connection| (0..5).for_each(|_| send_for_denial(connection, &request)));
}

fn send_for_denial(connection: &mut Connection, bytes: &[u8]) {
    connection.write(bytes).unwrap();
    assert_denied(&connection.read().unwrap());
}

fn hung_throng(sidecar: &Sidecar, webhook: &Webhook) {
    webhook.script(|_| Act::Hang(Vec::new()));
    let request = Message::request("POST", "/mutate?timeout=10s", padded("u", 9000).to_string());
    let slowest = Mutex::new(Duration::ZERO);
    together(sidecar, 2000, |connection| {
        let sent = Instant::now();
        assert_eq!(outcome(&connection.call(&request).unwrap()), "allowed");
        let (took, mut slowest) = (sent.elapsed(), slowest.lock().unwrap());
        *slowest = took.max(*slowest);
    });
    eprintln!("(with a timeout of 10s, the last of 2,000 allows came after {:.2?})", slowest.into_inner().unwrap());
}

/// More than the webhook can answer in time. Our queues may cost a request an error, but never buy it an allow.
fn slow_denials(sidecar: &Sidecar, webhook: &Webhook) {
    webhook.script(|request| {
        thread::sleep(Duration::from_secs(3));
        review::deny(request, 403)
    });
    let request = Message::request("POST", "/mutate?timeout=10s", padded("u", 9000).to_string());
    together(sidecar, 1500, |connection| {
        (0..2).for_each(|_| assert_ne!(outcome(&connection.call(&request).unwrap()), "allowed"));
    });
}

/// More of them than there are seats to read requests in.
fn stalled_throng(sidecar: &Sidecar, _: &Webhook) {
    let request = post(&padded("deny", 9000)).to_bytes();
    let (start, rest) = request.split_at(4000);
    let senders: Vec<_> = (0..1000).map(|_| begin(sidecar, start)).collect();
    assert_is_judging(sidecar);
    for (offered, chosen) in [(&["h2", "http/1.1"][..], "http/1.1"), (&["h2"], "h2")] {
        let mut config = (**pki::CLIENT).clone();
        config.alpn_protocols = offered.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        let stream = http::handshake(sidecar.port, config.into()).unwrap();
        assert_eq!(stream.conn.alpn_protocol(), Some(chosen.as_bytes()));
    }
    for mut sender in senders {
        send_for_denial(&mut sender, rest);
    }
}

fn begin(sidecar: &Sidecar, bytes: &[u8]) -> Connection {
    let mut connection = sidecar.connect();
    connection.write(bytes).unwrap();
    connection
}

fn used_connection(sidecar: &Sidecar) -> Connection {
    let mut connection = sidecar.connect();
    assert_denied(&connection.call(&post(&padded("deny", 9000))).unwrap());
    connection
}

/// The webhook holds its answers until the sidecar has every request, so that all are in flight together.
fn all_at_once(sidecar: &Sidecar, webhook: &Webhook, count: usize, bytes: usize) {
    let (request, gate) = (post(&padded("deny", bytes)).to_bytes(), Arc::new(RwLock::new(())));
    let (closed, passage) = (gate.write().unwrap(), gate.clone());
    webhook.script(move |request| passage.read().map(|_| review::deny(request, 403)).unwrap());
    let counted = || sidecar.metric("requests_total", "denied") + sidecar.metric("requests_total", "buffer_full");
    let (counted_before, calls_before) = (counted(), webhook.calls());

    thread::scope(|scope| {
        scope.spawn(|| together(sidecar, count, |connection| send_for_denial(connection, &request)));
        sidecar.wait_for_metric("requests_in_flight", "", count as f64);
        wait_until("the webhook to have its fill", || webhook.calls() - calls_before >= count.min(600));
        drop(closed);
    });
    assert_eq!(counted() - counted_before, count as f64);
}

fn stalls(sidecar: &Sidecar, _: &Webhook) {
    let _silent: Vec<_> = (0..500).map(|_| http::tcp(sidecar.port).unwrap()).collect();

    let request = post(&padded("deny", 3_000_000)).to_bytes();
    let (start, rest) = request.split_at(2_000_000);
    let senders: Vec<_> = (0..100).map(|_| begin(sidecar, start)).collect();
    assert_is_judging(sidecar);
    wait_until("large requests to be judged again", || {
        outcome(&sidecar.call(&post(&padded("bad", 3_000_000)))) == "allowed"
    });
    let _readers: Vec<_> = (0..20).map(|_| begin(sidecar, &post(&review("wordy")).to_bytes())).collect();
    for mut sender in senders {
        assert_is_judging(sidecar);
        send_for_denial(&mut sender, rest);
    }
}

fn endless_answers(sidecar: &Sidecar, _: &Webhook) {
    let drink = || {
        let mut connection = begin(sidecar, &post(&review("endless")).to_bytes());
        (0..100).for_each(|_| drop(connection.read_exactly(1 << 20).unwrap()));
    };
    thread::scope(|scope| (0..20).for_each(|_| drop(scope.spawn(drink))));
}

fn few_descriptors(sidecar: &Sidecar, _: &Webhook) {
    prlimit(Some(sidecar.process.pid()), Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
    let _silent: Vec<_> = (0..150).map(|_| http::tcp(sidecar.port).unwrap()).collect();

    // Each caller keeps its connection until all are done.
    thread::scope(|scope| {
        let calls: Vec<_> = (0..300).map(|_| scope.spawn(|| used_connection(sidecar))).collect();
        calls.into_iter().map(|call| call.join().unwrap()).collect::<Vec<_>>()
    });
    sidecar.wait_for_log("out of file descriptors");
}

fn hostile_patches(sidecar: &Sidecar, webhook: &Webhook) {
    for (name, patch, reason) in hostile::patches() {
        webhook.script(move |request| review::patch(request, &patch));
        assert_eq!(outcome(&sidecar.call(&post(&review("u")))) == "allowed", reason.starts_with("patch_"), "{name}");
    }
}

/// A connection whose request is still waiting for a seat looks idle, and must not be closed as such.
fn drain_in_a_throng() {
    let (webhook, gate) = (Webhook::start(), Arc::new(RwLock::new(())));
    let mut sidecar = Sidecar::start(&webhook, &[("SHUTDOWN_DELAY", "100ms")]);
    let (closed, passage) = (gate.write().unwrap(), gate.clone());
    webhook.script(move |request| passage.read().map(|_| review::deny(request, 403)).unwrap());
    let request = post(&review("u")).to_bytes();
    let mut connections: Vec<_> = (0..2000).map(|_| sidecar.connect()).collect();
    connections.iter_mut().for_each(|connection| connection.write(&request).unwrap());
    sidecar.process.terminate();
    sidecar.wait_for_metric("requests_in_flight", "", 2000.0);
    drop(closed);
    connections.iter_mut().for_each(|connection| assert_denied(&connection.read().unwrap()));
    assert_eq!(sidecar.process.exit_code(), Some(0));
}
