//! What other callers do changes nothing about a call.

use std::io::Write;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, prlimit};
use tokio_rustls::rustls::{ClientConnection, StreamOwned};

use crate::support::http::{self, Connection, Message};
use crate::support::review::{self, bad_patch, is_denial, outcome, post_to};
use crate::support::sidecar::{Settings, Sidecar, command, run};
use crate::support::webhook::{Act, Webhook};
use crate::support::{pki, raise_descriptor_limit, wait_until};

fn by_path(request: &Message) -> Act {
    match request.target().split('?').next().unwrap() {
        "/hang" => Act::Hang(Vec::new()),
        "/bad" => review::patch(request, &bad_patch()).into(),
        _ => review::deny(request, 403).into(),
    }
}

fn start(settings: Settings<'_>) -> (Webhook, Sidecar) {
    raise_descriptor_limit();
    let webhook = Webhook::start();
    webhook.script(by_path);
    let sidecar = Sidecar::start(&webhook, &[&[("POLICY", "Ignore")], settings].concat());
    (webhook, sidecar)
}

/// Returns once the webhook has every call.
fn crowd(sidecar: &Sidecar, webhook: &Webhook, count: usize, target: &str) -> Vec<Connection> {
    let (before, request) = (webhook.calls(), post_to(target).to_bytes());
    let call = |mut caller: Connection| caller.write(&request).map(|()| caller).unwrap();
    let callers = (0..count).map(|_| call(sidecar.connect())).collect();
    wait_until("the webhook to have every call", || webhook.calls() == before + count);
    callers
}

#[test]
fn a_denial_gets_past_hung_calls_on_both_sides_of_the_connection_limit() {
    let (webhook, sidecar) = start(&[]);
    let mut hung = Vec::new();
    for (more, open, spliced) in [(700, 700.0, 0.0), (400, 1100.0, 77.0)] {
        hung.push(crowd(&sidecar, &webhook, more, "/hang?timeout=120s"));
        assert!(is_denial(&sidecar.call(&post_to("/deny?timeout=3s"))));
        // The denied caller must have given back its place before the next crowd comes.
        sidecar.wait_for_metric("connections", "", open);
        sidecar.wait_for_metric("spliced_connections_total", "connection_limit", spliced);
    }
}

#[test]
fn a_hang_is_allowed_beside_slow_calls_and_they_keep_their_denials() {
    let ((webhook, sidecar), gate) = (start(&[]), Arc::new(RwLock::new(())));
    let (closed, passage) = (gate.write().unwrap(), gate.clone());
    webhook.script(move |request| {
        drop(request.target().starts_with("/slow").then(|| passage.read()));
        by_path(request)
    });
    let slow = crowd(&sidecar, &webhook, 700, "/slow?timeout=120s");
    assert_eq!(outcome(&sidecar.call(&post_to("/hang?timeout=2s"))), "allowed");
    drop(closed);
    assert!(slow.into_iter().all(|mut caller| is_denial(&caller.read().unwrap())));
}

#[test]
fn a_long_head_is_read_beside_idle_connections() {
    let (webhook, sidecar) = start(&[]);
    let _idle: Vec<_> = (0..600).map(|_| sidecar.connect()).collect();
    for length in [12_000, 500_000] {
        assert!(is_denial(&sidecar.call(&post_to("/deny").with("authorization", &"x".repeat(length)))));
        assert_eq!(webhook.take_last().unwrap().header("authorization").unwrap().len(), length);
    }
    let many = (0..500).fold(post_to("/deny"), |request, index| request.with(&format!("x-{index}"), "1"));
    assert!(is_denial(&sidecar.call(&many)));
}

#[test]
fn past_the_limit_new_callers_are_spliced_and_idle_ones_are_left_alone() {
    let (_webhook, sidecar) = start(&[("MAX_CONNECTIONS", "2")]);
    let (mut idle, silent) = (sidecar.connect(), http::tcp(sidecar.port).unwrap());
    let mut spliced = sidecar.connect();
    assert_eq!(outcome(&spliced.call(&post_to("/bad")).unwrap()), "forwarded");
    assert_eq!(sidecar.wait_for_log("FAILOPEN_MAX_CONNECTIONS")["cause"], "connection_limit");
    let status = run(command(&[("ADMIN_ADDR", &format!(":{}", sidecar.admin))]).arg("status"), "");
    assert!(status.stdout.contains("connection_limit"), "{}", status.stdout);

    drop(silent);
    assert!(spliced.closes(), "there is room, and no call can have lasted this long");
    assert_eq!(outcome(&idle.call(&post_to("/bad")).unwrap()), "allowed");
    assert_eq!(outcome(&sidecar.call(&post_to("/bad"))), "allowed");
}

