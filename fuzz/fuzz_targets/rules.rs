//! Any text is refused, or is rules under which a denial with no code stays one.
#![no_main]

use failopen::harness::Judge;
use failopen_fuzz::{REVIEWS, answer};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(judge) = Judge::new(&[("FAILOPEN_RULES", text)]) else { return };
    for review in REVIEWS.iter().step_by(4) {
        assert_eq!(judge.judge(review.as_bytes(), 200, &answer(false, b"")).unwrap().outcome, "forwarded");
    }
});
