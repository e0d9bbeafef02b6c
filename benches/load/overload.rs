//! More than the sidecar should ever be asked for, one kind at a time, each against a new process.

use std::sync::{Arc, Barrier, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, prlimit};
use serde_json::json;

use crate::h2;
use crate::process::memory;
use crate::support::http::{self, Connection, Message};
use crate::support::review::{self, bad_patch, outcome, padded, post, review};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::{Act, Webhook};
use crate::support::{hostile, pki, wait_until};

/// The formula in `docs/reliability.md`, for the default limits: `MAX_BUFFERED`, the base, and `MAX_CONNECTIONS`.
const MEMORY_BOUND: f64 = 64.0 + 16.0 + 1024.0 * 80.0 / 1024.0;
const CROWD: usize = 2000;

pub fn run() {
    println!("\n| Overload | Seconds | Peak, MiB | Streamed | Spliced | Slowest /livez, ms |\n{}|", "| --- ".repeat(6));
    for (size, bytes) in [("9 KB", 9000), ("100 KB", 100_000), ("1 MB", 1_000_000)] {
        let request = post(&padded("deny", bytes));
        scenario(&format!("2,000 calls of {size} at once, over HTTP/1.1"), |sidecar, webhook| {
            let bytes = request.to_bytes();
            held_together(webhook, CROWD, || together(CROWD, || assert_denied(&call(sidecar, &bytes))));
        });
        // An h2 connection counts twice, and this webhook could not take one that is spliced.
        scenario(&format!("2,000 calls of {size}, over 500 h2 connections"), |sidecar, _| {
            h2::call(sidecar.port, 500, CROWD / 500, request.body.clone()).iter().for_each(assert_denied);
        });
    }
    scenario("2,000 callers, with 20 calls of 9 KB each", |sidecar, _| busy(sidecar, CROWD, 20, 9000));
    scenario("200 callers, with 5 calls of 3 MB each", |sidecar, _| busy(sidecar, 200, 5, 3_000_000));
    scenario("1,000 calls, and a webhook that hangs", hung_calls);
    scenario("1,500 callers, and a webhook that takes 3 s to deny", slow_denials);
    scenario("Slow senders, slow readers, silent handshakes", stalls);
    scenario("500 unfinished heads on each port, and 3,000 unfinished hellos", unfinished_heads);
    scenario("1,000 stalled senders", stalled_senders);
    scenario("20 answers that never end", endless_answers);
    scenario("Descriptors exhausted", few_descriptors);
    scenario("Hostile patches", hostile_patches);
    scenario("Large checks, beside 60 MB of held bodies", large_checks);
    scenario("60 MB of held bodies, and then 2,000 calls of 100 KB", bodies_then_crowd);
    scenario("2,000 callers of 100 KB, and a webhook that answers before it reads", early_answers);
    drain_under_load();
}

/// `/livez` must answer throughout, and afterwards a bad patch must be caught again.
fn scenario(name: &str, work: impl FnOnce(&Sidecar, &Webhook) + Send) {
    if std::env::var("ONLY").is_ok_and(|only| !name.contains(&only)) {
        return;
    }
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
    let streamed: f64 =
        ["too_large", "buffer_full"].iter().map(|reason| sidecar.metric("requests_total", reason)).sum();
    let spliced = sidecar.metric("spliced_connections_total", "");
    println!("| {name} | {seconds:.1} | {peak:.0} | {streamed} | {spliced} | {} |", slowest.as_millis());
    assert!(peak < MEMORY_BOUND || std::env::var_os("KEEP_GOING").is_some());

    webhook.script(scripted);
    sidecar.wait_for_metric("buffered_bytes", "", 0.0);
    sidecar.wait_for_metric("connections", "", 0.0);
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
    assert!(review::is_denial(reply), "{}", reply.text());
}

fn together(count: usize, work: impl Fn() + Sync) {
    thread::scope(|scope| (0..count).for_each(|_| drop(scope.spawn(&work))));
}

