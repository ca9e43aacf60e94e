//! Timestamps and durations. The engine is given these; it never reads a clock.

pub use std::time::Duration;

use jiff::SignedDuration;
pub use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How far one clock is ahead of another; negative if it is behind. In JSON, a number of seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "f64", try_from = "f64")]
pub struct Shift(SignedDuration);

impl Shift {
    /// A smaller shift is the error of reading two clocks, and not a clock step.
    const SMALLEST_STEP: Duration = Duration::from_millis(100);

    /// The shift that takes `from` to `to`.
    pub fn between(from: Timestamp, to: Timestamp) -> Self {
        Self(to.duration_since(from))
    }

    /// Shifts `time`, saturating at the limits of [`Timestamp`].
    pub fn apply(self, time: Timestamp) -> Timestamp {
        time.checked_add(self.0).unwrap_or(if self.is_back() { Timestamp::MIN } else { Timestamp::MAX })
    }

    /// The shift by the same amount in the other direction.
    pub fn reversed(self) -> Self {
        Self(self.0.saturating_mul(-1))
    }

    /// Whether the shift is backwards in time.
    pub(crate) fn is_back(self) -> bool {
        self.0.is_negative()
    }

    /// Whether the shift is large enough to be a clock step, and not measurement error.
    pub fn is_step(self) -> bool {
        self.0.unsigned_abs() >= Self::SMALLEST_STEP
    }
}

impl From<Shift> for f64 {
    fn from(shift: Shift) -> Self {
        shift.0.as_secs_f64()
    }
}

impl TryFrom<f64> for Shift {
    type Error = jiff::Error;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        SignedDuration::try_from_secs_f64(seconds).map(Self)
    }
}

/// Such as `back by 1 h 0 min`.
impl std::fmt::Display for Shift {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // Rounded, or a step of an hour that was measured a microsecond short would read as 59 min 59 s.
        let millis = self.0.unsigned_abs().saturating_add(Duration::from_micros(500)).as_millis();
        let size = Duration::from_millis(millis.try_into().unwrap_or(u64::MAX));
        write!(out, "{} by {}", if self.is_back() { "back" } else { "forward" }, format_duration(size))
    }
}

/// The time from `earlier` to `later`, or zero if they are the other way round.
pub fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

/// `start` plus `span`, saturating at the latest timestamp.
pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// Formats a duration for people: `340 µs`, `1.2 s`, `6 min 4 s`.
pub fn format_duration(span: Duration) -> String {
    let seconds = span.as_secs();
    match span.as_micros() {
        0 => "0 s".to_owned(),
        micros @ 1..1_000 => format!("{micros} µs"),
        1_000..1_000_000 => format!("{:.1} ms", span.as_secs_f64() * 1e3),
        1_000_000..60_000_000 => format!("{:.1} s", span.as_secs_f64()),
        60_000_000..3_600_000_000 => format!("{} min {} s", seconds / 60, seconds % 60),
        _ => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}

/// For `#[serde(with = "seconds")]`: a [`Duration`] as a number of seconds.
pub mod seconds {
    use serde::{Deserialize, Deserializer, Serializer, de};

    use super::Duration;

    /// Serializes a duration as a number of seconds.
    pub fn serialize<S: Serializer>(span: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(span.as_secs_f64())
    }

    /// Deserializes a number of seconds as a duration.
    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_use_the_unit_that_fits() {
        for (micros, said) in
            [(0, "0 s"), (340, "340 µs"), (2_500, "2.5 ms"), (364_000_000, "6 min 4 s"), (7_260_000_000, "2 h 1 min")]
        {
            assert_eq!(format_duration(Duration::from_micros(micros)), said);
        }
    }
}
