//! `TLS_DIR` and `TLS_CA_DIR`. A bad patch shows which way a call went: failopen allows it, and a splice forwards it.

use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::{ALL_VERSIONS, ClientConfig};

use crate::support::http::{Connection, handshake};
use crate::support::pki::{self, Authority, Pair};
use crate::support::review::{self, bad_patch, outcome, post_to};
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::wait_until;
use crate::support::webhook::Webhook;

fn start(setting: &str, files: &[(&str, &str)], more: &[(&str, &str)]) -> (Webhook, Sidecar) {
    let (webhook, volume) = (Webhook::start(), Volume::with(files));
    webhook.script(|request| review::patch(request, &bad_patch()));
    let folder = volume.path("");
    let more: Vec<_> = more.iter().map(|&(name, value)| (name, if value == "." { &*folder } else { value })).collect();
    let settings = [("POLICY", "Ignore"), ("TLS_CERT", ""), ("TLS_KEY", ""), (setting, &folder)];
    let sidecar = Sidecar::with_volume(&webhook, volume, &[&settings[..], &more].concat());
    (webhook, sidecar)
}

fn ask(sidecar: &Sidecar, client: &Arc<ClientConfig>) -> &'static str {
    let reply = handshake(sidecar.port, client.clone())
        .map(Connection::over)
        .and_then(|mut it| it.call(&post_to("/mutate?timeout=2s")));
    reply.map_or("refused", |reply| outcome(&reply))
}

fn files(pair: &Pair) -> [(&str, &str); 2] {
    [("server-cert.pem", &pair.cert), ("server-key.pem", &pair.key)]
}

/// A CA that the first one's callers do not trust, and a later leaf from it.
fn rotated() -> (Arc<ClientConfig>, Pair) {
    let authority = Authority::new("next CA");
    (authority.client(None), authority.issue(|params| params.not_before = rcgen::date_time_ymd(2020, 1, 1)))
}

#[test]
fn the_pair_that_the_webhook_presents_is_found_under_any_names() {
    let (other, both) = (rotated().1, pki::LEAF.key.clone() + &pki::LEAF.cert);
    let folder =
        [("a", &*pki::CA.pem()), ("b", &pki::CA.key()), ("c", ""), ("d", &other.cert), ("e", &other.key), ("f", &both)];
    let (_webhook, sidecar) = start("TLS_DIR", &folder, &[]);
    wait_until("the webhook's own pair", || ask(&sidecar, &pki::CLIENT) == "allowed");
}

#[test]
fn a_rotation_is_spliced_until_the_folder_has_it() {
    for more in [&[][..], &[("UPSTREAM_CA", ".")]] {
        let ((webhook, sidecar), (client, pair)) = (start("TLS_DIR", &files(&pki::LEAF), more), rotated());
        assert_eq!(ask(&sidecar, &pki::CLIENT), "allowed");
        webhook.serve_with(pair.server(ALL_VERSIONS, None));
        wait_until("a splice", || ask(&sidecar, &client) == "forwarded");
        assert!(sidecar.metric("spliced_connections_total", "newer_certificate") > 0.0);
        sidecar.volume.publish(&files(&pair));
        wait_until("the new pair", || ask(&sidecar, &client) == "allowed");
    }
}

#[test]
fn a_rotation_is_seen_even_if_the_webhook_is_slow_to_shake_hands() {
    let ((webhook, sidecar), (client, pair)) = (start("TLS_DIR", &files(&pki::LEAF), &[]), rotated());
    webhook.delay_handshakes(Duration::from_millis(400));
    webhook.serve_with(pair.server(ALL_VERSIONS, None));
    wait_until("a splice", || ask(&sidecar, &client) == "forwarded");
}

#[test]
fn a_newer_leaf_is_served_only_if_it_has_the_name() {
    let ((_webhook, sidecar), (client, pair)) = (start("TLS_DIR", &files(&pki::LEAF), &[]), rotated());
    sidecar.volume.publish(&files(&pair));
    wait_until("the newer leaf", || ask(&sidecar, &client) == "allowed");
    sidecar.volume.publish(&files(&pki::CA.issue(|params| {
        params.not_before = rcgen::date_time_ymd(2021, 1, 1);
        params.subject_alt_names = vec![rcgen::SanType::DnsName("metrics.example.test".try_into().unwrap())];
    })));
    wait_until("a splice", || ask(&sidecar, &pki::CLIENT) == "forwarded");
}

#[test]
fn a_webhook_that_is_down_holds_no_caller_up() {
    let (webhook, sidecar) = start("TLS_DIR", &files(&pki::LEAF), &[]);
    webhook.stop();
    assert_eq!(ask(&sidecar, &pki::CLIENT), "allowed");
}

#[test]
fn a_ca_is_not_served_and_the_warning_names_the_flag() {
    let (_webhook, sidecar) = start("TLS_DIR", &[("tls.crt", &pki::CA.pem()), ("tls.key", &pki::CA.key())], &[]);
    assert_eq!((ask(&sidecar, &pki::CLIENT), sidecar.metric("splicing", "")), ("forwarded", 1.0));
    sidecar.wait_for_log("--ca-secret");
}

#[test]
fn a_leaf_is_signed_only_by_the_ca_that_signed_the_webhooks() {
    let (webhook, sidecar) = start("TLS_CA_DIR", &[("ca", &pki::CA.pem()), ("key", &pki::CA.key())], &[]);
    wait_until("a leaf of its own", || ask(&sidecar, &pki::CLIENT) == "allowed");
    webhook.serve_with(
        pki::CA
            .issue(|params| params.subject_alt_names.retain(|name| !format!("{name:?}").contains("localhost")))
            .server(ALL_VERSIONS, None),
    );
    wait_until("a name that the webhook lacks to be refused", || ask(&sidecar, &pki::CLIENT) == "refused");
    let (client, pair) = rotated();
    webhook.serve_with(pair.server(ALL_VERSIONS, None));
    wait_until("a splice", || ask(&sidecar, &client) == "forwarded");
}

#[test]
fn a_refused_or_expired_certificate_is_a_warning_about_the_ca_bundle() {
    let (_webhook, sidecar) = start("TLS_DIR", &files(&pki::LEAF), &[]);
    assert_eq!(ask(&sidecar, &rotated().0), "refused");
    assert!(sidecar.wait_for_log("refused our certificate").to_string().contains("caBundle"));
    assert_eq!(sidecar.metric("certificate_refusals_total", ""), 1.0);

    let volume = Volume::empty();
    volume.publish_pair(&pki::CA.issue(|params| params.not_after = rcgen::date_time_ymd(2001, 1, 1)));
    let expired = Sidecar::with_volume(&Webhook::start(), volume, &[]);
    assert!(expired.wait_for_log("has expired").to_string().contains("caBundle"));
}
