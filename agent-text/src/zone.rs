//! Shows times in the reader's time zone.

use std::fmt;

use agent_engine::time::Timestamp;
use jiff::tz::TimeZone;

#[derive(Clone, Debug)]
pub struct Zone(pub TimeZone);

impl Zone {
    pub const UTC: Self = Self(TimeZone::UTC);

    /// Formats a time in this zone as RFC 3339, which takes a precision and can be pasted back into a command.
    pub(crate) fn at(&self, time: Timestamp) -> impl fmt::Display + use<> {
        let offset = self.0.to_offset(time);
        fmt::from_fn(move |out| {
            if offset.is_zero() {
                fmt::Display::fmt(&time, out)
            } else {
                fmt::Display::fmt(&time.display_with_offset(offset), out)
            }
        })
    }

    /// Formats a date and time in this zone, such as `2026-01-05 02:14:07`.
    pub(crate) fn dated(&self, time: Timestamp) -> String {
        self.0.to_datetime(time).strftime("%F %T").to_string()
    }

    /// The time of day, with its date unless that is the date of `near`.
    pub(crate) fn clock(&self, time: Timestamp, near: Timestamp) -> String {
        let local = self.0.to_datetime(time);
        if local.date() == self.0.to_datetime(near).date() {
            local.strftime("%T").to_string()
        } else {
            self.dated(time)
        }
    }

    /// The zone's abbreviation at `time`, such as `CET`.
    pub(crate) fn name(&self, time: Timestamp) -> String {
        self.0.to_offset_info(time).abbreviation().to_owned()
    }

    /// Formats a period in this zone, such as `2026-01-05 02:13:07 to 02:15:07 CET`.
    pub(crate) fn period(&self, from: Timestamp, to: Timestamp) -> String {
        let (first, last) = (self.name(from), self.name(to));
        let first = if first == last { String::new() } else { format!(" {first}") };
        format!("{}{first} to {} {last}", self.dated(from), self.clock(to, from))
    }
}
