//! A time in which one owner's CPUs were watched for stalls: how closely, and what was seen.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::Display;

use super::disturbances::Disturbances;
use crate::cpuset::CpuSet;
use crate::time::{Duration, Timestamp, seconds};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    /// Every stall between these two times is here, or in a later watch if it had not ended. They are equal if nothing
    /// is covered.
    pub from: Timestamp,
    pub until: Timestamp,
    pub cpus: CpuSet,
    #[serde(rename = "threshold_seconds", with = "seconds")]
    pub threshold: Duration,
    pub not_seen: BTreeSet<NotSeen>,
    #[serde(flatten)]
    pub seen: Disturbances,
}

impl Watch {
    /// Maps the times of the watched period and its stalls through `to`: from the steady clock to the wall clock, or
    /// across a step of that.
    pub(crate) fn retime(&mut self, to: &impl Fn(Timestamp) -> Timestamp) {
        (self.from, self.until) = (to(self.from), to(self.until));
        self.seen.stalls.iter_mut().for_each(|stall| stall.retime(to));
    }
}

/// What could have slowed the owner, and was not looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum NotSeen {
    /// How long interrupts took.
    #[strum(to_string = "how long interrupts took")]
    Interrupts,
    #[strum(to_string = "the number of interrupts")]
    InterruptCounts,
    #[strum(to_string = "who sent IPIs")]
    IpiSenders,
    #[strum(to_string = "who queued kernel work")]
    WorkSenders,
    #[strum(to_string = "CFS throttling")]
    Throttling,
    #[strum(to_string = "where its memory and devices are")]
    Locality,
    #[strum(to_string = "busy siblings")]
    Siblings,
    /// The kernel's count of run queue waits, without which nothing is acquitted.
    #[strum(to_string = "how long its threads waited")]
    Waits,
    #[strum(to_string = "whether it was frozen or stopped")]
    Halts,
    #[strum(to_string = "idle time and steal")]
    Steal,
    #[strum(to_string = "memory reclaim")]
    Reclaim,
    #[strum(to_string = "steered packets")]
    Packets,
    /// cgroup v1's freezer has no tracepoint.
    #[strum(to_string = "freezes of under 2 s")]
    ShortFreezes,
    /// How long SMIs and NMIs take. No probe can time these.
    #[strum(to_string = "time in firmware")]
    Firmware,
    #[serde(other)]
    #[strum(to_string = "something that only a newer pinwarden knows")]
    Other,
}

impl NotSeen {
    /// Whether this blind spot rules out an acquittal.
    pub fn bars_acquittal(self) -> bool {
        matches!(
            self,
            Self::InterruptCounts
                | Self::Throttling
                | Self::Siblings
                | Self::Waits
                | Self::Halts
                | Self::Steal
                | Self::Other
        )
    }
}
