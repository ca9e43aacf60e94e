//! What slows a thread without making it wait in a run queue: steal, interrupts, firmware and memory.
//!
//! For most of these the kernel has only a count. A typical cost then decides whether they are blamed, and is never
//! reported as a length.

use super::{Interval, add_charge, share};
use crate::cpuset::Cpu;
use crate::model::{Charge, Culprit, CulpritClass, Mechanism, NotSeen};
use crate::time::Duration;
use crate::view::Interrupts;

const INTERRUPT_COST: Duration = Duration::from_micros(10);
const NMI_COST: Duration = Duration::from_micros(20);
const SMI_COST: Duration = Duration::from_micros(150);
/// Of a major fault, or of one pass of reclaim.
const MEMORY_COST: Duration = Duration::from_millis(1);
/// A `nohz_full` CPU with more timer interrupts in each busy second than this has not stopped its tick.
const TICKLESS_RATE: u32 = 50;

/// Finds what slowed the owner without making a thread wait, such as steal time and interrupts, from the interval's
/// counters.
pub(super) fn find(interval: &Interval) -> Vec<Charge> {
    let (sample, mut charges) = (interval.sample, Vec::new());
    let mut add = |charge| add_charge(&mut charges, charge);
    for cpu in interval.watch.cpus.iter() {
        let time = interval.load_of(cpu).stolen;
        add(Charge {
            culprit: Culprit::of_class(CulpritClass::Steal),
            time,
            count: 0,
            matters: interval.is_material(time),
        });
        interrupts(interval, cpu).into_iter().for_each(&mut add);
    }
    let counted = |culprit, count: u64, cost: Duration| {
        let matters = cost > interval.watch.threshold || interval.is_material(total_cost(cost, count));
        Charge { culprit, time: Duration::ZERO, count, matters }
    };
    add(counted(Culprit::by(CulpritClass::Firmware, Mechanism::Smi), sample.smis, SMI_COST));
    let faults = sample.threads.iter().filter(|thread| !thread.is_exec).map(|thread| thread.major_faults);
    let memory = |mechanism| interval.own(CulpritClass::Memory, mechanism);
    add(counted(memory(Mechanism::MajorFaults), faults.fold(0, u64::saturating_add), MEMORY_COST));
    add(counted(memory(Mechanism::Reclaim), sample.memory_limit_hits, MEMORY_COST));
    let time = sample.memory_stalled;
    add(Charge { culprit: memory(Mechanism::Reclaim), time, count: 0, matters: time > interval.watch.threshold });
    charges
}

/// Judges one CPU's interrupts by their rate while it was busy. Those on an idle CPU delay nobody.
fn interrupts(interval: &Interval, cpu: Cpu) -> Vec<Charge> {
    let (sample, length) = (interval.sample, interval.sample.length());
    let busy = length.saturating_sub(interval.load_of(cpu).idle);
    let is_busy = busy >= length / 2;
    let rows = || interval.interrupts.iter().filter(|row| row.cpu == cpu);
    let count_of = |names: &[&str]| rows().filter(|row| names.contains(&row.name.raw())).map(|row| row.count).sum();
    let steered = sample.steered.get(&cpu).copied().unwrap_or_default();
    let mut counted = vec![
        (Culprit::by(CulpritClass::Softirq, Mechanism::Rps), steered, INTERRUPT_COST),
        (Culprit::by(CulpritClass::Interrupt, Mechanism::Nmi), count_of(&["NMI"]), NMI_COST),
    ];
    // Function calls also bring TLB shootdowns, steered packets, and the owner's own wake-ups and kicks to an idle CPU.
    let wake_ups: u64 =
        sample.threads.iter().filter(|thread| thread.cpus.contains(cpu)).map(|thread| thread.arrivals).sum();
    let calls: u64 = count_of(&["CAL", "IPI1"]);
    let calls = calls.saturating_sub(count_of(&["TLB"])).saturating_sub(steered).saturating_sub(wake_ups);
    let named = |class, name: &str| Culprit { name: Some(name.into()), ..Culprit::of_class(class) };
    counted.push((named(CulpritClass::Ipi, "function call"), if is_busy { calls } else { 0 }, INTERRUPT_COST));
    counted.push((named(CulpritClass::Ipi, "TLB shootdown"), count_of(&["TLB"]), INTERRUPT_COST));
    for row in rows() {
        if row.is_device() {
            counted.push((named(CulpritClass::Interrupt, row.name.raw()), row.count, INTERRUPT_COST));
        } else if row.is_timer() && is_busy && sample.tickless.contains(cpu) && has_tick(row, busy) {
            counted.push((Culprit::by(CulpritClass::Interrupt, Mechanism::Tick), row.count, INTERRUPT_COST));
        }
    }
    // Where interrupts are timed their stalls say it better, but no probe times an NMI.
    let is_timed = !interval.watch.not_seen.contains(&NotSeen::Interrupts);
    let judge = |(culprit, count, cost): (Culprit, u64, Duration)| {
        let is_large = (is_busy && cost > interval.watch.threshold)
            || interval.is_material(share(total_cost(cost, count), busy, length));
        let matters = is_large && (!is_timed || culprit.mechanism == Some(Mechanism::Nmi));
        Charge { culprit, time: Duration::ZERO, count, matters }
    };
    counted.into_iter().map(judge).collect()
}

/// Whether the timer's rate on a busy CPU shows that the scheduler tick was running.
fn has_tick(timer: &Interrupts, busy: Duration) -> bool {
    total_cost(Duration::from_secs(1) / TICKLESS_RATE, timer.count) > busy
}

/// The cost of `count` events that each take `cost`.
fn total_cost(cost: Duration, count: u64) -> Duration {
    cost.saturating_mul(count.try_into().unwrap_or(u32::MAX))
}
