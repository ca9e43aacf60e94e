//! How runs and migrations are counted.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use crate::time::{Duration, seconds};

/// A sum of stretches of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    #[serde(rename = "seconds", with = "seconds")]
    pub time: Duration,
    pub count: u64,
    #[serde(rename = "longest_seconds", with = "seconds")]
    pub longest: Duration,
}

impl Tally {
    /// The count, total and longest of a single duration.
    pub fn of(time: Duration) -> Self {
        Self { time, count: 1, longest: time }
    }

    /// Adds another count, total and longest to this one.
    pub fn add(&mut self, other: Self) {
        self.time = self.time.saturating_add(other.time);
        self.count = self.count.saturating_add(other.count);
        self.longest = self.longest.max(other.longest);
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumIter, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MigrationScope {
    Inside,
    CrossNuma,
    Outside,
}
