//! A caller's connection and its connection to the webhook end together, and no answer that has arrived is lost.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use rustix::process::{Signal, WaitOptions, kill_process, waitpid};
use serde_json::json;

use crate::support::http::{Connection, Message};
use crate::support::review::{self, bad_patch, is_denial, outcome, padded, post_to};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::{Act, Webhook};
use crate::support::{hostile, wait_until};

pub fn start(policy: &str) -> (Webhook, Sidecar) {
    let webhook = Webhook::start();
    webhook.script(|request| review::deny(request, 403));
    let sidecar = Sidecar::start(&webhook, &[("POLICY", policy)]);
    (webhook, sidecar)
}

#[test]
fn each_caller_has_one_connection_to_the_webhook_for_as_long_as_it_stays() {
    let (webhook, sidecar) = start("Ignore");
    let mut callers = [sidecar.connect(), sidecar.connect()];
    for turn in 0..6 {
        let reply = callers[turn % 2].call(&post_to("/")).unwrap();
        assert!(is_denial(&reply) && reply.header("connection").is_none());
    }
    assert_eq!((webhook.connections_accepted(), webhook.connections_open()), (2, 2));
    drop(callers);
    wait_until("the webhook's connections to close", || webhook.connections_open() == 0);
}

#[test]
fn an_idle_caller_is_closed_when_the_webhook_closes_its_side() {
    let (webhook, sidecar) = start("Ignore");
    let [mut used, mut unused] = [sidecar.connect(), sidecar.connect()];
    assert!(is_denial(&used.call(&post_to("/")).unwrap()));
    wait_until("both dials", || webhook.connections_accepted() == 2);
    webhook.close_connections();
    assert!(used.closes() && unused.closes());
}

#[test]
fn a_request_that_has_arrived_when_we_learn_of_the_webhooks_close_is_still_sent() {
    let webhook = Webhook::start();
    webhook.script(|request| review::deny(request, 403));
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    let mut callers = [(); 20].map(|()| sidecar.connect());
    assert!(callers.iter_mut().all(|caller| is_denial(&caller.call(&post_to("/")).unwrap())));
    kill_process(sidecar.process.pid(), Signal::STOP).unwrap();
    waitpid(Some(sidecar.process.pid()), WaitOptions::UNTRACED).unwrap();
    webhook.close_connections();
    callers.iter_mut().for_each(|caller| caller.write(&post_to("/").to_bytes()).unwrap());
    kill_process(sidecar.process.pid(), Signal::CONT).unwrap();
    for caller in &mut callers {
        let reply = caller.read().unwrap();
        assert!(is_denial(&reply) && reply.header("connection") == Some("close"), "{}", reply.text());
    }
}

#[test]
fn an_answer_that_ends_the_webhooks_connection_ends_the_callers_even_if_it_is_replaced() {
    let (webhook, sidecar) = start("Ignore");
    for head in [
        "HTTP/1.1 200 OK\r\nConnection: Close\r\nContent-Length: LENGTH",
        "HTTP/1.0 200 OK\r\nContent-Length: LENGTH",
        "HTTP/1.1 200 OK",
    ] {
        webhook.script(move |request| {
            let body = review::patch(request, &bad_patch()).text();
            Act::Close(format!("{}\r\n\r\n{body}", head.replace("LENGTH", &body.len().to_string())).into_bytes())
        });
        let mut caller = sidecar.connect();
        let reply = caller.call(&post_to("/")).unwrap();
        assert_eq!((outcome(&reply), reply.header("connection")), ("allowed", Some("close")), "{head}");
        assert!(caller.closes());
    }
}

#[test]
fn a_hang_or_a_hang_up_is_delivered_once_and_sends_the_caller_to_another_replica() {
    for (policy, expected) in [("Ignore", "allowed"), ("Inherit", "errored")] {
        for fail in [Act::Hang, Act::Close] {
            let (webhook, sidecar) = start(policy);
            let mut caller = sidecar.connect();
            assert!(is_denial(&caller.call(&post_to("/")).unwrap()));
            webhook.script(move |_| fail(Vec::new()));
            let reply = caller.call(&post_to("/?timeout=2s")).unwrap();
            assert_eq!((outcome(&reply), reply.header("connection"), webhook.calls()), (expected, Some("close"), 2));
            assert!(caller.closes());
        }
    }
}

