//! The apiserver's recorded verdicts and the rules' cases, with no apiserver.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use failopen::harness::Judge;
use serde_json::Value;

use crate::support::http::Message;
use crate::support::sidecar::Sidecar;
use crate::support::webhook::{Act, Webhook};
use crate::support::{cases, repository, review};

/// The apiserver gave its verdicts with no other webhook to complete a patch.
pub fn judge_alone() -> Judge {
    Judge::new(&[("FAILOPEN_DROP_HAZARDS", "incomplete")]).unwrap()
}

pub fn lines(file: &str) -> Vec<Value> {
    std::fs::read_to_string(repository(file)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn expected(case: &Value, policy: &str) -> &'static str {
    let name = case["name"].as_str().unwrap();
    // A patch that is no list blocks on 1.29, though later versions count it as a failed call.
    let blocks =
        case["verdict"] == "blocked" || name.ends_with("/patch-is-object") || name.ends_with("/patch-is-not-json");
    let fails = case["verdict"] == "call-failed" && !name.contains("/deny");
    match policy {
        "Ignore" if blocks || fails => "allowed",
        "Inherit" if blocks => "errored",
        _ if case["status"] == 0 => "errored",
        _ => "forwarded",
    }
}

#[test]
fn recorded_answers_get_what_each_policy_owes_them() {
    let (webhook, mut wrong) = (Webhook::start(), Vec::new());
    // These need a cluster's schema, and have their like in the second tier.
    let needs_cluster = |case: &Value| case["name"].as_str().unwrap().starts_with("schema-custom/");
    let recorded: Vec<_> =
        lines("tests/cases/recorded.jsonl").into_iter().filter(|case| !needs_cluster(case)).collect();
    assert_eq!(recorded.len(), 262);
    for policy in ["Ignore", "Inherit", "Fail"] {
        let sidecar = Sidecar::start(&webhook, &[("POLICY", policy), ("DROP_HAZARDS", "incomplete")]);
        let mut connection = sidecar.connect();
        for case in &recorded {
            let text = |field: &str| case[field].as_str().unwrap();
            let sent = Message::response(
                case["status"].as_u64().unwrap() as u16,
                BASE64_STANDARD.decode(text("response_base64")).unwrap(),
            );
            let sent = case["headers"]
                .as_object()
                .unwrap()
                .iter()
                .fold(sent, |sent, (name, value)| sent.with(name, value.as_str().unwrap()));
            let reply = sent.clone();
            webhook.script(move |_| if reply.status() == 0 { Act::Close(Vec::new()) } else { reply.clone().into() });

            let got = connection.call(&Message::request("POST", text("path"), text("request"))).unwrap();
            assert_eq!(webhook.take_last().unwrap().text(), text("request"));
            got.header("connection").inspect(|_| connection = sidecar.connect());
            let outcome = review::outcome(&got);
            if outcome != expected(case, policy)
                || (outcome == "forwarded" && (got.status(), &got.body) != (sent.status(), &sent.body))
            {
                wrong.push(format!("{} under {policy}: {outcome}", text("name")));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn each_rule_holds_on_both_sides_of_its_edge() {
    let reviews = lines("tests/cases/reviews.jsonl").into_iter();
    let reviews: HashMap<_, _> =
        reviews.map(|line| (line["subject"].as_str().unwrap().to_owned(), review::post(&line["review"]))).collect();
    let judge = judge_alone();
    let disagreement = |case: &cases::Case| {
        let request =
            reviews.get(&case.subject).expect("a new subject needs its review recorded: see docs/development.md");
        case.disagreement(
            judge.judge(&request.body, 200, &review::patch(request, &case.patch).body).unwrap().fault.as_deref(),
        )
    };
    // The schema rules need a cluster, and so run only in the second tier.
    let wrong: Vec<_> =
        cases::read().iter().filter(|case| !case.rule.starts_with("schema-")).filter_map(disagreement).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_create_gets_the_same_verdict_in_outline_as_in_whole() {
    let (judge, mut compared) = (judge_alone(), 0);
    let patches: Vec<_> = cases::read().into_iter().map(|case| case.patch).filter(|patch| patch.len() < 2000).collect();
    let workload = std::fs::read_to_string(repository("benches/workloads/inject.request.json")).unwrap();
    let reviews = lines("tests/cases/reviews.jsonl").into_iter().map(|mut line| line["review"].take());
    for review in reviews.chain([serde_json::from_str(&workload).unwrap()]) {
        let request = review::post(&review);
        // Only the apiserver's own spelling is read in outline.
        let respelt = request.text().replacen(r#""operation":"CREATE""#, r#""operation": "CREATE""#, 1);
        for patch in patches.iter().filter(|_| respelt != request.text()) {
            let answer = review::patch(&request, patch).body;
            let [outline, whole] =
                [&request.body, respelt.as_bytes()].map(|body| judge.judge(body, 200, &answer).unwrap().fault);
            assert_eq!(outline, whole, "{patch}");
            compared += 1;
        }
    }
    assert!(compared > 5000, "only {compared}");
}

#[test]
fn of_several_faults_the_same_one_is_always_named() {
    let line = lines("tests/cases/reviews.jsonl").into_iter().find(|line| line["subject"] == "pod:finalize").unwrap();
    let (request, judge) = (review::post(&line["review"]), Judge::new(&[]).unwrap());
    let patch = r#"[{"op":"add","path":"/spec/containers/0/resources","value":{"limits":{"memory":1,"cpu":9}}}]"#;
    for _ in 0..30 {
        let fault = judge.judge(&request.body, 200, &review::patch(&request, &patch).body).unwrap().fault.unwrap();
        assert!(fault.starts_with("operation 0 at /spec/containers/0/resources/limits/cpu:"), "{fault}");
    }
}
