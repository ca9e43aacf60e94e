//! Any text is read as amounts of memory, or refused.
#![no_main]

#[path = "../../../agent/src/sources/numa_text.rs"]
mod numa_text;

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(numa_text::kibibytes(text, "MemFree:").is_err() || text.contains("MemFree:"));
    if let Ok(nodes) = numa_text::by_node(text, "anon") {
        assert!(nodes.len() <= text.matches(" N").count());
    }
});
