//! Any text is read as counts of the wanted CPUs' interrupts, or refused.
#![no_main]

#[path = "../../../agent/src/sources/interrupts_text.rs"]
mod interrupts_text;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let wanted = "1-3".parse().expect("a CPU list");
    for row in interrupts_text::parse(text, &wanted).into_iter().flatten() {
        assert!(row.count > 0 && wanted.contains(row.cpu));
    }
});
