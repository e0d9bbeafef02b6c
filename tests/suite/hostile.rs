//! Sizes that are meant to hurt.

use serde_json::json;

use crate::support::hostile::patches;
use crate::support::http::Message;
use crate::support::review::{self, bad_patch, outcome, post, review};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::Webhook;

#[test]
fn hostile_patches_end_in_a_verdict_or_a_counted_limit() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("REPAIR", "true")]);
    for (name, patch, reason) in patches() {
        let labels = format!("reason=\"{reason}\"");
        let before = sidecar.metric("requests_total", &labels);
        webhook.script(move |request| review::patch(request, &patch));
        let reply = sidecar.call(&post(&review("u")));
        assert_eq!(outcome(&reply) == "allowed", reason.starts_with("patch_"), "{name}");
        assert_eq!(sidecar.metric("requests_total", &labels), before + 1.0, "{name}");
    }
}

#[test]
fn deep_nesting_loses_no_denial_and_slips_past_no_rule() {
    let webhook = Webhook::start();
    let rules = json!([{"objectSelector": {"matchLabels": {"app": "web"}}, "policy": "Fail"}]).to_string();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore"), ("RULES", &rules)]);
    let nested = "[".repeat(100_000) + &"]".repeat(100_000);
    let deep = Message::request("POST", "/mutate", review("u").to_string().replace("\"app:1\"", &nested));

    webhook.script(|request| review::patch(request, &bad_patch()));
    assert_eq!(outcome(&sidecar.call(&deep)), "forwarded");
    let denial = format!(r#"{{"x": {nested}, "response": {{"allowed": false}}}}"#);
    let sent = denial.clone();
    webhook.script(move |_| Message::response(200, sent.clone()));
    assert!(sidecar.call(&post(&review("u"))).text() == denial);
    webhook.stop();
    assert_eq!(outcome(&sidecar.call(&deep)), "errored");
}
