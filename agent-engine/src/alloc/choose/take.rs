//! Picks a number of CPUs out of a pool, by whichever method the policy options select.

use super::chooser::Chooser;
use super::distributed::distribute;
use super::packed::Packer;
use crate::alloc::numa_mask::NumaMask;
use crate::alloc::policy::PolicyOption;
use crate::alloc::refusal::{Caveats, Reason, Refusal, cpus_phrase};
use crate::cpuset::CpuSet;

impl Chooser {
    /// Chooses `count` CPUs: those `kept` by a resize (`None` at admission), and the rest from `pool`. A distribution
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

    /// Chooses CPUs as [`take`](Self::take) does, but first as many as possible from the NUMA nodes of `mask`.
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
}

/// The refusal for a pool with too few free CPUs.
fn shortage(need: usize, held: usize, pool: &CpuSet) -> Refusal {
    let beyond = if held == 0 { String::new() } else { format!(" beyond the {held} that it keeps") };
    let free = match pool.len() {
        0 => "none is free".to_owned(),
        1 => format!("only CPU {pool} is free"),
        count => format!("only {count} are free ({pool})"),
    };
    Refusal::new(Reason::NotEnoughCpus, format!("needs {}{beyond}, and {free}", cpus_phrase(need)))
}
