//! A webhook that the apiserver can talk to is never taken for one that is down.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::{TLS12, TLS13};
use tokio_rustls::rustls::{ALL_VERSIONS, ClientConfig, ConfigBuilder, ServerConfig, WantsVerifier};

use crate::support::http::{self, Connection, Message};
use crate::support::pki::{Authority, CA, CLIENT, LEAF};
use crate::support::review::{self, bad_patch, is_denial, outcome, post_to};
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::wait_until;
use crate::support::webhook::{Act, Webhook};

fn denying(tls: Arc<ServerConfig>) -> (Webhook, Sidecar) {
    let webhook = Webhook::with_tls(Some(tls));
    webhook.script(|request| review::deny(request, 403));
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    (webhook, sidecar)
}

fn builder(provider: CryptoProvider) -> ConfigBuilder<ServerConfig, WantsVerifier> {
    ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(ALL_VERSIONS).unwrap()
}

fn call_as(sidecar: &Sidecar, caller: &Arc<ClientConfig>) -> std::io::Result<Message> {
    Connection::over(http::handshake(sidecar.port, caller.clone())?).call(&post_to("/"))
}

/// A call that finds the refusal out may fail, but is no allow, and then the caller reaches the webhook.
fn assert_is_spliced(sidecar: &Sidecar, caller: &Arc<ClientConfig>) {
    let mut replies = (0..4).filter_map(|_| call_as(sidecar, caller).ok());
    assert!(is_denial(
        &replies.find(|reply| reply.header("connection").is_none() || outcome(reply) == "allowed").unwrap()
    ));
    assert_eq!(sidecar.metric("spliced_connections_total", "tls_refused"), 1.0);
    assert_eq!(sidecar.wait_for_log("splicing TCP")["cause"], "tls_refused");
}

#[test]
fn a_slow_handshake_has_the_whole_deadline() {
    let webhook = Webhook::start();
    webhook.script(|request| review::deny(request, 403));
    webhook.delay_handshakes(Duration::from_secs(4));
    let conversion = Message::request("POST", "/convert?timeout=30s", r#"{"kind":"ConversionReview"}"#);
    std::thread::scope(|scope| {
        for (policy, request) in [("Ignore", post_to("/?timeout=10s")), ("Fail", post_to("/")), ("Ignore", conversion)]
        {
            let sidecar = Sidecar::start(&webhook, &[("POLICY", policy)]);
            scope.spawn(move || assert!(is_denial(&sidecar.call(&request)), "{policy} {}", request.line));
        }
    });
}

#[test]
fn a_denial_is_forwarded_under_any_head_that_go_reads() {
    let (webhook, sidecar) = denying(LEAF.server(ALL_VERSIONS, None));
    let heads = [
        "HTTP/1.1 200 OK\r\nX Trace: 1\r\n".to_owned(),
        "HTTP/1.1 200 OK\r\nX-Trace : 1\r\n".to_owned(),
        "HTTP/1.1 200 OK\r\nX-Folded: a\r\n b\r\n".to_owned(),
        "HTTP/1.2  200\nX-Bare: 1\n".to_owned(),
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n".to_owned(),
        format!("HTTP/1.1 200 OK\r\n{}", "X-Many: 1\r\n".repeat(40_000)),
        format!("HTTP/1.1 200 OK\r\nX-Long: {}\r\n", "x".repeat(5 << 20)),
    ];
    for head in heads {
        let name = head[..head.len().min(40)].to_owned();
        webhook.script(move |request| {
            let body = review::deny(request, 403).text();
            Act::Close(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).into_bytes())
        });
        assert!(is_denial(&sidecar.call(&post_to("/"))), "{name:?}");
    }
}

#[derive(Debug)]
struct OnlyFor(&'static str);

impl ResolvesServerCert for OnlyFor {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        (hello.server_name() == Some(self.0)).then(|| LEAF.resolver().resolve(hello))?
    }
}

#[test]
fn the_webhook_gets_the_callers_server_name_unless_one_is_set() {
    let only_for = |name| builder(default_provider()).with_no_client_auth().with_cert_resolver(Arc::new(OnlyFor(name)));
    let (webhook, sidecar) = denying(only_for("localhost").into());
    assert!(is_denial(&sidecar.call(&post_to("/"))));
    webhook.serve_with(only_for("hook.default.svc").into());
    let sidecar = Sidecar::start(&webhook, &[("UPSTREAM_SERVER_NAME", "hook.default.svc")]);
    assert!(is_denial(&sidecar.call(&post_to("/"))));
}

