//! Says when a periodic job is due.

use agent_engine::time::{Duration, Timestamp, after, between};

/// Ticks come a little early or late, and a job must not slip to the next one for that.
const SLACK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Periodic {
    last: Option<Timestamp>,
}

impl Periodic {
    /// Whether `period` has passed since the last call that returned true. The first call returns true.
    pub(super) fn is_due(&mut self, period: Duration, now: Timestamp) -> bool {
        self.lap(period, now).is_some()
    }

    /// If `period` has passed since the last lap, starts another and returns the elapsed time, which is zero on the
    /// first call.
    pub(super) fn lap(&mut self, period: Duration, now: Timestamp) -> Option<Duration> {
        if self.last.is_some_and(|last| after(last, period.saturating_sub(SLACK)) > now) {
            return None;
        }
        Some(self.last.replace(now).map_or(Duration::ZERO, |last| between(last, now)))
    }

    /// How long it is until the job is due.
    pub(super) fn time_left(&self, period: Duration, now: Timestamp) -> Duration {
        self.last.map_or(Duration::ZERO, |last| between(now, after(last, period)))
    }

    /// Makes the next [`Self::is_due`] return true.
    pub(super) fn make_due(&mut self) {
        self.last = None;
    }
}
