//! Where each online CPU sits in the machine.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cpuset::{Cpu, CpuSet};

/// A physical core. On a real machine this is its lowest CPU number, as kubelet has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CoreId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SocketId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NumaId(pub u32);

/// A last-level cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UncoreId(pub u32);

/// One CPU's position in the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuPlace {
    pub cpu: Cpu,
    pub core: CoreId,
    pub socket: SocketId,
    pub numa: NumaId,
    pub uncore: UncoreId,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    /// One row per online CPU, in ascending order.
    pub cpus: Vec<CpuPlace>,
    /// Every NUMA node, those without CPUs too, with its distance to each node in ascending order. May be empty.
    #[serde(default)]
    pub distances: BTreeMap<NumaId, Vec<u32>>,
}

impl Topology {
    pub fn online(&self) -> CpuSet {
        self.cpus.iter().map(|place| place.cpu).collect()
    }

    /// The NUMA nodes that have any of `cpus`.
    pub fn nodes_of(&self, cpus: &CpuSet) -> BTreeSet<NumaId> {
        self.cpus.iter().filter(|place| cpus.contains(place.cpu)).map(|place| place.numa).collect()
    }

    /// The core, socket, NUMA node and cache of `cpu`; `None` if it is not online.
    pub fn place(&self, cpu: Cpu) -> Option<&CpuPlace> {
        self.cpus.binary_search_by_key(&cpu, |place| place.cpu).ok().map(|index| &self.cpus[index])
    }

    /// The threads of each core, as kubelet counts them: CPUs over cores, rounded down.
    pub(crate) fn threads_per_core(&self) -> usize {
        self.cpus.len().checked_div(self.grouped(|place| (place.socket, place.core)).len()).unwrap_or(1)
    }

    /// For each NUMA node with CPUs, its cores that lie wholly in `cpus`.
    pub fn whole_cores(&self, cpus: &CpuSet) -> BTreeMap<NumaId, Vec<CpuSet>> {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for ((numa, ..), core) in self.grouped(|place| (place.numa, place.socket, place.core)) {
            nodes.entry(numa).or_default().extend(core.is_subset(cpus).then_some(core));
        }
        nodes
    }

    /// The CPUs of each core, socket or other unit that `unit` picks out.
    pub fn grouped<K: Ord>(&self, unit: impl Fn(&CpuPlace) -> K) -> BTreeMap<K, CpuSet> {
        let mut groups = BTreeMap::<K, CpuSet>::new();
        for place in &self.cpus {
            groups.entry(unit(place)).or_default().insert(place.cpu);
        }
        groups
    }
}
