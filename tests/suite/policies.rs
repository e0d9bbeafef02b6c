//! The policy table, the deadline, error codes, rules and repair.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::http::Message;
use crate::support::review::{self, bad_patch, outcome, post, review};
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::webhook::{Act, Webhook};
use crate::support::{free_port, kubeconfig, wait_until};

fn cut_off(message: &Message) -> Vec<u8> {
    let bytes = message.to_bytes();
    bytes[..bytes.len() - 1].to_vec()
}

/// What the webhook does, and the outcomes under Ignore, Inherit, Watch and Repair.
type Row = (&'static str, fn(&Message) -> Act, [&'static str; 4]);
const FORWARD: [&str; 4] = ["forwarded"; 4];
const POLICY_TABLE: &[Row] = &[
    ("redirect", |_| Message::response(307, "").with("location", "/elsewhere").into(), FORWARD),
    ("retry", |_| Message::response(503, "").with("retry-after", "1").into(), FORWARD),
    ("compressed", |_| Message::response(200, "x").with("content-encoding", "gzip").into(), FORWARD),
    ("protobuf", |_| Message::response(200, "k8s\0").into(), FORWARD),
    ("denial, run on", |request| Message::response(200, review::deny(request, 403).text() + "{}").into(), FORWARD),
    (
        "denial by omission, run on",
        |request| Message::response(200, format!(r#"{{"response":{{"uid":"{}"}}}} x"#, review::uid(request))).into(),
        FORWARD,
    ),
    ("denial, unwrapped", |_| Message::response(200, r#"{"Allowed": false}"#).into(), FORWARD),
    ("denial, withdrawn", |_| Message::response(200, r#"{"response": {}, "response": null}"#).into(), FORWARD),
    (
        "denial, until close",
        |request| Act::Close([b"HTTP/1.0 200 OK\r\n\r\n", &review::deny(request, 403).body[..]].concat()),
        FORWARD,
    ),
    ("denial, cut off", |request| Act::Close(cut_off(&review::deny(request, 403))), ["errored"; 4]),
    ("denial, stalled", |request| Act::Hang(cut_off(&review::deny(request, 403))), ["errored"; 4]),
    (
        "bad patch",
        |request| review::patch(request, &bad_patch()).with("retry-after", "1").into(),
        ["allowed", "errored", "forwarded", "repaired"],
    ),
    (
        "bad patch that cannot be mended",
        |request| {
            review::patch(request, &json!([{"op": "copy", "from": "/spec/containers/0", "path": "/spec/containers/-"}]))
                .into()
        },
        ["allowed", "errored", "forwarded", "forwarded"],
    ),
    (
        "method not allowed",
        |_| Message::response(405, r#"{"error": "not allowed: POST"}"#).into(),
        ["allowed", "forwarded", "forwarded", "forwarded"],
    ),
    (
        "allow, cut off",
        |request| Act::Close(cut_off(&review::allow(request))),
        ["allowed", "errored", "errored", "errored"],
    ),
    ("not HTTP, which Go might read", |_| Act::Close(b"SSH-2.0\r\n".to_vec()), ["errored"; 4]),
    (
        "an answer that could not be encoded",
        |_| Message::response(500, "could not encode response: json: unsupported value").into(),
        ["allowed", "forwarded", "forwarded", "forwarded"],
    ),
    ("hang", |_| Act::Hang(Vec::new()), ["allowed", "errored", "errored", "errored"]),
];

#[test]
fn the_policy_table() {
    let webhook = Webhook::start();
    let sidecars = ["Ignore", "Inherit", "Fail", "Repair"]
        .map(|policy| Sidecar::start(&webhook, &[("POLICY", policy), ("TIMEOUT", "2s")]));
    for (name, script, expected) in POLICY_TABLE {
        webhook.script(*script);
        let replies = std::thread::scope(|scope| {
            sidecars
                .each_ref()
                .map(|sidecar| scope.spawn(|| sidecar.call(&post(&review("u")))))
                .map(|call| call.join().unwrap())
        });
        assert_eq!(replies.each_ref().map(outcome), *expected, "{name}");
        assert!(
            replies.iter().all(|reply| outcome(reply) == "forwarded" || reply.header("retry-after").is_none()),
            "{name}"
        );
    }
}

#[test]
fn an_allow_keeps_the_webhooks_remarks_and_adds_one_short_line() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    let patch = json!([{"op": "add", "path": format!("/a\n\u{1b}{}/b", "é".repeat(400)), "value": 1}]);
    let encoded = BASE64_STANDARD.encode(patch.to_string());
    let extra = json!({"patch": encoded, "warnings": ["theirs"], "auditAnnotations": {"k": "v"}});
    webhook.script(move |request| review::answer(request, extra.clone()));
    let mut request = review("u-1");
    request["apiVersion"] = "admission.k8s.io/v1beta1".into();

    let mut reply = sidecar.call(&post(&request)).json();
    let ours = reply["response"]["warnings"].as_array_mut().unwrap().pop().unwrap();
    let annotations = json!({"k": "v", "failopen-reason": "patch_apply"});
    let response = json!({"uid": "u-1", "allowed": true, "warnings": ["theirs"], "auditAnnotations": annotations});
    assert_eq!(
        reply,
        json!({"apiVersion": "admission.k8s.io/v1beta1", "kind": "AdmissionReview", "response": response})
    );
    let ours = ours.as_str().unwrap();
    assert!(ours.len() <= 256 && !ours.contains(char::is_control) && ours.ends_with("(missing-parent)"), "{ours}");
}

#[test]
fn what_is_not_a_review_is_never_allowed() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    let conversion = review("u").to_string().replace("AdmissionReview", "ConversionReview");
    let requests = [conversion, review("u").to_string()[..150].to_owned(), String::new()]
        .map(|body| Message::request("POST", "/x", body));
    webhook.script(|_| Message::response(500, "broken"));
    assert!(requests.iter().all(|request| sidecar.call(request).text() == "broken"));
    webhook.stop();
    assert!(requests.iter().all(|request| outcome(&sidecar.call(request)) == "errored"));
}

#[test]
fn the_deadline_follows_the_apiservers_timeout() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    webhook.script(|_| Act::Hang(Vec::new()));
    let reply = sidecar.call(&Message::request("POST", "/mutate?a=b&timeout=3s", review("u").to_string()));
    assert!(reply.text().contains("did not answer within 1.75s"), "{}", reply.text());
    wait_until("the call to be cancelled", || webhook.connections_open() == 0);
}

#[test]
fn a_caller_that_hangs_up_cancels_the_call_and_near_its_timeout_counts_as_one() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    webhook.script(|_| Act::Hang(Vec::new()));
    for (timeout, reason) in [("30s", "cancelled"), ("1s", "timeout")] {
        let mut connection = sidecar.connect();
        connection
            .write(&Message::request("POST", &format!("/mutate?timeout={timeout}"), review("u").to_string()).to_bytes())
            .unwrap();
        wait_until("the call", || webhook.take_last().is_some());
        drop(connection);
        wait_until("the call to be cancelled", || webhook.connections_open() == 0);
        sidecar.wait_for_metric("requests_total", &format!("reason=\"{reason}\""), 1.0);
    }
}

#[test]
fn listed_error_codes_are_bad_answers_under_the_rule_that_matches() {
    let webhook = Webhook::start();
    let rules = "
        - {paths: [/open], policy: Ignore}
        - {paths: [/wide/*], policy: Ignore, errorCodes: 400-499}
        - {paths: [/shut], policy: Fail}";
    let sidecar = Sidecar::start(&webhook, &[("ERROR_CODES", "500, 502-504"), ("RULES", rules)]);
    let table = [
        ("/x", 500, "errored"),
        ("/open", 503, "allowed"),
        ("/open", 501, "forwarded"),
        ("/open", 0, "forwarded"),
        ("/wide/a", 403, "allowed"),
        ("/wide/a", 500, "forwarded"),
        ("/shut", 500, "forwarded"),
    ];
    for (path, code, expected) in table {
        webhook.script(move |request| review::deny(request, code));
        assert_eq!(
            outcome(&sidecar.call(&Message::request("POST", path, review("u").to_string()))),
            expected,
            "{path} {code}"
        );
    }
    assert_eq!(sidecar.wait_for_log("/wide/a")["rule"], 1);
    assert_eq!(sidecar.get("/status").json()["faults"][1]["rule"], 0);
}

#[test]
fn checks_stop_at_the_stage_that_is_set() {
    let webhook = Webhook::start();
    let patches = [("/a/b", json!(1)), ("/metadata/labels/a", json!(1)), ("/metadata/labels/a", json!("@"))];
    for (depth, checks) in ["apply", "decode", "validate"].into_iter().enumerate() {
        let sidecar = Sidecar::start(&webhook, &[("CHECKS", checks)]);
        for (stage, (path, value)) in patches.clone().into_iter().enumerate() {
            webhook
                .script(move |request| review::patch(request, &json!([{"op": "add", "path": path, "value": value}])));
            assert_eq!(
                outcome(&sidecar.call(&post(&review("u")))) == "errored",
                stage <= depth,
                "{checks}, stage {stage}"
            );
        }
    }
}

#[test]
fn repair_mends_what_is_plain_and_never_guesses() {
    let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let remove = |path: &str| json!({"op": "remove", "path": path});
    let volume = add("/spec/volumes/-", json!({"name": "v"}));
    let limit = add("/spec/containers/0/resources/limits/cpu", json!("1"));
    let parents =
        [add("/spec/containers/0/resources", json!({})), add("/spec/containers/0/resources/limits", json!({}))];
    let table = [
        (json!([volume]), Some(json!([add("/spec/volumes", json!([])), volume]))),
        (json!([limit, remove("/metadata/labels/x")]), Some(json!([parents[0], parents[1], limit]))),
        (json!([remove("/metadata/annotations/a~1b")]), Some(json!([]))),
        (json!([add("/metadata/annotations/example.test/a", json!("b"))]), None),
        (json!([remove("/metadata/labels/example.test/a")]), None),
        (json!([add("/spec/volumes/1", json!({"name": "v"}))]), None),
        (json!([remove("/spec/containers/1")]), None),
        (json!([add("/spec/containers/1/env/-", json!({"name": "A"}))]), None),
        (json!([add("/spec/misspelt/a", json!(1))]), None),
        (json!([volume, {"op": "test", "path": "/kind", "value": "Job"}]), None),
        (json!([volume, volume]), None),
    ];
    let webhook = Webhook::start();
    let [sidecar, strict] =
        ["Inherit", "Fail"].map(|policy| Sidecar::start(&webhook, &[("REPAIR", "true"), ("POLICY", policy)]));
    for (patch, expected) in table {
        let sent = patch.clone();
        webhook.script(move |request| review::patch(request, &sent));
        let reply = sidecar.call(&post(&review("u")));
        let mended = reply.json()["response"]["patch"]
            .as_str()
            .map(|patch| serde_json::from_slice(&BASE64_STANDARD.decode(patch).unwrap()).unwrap());
        assert_eq!(
            (outcome(&reply), &mended),
            (if expected.is_some() { "repaired" } else { "errored" }, &expected),
            "{patch}"
        );
        assert_eq!(outcome(&strict.call(&post(&review("u")))), "forwarded");
    }
    sidecar.wait_for_metric("requests_total", "repaired", 3.0);
}

#[test]
fn a_rules_margin_fails_a_hung_call_before_the_callers_timeout() {
    let webhook = Webhook::start();
    webhook.script(|_| Act::Hang(Vec::new()));
    let sidecar = Sidecar::start(&webhook, &[("RULES", "[{paths: [/a], policy: Inherit, timeoutMargin: 29s}]")]);
    let reply = sidecar.call(&review::post_to("/a?timeout=30s"));
    assert!(outcome(&reply) == "errored" && reply.text().contains("within 1.5s"), "{}", reply.text());
}

#[test]
fn the_warning_names_the_webhook_by_its_service_or_else_by_the_hello() {
    let (webhook, files) = (Webhook::start(), Volume::with(&[("kubeconfig", &kubeconfig(free_port(), json!({})))]));
    webhook.script(|request| review::patch(request, &bad_patch()));
    let service = [("POLICY", "Ignore"), ("SERVICE", "mesh/injector"), ("KUBECONFIG", &files.path("kubeconfig"))];
    for (settings, name) in [(&service[..], "injector.mesh.svc/inject"), (&service[..1], "localhost/inject")] {
        let reply = Sidecar::start(&webhook, settings).call(&review::post_to("/inject?timeout=10s")).json();
        let warning = reply["response"]["warnings"][0].as_str().unwrap();
        assert!(
            warning.starts_with(&format!("failopen: dropped the webhook's patch ({name}): operation 0")),
            "{warning}"
        );
    }
}
