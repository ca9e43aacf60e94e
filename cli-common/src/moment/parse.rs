//! Reads a time in the forms in which people copy one. A form that could mean two times is refused.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{Offset, TimeZone};

const LENGTH_LIMIT: usize = 16 << 10;
const EXAMPLES: &str =
    "write a time such as 02:14:07, '2026-01-05 02:14 CET' or 1767579247, a span such as 90m, or a Grafana link";
/// Layouts with a date that are not ISO 8601: those of `date`, and of logs.
const LAYOUTS: [&str; 6] = [
    "%a %b %d %H:%M:%S %Y",
    "%a %d %b %Y %I:%M:%S %p",
    "%a %b %d %I:%M:%S %p %Y",
    "%Y/%m/%d %H:%M:%S%.f",
    "%Y-%m-%d %I:%M:%S %p",
    "%Y-%m-%d %I:%M %p",
];
const LAYOUTS_OF_DAY: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
/// Manila's zone shares Los Angeles's abbreviation in the database, and not in use.
const NOT_PST: &str = "Asia/Manila";

/// A time on the command line: relative to the present, or absolute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// What one argument says. Only a link has an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Written {
    pub start: Moment,
    pub end: Option<Moment>,
}

/// Parses a duration such as `500ms`, `5s`, `1h30m` or `7d`.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
    let span = text.parse::<jiff::Span>().and_then(|span| span.to_duration(days_are_24_hours));
    span.ok().and_then(|span| span.try_into().ok()).ok_or_else(|| "write a span such as 500ms, 5s, 1h30m or 7d".into())
}

/// Parses one argument that gives a time. A time that names no zone is in `zone`, and a time of day is its latest
/// occurrence up to `now`.
pub(super) fn read(text: &str, zone: &TimeZone, now: Timestamp) -> Result<Written, String> {
    if text.len() > LENGTH_LIMIT {
        return Err("it is longer than the limit of 16 KiB".into());
    }
    let text = text.trim().trim_matches(['"', '\'', '<', '>']);
    if !text.contains('=') {
        return Ok(Written { start: moment(text, zone, now)?, end: None });
    }
    let query = text.split_once('?').map_or(text, |(_, query)| query).split('#').next().unwrap_or_default();
    let [start, end] =
        ["from", "to"].map(|name| link_time(query, name).map(|time| moment(&time, zone, now)).transpose());
    Ok(Written { start: start?.ok_or("the link has no time range; copy it with its from= and to=")?, end: end? })
}

/// Extracts one end of the time range from a Grafana link. A dashboard's has it as parameters, and Explore's in JSON.
fn link_time(query: &str, name: &str) -> Option<String> {
    let parameters = || form_urlencoded::parse(query.as_bytes());
    let in_explore = || {
        let json = parameters().find(|(key, _)| key == "panes" || key == "left")?.1;
        let state: serde_json::Value = serde_json::from_str(&json).ok()?;
        let range = state.get("range").or_else(|| state.as_object()?.values().next()?.get("range"))?;
        range[name].as_str().map(String::from)
    };
    parameters().find(|(key, _)| key == name).map(|(_, time)| time.into_owned()).or_else(in_explore)
}

/// Parses a moment, such as `now-5m`, a span ago, a Unix time or a date and time.
fn moment(text: &str, zone: &TimeZone, now: Timestamp) -> Result<Moment, String> {
    if let Some(ago) = text.strip_prefix("now") {
        let span = if ago.is_empty() {
            Some(Duration::ZERO)
        } else {
            ago.strip_prefix('-').and_then(|span| parse_span(span).ok())
        };
        // To Grafana a capital M is a month.
        return span
            .filter(|_| !ago.contains('M'))
            .map(Moment::Ago)
            .ok_or(format!("{text} is not a fixed span; give the time itself"));
    }
    if let Ok(span) = parse_span(text).or_else(|error| text.strip_suffix(" ago").map_or(Err(error), parse_span))
        && !text.contains(':')
    {
        return Ok(Moment::Ago(span));
    }
    let exact = || text.parse().ok().or_else(|| Some(jiff::fmt::rfc2822::parse(text).ok()?.timestamp()));
    // The mail format knows some abbreviations, and guesses at the rest.
    if let Some(time) = exact().filter(|_| !text.ends_with('T')) {
        return Ok(Moment::At(time));
    }
    if let Some(time) = unix_time(text.trim_start_matches('@')) {
        return time.map(Moment::At);
    }
    civil_time(text, zone, now).map(Moment::At)
}

/// Parses a Unix time; `None` unless the text is a number. Its unit follows from its digits, for any time from 2001 to
/// 2286.
fn unix_time(text: &str) -> Option<Result<Timestamp, String>> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_number = !whole.is_empty() && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    if !is_number || (whole.len() == 8 && text.parse::<Date>().is_ok()) {
        return None;
    }
    let nanoseconds = format!("{:0<19.19}", [whole, fraction].concat()).parse().ok();
    let time = nanoseconds
        .filter(|_| [10, 13, 16, 19].contains(&whole.len()))
        .and_then(|all| Timestamp::from_nanosecond(all).ok());
    Some(time.ok_or(format!(
        "{text} is ambiguous: Unix time has 10 digits in seconds and 13 in milliseconds, and a span has a unit"
    )))
}