#[test]
fn a_splice_that_is_no_longer_needed_outlasts_its_first_call() {
    let (webhook, sidecar) = start(&[("MAX_CONNECTIONS", "1")]);
    webhook.script(|request| (std::thread::sleep(Duration::from_secs(12)), review::deny(request, 403)).1);
    let (occupant, mut stream) = (sidecar.connect(), http::tcp(sidecar.port).unwrap());
    // The call leaves with the end of the handshake, so the webhook's session ticket comes after it.
    let mut session = ClientConnection::new(pki::CLIENT.clone(), "localhost".try_into().unwrap()).unwrap();
    session.writer().write_all(&post_to("/?timeout=30s").to_bytes()).unwrap();
    session.complete_io(&mut stream).unwrap();
    let mut spliced = Connection::over(StreamOwned::new(session, stream));
    spliced.write(&[]).unwrap();
    sidecar.wait_for_metric("spliced_connections_total", "connection_limit", 1.0);
    drop(occupant);
    assert!(is_denial(&spliced.read().unwrap()));
}

#[test]
fn with_no_splice_callers_past_the_limit_wait() {
    let webhook = Webhook::with_tls(None);
    webhook.script(by_path);
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("MAX_CONNECTIONS", "1")]);
    let mut first = sidecar.connect();
    std::thread::scope(|scope| {
        let second = scope.spawn(|| sidecar.call(&post_to("/bad")));
        sidecar.wait_for_log("new connections wait");
        assert!(is_denial(&first.call(&post_to("/deny")).unwrap()));
        drop(first);
        assert_eq!(outcome(&second.join().unwrap()), "allowed");
    });
    assert_eq!(sidecar.metric("spliced_connections_total", ""), 0.0);
}

#[test]
fn a_caller_that_we_have_is_served_while_descriptors_are_short() {
    let (_webhook, sidecar) = start(&[]);
    prlimit(Some(sidecar.process.pid()), Resource::Nofile, Rlimit { current: Some(96), maximum: Some(96) }).unwrap();
    let mut early = sidecar.connect();
    let silent: Vec<_> = (0..100).map(|_| http::tcp(sidecar.port).unwrap()).collect();
    sidecar.wait_for_log("out of file descriptors");
    let reply = early.call(&post_to("/deny")).unwrap();
    assert!(is_denial(&reply) && reply.header("connection").is_none() && sidecar.get("/livez").status() == 200);
    drop(silent);
    assert!(is_denial(&sidecar.call(&post_to("/deny"))));
}

#[test]
fn sockets_with_no_hello_give_up_their_descriptors_to_a_new_caller() {
    let (_webhook, sidecar) = start(&[]);
    prlimit(Some(sidecar.process.pid()), Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
    let mut idle = sidecar.connect();
    let _silent: Vec<_> = (0..200).map(|_| http::tcp(sidecar.port).unwrap()).collect();
    // Sooner than the timeout for a hello would close them.
    let stream = http::tcp(sidecar.port).inspect(|it| it.set_read_timeout(Some(Duration::from_secs(9))).unwrap());
    let mut new = Connection::over(http::handshake_on(stream.unwrap(), pki::CLIENT.clone()).unwrap());
    assert!([&mut new, &mut idle].iter_mut().all(|caller| is_denial(&caller.call(&post_to("/deny")).unwrap())));
}

#[test]
fn connections_that_are_held_open_do_not_shut_a_probe_out_of_the_admin_port() {
    let (_webhook, sidecar) = start(&[]);
    let mut slow_probe = Connection::plain(sidecar.admin).unwrap();
    let hold = |_| {
        http::tcp_from_neighbour(sidecar.admin).and_then(|mut it| it.write_all(b"GET /livez HTTP/1.1\r\n").map(|()| it))
    };
    let mut held: Vec<_> = (0..100).map(hold).map(Result::unwrap).collect();
    assert_eq!(sidecar.get("/livez").status(), 200);
    assert_eq!(slow_probe.call(&Message::request("GET", "/livez", "")).unwrap().status(), 200);
    // Sooner than the timeout for a head would close it.
    held[0].set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert!(Connection::over(held.remove(0)).closes());
}
