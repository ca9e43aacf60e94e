//! Keeps the journal's times on one clock, however the wall clock is stepped.
//!
//! Within a boot, the wall time at which the machine booted changes only when the clock is stepped, and by just that
//! much. Each line carries that time, so any two lines of a boot can be put on the same clock. Nothing measures the
//! time between two boots: an earlier boot keeps its own times, and moves back only as far as it must to stay earlier.

use serde::{Deserialize, Serialize};

use crate::text::Text;
use crate::time::{Duration, Shift, Timestamp, after};

/// One reading of the node's clocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClockReading {
    /// The kernel's ID for this boot.
    pub boot: Text,
    /// The wall time of the boot: the current wall time minus the uptime.
    pub booted: Timestamp,
    /// The wall time.
    pub now: Timestamp,
    /// The offset from the judge's monotonic clock to the wall clock.
    pub to_wall: Shift,
}

/// A jump of the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockStep {
    /// When the step was noticed.
    pub at: Timestamp,
    #[serde(rename = "seconds")]
    pub by: Shift,
    /// False across a reboot, where it is only known that the clock went back at least this far.
    pub exact: bool,
}

impl std::fmt::Display for ClockStep {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let more = if self.exact { "" } else { " or more" };
        write!(out, "stepped {}{more}, as noticed at {:.0}", self.by, self.at)
    }
}

/// How the wall clock was set when a line was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ClockSetting {
    boot: Text,
    booted: Timestamp,
    /// When this boot's records begin.
    began: Timestamp,
    /// The time of the last record before `began`, by the clock of that record's boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    earlier_end: Option<Timestamp>,
}

impl ClockSetting {
    /// The state of the wall clock that `reading` shows, and any step of it since `last`. `end` is the last record's
    /// time by `last`.
    pub(super) fn after(
        last: Option<&Self>,
        end: Option<Timestamp>,
        reading: &ClockReading,
    ) -> (Self, Option<ClockStep>) {
        let step = |by: Shift, exact| by.is_step().then_some(ClockStep { at: reading.now, by, exact });
        if let Some(last) = last.filter(|last| last.boot == reading.boot) {
            let step = step(Shift::between(last.booted, reading.booted), true);
            let by = step.map(|step| step.by).unwrap_or_default();
            // A machine restored from an image keeps its boot ID, but its uptime is behind its records.
            let lead = Shift::between(reading.now, end.map_or(reading.now, |end| by.apply(end)));
            if lead.is_back() || !lead.is_step() {
                return (last.stepped(by), step);
            }
        }
        let first = Self { boot: reading.boot.clone(), booted: reading.booted, began: reading.now, earlier_end: end };
        let step = step(first.earlier_shift(), false);
        (first, step)
    }

    /// This state of the wall clock after it is stepped by `by`.
    pub(super) fn stepped(&self, by: Shift) -> Self {
        Self { booted: by.apply(self.booted), began: by.apply(self.began), ..self.clone() }
    }

    /// Whether both states of the wall clock have the same boot ID and began recording at the same uptime.
    pub(super) fn is_same_boot(&self, other: &Self) -> bool {
        let uptime = |setting: &Self| Shift::between(setting.booted, setting.began);
        self.boot == other.boot && uptime(self) == uptime(other)
    }

    /// How far the times of earlier boots are moved back, so that they end before this boot's records begin.
    pub(super) fn earlier_shift(&self) -> Shift {
        let end = self.earlier_end.map(|end| after(end, Duration::from_micros(1)));
        end.map(|end| Shift::between(end, self.began)).filter(|shift| shift.is_back()).unwrap_or_default()
    }

    /// A function that converts timestamps from this state of the wall clock to `to`, another in the same boot.
    pub(super) fn translation(&self, to: &Self) -> impl Fn(Timestamp) -> Timestamp + use<> {
        let (began, own) = (self.began, Shift::between(self.began, to.began));
        let (undo, redo) = (self.earlier_shift().reversed(), to.earlier_shift());
        // A container's start can precede this boot's first record, and is this boot's if it follows the earlier ones'.
        let earlier_end = self.earlier_end.map(|end| self.earlier_shift().apply(end));
        move |time| {
            if time >= began || earlier_end.is_none_or(|end| time > end) {
                own.apply(time)
            } else {
                redo.apply(undo.apply(time))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_before_the_first_record_follows_a_step_of_its_boot() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let reading = ClockReading { now: at(9000), booted: at(8000), ..ClockReading::default() };
        for earlier_end in [None, Some(at(1000))] {
            let ahead = ClockSetting::after(None, earlier_end, &reading).0;
            let corrected = ahead.translation(&ahead.stepped(Shift::between(at(3600), at(0))));
            assert_eq!(corrected(at(8990)), at(5390));
            assert_eq!(earlier_end.map(corrected), earlier_end);
        }
    }
}
