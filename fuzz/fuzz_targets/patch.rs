//! Any patch, on the review that its first byte picks, gets a verdict in one printable line.
#![no_main]

use failopen_fuzz::{JUDGE, REVIEWS, answer};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((pick, patch)) = input.split_first() else { return };
    let review = &REVIEWS[usize::from(*pick) % REVIEWS.len()];
    let fault = JUDGE.judge(review.as_bytes(), 200, &answer(true, patch)).unwrap().fault.unwrap_or_default();
    assert!(fault.len() <= 256 && fault.bytes().all(|byte| matches!(byte, b' '..=b'~')));
});
