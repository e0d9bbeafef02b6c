//! Seeded properties, over random settings and damaged input.

use failopen::harness::{self, Judge};
use fastrand::Rng;
use serde_json::json;

use crate::support::http::Message;
use crate::support::review::{self, bad_patch, outcome, padded, post};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::Webhook;
use crate::support::{cases, repository};

const RULES: &[&str] = &[
    "",
    "[{policy: Ignore}]",
    "[{paths: [/*], operations: ['*'], resources: ['*/*'], policy: Ignore}]",
    "[{finalizerRemoval: false, objectSelector: {matchLabels: {app: web}}, policy: Ignore}]",
    "[{namespaces: [shop], policy: Fail}, {policy: Ignore}]",
];

/// A no, as well or as badly made as chance has it.
fn denial(random: &mut Rng, uid: &str) -> Message {
    let allowed = random
        .choice([
            r#""allowed":false"#,
            r#""allowed":null"#,
            r#""allowed":"true""#,
            r#""allowed":true,"allowed":false"#,
            r#""Allowed":true"#,
        ])
        .unwrap();
    let patch = review::patch(&post(&review::review(uid)), &bad_patch()).json()["response"]["patch"].take();
    let extras = [
        format!(r#""uid":"{uid}""#),
        r#""status":{"code":500}"#.into(),
        r#""warnings":7"#.into(),
        format!(r#""patch":{patch}"#),
        r#""patchType":"JSONPatch""#.into(),
    ];
    let mut members: Vec<_> = extras.into_iter().filter(|_| random.bool()).chain([allowed.to_owned()]).collect();
    random.shuffle(&mut members);
    let head = random
        .choice([
            "",
            r#""kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","#,
            r#""kind":1,"#,
            r#""response":null,"#,
        ])
        .unwrap();
    let body = format!(
        r#"{}{{{head}"response":{{{}}}}}"#,
        random.choice(["", "", " \n", "\u{feff}"]).unwrap(),
        members.join(",")
    );
    let body = if allowed.ends_with("false") { body + random.choice(["", "", "}", "{}"]).unwrap() } else { body };
    let reply = Message::response(random.choice([200, 200, 201, 400, 403, 500]).unwrap(), body);
    if random.bool() { reply.with("transfer-encoding", "chunked") } else { reply }
}

#[test]
fn no_settings_without_error_codes_turn_a_denial_into_an_allow() {
    let (webhook, mut random) = (Webhook::start(), Rng::with_seed(4));
    let choices: [(&str, &[&str]); 9] = [
        ("POLICY", &["Ignore", "Ignore", "Inherit", "Fail"]),
        ("RULES", RULES),
        ("CHECKS", &["apply", "decode", "validate"]),
        ("REPAIR", &["true", "false"]),
        ("TIMEOUT", &["", "1m"]),
        ("TIMEOUT_MARGIN", &["", "0", "5s"]),
        ("MAX_BODY", &["", "100", "2Ki"]),
        ("MAX_BUFFERED", &["", "1", "600"]),
        ("WORKERS", &["1", "2"]),
    ];
    for _ in 0..60 {
        let settings = choices.map(|(name, values)| (name, *random.choice(values).unwrap()));
        let sidecar = Sidecar::start(&webhook, &settings);
        let mut connection = sidecar.connect();
        for _ in 0..50 {
            let sent = denial(&mut random, "u");
            let reply = sent.clone();
            webhook.script(move |_| reply.clone());
            let got = connection.call(&post(&padded("u", random.choice([0, 0, 4000]).unwrap()))).unwrap();
            assert_eq!((got.status(), got.text()), (sent.status(), sent.text()), "{settings:?}");
            assert_eq!(outcome(&got), "forwarded");
        }
    }
}

fn damaged(random: &mut Rng, text: &str) -> String {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        match random.u8(..3) {
            0 if bytes.len() > 1 => drop(bytes.remove(at)),
            1 => bytes.insert(at, *random.choice(b"{}[]\":,-&*#\\/~0e \n").unwrap()),
            _ => bytes[at] = *random.choice(text.as_bytes()).unwrap(),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn a_damaged_patch_or_envelope_gets_a_verdict_that_quotes_no_value() {
    let (mut random, judge) = (Rng::with_seed(5), Judge::new(&[("FAILOPEN_REPAIR", "true")]).unwrap());
    let patches: Vec<_> = cases::read().into_iter().map(|case| case.patch).filter(|patch| patch.len() < 1000).collect();
    let mut review = review::review("u");
    review["request"]["object"]["spec"]["containers"][0]["env"] = json!([{"name": "hunter2", "value": "hunter2"}]);
    let (request, mut faults) = (post(&review), 0);
    for _ in 0..30_000 {
        let patch = random.choice(&patches).unwrap();
        let answer = if random.bool() {
            review::patch(&request, &damaged(&mut random, patch)).text()
        } else {
            damaged(&mut random, &review::patch(&request, patch).text())
        };
        let fault = judge.judge(&request.body, 200, answer.as_bytes()).unwrap().fault.unwrap_or_default();
        assert!(!fault.contains("hunter2") && !fault.contains(char::is_control), "{fault}");
        faults += usize::from(!fault.is_empty());
    }
    assert!(faults > 10_000, "only {faults}");
}

#[test]
fn damaged_rules_are_refused_by_name_or_can_be_used() {
    let (mut random, request, mut used) = (Rng::with_seed(6), post(&review::review("u")), 0);
    for _ in 0..10_000 {
        let rules = *random.choice(&RULES[1..]).unwrap();
        match Judge::new(&[("FAILOPEN_RULES", &damaged(&mut random, rules))]) {
            Ok(judge) => {
                let verdict = judge.judge(&request.body, 200, &review::deny(&request, 500).body).unwrap();
                assert_eq!(verdict.outcome, "forwarded");
                used += 1;
            }
            Err(error) => assert!(error.starts_with("FAILOPEN_RULES: "), "{error}"),
        }
    }
    assert!((300..9000).contains(&used), "{used} could be used");
}

#[test]
fn whatever_inject_takes_it_can_repeat_and_undo() {
    let (mut random, mut injected) = (Rng::with_seed(7), 0);
    let manifests = ["operator", "chart"]
        .map(|name| std::fs::read_to_string(repository(&format!("tests/manifests/{name}.yaml"))).unwrap());
    for round in 0..3000 {
        injected += usize::from(
            harness::inject_round_trip(&damaged(&mut random, &manifests[round % 2]), round % 4 > 1).unwrap(),
        );
    }
    assert!(injected > 300, "only {injected}");
}