fn call(sidecar: &Sidecar, request: &[u8]) -> Message {
    call_on(&mut None, sidecar, request)
}

fn call_on(kept: &mut Option<Connection>, sidecar: &Sidecar, request: &[u8]) -> Message {
    let mut connection = kept.take().unwrap_or_else(|| sidecar.connect());
    connection.write(request).unwrap();
    let reply = connection.read().unwrap();
    *kept = reply.header("connection").is_none().then_some(connection);
    reply
}

/// The webhook holds its denials until it has `count` requests, so that all are in flight together.
fn held_together(webhook: &Webhook, count: usize, work: impl FnOnce() + Send) {
    let gate = Arc::new(RwLock::new(()));
    let (closed, passage) = (gate.write().unwrap(), gate.clone());
    webhook.script(move |request| passage.read().map(|_| review::deny(request, 403)).unwrap());
    thread::scope(|scope| {
        scope.spawn(work);
        wait_until("the webhook to have every call", || webhook.calls() == count);
        drop(closed);
    });
}

fn busy(sidecar: &Sidecar, callers: usize, calls: usize, bytes: usize) {
    let request = post(&padded("deny", bytes)).to_bytes();
    together(callers, || {
        let mut kept = None;
        (0..calls).for_each(|_| assert_denied(&call_on(&mut kept, sidecar, &request)));
    });
}

fn send_for_denial(connection: &mut Connection, bytes: &[u8]) {
    connection.write(bytes).unwrap();
    assert_denied(&connection.read().unwrap());
}

/// Each allow must come before the apiserver would have given up.
fn hung_calls(sidecar: &Sidecar, webhook: &Webhook) {
    webhook.script(|_| Act::Hang(Vec::new()));
    let request = Message::request("POST", "/mutate?timeout=10s", padded("u", 9000).to_string());
    let connected = Barrier::new(1000);
    together(1000, || {
        // A thousand handshakes at once would use up the margin on a small machine, and are not what is timed here.
        let mut connection = sidecar.connect();
        connected.wait();
        let sent = Instant::now();
        assert_eq!(outcome(&connection.call(&request).unwrap()), "allowed");
        assert!(sent.elapsed() < Duration::from_secs(10), "the allow came after {:?}", sent.elapsed());
    });
}

fn slow_denials(sidecar: &Sidecar, webhook: &Webhook) {
    webhook.script(|request| {
        thread::sleep(Duration::from_secs(3));
        review::deny(request, 403)
    });
    let request = Message::request("POST", "/mutate?timeout=10s", padded("u", 9000).to_string()).to_bytes();
    together(1500, || {
        let mut kept = None;
        (0..2).for_each(|_| assert_denied(&call_on(&mut kept, sidecar, &request)));
    });
}

fn stalled_senders(sidecar: &Sidecar, _: &Webhook) {
    let request = post(&padded("deny", 9000)).to_bytes();
    let (start, rest) = request.split_at(4000);
    let senders: Vec<_> = (0..1000).map(|_| begin(sidecar, start)).collect();
    assert_is_judging(sidecar);
    for mut sender in senders {
        send_for_denial(&mut sender, rest);
    }
}

fn unfinished_heads(sidecar: &Sidecar, _: &Webhook) {
    let head = [b"GET /livez HTTP/1.1\r\nX: ".as_slice(), &[b'x'; 400_000]].concat();
    let hello = [[22, 3, 1, 64, 0].as_slice(), &[1; 16_000]].concat();
    // The sidecar hangs up on most of them.
    let stalling = |port| {
        http::tcp_from_neighbour(port).inspect(|it| it.set_write_timeout(Some(Duration::from_millis(5))).unwrap())
    };
    let tls = |_| Connection::over(http::handshake_on(stalling(sidecar.port).unwrap(), pki::CLIENT.clone()).unwrap());
    let plain = |port| Connection::over(stalling(port).unwrap());
    let mut heads: Vec<_> = (0..500).map(tls).chain((0..500).map(|_| plain(sidecar.admin))).collect();
    heads.iter_mut().for_each(|connection| drop(connection.write(&head)));
    assert_is_judging(sidecar);
    let mut hellos: Vec<_> = (0..3000).map(|_| plain(sidecar.port)).collect();
    hellos.iter_mut().for_each(|connection| drop(connection.write(&hello)));
    assert_denied(&sidecar.call(&post(&review("deny"))));
}

