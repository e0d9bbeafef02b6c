//! Whatever inject takes, it can repeat without a change, and undo.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(broken) = failopen::harness::inject_round_trip(text, text.len().is_multiple_of(2)) {
        panic!("{broken}");
    }
});
