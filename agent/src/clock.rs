//! The agent's one clock.

use std::sync::LazyLock;

use agent_engine::time::{Duration, Timestamp, after};
use rustix::time::{ClockId, clock_gettime};

/// The wall time at which the monotonic clock read zero, fixed at first use so that a step of the wall clock
/// neither ends a settle window early nor holds it open.
static ORIGIN: LazyLock<Timestamp> = LazyLock::new(|| Timestamp::now().checked_sub(monotonic()).unwrap_or_default());

pub fn now() -> Timestamp {
    from_monotonic(monotonic())
}

/// The clock that the probes read.
pub fn monotonic() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

pub fn from_monotonic(reading: Duration) -> Timestamp {
    after(*ORIGIN, reading)
}
