//! Every kind of finding, and its severity.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use crate::newer::named_with_other;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumIter, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    Violation,
    Advisory,
}

/// The kinds of finding, in the order that they are shown: causes before their effects.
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
    StartedUnplaced,
    SizeMismatch,
    Misaligned,
    CpusetDrift,
    Overlap,
    Escape,
    ThreadPinsLost,
    Intrusion,
    CheckpointInvalid,
    RepairContested,
    NoRoom,
    ResizeRefused,
    ReservedMismatch,
    TopologyUnpublished,
    StoreRebuilt,
    Throttled,
    IdleCpus,
    RemoteMemory,
    RemoteDevice,
    BusySibling,
    KernelWorkStarved,
    ShieldContested,
    ShieldIncomplete,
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
    /// Whether this kind of finding is about an event, and so outlasts it by `--clear-after`. A finding about a state
    /// clears with the state.
    pub(crate) fn is_event(self) -> bool {
        matches!(self, Self::Escape | Self::Intrusion | Self::Noise | Self::PromiseMoved)
    }

    /// Whether this kind of finding can slow a container whose promise holds.
    pub(crate) fn hinders(self) -> bool {
        matches!(self, Self::Throttled | Self::IdleCpus | Self::RemoteMemory | Self::RemoteDevice | Self::BusySibling)
    }

    /// What this kind of finding means, in words that name nobody, for a tenant's report. Each violation needs its own.
    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::CpuOffline => "a promised CPU went offline",
            Self::PromiseMoved => "its promise moved while it ran",
            Self::BaselineLost => "it lost CPUs that it started with",
            Self::Unpinned => "it had no exclusive CPUs",
            Self::StartedUnplaced => "it started before it had its CPUs",
            Self::SizeMismatch => "it had another number of CPUs than it was granted",
            Self::Misaligned => "its CPUs were not aligned as the node's policy asks",
            Self::CpusetDrift => "its cpuset was not its promise",
            Self::Overlap => "another container was allowed on its CPUs",
            Self::ThreadPinsLost => "its threads lost their pins",
            Self::Escape => "it ran outside its promise",
            Self::Intrusion => "another container ran on its CPUs",
            Self::Noise => "the host used its CPUs",
            _ => "the operator has the details",
        }
    }

    /// The default severity of this kind of finding. The judge can raise a `noise` finding above it when the noise
    /// exceeds a budget.
    pub fn severity(self) -> Severity {
        if self <= Self::Intrusion { Severity::Violation } else { Severity::Advisory }
    }
}
