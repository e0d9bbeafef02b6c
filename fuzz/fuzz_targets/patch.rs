//! Any patch, on the review that its first byte picks, gets a verdict in one printable line, and the same verdict
//! whether the review is read in outline or in whole.
#![no_main]

use failopen_fuzz::{JUDGE, REVIEWS, answer};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((pick, patch)) = input.split_first() else { return };
    let (review, answer) = (&REVIEWS[usize::from(*pick) % REVIEWS.len()], answer(true, patch));
    let judge = |review: &str| JUDGE.judge(review.as_bytes(), 200, &answer).unwrap().fault.unwrap_or_default();
    let fault = judge(review);
    assert!(fault.len() <= 256 && fault.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    // Only the apiserver's own spelling is read in outline.
    assert_eq!(fault, judge(&review.replacen(r#""operation":"CREATE""#, r#""operation": "CREATE""#, 1)));
});
