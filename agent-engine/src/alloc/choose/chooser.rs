//! The inputs to every CPU selection: the topology, the policy options and each CPU's noise.

use std::collections::{BTreeMap, BTreeSet};

use crate::alloc::machine::{Level, Machine};
use crate::alloc::numa_mask::NumaMask;
use crate::alloc::policy::{PolicyOption, Rules};
use crate::alloc::refusal::{Reason, Refusal, cpus_phrase};
use crate::cpuset::{Cpu, CpuSet};
use crate::topology::Topology;
use crate::view::Quietness;

/// The assumed cost of one interrupt in seconds, for weighing interrupts against other noise.
const INTERRUPT_SECONDS: f64 = 5e-6;
/// Noise is compared in steps of this share of a CPU's time, so that jitter does not decide.
const NOISE_STEP: f64 = 1e-3;

#[derive(Clone, Debug)]
pub struct Chooser {
    pub(in crate::alloc) machine: Machine,
    pub(in crate::alloc) rules: Rules,
    /// The unit in which CPUs are distributed across NUMA nodes: a whole core under `full-pcpus-only`, or else 1.
    pub(in crate::alloc) group: usize,
    options: BTreeSet<PolicyOption>,
    /// Each CPU's noise in units of `NOISE_STEP`. Empty unless quiet CPUs are preferred.
    noise: BTreeMap<Cpu, u64>,
}

impl Chooser {
    /// A chooser of CPUs that follows one kubelet version's rules and policy options, on this topology.
    pub fn new(topology: &Topology, rules: Rules, options: BTreeSet<PolicyOption>) -> Self {
        Self::on(Machine::new(topology), rules, options)
    }

    /// A chooser of CPUs as [`Self::new`] makes, for a topology that is already indexed.
    pub(in crate::alloc) fn on(machine: Machine, rules: Rules, options: BTreeSet<PolicyOption>) -> Self {
        let group = if options.contains(&PolicyOption::FullPcpusOnly) { machine.average(Level::Core) } else { 1 };
        Self { machine, rules, group, options, noise: BTreeMap::new() }
    }

    /// Overrides the number of CPUs that are distributed across NUMA nodes as one unit.
    pub fn in_groups_of(self, group: usize) -> Self {
        Self { group: group.max(1), ..self }
    }

    /// Kubelet's `full-pcpus-only` check, made before any selection. `held` counts a resized container's current CPUs.
    pub fn check_whole_cores(
        &self,
        count: usize,
        held: usize,
        shared: &CpuSet,
        reserved: &CpuSet,
    ) -> Result<(), Refusal> {
        if !self.has(PolicyOption::FullPcpusOnly) {
            return Ok(());
        }
        let threads = self.machine.average(Level::Core);
        let room = held + (shared - &self.machine.widened(Level::Core, reserved)).len();
        let problem = if !count.is_multiple_of(threads) {
            format!("cores here have {threads} CPUs; ask for a multiple of {threads}")
        } else if count > room {
            format!("it can have only {room}: cores with a reserved CPU do not count")
        } else {
            return Ok(());
        };
        let message = format!("asks for {} in whole cores (full-pcpus-only), but {problem}", cpus_phrase(count));
        Err(Refusal::new(Reason::SmtAlignment, message))
    }

    /// The CPUs of the NUMA nodes in `mask`, widened to whole sockets under `align-by-socket`.
    pub(in crate::alloc) fn zone(&self, mask: NumaMask) -> CpuSet {
        let nodes = self.machine.node_ids.iter().zip(self.machine.units(Level::Numa));
        let cpus: CpuSet = nodes.filter(|(id, _)| mask.contains(**id)).map(|(_, cpus)| cpus).collect();
        if self.has(PolicyOption::AlignBySocket) { self.machine.widened(Level::Socket, &cpus) } else { cpus }
    }

    /// Turns a CPU manager policy option off.
    pub(in crate::alloc) fn turn_off(&mut self, option: PolicyOption) {
        self.options.remove(&option);
    }

    /// Whether the policy option is on.
    pub(in crate::alloc) fn has(&self, option: PolicyOption) -> bool {
        self.options.contains(&option)
    }

    /// Records each CPU's noise, so that later selections break ties toward quiet CPUs.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "clamped to a thousand steps")]
    pub(in crate::alloc) fn prefer_quiet(&mut self, quietness: &BTreeMap<Cpu, Quietness>) {
        let share = |seen: &Quietness| (seen.noise + seen.interrupts_per_second * INTERRUPT_SECONDS).clamp(0.0, 1.0);
        self.noise = quietness.iter().map(|(&cpu, seen)| (cpu, (share(seen) / NOISE_STEP).round() as u64)).collect();
    }

    /// Whether noise figures are known, so that ties are broken toward quiet CPUs.
    pub(in crate::alloc) fn prefers_quiet(&self) -> bool {
        !self.noise.is_empty()
    }

    /// The recorded noise on `cpu`, by which ties are broken.
    pub(in crate::alloc) fn noise_of(&self, cpu: Cpu) -> u64 {
        self.noise.get(&cpu).copied().unwrap_or(0)
    }

    /// The total noise on the CPUs that are in both `cpus` and `available`.
    pub(in crate::alloc) fn noise(&self, cpus: &CpuSet, available: &CpuSet) -> u64 {
        if self.prefers_quiet() { (cpus & available).iter().map(|cpu| self.noise_of(cpu)).sum() } else { 0 }
    }
}
