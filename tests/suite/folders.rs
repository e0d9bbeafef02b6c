//! `TLS_DIR` and `TLS_CA_DIR`. A bad patch shows which way a call went: failopen allows it, and a splice forwards it.

use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::{ALL_VERSIONS, ClientConfig, Error};

use crate::support::http::{Connection, handshake, handshake_on, tcp_from_neighbour};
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

/// `refused` only if the client does not trust the certificate. Any other error fails the test.
fn ask(sidecar: &Sidecar, client: &Arc<ClientConfig>) -> &'static str {
    match handshake(sidecar.port, client.clone()) {
        Ok(stream) => outcome(&Connection::over(stream).call(&post_to("/mutate?timeout=2s")).unwrap()),
        Err(error) => match error.get_ref().and_then(|error| error.downcast_ref()) {
            Some(Error::InvalidCertificate(_)) => "refused",
            _ => panic!("the handshake broke: {error}"),
        },
    }
}

fn publish(sidecar: &Sidecar, files: &[(&str, &str)]) {
    let loads = || sidecar.log().iter().filter(|line| line["message"] == "loaded the TLS files").count();
    let before = loads();
    sidecar.volume.publish(files);
    wait_until("the files to be loaded", || loads() > before);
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
        assert!(!sidecar.log().iter().any(|line| line.to_string().contains("unreachable")));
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
fn a_newer_pair_is_offered_only_to_an_address_that_refused_the_webhooks() {
    let ((_webhook, sidecar), (client, pair)) = (start("TLS_DIR", &files(&pki::LEAF), &[]), rotated());
    publish(&sidecar, &files(&pair));
    let refuses = |client, count| {
        assert_eq!(ask(&sidecar, client), "refused");
        sidecar.wait_for_metric("certificate_refusals_total", "", count);
    };
    assert_eq!(ask(&sidecar, &pki::CLIENT), "allowed", "the pair that has left the folder");
    refuses(&client, 1.0);
    assert_eq!(ask(&sidecar, &client), "allowed");

    let neighbour = tcp_from_neighbour(sidecar.port).unwrap();
    assert!(handshake_on(neighbour, pki::CLIENT.clone()).is_ok(), "another address is not affected");

    refuses(&pki::CLIENT, 2.0);
    assert_eq!(ask(&sidecar, &pki::CLIENT), "allowed");
}

#[test]
fn the_metrics_follow_a_renewal_that_no_new_caller_sees() {
    let (webhook, sidecar) = start("TLS_DIR", &files(&pki::LEAF), &[]);
    assert_eq!(ask(&sidecar, &pki::CLIENT), "allowed");
    let renewed = pki::CA.issue(|params| params.not_after = rcgen::date_time_ymd(2100, 1, 1));
    publish(&sidecar, &files(&renewed));
    webhook.serve_with(renewed.server(ALL_VERSIONS, None));
    sidecar.wait_for_metric("certificate_expiry_timestamp_seconds", "", 4_102_444_800.0);
}

#[test]
fn a_refusal_of_the_webhooks_own_certificate_in_a_splice_counts_too() {
    let (client, pair) = rotated();
    let (_webhook, sidecar) = start("TLS_DIR", &files(&pair), &[]);
    wait_until("a splice", || ask(&sidecar, &pki::CLIENT) == "forwarded");
    wait_until("the newer pair", || ask(&sidecar, &client) == "allowed");
}

#[test]
fn a_newer_pair_replaces_an_expired_one_if_it_has_the_name() {
    let (webhook, sidecar) = start("TLS_DIR", &files(&rotated().1), &[]);
    webhook.serve_with(pki::CA.issue(|it| it.not_after = rcgen::date_time_ymd(2001, 1, 1)).server(ALL_VERSIONS, None));
    let named = |name: &'static str| {
        pki::CA.issue(|params| {
            params.not_before = rcgen::date_time_ymd(2021, 1, 1);
            params.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into().unwrap())];
        })
    };
    publish(&sidecar, &files(&named("localhost")));
    wait_until("the newer pair", || ask(&sidecar, &pki::CLIENT) == "allowed");
    publish(&sidecar, &files(&named("metrics.example.test")));
    let before = sidecar.metric("spliced_connections_total", "newer_certificate");
    assert_eq!(ask(&sidecar, &pki::CLIENT), "refused");
    assert_eq!(sidecar.metric("spliced_connections_total", "newer_certificate"), before + 1.0);
}

#[test]
fn a_pinned_pair_from_a_new_ca_waits_for_the_webhook() {
    let (webhook, (client, pair)) = (Webhook::start(), rotated());
    let sidecar = Sidecar::start(&webhook, &[]);
    assert_eq!(ask(&sidecar, &pki::CLIENT), "forwarded");
    publish(&sidecar, &[("tls.crt", &pair.cert), ("tls.key", &pair.key)]);
    assert_eq!(ask(&sidecar, &pki::CLIENT), "forwarded");
    webhook.serve_with(pair.server(ALL_VERSIONS, None));
    wait_until("the new pair", || ask(&sidecar, &client) == "forwarded");
    assert_eq!(sidecar.metric("spliced_connections_total", ""), 0.0);
}

#[test]
fn a_ca_signs_for_the_upstream_name_until_the_webhook_has_been_seen() {
    let down = Webhook::start();
    down.stop();
    let more = [("UPSTREAM", &*format!("https://127.0.0.1:{}", down.port)), ("UPSTREAM_SERVER_NAME", "localhost")];
    let (_other, sidecar) = start("TLS_CA_DIR", &[("ca", &pki::CA.pem()), ("key", &pki::CA.key())], &more);
    assert_eq!(ask(&sidecar, &pki::CLIENT), "allowed");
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
