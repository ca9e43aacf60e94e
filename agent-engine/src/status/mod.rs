//! What the judge concludes: the shapes that `status`, `check`, the metrics and the journal are built from.

mod finding;
mod resize;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

pub use self::finding::{Cause, Change, Finding, FindingKind, Incident, IncidentId, Severity};
pub use self::resize::{Resize, ResizeStage, ResizeState, StageReached};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, ContainerName, Namespace, NodeName, PodName, PodUid};
use crate::kubelet::config::CpuPolicy;
use crate::newer;
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::{Duration, Shift, Timestamp, seconds};
use crate::topology::Topology;
use crate::view::{Mode, Source, SourceState};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub node: NodeName,
    pub mode: Mode,
    pub at: Timestamp,
    /// Kubelet's CPU policy, if it is known.
    #[serde(deserialize_with = "newer::or_none")]
    pub policy: Option<CpuPolicy>,
    pub shared: CpuSet,
    pub reserved: CpuSet,
    /// The running containers that have a promise, or should have one.
    pub containers: Vec<ContainerStatus>,
    /// The active findings, violations first.
    pub findings: Vec<Finding>,
    #[serde(deserialize_with = "crate::view::sources")]
    pub sources: BTreeMap<Source, SourceState>,
    /// Why promises cannot be verified at present; empty when they can.
    pub blind: Vec<Text>,
    pub topology: Topology,
}

impl Status {
    /// The same status with each time moved by `shift`, as from the judge's steady clock to the wall clock.
    pub fn shifted(mut self, shift: Shift) -> Self {
        let stages = self.containers.iter_mut().flat_map(|one| &mut one.resizes).flat_map(|resize| &mut resize.stages);
        let findings = self.findings.iter_mut().map(|finding| &mut finding.since);
        for time in stages.map(|reached| &mut reached.at).chain(findings).chain([&mut self.at]) {
            *time = shift.apply(*time);
        }
        self
    }
}

/// The container that something is about. All fields are empty when it is about the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Subject {
    pub namespace: Namespace,
    pub pod: PodName,
    pub container: ContainerName,
    /// Kubelet's UID, which tells apart pods that had the same name.
    pub pod_uid: PodUid,
}

impl Subject {
    pub fn is_node(&self) -> bool {
        *self == Self::default()
    }

    pub fn key(&self) -> ContainerKey {
        ContainerKey { pod: self.pod_uid.clone(), container: self.container.clone() }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_node() {
            return out.pad("the node");
        }
        out.pad(&format!("{}/{}/{}", self.namespace, self.pod, self.container))
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display, EnumIter, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Held,
    Settling,
    Broken,
    #[default]
    Unknown,
    /// The operator asked for this container not to be judged.
    Exempt,
}

/// A verdict that only a newer pinwarden knows is `Unknown` to this one.
impl<'de> Deserialize<'de> for Verdict {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        let name = Text::deserialize(reader)?;
        let mut known = <Self as strum::IntoEnumIterator>::iter();
        Ok(known.find(|&verdict| name.raw() == <&str>::from(verdict)).unwrap_or(Self::Unknown))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    #[serde(flatten)]
    pub subject: Subject,
    pub id: ContainerId,
    pub verdict: Verdict,
    /// Why the verdict is settling, unknown or exempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text>,
    pub promise: CpuSet,
    pub baseline: CpuSet,
    pub effective: CpuSet,
    /// The CPU request that kubelet granted.
    pub granted: Option<Quantity>,
    pub effect: Effect,
    /// The latest resizes, oldest first.
    pub resizes: Vec<Resize>,
}

/// What happened on a container's CPUs since the agent first saw it, across its restarts and while settling too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Effect {
    /// Time that the owner ran outside its promise.
    pub escaped: Tally,
    /// Time that others ran on its promise.
    pub foreign: BTreeMap<ForeignClass, Tally>,
    pub migrations: BTreeMap<MigrationScope, u64>,
    /// The largest sources of noise, largest first.
    pub noise: Vec<NoiseShare>,
}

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
pub enum ForeignClass {
    Container,
    /// Pause containers, runtime helpers, and containers that are still starting.
    Sandbox,
    Host,
    Kernel,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NoiseKind {
    Unit,
    Sandbox,
    KernelThread,
    Interrupt,
    /// One that only a newer pinwarden knows.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoiseShare {
    pub kind: NoiseKind,
    pub name: Text,
    /// The kernel counts interrupts by source but does not time them, so theirs has only a count.
    #[serde(flatten)]
    pub tally: Tally,
}
