//! What a container has lost to stalls.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Account, AccountSlice, CulpritClass, Stall, Tally, Watch};
use crate::text::Text;
use crate::time::{Duration, seconds};

/// One container's stalls and account, totalled since the agent first saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StallStatus {
    #[serde(rename = "threshold_seconds", with = "seconds")]
    pub threshold: Duration,
    /// Whether the threshold is the pod's, and not the node's.
    pub own_threshold: bool,
    pub interrupts_timed: bool,
    /// Why interrupts are not timed, though the pod asks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_timed_because: Option<Text>,
    /// The stalls that have ended.
    pub stalled: Tally,
    /// Time taken from it while it was runnable, in stretches no longer than the threshold.
    #[serde(rename = "shorter_seconds", with = "seconds")]
    pub shorter: Duration,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worst: Option<Stall>,
    /// The stall that ended last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<Stall>,
    /// The longest stall that has not ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ongoing: Option<Stall>,
    pub account: Account,
    /// `account.waited` by the class of its culprit.
    #[serde(skip)]
    pub waits: BTreeMap<CulpritClass, Duration>,
    /// The account that this judgement closed, if it had a sample.
    #[serde(skip)]
    pub latest_slice: Option<AccountSlice>,
    /// This judgement's part, for the journal and the metrics.
    #[serde(skip)]
    pub latest: Option<Watch>,
}

impl StallStatus {
    /// All the time in which the container was runnable and did not have a CPU of its promise.
    pub fn lost(&self) -> Duration {
        let ongoing = self.ongoing.as_ref().map(|stall| stall.length).unwrap_or_default();
        self.stalled.time.saturating_add(self.shorter).saturating_add(ongoing)
    }

    /// The longest stall, ended or not.
    pub fn longest(&self) -> Option<&Stall> {
        self.worst.iter().chain(&self.ongoing).max_by_key(|stall| stall.length)
    }
}
