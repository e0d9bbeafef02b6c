//! Whatever inject takes, it can repeat without a change, and undo.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(broken) = failopen::harness::inject_round_trip(text, text.len() % 2 == 0) {
        panic!("{broken}");
    }
});
