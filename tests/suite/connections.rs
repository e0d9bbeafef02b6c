//! What crosses the proxy, and how connections open and close.

use std::sync::{Arc, Barrier};

use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::support::http::{self, Message};
use crate::support::review::{self, bad_patch, outcome, post, review};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::{Act, Webhook};
use crate::support::{pki, wait_until};

#[test]
fn any_request_passes_with_its_end_to_end_headers() {
    let webhook = Webhook::with_tls(None);
    let sidecar = Sidecar::start(&webhook, &[]);
    webhook.script(|_| {
        Message::response(418, "tea")
            .with("x-kept", "1")
            .with("x-kept", "2")
            .with("keep-alive", "timeout=5")
            .with("transfer-encoding", "chunked")
    });
    let request =
        Message::request("PUT", "/a%20b//c?x=1&y", "body").with("authorization", "t").with("accept-encoding", "gzip");
    let reply =
        sidecar.call(&request.with("connection", "x-hop").with("x-hop", "1").with("transfer-encoding", "chunked"));

    let seen = webhook.take_last().unwrap();
    assert_eq!((&*seen.line, &*seen.text()), ("PUT /a%20b//c?x=1&y HTTP/1.1", "body"));
    let mut names: Vec<_> = seen.headers.iter().map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    assert_eq!(
        (names, seen.header("host")),
        (vec!["authorization", "content-length", "host"], Some("hook.default.svc"))
    );
    assert_eq!((&*reply.line, &*reply.text(), reply.header("keep-alive")), ("HTTP/1.1 418 X", "tea", None));
    assert_eq!(reply.headers.iter().filter(|(name, _)| name == "x-kept").count(), 2);
}

#[tokio::test]
async fn h2_is_served() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    webhook.script(|request| review::patch(request, &bad_patch()));
    let mut config = (**pki::CLIENT).clone();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", sidecar.port)).await.unwrap();
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect("localhost".try_into().unwrap(), stream)
        .await
        .unwrap();
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);

    let request =
        hyper::Request::post("https://hook.example.test:8443/mutate?timeout=9s").body(review("u").to_string()).unwrap();
    let body = sender.send_request(request).await.unwrap().collect().await.unwrap().to_bytes();
    assert_eq!(outcome(&Message::response(200, body)), "allowed");
    let seen = webhook.take_last().unwrap();
    assert_eq!((seen.target(), seen.header("host")), ("/mutate?timeout=9s", Some("hook.example.test:8443")));
}

#[test]
fn http_1_is_chosen_whenever_it_is_offered() {
    let (webhook, mut config) = (Webhook::start(), (**pki::CLIENT).clone());
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let sidecar = Sidecar::start(&webhook, &[]);
    let stream = http::handshake(sidecar.port, config.into()).unwrap();
    assert_eq!(stream.conn.alpn_protocol(), Some(&b"http/1.1"[..]));
}

#[test]
fn a_webhook_that_never_finishes_a_handshake_has_timed_out() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let upstream = format!("https://{}", silent.local_addr().unwrap());
    let sidecar = Sidecar::start(&Webhook::start(), &[("UPSTREAM", &upstream), ("POLICY", "Ignore")]);
    assert_eq!(outcome(&sidecar.call(&review::post_to("/mutate?timeout=2s"))), "allowed");
    sidecar.wait_for_metric("requests_total", "timeout", 1.0);
}

#[test]
fn a_drain_finishes_what_is_in_flight_accepts_more_and_exits_zero() {
    let webhook = Webhook::start();
    let mut sidecar = Sidecar::start(&webhook, &[("SHUTDOWN_DELAY", "100ms")]);
    let release = Arc::new(Barrier::new(2));
    let held = release.clone();
    webhook.script(move |request| {
        request.text().contains("\"slow\"").then(|| held.wait());
        review::deny(request, 403)
    });
    let (mut idle, mut busy) = (sidecar.connect(), sidecar.connect());
    idle.call(&post(&review("u"))).unwrap();
    busy.write(&post(&review("slow")).to_bytes()).unwrap();
    wait_until("the slow call", || webhook.calls() == 2);

    sidecar.process.terminate();
    wait_until("readiness to fail", || sidecar.get("/readyz").status() == 503);
    assert_eq!(sidecar.get("/livez").status(), 200);
    assert_eq!(idle.call(&post(&review("u"))).unwrap().header("connection"), Some("close"));
    assert_eq!(sidecar.call(&post(&review("u"))).header("connection"), Some("close"));
    release.wait();
    assert_eq!(busy.read().unwrap().json()["response"]["allowed"], false);
    assert_eq!(sidecar.process.exit_code(), Some(0));
}

#[test]
fn a_drain_ends_at_its_timeout() {
    let webhook = Webhook::start();
    let mut sidecar = Sidecar::start(&webhook, &[("SHUTDOWN_TIMEOUT", "200ms")]);
    webhook.script(|_| Act::Hang(Vec::new()));
    let mut busy = sidecar.connect();
    busy.write(&post(&review("u")).to_bytes()).unwrap();
    wait_until("the call", || webhook.calls() == 1);
    sidecar.process.terminate();
    assert_eq!(sidecar.process.exit_code(), Some(0));
    sidecar.wait_for_log("FAILOPEN_SHUTDOWN_TIMEOUT");
}
