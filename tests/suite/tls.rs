//! Certificates: late, rotated, of every kind, and verified.

use rcgen::{BasicConstraints, IsCa, KeyPair};
use tokio_rustls::rustls::ALL_VERSIONS;
use tokio_rustls::rustls::crypto::aws_lc_rs::kx_group;
use tokio_rustls::rustls::version::{TLS12, TLS13};

use crate::support::http::{self, Connection};
use crate::support::pki::{Authority, CA, CLIENT, LEAF, Pair, der_content, der_elements};
use crate::support::review::{self, bad_patch, outcome, post, review};
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::wait_until;
use crate::support::webhook::Webhook;

fn serves(sidecar: &Sidecar, pair: &Pair) -> bool {
    http::handshake(sidecar.port, CLIENT.clone())
        .is_ok_and(|stream| stream.conn.peer_certificates() == Some(&pair.chain()[..]))
}

#[test]
fn until_there_is_a_certificate_connections_are_spliced() {
    let webhook = Webhook::start();
    webhook.script(|request| review::patch(request, &bad_patch()));
    let sidecar = Sidecar::with_volume(&webhook, Volume::empty(), &[]);
    let mut spliced = sidecar.connect();
    assert_eq!(outcome(&spliced.call(&post(&review("u"))).unwrap()), "forwarded");
    assert_eq!((sidecar.metric("splicing", ""), sidecar.get("/readyz").status()), (1.0, 200));

    sidecar.volume.publish_pair(&LEAF);
    assert!(spliced.closes());
    assert_eq!(outcome(&sidecar.call(&post(&review("u")))), "errored");
    assert_eq!(sidecar.metric("splicing", ""), 0.0);
}

#[test]
fn there_is_no_splice_past_a_client_check_or_to_plain_http() {
    let ca = Volume::with(&[("ca.crt", &CA.pem())]);
    for (webhook, settings) in
        [(Webhook::start(), &[("CLIENT_CA", &*ca.path("ca.crt"))][..]), (Webhook::with_tls(None), &[])]
    {
        let sidecar = Sidecar::with_volume(&webhook, Volume::empty(), settings);
        assert!(Connection::tls(sidecar.port).is_err());
        assert_eq!((sidecar.metric("spliced_connections_total", ""), sidecar.metric("splicing", "")), (0.0, 0.0));
        sidecar.wait_for_log("closing connections");
    }
}

#[test]
fn rotation_takes_a_good_pair_and_keeps_it_through_a_bad_one() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[]);
    let mut open = sidecar.connect();
    let next = CA.issue(|params| params.not_after = rcgen::date_time_ymd(2100, 1, 1));
    sidecar.volume.publish_pair(&next);
    sidecar.wait_for_metric("certificate_expiry_timestamp_seconds", "", 4_102_444_800.0);

    let failures = sidecar.metric("certificate_reload_failures_total", "");
    sidecar.volume.publish_pair(&Pair { cert: LEAF.cert.clone(), key: next.key.clone() });
    sidecar.wait_for_log("does not belong");
    assert!(serves(&sidecar, &next) && sidecar.metric("certificate_reload_failures_total", "") > failures);
    assert_eq!(open.call(&post(&review("u"))).unwrap().status(), 200);
}

/// The last element of a DER sequence, in PEM: the PKCS#1 or SEC1 key inside a PKCS#8 one.
fn inner_key(key: &KeyPair, label: &str) -> String {
    let last = der_elements(der_content(key.serialized_der()).0)[2];
    let body = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, der_content(last).0);
    format!("-----BEGIN {label}-----\r\n{body}\r\n-----END {label}-----\r\n")
}

