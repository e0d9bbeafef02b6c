//! What other callers do changes nothing about a call.

use std::sync::{Arc, RwLock};

use rustix::process::{Resource, Rlimit, prlimit};

use crate::support::http::{self, Connection, Message};
use crate::support::review::{self, bad_patch, is_denial, outcome, post_to};
use crate::support::sidecar::{Settings, Sidecar, command, run};
use crate::support::webhook::{Act, Webhook};
use crate::support::{raise_descriptor_limit, wait_until};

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
    // Each sends at once, as the apiserver does. At the limit, an idle connection is closed.
    let call = |mut caller: Connection| caller.write(&request).map(|()| caller).unwrap();
    let callers = (0..count).map(|_| call(sidecar.connect())).collect();
    wait_until("the webhook to have every call", || webhook.calls() == before + count);
    callers
}

#[test]
fn a_denial_gets_past_hung_calls_on_both_sides_of_the_connection_limit() {
    let (webhook, sidecar) = start(&[]);
    let mut hung = Vec::new();
    for (more, is_spliced) in [(700, false), (400, true)] {
        hung.push(crowd(&sidecar, &webhook, more, "/hang?timeout=120s"));
        assert!(is_denial(&sidecar.call(&post_to("/deny?timeout=3s"))));
        assert_eq!(sidecar.metric("spliced_connections_total", "connection_limit") > 0.0, is_spliced);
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
fn past_the_limit_new_callers_are_spliced_and_idle_ones_make_way() {
    let (webhook, sidecar) = start(&[("MAX_CONNECTIONS", "2")]);
    let mut busy = crowd(&sidecar, &webhook, 2, "/hang?timeout=120s");
    let mut spliced = sidecar.connect();
    assert_eq!(outcome(&spliced.call(&post_to("/bad")).unwrap()), "forwarded");
    assert_eq!(sidecar.wait_for_log("FAILOPEN_MAX_CONNECTIONS")["cause"], "connection_limit");
    let status = run(command(&[("ADMIN_ADDR", &format!(":{}", sidecar.admin))]).arg("status"), "");
    assert!(status.stdout.contains("connection_limit"), "{}", status.stdout);

    busy.pop();
    assert!(spliced.closes(), "there is room");
    let mut idle = sidecar.connect();
    assert_eq!(outcome(&idle.call(&post_to("/bad")).unwrap()), "allowed");
    let _waiting = sidecar.connect();
    assert!(idle.closes());
}

#[test]
fn with_no_splice_callers_past_the_limit_wait() {
    let webhook = Webhook::with_tls(None);
    webhook.script(by_path);
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("MAX_CONNECTIONS", "1")]);
    let mut idle = sidecar.connect();
    assert_eq!(outcome(&sidecar.call(&post_to("/bad"))), "allowed");
    assert!(idle.closes());
    assert_eq!(sidecar.metric("spliced_connections_total", ""), 0.0);
}

#[test]
fn keep_alive_returns_after_descriptors_ran_short() {
    let (_webhook, sidecar) = start(&[]);
    prlimit(Some(sidecar.process.pid()), Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let silent: Vec<_> = (0..60).map(|_| http::tcp(sidecar.port).unwrap()).collect();
    sidecar.wait_for_log("out of file descriptors");
    assert!(is_denial(&sidecar.call(&post_to("/deny"))));
    drop(silent);
    sidecar.wait_for_metric("connections", "", 0.0);
    for _ in 0..30 {
        assert_eq!(sidecar.call(&post_to("/deny")).header("connection"), None);
    }
}
