//! Merging kubelet's settings never panics. Each line is a JSON file or else an argument.
#![no_main]

use agent_engine::kubelet::settings::{Flags, Settings};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (mut settings, mut flags) = (Settings::default(), Flags::default());
    for line in text.lines() {
        match serde_json::from_str(line) {
            Ok(document) => drop(settings.add_file(document)),
            Err(_) => flags.0.push(line.into()),
        }
    }
    settings.add_flags(&flags);
    let _ = settings.config();
});
