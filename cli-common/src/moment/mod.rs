//! Times, spans and time zones on the command line.

mod parse;
#[cfg(test)]
mod tests;

use agent_engine::explain::When;
use agent_engine::stalls::Period;
use agent_engine::time::Timestamp;
use agent_text::Zone;
use anyhow::{Context, Result, anyhow, ensure};
use jiff::tz::TimeZone;

pub use self::parse::{Moment, parse_span};

#[derive(Clone, Debug, clap::Args)]
pub struct ZoneFlag {
    /// The zone of the times shown, and of those typed without one: local, a name such as Europe/Berlin, or an offset
    #[arg(long, env = "PINWARDEN_TIME_ZONE", value_name = "ZONE", default_value = "UTC", value_parser = parse_zone, allow_hyphen_values = true)]
    pub time_zone: Zone,
}

impl ZoneFlag {
    /// The zone in a form that means the same on another machine.
    pub fn portable(&self) -> String {
        let Zone(zone) = &self.time_zone;
        zone.iana_name().map_or_else(|| zone.to_offset(Timestamp::now()).to_string(), String::from)
    }
}

/// Parses the time zone flag. A name comes before an abbreviation here, so that the zone CET follows summer time.
pub fn parse_zone(name: &str) -> Result<Zone, String> {
    if name == "local" {
        return TimeZone::try_system()
            .map(Zone)
            .map_err(|error| format!("this machine's time zone is not known: {error}"));
    }
    TimeZone::get(name).or_else(|_| parse::zone_called(name, Timestamp::now())).map(Zone)
}

/// The time that `--since`, `--until` and `--at` ask about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    Period { since: Moment, until: Option<Moment> },
    Around(Moment),
}

impl Asked {
    /// Parses `--since`, `--until` and `--at`. A dashboard's link gives its whole range, unless `until` ends it.
    pub fn read(since: &str, until: Option<&str>, at: Option<&str>, zone: &Zone) -> Result<Self> {
        let read = |flag: &'static str, text| {
            parse::read(text, &zone.0, Timestamp::now()).map_err(|why| anyhow!(why)).context(flag)
        };
        let first = at.map_or_else(|| read("--since", since), |at| read("--at", at))?;
        if at.is_some() && first.end.is_none() {
            return Ok(Self::Around(first.start));
        }
        let until =
            until.map(|until| read("--until", until)).transpose()?.map(|until| until.end.unwrap_or(until.start));
        let is_now = |end: &Moment| *end == Moment::Ago(std::time::Duration::ZERO);
        Ok(Self::Period { since: first.start, until: until.or(first.end).filter(|end| !is_now(end)) })
    }

    /// Resolves the period or moment asked about, counting spans back from `present`. Fails if `--at` is in the future,
    /// or if the period starts after its end, which by default is now.
    pub fn when(self, present: Timestamp) -> Result<When> {
        const HINT: &str = "a time with no zone is in --time-zone, by default UTC";
        let (since, until) = match self {
            Self::Period { since, until } => (since, until),
            Self::Around(at) => {
                let at = at.time(present);
                ensure!(at <= Timestamp::now(), "--at, {at:.0}, is yet to come; {HINT}");
                return Ok(When::Around(at));
            }
        };
        let (from, to) = (since.time(present), until.map(|until| until.time(present)));
        let end = to.unwrap_or_else(|| Timestamp::now().max(present));
        ensure!(from <= end, "--since, {from:.0}, is after the period's end, {end:.0}; {HINT}");
        Ok(to.map_or(When::Since(from), |to| When::Between(Period { from, to })))
    }

    /// The query parameters `since`, `until` and `at`, for an agent of any version. A span is sent as a span, not as a
    /// time, so that the agent counts it back by its own clock.
    pub fn parameters(self) -> [(&'static str, Option<String>); 3] {
        let text = |moment| match moment {
            Moment::Ago(span) => format!("{:.3}s", span.as_secs_f64()),
            Moment::At(time) => time.to_string(),
        };
        let (since, until, at) = match self {
            Self::Period { since, until } => (since, until, None),
            Self::Around(at) => (at, None, Some(at)),
        };
        [("since", Some(text(since))), ("until", until.map(text)), ("at", at.map(text))]
    }
}
