//! Points and spans of time. The engine is handed these; it never reads a clock.

pub use std::time::Duration;

pub use jiff::Timestamp;

/// The time from `earlier` to `later`, or zero if they are the other way round.
pub fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

/// `start` plus `span`, or the end of time if that overflows.
pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// A span as people say it: `340 µs`, `1.2 s`, `6 min 4 s`.
pub fn spoken(span: Duration) -> String {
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

    pub fn serialize<S: Serializer>(span: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(span.as_secs_f64())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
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
            assert_eq!(spoken(Duration::from_micros(micros)), said);
        }
    }
}
