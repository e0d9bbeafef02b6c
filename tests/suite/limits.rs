//! Past a limit we stop judging, and never fail the call.

use serde_json::json;

use crate::support::review::{self, bad_patch, outcome, padded, post, review};
use crate::support::sidecar::Sidecar;
use crate::support::wait_until;
use crate::support::webhook::{Act, Webhook};

#[test]
fn large_bodies_are_streamed_whole_and_counted() {
    let webhook = Webhook::start();
    for (setting, reason) in [("MAX_BODY", "too_large"), ("MAX_BUFFERED", "buffer_full")] {
        let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), (setting, "200Ki")]);
        for chunked in [false, true] {
            let framed = move |message: crate::support::http::Message| {
                if chunked { message.with("transfer-encoding", "chunked") } else { message }
            };
            webhook.script(|request| review::patch(request, &bad_patch()));
            assert_eq!(outcome(&sidecar.call(&framed(post(&padded("u", 150_000))))), "allowed", "{setting}");
            let large = framed(post(&padded("u", 1_000_000)));
            assert_eq!(outcome(&sidecar.call(&large)), "forwarded");
            assert!(webhook.take_last().unwrap().body == large.body);

            let answer = framed(review::answer(&large, json!({"allowed": false, "warnings": ["x".repeat(1_000_000)]})));
            let sent = answer.clone();
            webhook.script(move |_| sent.clone());
            assert!(sidecar.call(&post(&review("u"))).body == answer.body);
            sidecar.wait_for_metric("buffered_bytes", "", 0.0);
        }
        sidecar.wait_for_metric("requests_total", reason, 4.0);
    }
}

#[test]
fn padding_buys_no_allow_from_a_dead_webhook() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("MAX_BODY", "1Ki")]);
    webhook.stop();
    assert_eq!(outcome(&sidecar.call(&post(&padded("u", 2000)))), "errored");
}

#[test]
fn stalled_senders_give_up_their_share() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("MAX_BUFFERED", "1Mi")]);
    webhook.script(|request| review::patch(request, &bad_patch()));
    let (mut stalled, bytes) = (sidecar.connect(), post(&padded("slow", 800_000)).to_bytes());
    stalled.write(&bytes[..700_000]).unwrap();
    assert_eq!(outcome(&sidecar.call(&post(&review("u")))), "allowed");
    sidecar.wait_for_metric("requests_in_flight", "", 1.0);
    sidecar.wait_for_metric("buffered_bytes", "", 0.0);
    assert_eq!(outcome(&sidecar.call(&post(&padded("u", 800_000)))), "allowed");

    stalled.write(&bytes[700_000..]).unwrap();
    assert_eq!(stalled.read().unwrap().json()["response"]["uid"], "slow");
}

#[test]
fn an_answer_that_never_ends_is_streamed_until_the_caller_leaves() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("MAX_BODY", "1Mi")]);
    webhook.script(|_| Act::Endless(b"HTTP/1.1 200 OK\r\n\r\n".to_vec()));
    let mut connection = sidecar.connect();
    connection.write(&post(&review("u")).to_bytes()).unwrap();
    assert_eq!(connection.read_head().unwrap().status(), 200);
    connection.read_exactly(8 << 20).unwrap();
    drop(connection);
    wait_until("the call to be cancelled", || webhook.connections_open() == 0);
    sidecar.wait_for_metric("buffered_bytes", "", 0.0);
}

#[test]
fn large_bodies_of_any_length_arrive_whole_and_are_judged() {
    let webhook = Webhook::start();
    webhook.script(|request| review::patch(request, &bad_patch()));
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    let mut connection = sidecar.connect();
    for (bytes, chunked) in
        [1_000_000, 600_000, 65_000, 66_000, 131_000].into_iter().flat_map(|n| [(n, false), (n, true)])
    {
        let request = post(&padded("u", bytes));
        let request = if chunked { request.with("transfer-encoding", "chunked") } else { request };
        assert_eq!(outcome(&connection.call(&request).unwrap()), "allowed", "{bytes}");
        assert!(webhook.take_last().unwrap().body == request.body, "{bytes}");
    }
    sidecar.wait_for_metric("buffered_bytes", "", 0.0);
}