#[test]
fn a_webhook_that_wants_a_client_certificate_is_spliced_until_it_does_not() {
    for version in [&TLS12, &TLS13] {
        let (webhook, sidecar) = denying(LEAF.server(&[version], Some(&CA)));
        assert_is_spliced(&sidecar, &CA.client(Some(&LEAF)));

        webhook.serve_with(LEAF.server(&[version], None));
        webhook.script(|request| review::patch(request, &bad_patch()));
        wait_until("patches to be judged", || outcome(&sidecar.call(&post_to("/"))) == "allowed");
    }
}

#[test]
fn a_webhook_that_checks_the_client_certificate_after_the_handshake_is_spliced() {
    let clients = WebPkiClientVerifier::builder_with_provider(CA.roots().into(), default_provider().into());
    let tls = builder(default_provider()).with_client_cert_verifier(clients.allow_unauthenticated().build().unwrap());
    let (webhook, sidecar) = denying(tls.with_cert_resolver(LEAF.resolver()).into());
    webhook.script(|request| match request.target() {
        "/healthz" => Message::response(200, ""),
        _ if request.has_client_certificate => review::deny(request, 403),
        _ => Message::response(403, "who are you?"),
    });
    assert_eq!(sidecar.call(&Message::request("POST", "/healthz", "")).status(), 200);
    for _ in 0..3 {
        assert_eq!(sidecar.call(&post_to("/")).text(), "who are you?", "a caller with no certificate splices nobody");
    }
    assert_is_spliced(&sidecar, &CA.client(Some(&LEAF)));
}

#[test]
fn a_hello_that_we_cannot_read_or_serve_is_spliced() {
    let provider = CryptoProvider { kx_groups: vec![kx_group::X25519, kx_group::MLKEM768], ..default_provider() };
    let (webhook, sidecar) =
        denying(builder(provider).with_no_client_auth().with_cert_resolver(LEAF.resolver()).into());
    assert!(is_denial(&call_as(&sidecar, &CA.client_offering(vec![kx_group::MLKEM768])).unwrap()));
    assert!(Connection::plain(sidecar.port).unwrap().call(&post_to("/")).is_err());
    sidecar.wait_for_metric("spliced_connections_total", "tls_refused", 2.0);

    webhook.script(|request| review::patch(request, &bad_patch()));
    assert_eq!(outcome(&sidecar.call(&post_to("/"))), "allowed", "other callers are not affected");
}

#[test]
fn a_webhook_that_offers_only_tls_that_we_lack_is_spliced() {
    let provider = CryptoProvider { kx_groups: vec![kx_group::MLKEM768], ..default_provider() };
    let tls = ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(&[&TLS13]).unwrap();
    let (_webhook, sidecar) = denying(tls.with_no_client_auth().with_cert_resolver(LEAF.resolver()).into());
    assert_is_spliced(&sidecar, &CA.client_offering(vec![kx_group::X25519, kx_group::MLKEM768]));
}

#[test]
fn a_webhook_that_we_cannot_verify_is_never_allowed() {
    let webhook = Webhook::start();
    let other = Volume::with(&[("ca.crt", &Authority::new("x").pem())]);
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("UPSTREAM_CA", &other.path("ca.crt"))]);
    let reply = sidecar.call(&post_to("/"));
    assert!(outcome(&reply) == "errored" && reply.text().contains("cannot verify"), "{}", reply.text());
    assert_eq!(sidecar.get("/status").json()["webhook_unreachable"], false);
}

#[test]
fn the_webhook_is_dialled_from_the_address_that_the_caller_reached() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("LISTEN_ADDR", "127.0.0.3:0"), ("MAX_CONNECTIONS", "1")]);
    let connect = || http::handshake_on(TcpStream::connect(("127.0.0.3", sidecar.port)).unwrap(), CLIENT.clone());
    let mut callers = [connect(), connect()].map(|stream| Connection::over(stream.unwrap()));
    for caller in &mut callers {
        caller.call(&Message::request("GET", "/debug", "")).unwrap();
        assert_eq!(webhook.take_last().unwrap().peer.unwrap().ip().to_string(), "127.0.0.3");
    }
    assert_eq!(sidecar.metric("spliced_connections_total", ""), 1.0);
}
