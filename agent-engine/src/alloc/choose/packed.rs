//! Packed CPU selection: whole NUMA nodes and sockets, then caches, then whole cores, then single CPUs.
//! Each comes from the unit with the fewest free CPUs, so that large free areas stay whole.

use super::chooser::Chooser;
use crate::alloc::machine::{Level, Machine};
use crate::alloc::policy::{PolicyOption, Rules};
use crate::cpuset::{Cpu, CpuSet};

/// The state of one packed selection.
pub(super) struct Packer<'a> {
    chooser: &'a Chooser,
    machine: &'a Machine,
    available: CpuSet,
    /// The CPUs that a resize keeps, plus those taken so far.
    held: CpuSet,
    need: usize,
    /// Whether this is a resize, which prefers units where it already has CPUs. An admission does not.
    resizing: bool,
}

impl<'a> Packer<'a> {
    /// Starts a selection from `pool`. `kept` is the CPUs that a resize keeps, or `None` for an admission.
    pub(super) fn new(chooser: &'a Chooser, pool: &CpuSet, kept: Option<&CpuSet>) -> Self {
        let held = kept.cloned().unwrap_or_default();
        Self { chooser, machine: &chooser.machine, available: pool - &held, held, need: 0, resizing: kept.is_some() }
    }

    /// Takes `need` more CPUs, or all that are available if fewer, and returns them with the kept ones.
    pub(super) fn pack(mut self, need: usize) -> CpuSet {
        self.need = need;
        for level in self.machine.hierarchy() {
            self.take_whole(level);
        }
        if self.chooser.has(PolicyOption::PreferAlignCpusByUncorecache) {
            self.take_by_cache();
        }
        if self.chooser.has(PolicyOption::DistributeCpusAcrossCores) {
            self.take_singles(Self::spread_order);
        } else {
            self.take_whole(Level::Core);
            self.take_singles(Self::packed_order);
        }
        self.held
    }

    /// The units of `level` with available CPUs, in order of preference: by parent, then by rank within the parent.
    pub(super) fn order(&self, level: Level) -> Vec<usize> {
        let Some(parent) = self.machine.parent(level) else {
            return self.ranking(level, &self.available, self.resizing);
        };
        let children = |unit| self.ranking(level, &self.available_in(parent, unit), self.resizing);
        let mut order: Vec<usize> = self.order(parent).into_iter().flat_map(children).collect();
        // At admission, a cache that spans two nodes gets a turn under each.
        if self.resizing || level != Level::Cache {
            let mut listed = vec![false; self.machine.units(level).len()];
            order.retain(|&unit| !std::mem::replace(&mut listed[unit], true));
        }
        order
    }

    /// The sockets, NUMA nodes, caches or cores with CPUs in `among`: fewest free first, then quietest. `held_first`
    /// puts those with CPUs already kept or taken first.
    fn ranking(&self, level: Level, among: &CpuSet, held_first: bool) -> Vec<usize> {
        let mut units = self.machine.touched(level, among);
        units.sort_by_cached_key(|&unit| {
            let cpus = &self.machine.units(level)[unit];
            let apart = held_first && !cpus.intersects(&self.held);
            (apart, cpus.count_common(&self.available), self.chooser.noise(cpus, &self.available))
        });
        units
    }

    /// The free CPUs in one socket, NUMA node, cache or core.
    fn available_in(&self, level: Level, unit: usize) -> CpuSet {
        &self.machine.units(level)[unit] & &self.available
    }

    /// Whether a socket, NUMA node, cache or core counts as entirely free. In a resize, the container's own CPUs count
    /// as free.
    fn is_whole(&self, level: Level, unit: usize) -> bool {
        let cpus = &self.machine.units(level)[unit];
        let available = cpus.count_common(&self.available);
        match level {
            _ if self.resizing => available + cpus.count_common(&self.held) == cpus.len(),
            Level::Numa | Level::Cache => available == cpus.len(),
            Level::Socket | Level::Core => available == self.machine.average(level),
        }
    }

