//! Times and spans on the command line.

use agent_engine::explain::When;
use agent_engine::stalls::Period;
use agent_engine::time::{Duration, Timestamp};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;

const DAY: Duration = Duration::from_hours(24);

/// Parses a duration such as `500ms`, `5s`, `1h30m` or `7d`.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
    let span = text.parse::<jiff::Span>().and_then(|span| span.to_duration(days_are_24_hours));
    span.ok().and_then(|span| span.try_into().ok()).ok_or_else(|| "write a span such as 500ms, 5s, 1h30m or 7d".into())
}

/// A time on the command line: relative to the present, or absolute.
#[derive(Clone, Copy, Debug)]
pub enum Moment {
    Ago(Duration),
    At(Timestamp),
}

impl Moment {
    /// Resolves to a timestamp. `present` is the time of the answer, which for an agent is its last judgement.
    pub fn time(self, present: Timestamp) -> Timestamp {
        match self {
            Self::Ago(span) => present.checked_sub(span).unwrap_or_default().max(Timestamp::UNIX_EPOCH),
            Self::At(time) => time,
        }
    }
}

/// Parses a time or a duration. A time of day means its latest occurrence. With no offset it is UTC, as in the output.
pub fn parse_moment(text: &str) -> Result<Moment, &'static str> {
    moment(text.trim(), Timestamp::now())
        .ok_or("write a time such as 02:14:07 or 2026-01-05T02:14:07+01:00, or a span such as 90m")
}

/// Parses `text` as a date and time, else as a time of day up to `now`, else as a duration ago.
fn moment(text: &str, now: Timestamp) -> Option<Moment> {
    let dated = |text: &str| {
        let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        text.parse().ok().or_else(in_utc)
    };
    let of_day = || {
        // Require a colon, since a bare number would parse as an hour.
        text.get(..5).filter(|start| start.contains(':'))?.parse::<Time>().ok()?;
        let on_the_day_of = |day: Timestamp| dated(&format!("{}T{text}", TimeZone::UTC.to_datetime(day).date()));
        [now + DAY, now, now - DAY, now - 2 * DAY].into_iter().filter_map(on_the_day_of).find(|&time| time <= now)
    };
    dated(text).or_else(of_day).map(Moment::At).or_else(|| parse_span(text).ok().map(Moment::Ago))
}

/// The period that `--at` selects or, without it, `--since` and `--until`. Fails if `--at` is in the future.
pub fn when_at(at: Option<Moment>, since: Moment, until: Option<Moment>, present: Timestamp) -> anyhow::Result<When> {
    let Some(at) = at.map(|at| at.time(present)) else { return when(since, until, present) };
    anyhow::ensure!(at <= Timestamp::now(), "--at, {at:.0}, is yet to come; a time with no offset is in UTC");
    Ok(When::Around(at))
}

/// The period that `--since` and `--until` select. Fails if it would start after its end.
pub fn when(since: Moment, until: Option<Moment>, present: Timestamp) -> anyhow::Result<When> {
    let (from, to) = (since.time(present), until.map(|until| until.time(present)));
    let end = to.unwrap_or_else(|| Timestamp::now().max(present));
    anyhow::ensure!(
        from <= end,
        "--since, {from:.0}, is after the period's end, {end:.0}; a time with no offset is in UTC"
    );
    Ok(to.map_or(When::Since(from), |to| When::Between(Period { from, to })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_write_them() {
        let now = "2026-01-05T03:00:00Z".parse().unwrap();
        let read = |text| moment(text, now).map(|moment| moment.time(now));
        for (text, expected) in [
            ("90m", "2026-01-05T01:30:00Z"),
            ("02:14:07", "2026-01-05T02:14:07Z"),
            ("23:50", "2026-01-04T23:50:00Z"),
            ("21:14:07.5-05:00", "2026-01-05T02:14:07.5Z"),
            ("2026-01-03 02:14", "2026-01-03T02:14:00Z"),
            ("2026-01-03", "2026-01-03T00:00:00Z"),
            ("2026-01-03T02:14:07+01:00", "2026-01-03T01:14:07Z"),
        ] {
            assert_eq!(read(text), Some(expected.parse().unwrap()), "{text}");
        }
        assert_eq!(["", "14", "25:00", "yesterday"].map(read), [None; 4]);
    }
}
