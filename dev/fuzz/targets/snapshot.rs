//! Any snapshot that is accepted can be judged, whatever its pods' annotations say.
#![no_main]

use agent_engine::judge::Snapshot;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(snapshot) = Snapshot::parse(text) {
        serde_json::to_string(&snapshot.replay()).unwrap();
    }
});
