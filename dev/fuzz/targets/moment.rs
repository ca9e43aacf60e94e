//! Any time, span or link on the command line is refused, or read.
#![no_main]

use agent_engine::time::Timestamp;
use jiff::tz::TimeZone;

#[path = "../../../cli-common/src/moment/parse.rs"]
mod parse;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let now = Timestamp::now();
    if let Ok(written) = parse::read(text, &TimeZone::UTC, now) {
        written.start.time(now);
    }
});
