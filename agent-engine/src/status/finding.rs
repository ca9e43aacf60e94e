//! Findings, and the incidents that group those with one cause.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use super::{ResizeStage, Subject, Tally};
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, Pid};
use crate::newer::named_with_other;
use crate::text::Text;
use crate::time::{Duration, Timestamp};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumIter, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    Violation,
    Advisory,
}

/// In the order that a story is told: causes before their effects.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, EnumIter, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    CpuOffline,
    PromiseMoved,
    BaselineLost,
    Unpinned,
    SizeMismatch,
    Misaligned,
    CpusetDrift,
    Overlap,
    Escape,
    Intrusion,
    CheckpointInvalid,
    RepairContested,
    ResizeRefused,
    StoreRebuilt,
    Throttled,
    IdleCpus,
    Stranded,
    LooksPinned,
    Noise,
    /// One that only a newer pinwarden knows.
    #[serde(other)]
    #[strum(disabled)]
    Other,
}

named_with_other!(FindingKind);

impl FindingKind {
    /// The severity that the kind has, except that a budget can raise `noise` to a violation.
    pub fn severity(self) -> Severity {
        if self <= Self::Intrusion { Severity::Violation } else { Severity::Advisory }
    }
}

/// The process that did something.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    pub pid: Pid,
    pub comm: Text,
    pub cgroup: CgroupPath,
    /// What it wrote, if the cause is a write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Text>,
}

impl Cause {
    /// A script is a new process for each write, so the process ID does not count.
    pub fn is_same_writer(&self, other: &Self) -> bool {
        self.comm == other.comm && self.cgroup == other.cgroup
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} (pid {}, {})", self.comm, self.pid, self.cgroup)
    }
}

/// Unique on its node, also across restarts of the agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IncidentId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    /// The container whose promise is affected.
    #[serde(flatten)]
    pub subject: Subject,
    /// The CPUs that are wrong.
    pub cpus: CpuSet,
    pub since: Timestamp,
    /// The evidence, in a sentence.
    pub message: Text,
    /// The latest cause seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Earlier, different causes, such as the other of two controllers that take turns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_causes: Vec<Cause>,
    /// The time involved, for findings about what ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Tally>,
    pub next_step: Text,
    /// Every violation is part of an incident; an advisory only if it shares a violation's cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incident: Option<IncidentId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub id: IncidentId,
    pub opened: Timestamp,
    pub closed: Option<Timestamp>,
    /// Each finding that has been part of it, as last seen; causes first.
    pub findings: Vec<Finding>,
}

/// Something that happened in one judgement, for counters, the journal and Events.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    FindingOpened(Finding),
    FindingClosed(Finding),
    IncidentOpened(Incident),
    /// It gained a finding or a cause.
    IncidentGrew(Incident),
    IncidentClosed(Incident),
    /// Given once for each bad value.
    BadAnnotation {
        pod: Subject,
        problem: Text,
    },
    ResizeReached {
        subject: Subject,
        stage: ResizeStage,
        since_request: Duration,
    },
}
