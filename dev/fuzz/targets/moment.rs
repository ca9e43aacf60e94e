//! Any time or span on the command line is refused, or gives a period.
#![no_main]

use agent_engine::time::Timestamp;

#[path = "../../../cli-common/src/moment.rs"]
mod moment;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (Ok(read), now) = (moment::parse_moment(text), Timestamp::now()) else { return };
    for at in [None, Some(read)] {
        if let Ok(when) = moment::when_at(at, read, None, now) {
            assert!(when.period(now).from <= Timestamp::now());
        }
    }
});
