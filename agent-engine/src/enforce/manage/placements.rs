//! The stored assignments, in the form given to the container runtime and the workloads.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::store::{MemoryBinding, Store};
use crate::cgroup_path::QosSlice;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, PodUid};
use crate::judge::Exemptions;
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placements {
    pub shared: CpuSet,
    /// Every CPU that is assigned to a container or a pod set.
    pub promised: CpuSet,
    /// The `QoS` slices that confine their pods to the shared pool, or that have a write pending.
    pub slices: BTreeMap<QosSlice, SliceState>,
    /// The containers of Guaranteed pods whose place has been decided and, if it is not the shared pool, stored.
    pub containers: BTreeMap<ContainerKey, ContainerPlacement>,
    /// Why no new placements are being decided for now.
    pub stalled: Option<Text>,
    /// The containers whose cgroups are known to have their desired cpusets.
    pub in_place: BTreeSet<ContainerId>,
    /// The effective cpusets of the running containers that are not `in_place`.
    pub out_of_place: BTreeMap<ContainerId, CpuSet>,
    /// CPUs that a shrink has freed, and that their owner has yet to leave.
    pub vacating: CpuSet,
    /// Promised CPUs that a neighbour has yet to leave.
    pub crowded: CpuSet,
    /// For each pod in the API or the store, whether `manage` places it.
    pub managed: BTreeMap<PodUid, bool>,
    /// Decides whether `manage` places a pod that is not in `managed`.
    pub exemptions: Exemptions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerPlacement {
    pub place: CpuPlacement,
    /// The CPUs that the container will have after an announced shrink, and when the shrink happens.
    pub coming: Option<(CpuSet, Timestamp)>,
    pub memory: Option<MemoryBinding>,
    /// The granted CPU request that this placement responds to, whether or not it could be applied.
    pub granted: Option<Quantity>,
    /// A growth waits for the runtime, or a change is not stored yet.
    pub is_changing: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CpuPlacement {
    #[default]
    Shared,
    Exclusive(CpuSet),
    /// The pod's shared pool: the pod set minus the CPUs of the pod's exclusive containers.
    PodPool(CpuSet),
    /// Why the container cannot be given its exclusive CPUs.
    NoRoom(Text),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SliceState {
    Confined,
    Changing,
}

impl Placements {
    /// The placements that follow from the store alone, which is all that is known while the agent is down.
    pub fn stored(store: &Store, exemptions: Exemptions) -> Self {
        let exclusive =
            store.exclusive.iter().map(|(key, own)| (key.clone(), CpuPlacement::Exclusive(own.cpus.clone())));
        let pooled = store.pooled().map(|(key, cpus)| (key, CpuPlacement::PodPool(cpus.clone())));
        let placed = |(key, place): (ContainerKey, _)| {
            let memory = store.memory.get(&key).cloned();
            (key, ContainerPlacement { place, memory, ..ContainerPlacement::default() })
        };
        let managed = store.pods().into_iter().map(|uid| (uid.clone(), true));
        Self {
            shared: store.shared.clone(),
            promised: store.assigned(),
            containers: exclusive.chain(pooled).map(placed).collect(),
            managed: managed.chain(store.left_alone.iter().map(|uid| (uid.clone(), false))).collect(),
            exemptions,
            ..Self::default()
        }
    }

    /// The container's desired cpuset: its exclusive CPUs, its pod's pool, or else the shared pool.
    pub fn due(&self, key: &ContainerKey) -> &CpuSet {
        match self.containers.get(key).map(|placed| &placed.place) {
            Some(CpuPlacement::Exclusive(cpus) | CpuPlacement::PodPool(cpus)) => cpus,
            _ => &self.shared,
        }
    }

    /// Whether any container of the pod has CPUs in the store.
    pub(super) fn has_cpus(&self, pod: &PodUid) -> bool {
        self.containers.keys().any(|key| key.pod == *pod && *self.due(key) != self.shared)
    }

    /// Whether the container has exclusive CPUs.
    pub(super) fn is_exclusive(&self, key: &ContainerKey) -> bool {
        self.containers.get(key).is_some_and(|placed| matches!(placed.place, CpuPlacement::Exclusive(_)))
    }
}
