//! The account: it starts from the kernel's own count of the time that an owner's threads waited, and explains it.
//!
//! [`Blockers`] gathers what had the owner's CPUs between two samples. [`close_interval`] then divides the sample's waits among
//! those (`waits`), and adds what only counters show (`slowdowns`). A wait that nothing explains stays in the account.

mod blockers;
mod next_steps;
mod slowdowns;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::BTreeMap;

pub(crate) use self::blockers::Blockers;
pub(crate) use self::next_steps::next_step;
use crate::cpuset::{Cpu, CpuSet};
pub use crate::model::{Account, AccountSlice, Charge, Mechanism, Migration, MigrationReason};
use crate::model::{Culprit, CulpritClass, NotSeen, Task, Watch};
use crate::time::Duration;
use crate::view::{CpuLoad, Interrupts, OwnerSample};

/// Losses that are each below the threshold matter together from one part in this many of the time.
pub(crate) const MATERIAL_PART: u32 = 100;

/// All that is known of one owner between two samples.
pub(crate) struct Interval<'a> {
    pub sample: &'a OwnerSample,
    pub watch: &'a Watch,
    /// The owner's container, as the place of its own threads.
    pub container: Task,
    pub load: &'a BTreeMap<Cpu, CpuLoad>,
    pub interrupts: &'a [Interrupts],
    /// The growth of the CFS quota's throttled time.
    pub quota_throttled: Duration,
}

impl Interval<'_> {
    /// Whether a total of small losses is large enough to blame.
    fn is_material(&self, time: Duration) -> bool {
        time > self.watch.threshold && time >= self.sample.length() / MATERIAL_PART
    }

    /// The busy, idle and stolen time of `cpu` in this interval.
    fn load_of(&self, cpu: Cpu) -> CpuLoad {
        self.load.get(&cpu).copied().unwrap_or_default()
    }

    /// The steal time of `cpus` in this interval.
    fn stolen(&self, cpus: &CpuSet) -> Duration {
        sum(cpus.iter().map(|cpu| self.load_of(cpu).stolen))
    }

    /// The owner's own container as a culprit.
    fn own(&self, class: CulpritClass, mechanism: Mechanism) -> Culprit {
        Culprit { task: self.container.clone(), ..Culprit::by(class, mechanism) }
    }
}

/// Works out an owner's account for one interval: its used, idle and taken time, and who is to blame for its waits.
pub(crate) fn close_interval(interval: &Interval, blockers: &mut Blockers) -> AccountSlice {
    let (sample, cpus) = (interval.sample, &interval.watch.cpus);
    let blocked = blockers.take(sample.from, sample.until);
    let mut not_seen = sample.not_seen.clone();
    let mut account = Account::default();
    if cpus.iter().all(|cpu| interval.load.contains_key(&cpu)) {
        let (mut idle, mut taken) = (Duration::ZERO, Duration::ZERO);
        for cpu in cpus.iter() {
            let load = interval.load_of(cpu);
            idle = idle.saturating_add(load.idle);
            taken = sum([taken, load.stolen, load.interrupted, blocked.foreign_time(cpu)]);
        }
        // `/proc/stat` counts a throttled CPU as idle.
        let throttled = blocked.throttled_time().min(idle);
        let promised = sample.length().saturating_mul(cpus.len().try_into().unwrap_or(u32::MAX));
        account = Account::divide(promised, idle.saturating_sub(throttled), taken.saturating_add(throttled));
    } else {
        not_seen.insert(NotSeen::Steal);
    }
    let waits = waits::attribute(interval, &blocked);
    account.waited = sum(waits.iter().map(|wait| wait.time));
    account.unexplained =
        sum(waits.iter().filter(|wait| wait.culprit.class == CulpritClass::Unexplained).map(|wait| wait.time));
    AccountSlice {
        from: sample.from,
        until: sample.until,
        account,
        waits,
        slowdowns: slowdowns::find(interval),
        migrations: sample.migrations.clone(),
        migration_count: sample.migration_count,
        not_seen,
    }
}

/// The saturating sum of durations.
fn sum(spans: impl IntoIterator<Item = Duration>) -> Duration {
    spans.into_iter().fold(Duration::ZERO, Duration::saturating_add)
}

/// `span` times `part / whole`, where a `part` over `whole` counts as all of it.
pub(crate) fn share(span: Duration, part: Duration, whole: Duration) -> Duration {
    if part >= whole {
        return span;
    }
    let nanos = span.as_nanos().saturating_mul(part.as_nanos()) / whole.as_nanos();
    Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
}

/// Adds blamed time to the entry of the same culprit in the list, or else appends it.
fn add_charge(charges: &mut Vec<Charge>, charge: Charge) {
    if charge.time.is_zero() && charge.count == 0 {
        return;
    }
    match charges.iter_mut().find(|known| known.culprit.is_same(&charge.culprit)) {
        Some(known) => {
            known.time = known.time.saturating_add(charge.time);
            known.count = known.count.saturating_add(charge.count);
            known.matters |= charge.matters;
        }
        None => charges.push(charge),
    }
}
