//! Any file of stalls can be reported on, and any store of the shield or mask of CPUs is read or refused.
#![no_main]

use agent_engine::cpu_mask;
use agent_engine::enforce::ShieldStore;
use agent_engine::journal::ClockReading;
use agent_engine::stalls::{Period, StallReport, WatchRecords};
use agent_engine::time::{Shift, Timestamp};

mod sealing;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let now = Timestamp::constant(1_800_000_000, 0);
    let mut records = WatchRecords::default();
    records.read(&bytes.split(|&byte| byte == b'\n').flat_map(sealing::sealed).collect::<Vec<_>>());
    records.settle(&ClockReading { boot: "b".into(), booted: Timestamp::UNIX_EPOCH, now, to_wall: Shift::default() });
    let report = StallReport::new(&records, Period { from: Timestamp::UNIX_EPOCH, to: now }, |_| true);
    assert!(report.acquittal().is_none() || report.stalls.is_empty());
    serde_json::to_string(&report).unwrap();

    let _ = ShieldStore::decode(&sealing::sealed(bytes));
    if let Some(cpus) = str::from_utf8(bytes).ok().and_then(cpu_mask::parse) {
        assert_eq!(cpu_mask::parse(&cpu_mask::format(&cpus)), Some(cpus));
    }
});
