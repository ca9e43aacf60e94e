//! What the judge concludes: the shapes that `status`, `check`, the metrics and the journal are built from.

mod finding;
mod resize;
mod stalls;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Deserializer, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

pub use self::finding::{Change, Finding, Incident, IncidentId};
pub(crate) use self::resize::StageReached;
pub use self::resize::{Resize, ResizeState};
pub use self::stalls::StallStatus;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, NodeName};
use crate::kubelet::config::CpuPolicy;
pub use crate::model::{Authority, Cause, FindingKind, MigrationScope, ResizeStage, Severity, Subject, Tally};
use crate::model::{Mode, Source, SourceState};
use crate::newer;
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::{Duration, Shift, Timestamp};
use crate::topology::Topology;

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
    /// The CPUs that could still be promised, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free: Option<CpuSet>,
    /// The running containers that have a promise, or should have one.
    pub containers: Vec<ContainerStatus>,
    /// The active findings, violations first.
    pub findings: Vec<Finding>,
    /// When each open incident began.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub incidents_opened: BTreeMap<IncidentId, Timestamp>,
    #[serde(deserialize_with = "crate::model::sources")]
    pub sources: BTreeMap<Source, SourceState>,
    /// Why promises cannot be verified at present; empty when they can.
    pub blind: Vec<Text>,
    /// The sources whose failure is among those reasons.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub blind_sources: BTreeSet<Source>,
    /// Whether the agent has stopped judging, so that all of this is out of date.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    pub topology: Topology,
}

impl Status {
    /// The agent judges about once a second. A judgement older than this proves nothing about the present.
    pub const STALE_AFTER: Duration = Duration::from_secs(30);

    /// Withdraws every verdict, for a status that is older than [`Self::STALE_AFTER`].
    pub fn into_stale(mut self) -> Self {
        let reason =
            Text::from(format!("the agent has not judged the node for over {} s", Self::STALE_AFTER.as_secs()));
        for container in self.containers.iter_mut().filter(|container| container.verdict != Verdict::Exempt) {
            (container.verdict, container.reason) = (Verdict::Unknown, Some(reason.clone()));
        }
        self.blind.insert(0, reason);
        Self { stale: true, ..self }
    }

    /// Whether promises could not be verified even with a sound checkpoint of kubelet's.
    pub fn is_blind_beyond_checkpoint(&self) -> bool {
        let by_checkpoint = usize::from(self.blind_sources.contains(&Source::Checkpoint));
        self.blind.len().max(self.blind_sources.len()) > by_checkpoint
    }

    /// Moves each time in the status by `shift`, as from the judge's steady clock to the wall clock.
    pub fn shifted(mut self, shift: Shift) -> Self {
        let stages = self.containers.iter_mut().flat_map(|one| &mut one.resizes).flat_map(|resize| &mut resize.stages);
        for time in
            stages.map(|reached| &mut reached.at).chain(self.incidents_opened.values_mut()).chain([&mut self.at])
        {
            *time = shift.apply(*time);
        }
        for stalls in self.containers.iter_mut().filter_map(|one| one.stalls.as_mut()) {
            stalls
                .worst
                .iter_mut()
                .chain(&mut stalls.last)
                .chain(&mut stalls.ongoing)
                .for_each(|stall| stall.retime(&|time| shift.apply(time)));
        }
        for finding in &mut self.findings {
            finding.retime(&|time| shift.apply(time));
        }
        self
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

impl Verdict {
    /// The order in which verdicts need a person's attention.
    pub const WORST_FIRST: [Self; 5] = [Self::Broken, Self::Unknown, Self::Settling, Self::Held, Self::Exempt];

    /// The worst of these verdicts, if there are any.
    pub fn worst(verdicts: impl IntoIterator<Item = Self>) -> Option<Self> {
        verdicts.into_iter().max_by_key(|verdict| verdict.badness())
    }

    /// A sort key that is higher for a worse verdict.
    pub fn badness(self) -> impl Ord {
        std::cmp::Reverse(Self::WORST_FIRST.iter().position(|&verdict| verdict == self))
    }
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
    /// Who made the promise. An older agent does not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority: Option<Authority>,
    pub baseline: CpuSet,
    pub effective: CpuSet,
    /// The CPU request that kubelet granted.
    pub granted: Option<Quantity>,
    pub effect: Effect,
    /// The latest resizes, oldest first.
    pub resizes: Vec<Resize>,
    /// `None` while its CPUs are not watched for stalls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalls: Option<StallStatus>,
    /// When the container started, for the journal.
    #[serde(skip)]
    pub started: Option<Started>,
    /// Its pod, whose labels the journal keeps.
    #[serde(skip)]
    pub pod: Option<std::sync::Arc<crate::pod::Pod>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Started {
    /// While the agent ran, at this time on its steady clock.
    Seen(Timestamp),
    /// Before that, at this wall time by the pod's status.
    Reported(Timestamp),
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
