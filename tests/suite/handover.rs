//! A caller that hangs up between calls leaves its connection to the webhook for the next, and no other does.

use std::sync::Mutex;
use std::sync::mpsc::channel;

use tokio_rustls::rustls::{ALL_VERSIONS, ClientConnection, StreamOwned};

use crate::pairing::start;
use crate::support::http::{self, Connection, Message};
use crate::support::pki::{CA, CLIENT, LEAF};
use crate::support::review::{self, is_denial, post, review};
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::webhook::{Act, Webhook};
use crate::support::{wait_for, wait_until};

/// Makes one call and hangs up. Gives the port from which the call reached the webhook.
fn call_once(mut caller: Connection, webhook: &Webhook, sidecar: &Sidecar) -> u16 {
    assert!(is_denial(&caller.call(&post(&review("u"))).unwrap()));
    drop(caller);
    sidecar.wait_for_metric("connections", "", 0.0);
    webhook.take_last().unwrap().peer.unwrap().port()
}

#[test]
fn callers_in_turn_share_a_connection_which_then_closes() {
    let (webhook, sidecar) = start("Ignore");
    let mut ports: Vec<_> = (0..30).map(|_| call_once(sidecar.connect(), &webhook, &sidecar)).collect();
    ports.dedup();
    assert!(ports.len() < 10, "{ports:?}");
    wait_until("the webhook's connections to close", || webhook.connections_open() == 0);
}

#[test]
fn a_connection_that_carried_no_call_is_handed_over_too() {
    let (webhook, sidecar) = start("Ignore");
    // These dial in the background, since another handshake has just shown the certificate.
    let unused: Vec<_> = (0..20).map(|_| sidecar.connect()).collect();
    wait_until("every dial", || webhook.connections_accepted() == 20);
    drop(unused);
    sidecar.wait_for_metric("connections", "", 0.0);
    let mut callers: Vec<_> = (0..20).map(|_| sidecar.connect()).collect();
    assert!(callers.iter_mut().all(|caller| is_denial(&caller.call(&post(&review("u"))).unwrap())));
    assert!(webhook.connections_accepted() < 35, "{}", webhook.connections_accepted());
}

#[test]
fn a_caller_with_another_server_name_gets_a_dial_of_its_own() {
    let (webhook, sidecar) = start("Ignore");
    let first = call_once(sidecar.connect(), &webhook, &sidecar);
    let session = ClientConnection::new(CLIENT.clone(), "hook.default.svc".try_into().unwrap()).unwrap();
    let caller = Connection::over(StreamOwned::new(session, http::tcp(sidecar.port).unwrap()));
    assert_ne!(call_once(caller, &webhook, &sidecar), first);
}

#[test]
fn the_answer_to_an_abandoned_call_reaches_nobody_else() {
    let ((webhook, sidecar), (release, released)) = (start("Ignore"), channel::<()>());
    let released = Mutex::new(released);
    webhook.script(move |request| {
        if review::uid(request) == "abandoned" {
            let _ = released.lock().unwrap().recv();
            return review::allow(request);
        }
        review::deny(request, 403)
    });
    let mut caller = sidecar.connect();
    caller.write(&post(&review("abandoned")).to_bytes()).unwrap();
    let abandoned = wait_for("the call", || webhook.take_last()).peer.unwrap().port();
    drop(caller);
    sidecar.wait_for_metric("connections", "", 0.0);
    let next = sidecar.connect();
    drop(release);
    assert_ne!(call_once(next, &webhook, &sidecar), abandoned);
}

#[test]
fn a_connection_that_said_close_or_timed_out_is_not_handed_over() {
    let said_close = |request: &Message| review::allow(request).with("connection", "close").into();
    for script in [said_close, |_: &Message| Act::Hang(Vec::new())] {
        let (webhook, sidecar) = start("Ignore");
        webhook.script(script);
        sidecar.call(&review::post_to("/?timeout=2s"));
        let ended = webhook.take_last().unwrap().peer.unwrap().port();
        webhook.script(|request| review::deny(request, 403));
        assert_ne!(call_once(sidecar.connect(), &webhook, &sidecar), ended);
    }
}

#[test]
fn a_new_certificate_is_seen_although_no_caller_needs_a_dial() {
    let (webhook, folder) = (Webhook::start(), Volume::empty());
    folder.publish_pair(&LEAF);
    let sidecar = Sidecar::start(&webhook, &[("TLS_CERT", ""), ("TLS_KEY", ""), ("TLS_DIR", &folder.path(""))]);
    sidecar.call(&post(&review("u")));
    webhook.serve_with(CA.issue(|_| {}).server(ALL_VERSIONS, None));
    wait_until("a handshake that shows the change", || {
        sidecar.call(&post(&review("u")));
        sidecar.wait_for_metric("connections", "", 0.0);
        sidecar.metric("spliced_connections_total", "newer_certificate") > 0.0
    });
}
