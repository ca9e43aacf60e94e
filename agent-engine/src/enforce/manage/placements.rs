//! The stored assignments, in the form given to the container runtime and the workloads.

use std::collections::{BTreeMap, BTreeSet};

use super::store::MemoryBinding;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, PodUid};
use crate::judge::Exemptions;
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placements {
    pub shared: CpuSet,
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
    /// For each pod in the API or the store, whether `manage` places it.
    pub managed: BTreeMap<PodUid, bool>,
    /// Decides whether `manage` places a pod that is not in `managed`.
    pub exemptions: Exemptions,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerPlacement {
    pub place: CpuPlacement,
    /// The CPUs that the container will have after an announced shrink, and when the shrink happens.
    pub coming: Option<(CpuSet, Timestamp)>,
    pub memory: Option<MemoryBinding>,
    /// The granted CPU request that this placement responds to, whether or not it could be applied.
    pub granted: Option<Quantity>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum CpuPlacement {
    #[default]
    Shared,
    Exclusive(CpuSet),
    /// The pod's shared pool: the pod set minus the CPUs of the pod's exclusive containers.
    PodPool(CpuSet),
    /// Why the container cannot be given its exclusive CPUs.
    NoRoom(Text),
}

impl Placements {
    /// The container's desired cpuset: its exclusive CPUs, its pod's pool, or else the shared pool.
    pub fn due(&self, key: &ContainerKey) -> &CpuSet {
        match self.containers.get(key).map(|placed| &placed.place) {
            Some(CpuPlacement::Exclusive(cpus) | CpuPlacement::PodPool(cpus)) => cpus,
            _ => &self.shared,
        }
    }

    pub(super) fn is_exclusive(&self, key: &ContainerKey) -> bool {
        self.containers.get(key).is_some_and(|placed| matches!(placed.place, CpuPlacement::Exclusive(_)))
    }
}
