//! Any journal can be reported on and resumed from.
#![no_main]

use agent_engine::journal::{History, Recorder};
use agent_engine::status::Status;
use agent_engine::time::Timestamp;

mod sealing;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut history = History::default();
    history.read(bytes);
    history.read(&bytes.split(|&byte| byte == b'\n').flat_map(sealing::sealed).collect::<Vec<_>>());
    let now = Timestamp::constant(1_800_000_000, 0);
    serde_json::to_string(&history.report(Timestamp::UNIX_EPOCH, now)).unwrap();
    let _ = history.memory();
    let mut ledger = Recorder::resume(&history);
    let records = ledger.advance(&Status { at: now, ..Status::default() }, &[]);
    records.iter().chain(&ledger.open_records()).for_each(|record| drop(record.line()));
});