fn begin(sidecar: &Sidecar, bytes: &[u8]) -> Connection {
    let mut connection = sidecar.connect();
    connection.write(bytes).unwrap();
    connection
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
    let silent: Vec<_> = (0..150).map(|_| http::tcp(sidecar.port).unwrap()).collect();
    sidecar.wait_for_log("out of file descriptors");
    thread::scope(|scope| {
        (0..300).for_each(|_| drop(scope.spawn(|| assert_denied(&sidecar.call(&post(&padded("deny", 9000)))))));
        drop(silent);
    });
}

fn hostile_patches(sidecar: &Sidecar, webhook: &Webhook) {
    for (name, patch, reason) in hostile::patches() {
        webhook.script(move |request| review::patch(request, &patch));
        assert_eq!(outcome(&sidecar.call(&post(&review("u")))) == "allowed", reason.starts_with("patch_"), "{name}");
    }
}

/// Callers that have sent all but the last byte of 3 MB each.
fn hold_bodies(sidecar: &Sidecar) -> Vec<Connection> {
    let request = post(&padded("deny", 3_000_000)).to_bytes();
    (0..20).map(|_| begin(sidecar, &request[..request.len() - 1])).collect()
}

/// Valid pods with as many values as an object can have, each with a patch that makes the rules look at them all.
fn large_checks(sidecar: &Sidecar, webhook: &Webhook) {
    let tolerate = json!([{"op": "add", "path": "/spec/tolerations/-", "value": {"operator": "Wrong"}}]);
    webhook.script(move |request| match &*review::uid(request) {
        "large" => review::patch(request, &tolerate).into(),
        _ => scripted(request),
    });
    let mut large = review("large");
    large["request"]["object"]["spec"]["tolerations"] = vec![json!({"operator": "Exists"}); 125_000].into();
    let request = post(&large);
    let check = || (0..3).for_each(|_| assert_eq!(sidecar.call(&request).status(), 200));
    assert_eq!(outcome(&sidecar.call(&request)), "allowed");
    together(20, check);
    let _held = hold_bodies(sidecar);
    together(20, check);
}

fn bodies_then_crowd(sidecar: &Sidecar, webhook: &Webhook) {
    let (_held, request) = (hold_bodies(sidecar), post(&padded("deny", 100_000)).to_bytes());
    held_together(webhook, CROWD, || together(CROWD, || assert_denied(&call(sidecar, &request))));
}

fn early_answers(sidecar: &Sidecar, webhook: &Webhook) {
    let request = post(&padded("deny", 100_000));
    webhook.answer_heads_with(Some(review::deny(&request, 403)));
    busy(sidecar, CROWD, 3, 100_000);
    webhook.answer_heads_with(None);
}

/// Terminated and spliced calls alike get their answers.
fn drain_under_load() {
    let webhook = Webhook::start();
    let mut sidecar = Sidecar::start(&webhook, &[("SHUTDOWN_DELAY", "100ms")]);
    let request = post(&review("u")).to_bytes();
    held_together(&webhook, CROWD + 1, || {
        thread::scope(|scope| {
            scope.spawn(|| together(CROWD, || assert_denied(&call(&sidecar, &request))));
            wait_until("the webhook to have every call", || webhook.calls() == CROWD);
            sidecar.process.terminate();
            sidecar.wait_for_log("draining");
            assert_denied(&call(&sidecar, &request));
        });
    });
    assert_eq!(sidecar.process.exit_code(), Some(0));
}