#[test]
fn the_keys_and_chains_that_webhooks_use_are_served() {
    let webhook = Webhook::start();
    let kinds = [
        (&rcgen::PKCS_RSA_SHA256, Some("RSA PRIVATE KEY")),
        (&rcgen::PKCS_RSA_SHA256, None),
        (&rcgen::PKCS_ECDSA_P256_SHA256, Some("EC PRIVATE KEY")),
        (&rcgen::PKCS_ECDSA_P384_SHA384, None),
        (&rcgen::PKCS_ED25519, None),
    ];
    for (algorithm, label) in kinds {
        let key = KeyPair::generate_for(algorithm).unwrap();
        let traditional = label.map(|label| inner_key(&key, label));
        let leaf = CA.issue_for(key, |_| {});
        let (pair, volume) =
            (Pair { cert: leaf.cert + &CA.pem(), key: traditional.unwrap_or(leaf.key) }, Volume::empty());
        volume.publish_pair(&pair);
        assert!(serves(&Sidecar::with_volume(&webhook, volume, &[]), &pair), "{algorithm:?} {label:?}");
    }
}

#[test]
fn the_webhook_is_verified_against_a_ca_file_that_is_reloaded() {
    let (webhook, other) = (Webhook::start(), Authority::new("other CA"));
    let ca = Volume::with(&[("ca.crt", &CA.pem())]);
    let start = |name| Sidecar::start(&webhook, &[("UPSTREAM_CA", &ca.path("ca.crt")), ("UPSTREAM_SERVER_NAME", name)]);
    let (sidecar, misnamed) = (start("hook.default.svc"), start("other.default.svc"));
    let reaches = |sidecar: &Sidecar| {
        webhook.close_connections();
        sidecar.call(&post(&review("u"))).status() == 200
    };
    let as_ca = |params: &mut rcgen::CertificateParams| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    for (pair, version) in [(LEAF.clone(), &TLS12), (CA.issue(as_ca), &TLS13)] {
        webhook.serve_with(pair.server(&[version], None));
        assert!(reaches(&sidecar) && !reaches(&misnamed));
    }
    let pinned = other.issue(|_| {});
    for pair in [&other.issue(as_ca), &pinned] {
        webhook.serve_with(pair.server(ALL_VERSIONS, None));
        assert!(!reaches(&sidecar));
    }
    ca.publish(&[("ca.crt", &pinned.cert)]);
    wait_until("the new file", || reaches(&sidecar));
}

#[test]
fn client_certificates_are_required_and_presented() {
    let webhook = Webhook::with_tls(Some(LEAF.server(ALL_VERSIONS, Some(&CA))));
    let files = Volume::with(&[("ca.crt", &CA.pem()), ("client.crt", &LEAF.cert), ("client.key", &LEAF.key)]);
    let [ca, cert, key] = ["ca.crt", "client.crt", "client.key"].map(|name| files.path(name));
    let sidecar = Sidecar::start(&webhook, &[("CLIENT_CA", &ca), ("UPSTREAM_CERT", &cert), ("UPSTREAM_KEY", &key)]);
    let call = |identity: Option<&Pair>| {
        Connection::over(http::handshake(sidecar.port, CA.client(identity))?).call(&post(&review("u")))
    };
    let kinds = |ca: &Authority| {
        let marked_as_ca = ca.issue(|params| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained));
        [ca.issue(|_| {}), ca.issue_version_1(), marked_as_ca]
    };
    assert_eq!(kinds(&CA).map(|pair| call(Some(&pair)).unwrap().status()), [200; 3]);
    assert!(call(None).is_err());
    assert!(kinds(&Authority::new("test CA")).iter().all(|forged| call(Some(forged)).is_err()));
}

#[test]
fn a_handshake_that_ends_early_is_counted_and_not_logged() {
    let sidecar = Sidecar::start(&Webhook::start(), &[]);
    drop(http::tcp(sidecar.port).unwrap());
    sidecar.wait_for_metric("tls_handshake_failures_total", "", 1.0);
    assert_eq!(sidecar.log().len(), 1);
}

#[test]
fn the_key_exchange_is_p384_only_for_a_caller_that_has_no_other() {
    let (webhook, p384) = (Webhook::start(), kx_group::SECP384R1);
    let sidecar = Sidecar::start(&webhook, &[]);
    for offered in [vec![kx_group::X25519, p384], vec![kx_group::SECP256R1, p384], vec![p384]] {
        let first = offered[0].name();
        let stream = http::handshake(sidecar.port, CA.client_offering(offered)).unwrap();
        assert_eq!(stream.conn.negotiated_key_exchange_group().unwrap().name(), first);
    }
}
