//! Divides each thread's wait among whatever had its CPUs.
//!
//! A culprit explains at most as much of one thread's wait as it had of that thread's CPUs. Several threads can wait for
//! the same culprit at once, so it is not used up.

use std::cmp::Reverse;

use super::blockers::{Blocked, Blocker};
use super::{Interval, add_charge, share, sum};
use crate::model::{Charge, Culprit, CulpritClass, Mechanism};
use crate::time::Duration;
use crate::view::ThreadSample;

/// Getting a CPU takes a moment even when it is idle. Each arrival is allowed this part of the threshold, or the floor.
const ARRIVAL_PART: u32 = 20;
const ARRIVAL_FLOOR: Duration = Duration::from_micros(5);
/// However often a thread arrives, those allowances come to at most this part of the interval.
const ARRIVALS_PART: u32 = 20;
/// A thread's wait for the container's own threads is divided among this many of the busiest.
const RIVALS_NAMED: usize = 8;

/// One thread's wait, while it is being explained.
struct Wait<'a> {
    interval: &'a Interval<'a>,
    thread: &'a ThreadSample,
    left: Duration,
    charges: &'a mut Vec<Charge>,
}

/// Divides each thread's run-queue wait in the interval among the culprits that explain it.
pub(super) fn attribute(interval: &Interval, blocked: &Blocked) -> Vec<Charge> {
    let mut runners: Vec<_> = interval.sample.threads.iter().filter(|thread| !thread.ran.is_zero()).collect();
    runners.sort_by_key(|thread| Reverse(thread.ran));
    let mut charges = Vec::new();
    for thread in interval.sample.threads.iter().filter(|thread| !thread.waited.is_zero()) {
        let mut wait = Wait {
            interval,
            thread,
            left: thread.waited.saturating_sub(blocked.yielded_by(thread)),
            charges: &mut charges,
        };
        wait.charge_blockers(&blocked.throttling);
        wait.charge_blockers(&blocked.stalls);
        wait.charge_blockers(&blocked.runs);
        // A thread that wakes while the quota is used up causes no switch, so only the quota's own counter has that.
        let untimed = interval.quota_throttled.saturating_sub(blocked.throttled_time());
        let quota = interval.own(CulpritClass::Throttling, Mechanism::CfsQuota);
        wait.charge(quota, untimed, |time| time > interval.watch.threshold);
        wait.charge_own_threads(&runners);
        wait.charge(Culprit::of_class(CulpritClass::Steal), interval.stolen(&thread.cpus), |time| {
            interval.is_material(time)
        });
        let tolerance = wait.tolerance();
        wait.charge(Culprit::of_class(CulpritClass::Unexplained), Duration::MAX, |time| time > tolerance);
    }
    charges
}

impl Wait<'_> {
    /// How long the thread may wait in one interval, for no known cause or for its own container, without blame.
    fn tolerance(&self) -> Duration {
        let threshold = self.interval.watch.threshold;
        let arrivals = self.thread.arrivals.try_into().unwrap_or(u32::MAX);
        let for_arrivals = (threshold / ARRIVAL_PART).max(ARRIVAL_FLOOR).saturating_mul(arrivals);
        threshold.saturating_add(for_arrivals.min(self.interval.sample.length() / ARRIVALS_PART))
    }

    /// Blames `culprit` for up to `most` of the thread's wait that is still unexplained.
    fn charge(&mut self, culprit: Culprit, most: Duration, matters: impl FnOnce(Duration) -> bool) {
        let time = self.left.min(most);
        self.left = self.left.saturating_sub(time);
        add_charge(self.charges, Charge { culprit, time, count: 0, matters: matters(time) });
    }

    /// Blames the thread's wait on whatever had its CPUs, in proportion if their times add up to more than the wait.
    fn charge_blockers(&mut self, blockers: &[Blocker]) {
        let (interval, thread) = (self.interval, self.thread);
        let its_own = || blockers.iter().filter(|blocker| blocker.is_on(&thread.cpus));
        let (left, total) = (self.left, sum(its_own().map(|blocker| blocker.time)));
        let is_material = interval.is_material(left.min(total));
        let largest = its_own().map(|blocker| blocker.time).max();
        for blocker in its_own() {
            let threshold = interval.watch.threshold;
            // Where many small ones matter only together, the largest stands for them.
            let stands_for_all = is_material && Some(blocker.time) == largest;
            let matters = |time| stands_for_all || (time > threshold && (blocker.longest > threshold || is_material));
            self.charge(blocker.culprit.clone(), share(blocker.time, left, total), matters);
        }
    }

    /// Blames the thread's remaining wait on the container's other threads that ran on the same CPUs.
    fn charge_own_threads(&mut self, runners: &[&ThreadSample]) {
        let thread = self.thread;
        let rivals = || runners.iter().filter(|rival| rival.tid != thread.tid && rival.cpus.intersects(&thread.cpus));
        let explained = self.left.min(sum(rivals().map(|rival| rival.ran)));
        if explained.is_zero() {
            return;
        }
        let named_ran = sum(rivals().take(RIVALS_NAMED).map(|rival| rival.ran));
        let (matters, crowding) = (explained > self.tolerance(), self.crowding(explained));
        for (rank, rival) in rivals().take(RIVALS_NAMED).enumerate() {
            // An exec'd task is the culprit whether it waits or is waited for.
            let exec = [*rival, thread].into_iter().find(|task| task.is_exec);
            let (named, mechanism) = exec.map_or((*rival, crowding), |exec| (exec, Mechanism::Exec));
            let mut culprit = self.interval.own(CulpritClass::Own, mechanism);
            (culprit.task.comm, culprit.task.pid) = (Some(named.comm.clone()), Some(named.tid));
            let threshold = self.interval.watch.threshold;
            // An exec'd task whose turns are over the threshold has stalled the thread, however often that arrives.
            let has_long_turns =
                rival.is_exec && rival.ran > threshold.saturating_mul(rival.arrivals.try_into().unwrap_or(u32::MAX));
            let is_blamed = |time| (matters && rank == 0) || (time > threshold && (matters || has_long_turns));
            self.charge(culprit, share(explained, rival.ran, named_ran), is_blamed);
        }
    }

    /// Why a thread waited behind its own container's: stacked on one CPU while another was idle, or more threads than
    /// CPUs.
    fn crowding(&self, waited: Duration) -> Mechanism {
        let length = self.interval.sample.length();
        // With this much idle time, a CPU was idle for at least half of the wait, or nearly always.
        let spare = length.saturating_sub(waited / 2).min(length.mul_f64(0.9)).max(length / 2);
        let has_spare_cpu = self.interval.watch.cpus.iter().any(|cpu| self.interval.load_of(cpu).idle >= spare);
        if has_spare_cpu && self.interval.watch.cpus.len() > 1 { Mechanism::Stacked } else { Mechanism::Oversubscribed }
    }
}