/// Parses a date and time, or a time of day, with the zone's name or offset anywhere in it.
fn civil_time(text: &str, default: &TimeZone, now: Timestamp) -> Result<Timestamp, String> {
    let (rest, named) = split_zone(text);
    let zone = match named {
        Some(name) => zone_called(name, now)?,
        None => default.clone(),
    };
    let in_zone = |time: DateTime| {
        zone.to_ambiguous_timestamp(time)
            .unambiguous()
            .map_err(|_| format!("{time} is ambiguous, since the clocks changed then; give its offset, such as +01:00"))
    };
    let dated = rest.parse().ok().or_else(|| LAYOUTS.iter().find_map(|layout| DateTime::strptime(layout, &rest).ok()));
    if let Some(time) = dated {
        return in_zone(time);
    }
    let Some(time) = LAYOUTS_OF_DAY.iter().find_map(|layout| Time::strptime(layout, &rest).ok()) else {
        let first = rest.split([' ', ',']).next().unwrap_or_default();
        let has_day_and_month =
            first.split(['/', '.', '-']).count() == 3 && first.starts_with(|letter: char| letter.is_ascii_digit());
        return Err(if has_day_and_month && first.parse::<Date>().is_err() {
            format!("{first} is ambiguous or no date, since day and month come in either order; write it as 2026-01-05")
        } else {
            EXAMPLES.into()
        });
    };
    let local = zone.to_datetime(now);
    let day = if time <= local.time() { Ok(local.date()) } else { local.date().yesterday() };
    in_zone(day.map_err(|error| error.to_string())?.to_datetime(time))
}

/// Takes the zone out of `text`. Of an offset and an abbreviation, as Go prints both, the offset counts.
fn split_zone(text: &str) -> (String, Option<&str>) {
    let (mut rest, mut zones) = (Vec::new(), Vec::new());
    for word in text.split([' ', '[', ']', '(', ')']).filter(|word| !word.is_empty()) {
        let is_word = |known: &str| known.split(' ').any(|one| word.trim_end_matches(',').eq_ignore_ascii_case(one));
        let is_calendar = is_word("am pm mon tue wed thu fri sat sun jan feb mar apr may jun jul aug sep oct nov dec");
        // An offset or a Z can be attached to the time.
        let attached = word.find(':').and_then(|colon| Some(colon + word[colon..].find(['+', '-', 'Z', 'z'])?));
        if !is_calendar && !word.starts_with(|letter: char| letter.is_ascii_digit()) {
            zones.push(word);
        } else {
            let (time, zone) = word.split_at(attached.unwrap_or(word.len()));
            rest.push(time.trim_end_matches(','));
            zones.extend(Some(zone).filter(|zone| !zone.is_empty()));
        }
    }
    let is_zoned_time = zones.len() <= 2 && !rest.is_empty();
    if is_zoned_time { (rest.join(" "), zones.first().copied()) } else { (text.into(), None) }
}

/// A zone by its offset, its abbreviation or its name, such as `+01:00`, `UTC+1`, `CET` or `Europe/Berlin`.
pub(super) fn zone_called(name: &str, now: Timestamp) -> Result<TimeZone, String> {
    let upper = name.to_ascii_uppercase();
    let signed = ["UTC", "GMT", "Z"].iter().find_map(|prefix| upper.strip_prefix(prefix)).unwrap_or(&upper);
    if signed.is_empty() && !name.is_empty() {
        return Ok(TimeZone::UTC);
    }
    if let Some((sign, digits)) = signed.split_at_checked(1).filter(|(sign, _)| ["+", "-"].contains(sign)) {
        let padding = if digits.split(':').next().is_some_and(|hours| hours.len() == 1) { "0" } else { "" };
        let zone = jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(format!("{sign}{padding}{digits}"));
        return zone.map_err(|_| format!("{name} is no offset; write one such as +01:00"));
    }
    match Vec::from_iter(offsets_abbreviated(&upper, now)).as_slice() {
        [] => TimeZone::get(name)
            .map_err(|_| format!("no time zone is called {name}; write one such as Europe/Berlin or +01:00")),
        &[offset] => Ok(TimeZone::fixed(offset)),
        several => {
            let offsets: Vec<_> = several.iter().map(ToString::to_string).collect();
            Err(format!(
                "{name} is ambiguous, since it stands for the offsets {}; write the offset or a name such as Asia/Kolkata",
                offsets.join(" and ")
            ))
        }
    }
}

/// The offsets that go by `abbreviation` anywhere, in winter or in summer.
fn offsets_abbreviated(abbreviation: &str, now: Timestamp) -> BTreeSet<Offset> {
    let is_abbreviation = abbreviation.len() <= 5 && abbreviation.bytes().all(|byte| byte.is_ascii_alphabetic());
    let names = jiff::tz::db().available().filter(|name| is_abbreviation && name.as_str() != NOT_PST);
    let seasons = [0, 91, 182, 273].map(|days| now.checked_sub(Duration::from_hours(24 * days)).unwrap_or(now));
    let offsets = names.filter_map(|name| TimeZone::get(name.as_str()).ok()).flat_map(|zone| {
        seasons.map(|time| {
            Some(zone.to_offset_info(time))
                .filter(|info| info.abbreviation().eq_ignore_ascii_case(abbreviation))
                .map(|info| info.offset())
        })
    });
    offsets.flatten().collect()
}