#[test]
fn a_caller_that_came_during_an_outage_reaches_the_webhook_after_it() {
    let (webhook, sidecar) = start("Ignore");
    webhook.stop();
    let mut early = sidecar.connect();
    let reply = sidecar.call(&post_to("/"));
    assert_eq!((outcome(&reply), reply.header("connection")), ("allowed", Some("close")));
    assert!(sidecar.get("/readyz").status() == 200 && sidecar.get("/status").json()["webhook_unreachable"] == true);

    webhook.resume();
    wait_until("a true status, with no call", || sidecar.get("/status").json()["webhook_unreachable"] == false);
    assert!(is_denial(&early.call(&post_to("/")).unwrap()));
}

#[test]
fn a_denial_that_arrives_while_we_have_no_cpu_stays_one() {
    let hung = Webhook::start();
    hung.script(|_| Act::Hang(Vec::new()));
    let witness = Sidecar::start(&hung, &[("POLICY", "Ignore"), ("TIMEOUT", "1s")]);
    for (workers, padding) in [("1", 0), ("2", 0), ("1", 60_000), ("2", 60_000)] {
        let webhook = Webhook::start();
        let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("TIMEOUT", "1s"), ("WORKERS", workers)]);
        let (pid, (stopped, has_stopped)) = (sidecar.process.pid(), mpsc::channel());
        webhook.script(move |request| {
            kill_process(pid, Signal::STOP).unwrap();
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
            stopped.send(()).unwrap();
            let status = json!({"message": "not today"});
            review::answer(request, json!({"warnings": ["x".repeat(padding)], "allowed": false, "status": status}))
        });
        let mut caller = sidecar.connect();
        caller.write(&post_to("/").to_bytes()).unwrap();
        has_stopped.recv().unwrap();
        // Once a later call with the same limit has timed out, this one's deadline has passed too.
        assert_eq!(outcome(&witness.call(&post_to("/"))), "allowed");
        kill_process(pid, Signal::CONT).unwrap();
        assert!(is_denial(&caller.read().unwrap()), "{workers} workers, {padding} bytes");
    }
}

#[test]
fn a_denial_that_comes_before_the_request_has_been_read_stays_one() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let upstream = format!("http://{}", listener.local_addr().unwrap());
    let sidecar = Sidecar::start(&Webhook::start(), &[("POLICY", "Ignore"), ("UPSTREAM", &upstream)]);
    let (request, denial) = (review::post(&padded("u", 6_000_000)), review::deny(&post_to("/"), 413).to_bytes());
    thread::spawn(move || {
        for mut connection in listener.incoming().take(10).flatten().map(Connection::over) {
            connection.read_head().and_then(|_| connection.write(&denial)).unwrap();
        }
    });
    assert!((0..10).all(|_| is_denial(&sidecar.call(&request))));
}

#[test]
fn a_streamed_request_that_is_answered_early_is_still_read_to_its_end() {
    let webhook = Webhook::start();
    webhook.answer_heads_with(Some(review::deny(&post_to("/"), 403)));
    let sidecar = Sidecar::start(&webhook, &[("MAX_BODY", "64Ki")]);
    // More than all long heads together may take.
    assert!(is_denial(&sidecar.call(&review::post(&padded("u", 30_000_000)))));
}

#[test]
fn a_large_denial_does_not_wait_behind_slow_checks() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("RULES", "[{operations: [CREATE], policy: Ignore}]")]);
    let (_, slow, _) = hostile::patches().into_iter().find(|(name, ..)| *name == "100,000 operations").unwrap();
    let (slow, is_done) = (review::patch(&post_to("/"), &slow), AtomicBool::new(false));
    webhook.script(move |request| match &*review::uid(request) {
        "large" => review::answer(request, json!({"allowed": false, "warnings": ["x".repeat(200_000)]})),
        _ => slow.clone(),
    });
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..100).take_while(|_| !is_done.load(SeqCst)).for_each(|_| drop(sidecar.call(&post_to("/"))))
            });
        }
        wait_until("the checks to queue", || webhook.calls() > 4);
        // With this timeout, work that has to wait for the queue is given up at once.
        let request = Message::request("POST", "/?timeout=1ms", padded("large", 200_000).to_string());
        let replies = [(); 5].map(|()| sidecar.call(&request).json()["response"]["allowed"].take());
        is_done.store(true, SeqCst);
        assert_eq!(replies, [false; 5]);
    });
    sidecar.wait_for_metric("requests_total", "denied", 5.0);
}