    /// Moves `cpus` from the available set into the selection.
    fn take(&mut self, cpus: &CpuSet) {
        self.need -= cpus.len();
        self.available -= cpus;
        self.held |= cpus;
    }

    /// Takes entirely free units of `level`, in order of preference, as long as they fit the remaining need.
    fn take_whole(&mut self, level: Level) {
        if self.need > 0 {
            self.take_whole_of(level, self.order(level));
        }
    }

    /// Takes each of `units` that is entirely free and fits the remaining need.
    fn take_whole_of(&mut self, level: Level, units: Vec<usize>) {
        for unit in units {
            if self.need > 0 && self.is_whole(level, unit) {
                let cpus = self.available_in(level, unit);
                if cpus.len() <= self.need {
                    self.take(&cpus);
                }
            }
        }
    }

    /// For `prefer-align-cpus-by-uncorecache`: takes whole caches, then tries to fit the remainder in one cache.
    fn take_by_cache(&mut self) {
        if self.resizing {
            self.take_whole(Level::Cache);
        }
        for cache in self.order(Level::Cache) {
            if self.resizing {
                self.complete_cores(cache);
            } else if self.need >= self.machine.average(Level::Cache) {
                self.take_whole(Level::Cache);
            }
            if self.need == 0 {
                return;
            }
            self.finish_within(cache);
        }
    }

    /// Takes the free SMT siblings of the CPUs already selected in `cache`.
    fn complete_cores(&mut self, cache: usize) {
        if self.machine.average(Level::Core) > 1 {
            let held_here = &self.machine.units(Level::Cache)[cache] & &self.held;
            self.take_whole_of(Level::Core, self.machine.touched(Level::Core, &held_here));
        }
    }

    /// Takes the cache's lowest cores if they meet the need exactly.
    fn finish_within(&mut self, cache: usize) {
        let threads = self.machine.average(Level::Core);
        let cores = self.machine.touched(Level::Core, &self.available_in(Level::Cache, cache));
        let lowest = cores.into_iter().take(self.need.div_ceil(threads));
        let mut offer =
            &lowest.map(|core| &self.machine.units(Level::Core)[core]).collect::<CpuSet>() & &self.available;
        if self.need % 2 == 1 && threads > 1 && offer.len() > self.need {
            offer = offer.iter().take(offer.len() - 1).collect();
        }
        if offer.len() == self.need {
            self.take(&offer);
        }
    }

    /// Meets the remaining need with single CPUs, in the given order.
    fn take_singles(&mut self, order: fn(&Self) -> Vec<Cpu>) {
        if self.need > 0 {
            self.take(&order(self).into_iter().take(self.need).collect());
        }
    }

    /// The available CPUs core by core, so that SMT siblings are taken together.
    fn packed_order(&self) -> Vec<Cpu> {
        self.order(Level::Core)
            .into_iter()
            .flat_map(|core| self.quietest_first(&self.available_in(Level::Core, core)))
            .collect()
    }

    /// The available CPUs in the order of `distribute-cpus-across-cores`, socket by socket.
    fn spread_order(&self) -> Vec<Cpu> {
        let within = |socket| {
            let available = self.available_in(Level::Socket, socket);
            if self.chooser.rules == Rules::V1_36 && !self.resizing {
                return available.iter().collect::<Vec<_>>();
            }
            let cores = self.ranking(Level::Core, &available, false).into_iter();
            let threads = |core: usize| self.quietest_first(&(&self.machine.units(Level::Core)[core] & &available));
            let mut rounds: Vec<(usize, Cpu)> = cores.flat_map(|core| threads(core).into_iter().enumerate()).collect();
            rounds.sort_by_key(|(round, _)| *round);
            rounds.into_iter().map(|(_, cpu)| cpu).collect()
        };
        self.order(Level::Socket).into_iter().flat_map(within).collect()
    }

    /// Sorts a core's CPUs: quietest first, then lowest.
    fn quietest_first(&self, cpus: &CpuSet) -> Vec<Cpu> {
        let mut cpus: Vec<Cpu> = cpus.iter().collect();
        cpus.sort_by_key(|&cpu| self.chooser.noise_of(cpu));
        cpus
    }
}
