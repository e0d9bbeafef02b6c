//! What the fuzz targets share.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use failopen::harness::Judge;
use serde_json::{Value, json};

pub static JUDGE: LazyLock<Judge> =
    LazyLock::new(|| Judge::new(&[("FAILOPEN_POLICY", "Ignore"), ("FAILOPEN_REPAIR", "true")]).unwrap());

/// Real reviews, each with the uid `u`.
pub static REVIEWS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let review = |line: &str| {
        let mut review = serde_json::from_str::<Value>(line).unwrap()["review"].take();
        review["request"]["uid"] = "u".into();
        review.to_string()
    };
    include_str!("../tests/cases/reviews.jsonl").lines().map(review).collect()
});

pub fn answer(allowed: bool, patch: &[u8]) -> Vec<u8> {
    let response =
        json!({"uid": "u", "allowed": allowed, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch)});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}).to_string().into()
}
