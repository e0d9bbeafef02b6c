//! No quantity overflows, and none exceeds itself.
#![no_main]

use failopen_fuzz::{JUDGE, REVIEWS, answer};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let review = REVIEWS
        .iter()
        .find(|review| review.contains(r#""name":"web""#) && review.contains(r#""resource":"pods""#))
        .unwrap();
    let resources = json!({"requests": {"cpu": text}, "limits": {"cpu": text}});
    let patch = json!([{"op": "add", "path": "/spec/containers/0/resources", "value": resources}]).to_string();
    let fault = JUDGE.judge(review.as_bytes(), 200, &answer(true, patch.as_bytes())).unwrap().fault;
    assert!(!fault.is_some_and(|fault| fault.contains("request-above-limit")));
});
