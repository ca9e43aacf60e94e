//! A topology indexed for allocation: the CPUs of each unit, and the units of each CPU.

use std::collections::BTreeMap;

use crate::cpuset::{Cpu, CpuSet};
use crate::topology::{NumaId, Topology};

/// A level of the CPU topology. A unit is one NUMA node, socket, last-level cache or core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Numa,
    Socket,
    Cache,
    Core,
}

/// The indexed topology. A unit is identified by its index within its level, in ascending order of ID.
#[derive(Clone, Debug)]
pub(super) struct Machine {
    pub online: CpuSet,
    /// The NUMA nodes that have CPUs.
    pub node_ids: Vec<NumaId>,
    pub distances: BTreeMap<NumaId, Vec<u32>>,
    units: [Vec<CpuSet>; 4],
    units_of_cpu: Vec<[usize; 4]>,
}

impl Machine {
    /// Indexes the topology's CPUs by socket, NUMA node, cache and core.
    pub(super) fn new(topology: &Topology) -> Self {
        let nodes = topology.grouped(|place| place.numa);
        let node_ids = nodes.keys().copied().collect();
        let units: [Vec<CpuSet>; 4] = [
            nodes.into_values().collect(),
            topology.grouped(|place| place.socket).into_values().collect(),
            topology.grouped(|place| place.uncore).into_values().collect(),
            topology.grouped(|place| place.core).into_values().collect(),
        ];
        let online = topology.online();
        let mut units_of_cpu = vec![[0; 4]; online.iter().last().map_or(0, |cpu| cpu.index() + 1)];
        for (level, units) in units.iter().enumerate() {
            for (unit, cpus) in units.iter().enumerate() {
                cpus.iter().for_each(|cpu| units_of_cpu[cpu.index()][level] = unit);
            }
        }
        Self { online, node_ids, distances: topology.distances.clone(), units, units_of_cpu }
    }

    /// The CPUs of each socket, NUMA node, cache or core, as `level` says.
    pub(super) fn units(&self, level: Level) -> &[CpuSet] {
        &self.units[level as usize]
    }

    /// The sockets, NUMA nodes, caches or cores that hold any of `cpus`, in ascending order.
    pub(super) fn touched(&self, level: Level, cpus: &CpuSet) -> Vec<usize> {
        let unit_of = |cpu: Cpu| self.units_of_cpu[cpu.index()][level as usize];
        let mut units: Vec<usize> = (cpus & &self.online).iter().map(unit_of).collect();
        units.dedup();
        units.sort_unstable();
        units.dedup();
        units
    }

    /// Widens `cpus` to whole sockets, NUMA nodes, caches or cores.
    pub(super) fn widened(&self, level: Level, cpus: &CpuSet) -> CpuSet {
        self.touched(level, cpus).into_iter().map(|unit| &self.units(level)[unit]).collect()
    }

    /// The CPUs in each socket, NUMA node, cache or core, rounded down. Kubelet uses this average even where they
    /// differ in size.
    pub(super) fn average(&self, level: Level) -> usize {
        (self.online.len() / self.units(level).len().max(1)).max(1)
    }

    /// Whether the cores have different numbers of threads.
    pub(super) fn has_uneven_cores(&self) -> bool {
        self.units(Level::Core).array_windows().any(|[one, next]| one.len() != next.len())
    }

    /// The NUMA and socket levels, outermost first.
    pub(super) fn hierarchy(&self) -> [Level; 2] {
        if self.units(Level::Socket).len() >= self.units(Level::Numa).len() {
            [Level::Numa, Level::Socket]
        } else {
            [Level::Socket, Level::Numa]
        }
    }

    /// The level that contains `level`; `None` for the outermost.
    pub(super) fn parent(&self, level: Level) -> Option<Level> {
        let [outer, inner] = self.hierarchy();
        match level {
            Level::Core => Some(inner),
            Level::Cache => Some(Level::Numa),
            Level::Numa | Level::Socket => (level == inner).then_some(outer),
        }
    }
}
