//! What is stored, in the form in which the container runtime and the workloads are told it.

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
    /// Why no more will be decided for now.
    pub stalled: Option<Text>,
    /// The containers whose cgroups are known to have their cpusets.
    pub in_place: BTreeSet<ContainerId>,
    /// The cpusets of the others that run.
    pub out_of_place: BTreeMap<ContainerId, CpuSet>,
    /// CPUs that a shrink has freed, and that their owner has yet to leave.
    pub vacating: CpuSet,
    /// Whether each pod in the API or the store is `manage`'s to place.
    pub managed: BTreeMap<PodUid, bool>,
    /// For the pods that are in neither.
    pub exemptions: Exemptions,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerPlacement {
    pub place: CpuPlacement,
    /// The CPUs that it will have after an announced shrink, and when.
    pub coming: Option<(CpuSet, Timestamp)>,
    pub memory: Option<MemoryBinding>,
    /// The grant that this answers, whether or not it could be carried out.
    pub granted: Option<Quantity>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum CpuPlacement {
    #[default]
    Shared,
    Exclusive(CpuSet),
    /// What the exclusive containers leave of its pod's set.
    PodPool(CpuSet),
    NoRoom(Text),
}

impl Placements {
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
