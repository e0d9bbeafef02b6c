//! Whatever another parser reads as a denial is forwarded.
#![no_main]

use failopen_fuzz::{JUDGE, REVIEWS};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let denies = serde_json::from_slice::<Value>(body).is_ok_and(|answer| answer["response"]["allowed"] == false);
    for status in [200, 500] {
        let judgement = JUDGE.judge(REVIEWS[0].as_bytes(), status, body).unwrap();
        assert!(!denies || judgement.outcome == "forwarded");
    }
    // The same bytes as a request.
    JUDGE.judge(body, 200, &failopen_fuzz::answer(true, br#"[{"op":"add","path":"/spec/a","value":1}]"#));
});
