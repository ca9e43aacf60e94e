//! Picks a number of CPUs out of a pool, by whichever method the policy options select.

use std::collections::{BTreeMap, BTreeSet};

use super::distributed::distribute;
use super::machine::{Level, Machine};
use super::mask::NumaMask;
use super::packed::Packer;
use super::policy::{PolicyOption, Rules};
use super::refusal::{Caveats, Reason, Refusal, cpus_phrase};
use crate::cpuset::{Cpu, CpuSet};
use crate::topology::Topology;
use crate::view::Quietness;

/// What an interrupt is taken to cost, as a share of a second, for weighing interrupts against other noise.
const INTERRUPT_SECONDS: f64 = 5e-6;
/// Noise is compared in steps of this share of a CPU's time, so that jitter does not decide.
const NOISE_STEP: f64 = 1e-3;

#[derive(Clone, Debug)]
pub struct Chooser {
    pub(super) machine: Machine,
    pub(super) rules: Rules,
    /// How many CPUs are distributed together.
    pub(super) group: usize,
    options: BTreeSet<PolicyOption>,
    /// Empty unless ties go to quiet CPUs.
    noise: BTreeMap<Cpu, u64>,
}

impl Chooser {
    pub fn new(topology: &Topology, rules: Rules, options: BTreeSet<PolicyOption>) -> Self {
        Self::on(Machine::new(topology), rules, options)
    }

    pub(super) fn on(machine: Machine, rules: Rules, options: BTreeSet<PolicyOption>) -> Self {
        let group = if options.contains(&PolicyOption::FullPcpusOnly) { machine.average(Level::Core) } else { 1 };
        Self { machine, rules, group, options, noise: BTreeMap::new() }
    }

    pub fn in_groups_of(self, group: usize) -> Self {
        Self { group: group.max(1), ..self }
    }

    /// Returns `count` CPUs: those `kept` by a resize (`None` at admission), and the rest from `pool`. A distribution
    /// uses at least `floor` NUMA nodes where the rules provide for that.
    pub fn take(
        &self,
        pool: &CpuSet,
        kept: Option<&CpuSet>,
        count: usize,
        floor: usize,
        caveats: &mut Caveats,
    ) -> Result<CpuSet, Refusal> {
        let held = kept.cloned().unwrap_or_default();
        let pool = &(pool & &self.machine.online) - &held;
        let need = count.saturating_sub(held.len());
        if need == 0 {
            return Ok(held);
        }
        if need > pool.len() {
            return Err(shortage(need, held.len(), &pool));
        }
        let spread = self.has(PolicyOption::DistributeCpusAcrossNuma);
        let distributed = if spread { distribute(self, &pool, kept, count, floor, caveats) } else { None };
        distributed.unwrap_or_else(|| Ok(Packer::new(self, &pool, kept).pack(need)))
    }

    /// Like [`take`](Self::take), but first as many as possible from the nodes of `mask`.
    pub fn take_aligned(
        &self,
        pool: &CpuSet,
        kept: Option<&CpuSet>,
        count: usize,
        mask: Option<NumaMask>,
        caveats: &mut Caveats,
    ) -> Result<CpuSet, Refusal> {
        let held = kept.map_or(0, CpuSet::len);
        let Some(mask) = mask.filter(|_| count <= held + pool.len()) else {
            return self.take(pool, kept, count, 0, caveats);
        };
        let zone = &self.zone(mask) & pool;
        let aligned = self.take(&zone, kept, count.min(held + zone.len()), mask.len(), caveats)?;
        if kept.is_some() {
            return self.take(pool, Some(&aligned), count, 0, caveats);
        }
        Ok(&aligned | &self.take(&(pool - &aligned), None, count - aligned.len(), 0, caveats)?)
    }

    /// The check that `full-pcpus-only` makes before any choice. `held` is what a resized container has already.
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

    /// The CPUs that count as aligned with `mask`.
    pub(super) fn zone(&self, mask: NumaMask) -> CpuSet {
        let nodes = self.machine.node_ids.iter().zip(self.machine.units(Level::Numa));
        let cpus: CpuSet = nodes.filter(|(id, _)| mask.contains(**id)).map(|(_, cpus)| cpus).collect();
        if self.has(PolicyOption::AlignBySocket) { self.machine.widened(Level::Socket, &cpus) } else { cpus }
    }

    pub(super) fn turn_off(&mut self, option: PolicyOption) {
        self.options.remove(&option);
    }

    pub(super) fn has(&self, option: PolicyOption) -> bool {
        self.options.contains(&option)
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "clamped to a thousand steps")]
    pub(super) fn prefer_quiet(&mut self, quietness: &BTreeMap<Cpu, Quietness>) {
        let share = |seen: &Quietness| (seen.noise + seen.interrupts_per_second * INTERRUPT_SECONDS).clamp(0.0, 1.0);
        self.noise = quietness.iter().map(|(&cpu, seen)| (cpu, (share(seen) / NOISE_STEP).round() as u64)).collect();
    }

    pub(super) fn prefers_quiet(&self) -> bool {
        !self.noise.is_empty()
    }

    pub(super) fn noise_of(&self, cpu: Cpu) -> u64 {
        self.noise.get(&cpu).copied().unwrap_or(0)
    }

    /// The noise on those of `cpus` that are `available`.
    pub(super) fn noise(&self, cpus: &CpuSet, available: &CpuSet) -> u64 {
        if self.prefers_quiet() { (cpus & available).iter().map(|cpu| self.noise_of(cpu)).sum() } else { 0 }
    }
}

fn shortage(need: usize, held: usize, pool: &CpuSet) -> Refusal {
    let beyond = if held == 0 { String::new() } else { format!(" beyond the {held} that it keeps") };
    let free = match pool.len() {
        0 => "none is free".to_owned(),
        1 => format!("only CPU {pool} is free"),
        count => format!("only {count} are free ({pool})"),
    };
    Refusal::new(Reason::NotEnoughCpus, format!("needs {}{beyond}, and {free}", cpus_phrase(need)))
}
