//! The things that the agent reads, and whether each can be read.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de};
use strum::EnumIter;

use crate::newer::{self, named_with_other};
use crate::text::Text;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, EnumIter, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Checkpoint,
    /// The API server.
    Pods,
    Cgroups,
    Topology,
    KubeletConfig,
    AllocatedState,
    PodResources,
    LogLinks,
    SchedulerProbes,
    MigrationProbes,
    WriteProbes,
    /// Cgroup creation, removal and membership, and exec.
    LifecycleProbes,
    Journal,
    /// `/proc/stat`.
    CpuTimes,
    /// `/proc/interrupts`.
    Interrupts,
    /// The owners' CFS quotas and memory pressure, and the packets steered to their CPUs.
    OwnerCounters,
    /// The container runtime's plugin socket. It applies only to `manage`.
    Nri,
    /// Kubelet's record of the devices that it gave each container.
    Devices,
    /// The memory that each NUMA node has left. It applies only to `manage`.
    NumaMemory,
    /// The NUMA nodes on which the owners' memory is.
    OwnerMemory,
    /// Who sends IPIs to promised CPUs.
    IpiProbes,
    /// Who queues kernel work for promised CPUs, and which work runs there.
    WorkProbes,
    /// How long interrupts on promised CPUs take. It applies only while that is asked for.
    InterruptProbes,
    /// The files of stalls.
    StallJournal,
    /// The DRA CPU driver's CDI files, joined with the pod-resources API. It applies only where the driver is found.
    DraDriverCpu,
    /// The NRI topology-aware policy's cache. It applies only where the policy is found.
    NriTopologyAware,
    /// Down while the search for allocators fails, or finds one that pinwarden cannot work beside.
    Allocators,
    /// The `schedstat` counters of owners' threads, and their exits, stops and freezes.
    ThreadProbes,
    /// Who sets the affinity masks of owners' threads.
    AffinityProbes,
    /// perf's count of SMIs. It applies only where the CPU has one.
    SmiCounter,
    /// One that only a newer pinwarden knows.
    #[serde(other)]
    #[strum(disabled)]
    Other,
}

named_with_other!(Source);

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "state", content = "reason")]
pub enum SourceState {
    Up,
    /// With the cause, and what to do about it.
    Down(Text),
}

/// A state that only a newer pinwarden knows is not `Up`.
impl<'de> Deserialize<'de> for SourceState {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Written {
            state: Text,
            reason: Option<Text>,
        }
        let Written { state, reason } = Written::deserialize(reader)?;
        Ok(if state.raw() == "up" { Self::Up } else { Self::Down(reason.unwrap_or(state)) })
    }
}

/// Deserializes the sources' states. Unknown ones merge into `other`, which is down if any of them is, and names them.
pub(crate) fn sources<'de, D: Deserializer<'de>>(reader: D) -> Result<BTreeMap<Source, SourceState>, D::Error> {
    let mut states = BTreeMap::new();
    for (name, state) in BTreeMap::<Text, SourceState>::deserialize(reader)? {
        let source = newer::variant(&name).map_err(de::Error::custom)?;
        let merged = states.entry(source).or_insert(SourceState::Up);
        let SourceState::Down(reason) = state else { continue };
        let label = if source == Source::Other && name.raw() != "other" { format!("{name}: ") } else { String::new() };
        let earlier =
            if let SourceState::Down(earlier) = merged { format!("{}; ", earlier.raw()) } else { String::new() };
        *merged = SourceState::Down(format!("{earlier}{label}{}", reason.raw()).into());
    }
    Ok(states)
}
