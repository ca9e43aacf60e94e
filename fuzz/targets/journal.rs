//! Any journal can be reported on and resumed from.
#![no_main]

use agent_engine::journal::{History, Recorder};
use agent_engine::status::Status;
use agent_engine::time::Timestamp;

/// Ends a line with its checksum, which a fuzzer would never guess.
fn sealed(content: &[u8]) -> Vec<u8> {
    let sum = content.iter().fold(0x811c_9dc5_u32, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    [content, format!(",\"sum\":\"{sum:08x}\"}}\n").as_bytes()].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut history = History::default();
    history.read(bytes);
    history.read(&bytes.split(|&byte| byte == b'\n').flat_map(sealed).collect::<Vec<_>>());
    let now = Timestamp::constant(1_800_000_000, 0);
    serde_json::to_string(&history.report(Timestamp::UNIX_EPOCH, now)).unwrap();
    let _ = history.memory();
    let mut ledger = Recorder::resume(&history);
    let records = ledger.advance(&Status { at: now, ..Status::default() }, &[]);
    records.iter().chain(&ledger.restate()).for_each(|record| drop(record.line()));
});
