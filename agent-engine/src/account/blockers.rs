//! What kept an owner's CPUs from it between two samples: other tasks, and throttling.

use serde::{Deserialize, Serialize};

use super::{share, sum};
use crate::cpuset::{Cpu, CpuSet};
use crate::model::{Culprit, CulpritClass, Disturbances, Mechanism, Stall, Tally};
use crate::time::{Duration, Timestamp, between};
use crate::view::{ThreadSample, UnlistedThrottling};

/// Of each list, between two samples. Past it, runs lose their names and stalls count only as runs.
const KEPT: usize = 512;

/// The evidence since the last sample.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Blockers {
    stalls: Vec<Stall>,
    /// All foreign time, whether or not the owner wanted the CPU.
    runs: Vec<Blocker>,
    /// Throttling that is in no listed stall.
    throttling: Vec<Blocker>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Blocker {
    cpu: Cpu,
    pub culprit: Culprit,
    pub time: Duration,
    pub longest: Duration,
}

/// The evidence of one interval, in the order in which it explains a wait.
pub(super) struct Blocked {
    pub throttling: Vec<Blocker>,
    pub stalls: Vec<Blocker>,
    /// Foreign time outside those stalls.
    pub runs: Vec<Blocker>,
    yields: Vec<Blocker>,
}

impl Blockers {
    /// Keeps the stalls that made a thread wait in a run queue, to explain that wait later.
    pub(crate) fn add_stalls(&mut self, seen: &Disturbances) {
        // An interrupt leaves the thread on its CPU, and a frozen thread is not runnable, so neither is a wait.
        let is_wait =
            |stall: &&Stall| stall.culprit.task.comm.is_some() || stall.culprit.class == CulpritClass::Throttling;
        for stall in seen.stalls.iter().filter(is_wait).filter(|stall| stall.cpu.is_some()) {
            let has_room = self.stalls.len() < KEPT;
            match self.stalls.iter_mut().find(|known| known.ongoing && known.is_same(stall)) {
                Some(known) => known.clone_from(stall),
                None => self.stalls.extend(has_room.then(|| stall.clone())),
            }
        }
    }

    /// Keeps throttled time that is in no listed stall, to explain a wait later.
    pub(crate) fn add_throttling(&mut self, UnlistedThrottling { cpu, culprit, tally }: &UnlistedThrottling) {
        add(&mut self.throttling, *cpu, culprit, *tally);
    }

    /// Keeps a foreign task's time on a promised CPU, to explain a wait later.
    pub(crate) fn add_run(&mut self, cpu: Cpu, culprit: &Culprit, tally: Tally) {
        add(&mut self.runs, cpu, culprit, tally);
    }

    /// Takes the stalls, foreign runs and throttling between two times. A stall that goes on past them is kept for the
    /// next interval.
    pub(super) fn take(&mut self, from: Timestamp, until: Timestamp) -> Blocked {
        let clipped = self.stalls.iter().filter_map(|stall| {
            let time = between(stall.at.max(from), stall.end().min(until));
            Some(Blocker { cpu: stall.cpu?, culprit: stall.culprit.clone(), time, longest: stall.length })
        });
        let (mut throttling, stalls): (Vec<_>, Vec<_>) =
            clipped.partition(|stall| stall.culprit.class == CulpritClass::Throttling);
        let yields = self.throttling.extract_if(.., |one| one.culprit.mechanism == Some(Mechanism::Yield)).collect();
        throttling.append(&mut self.throttling);
        self.stalls.retain(|stall| stall.end() > until);

        let all_runs = std::mem::take(&mut self.runs);
        let outside_stalls = |run: &Blocker| {
            let on_its_cpu = |list: &[Blocker]| sum(list.iter().filter(|one| one.cpu == run.cpu).map(|one| one.time));
            let (ran, stalled) = (on_its_cpu(&all_runs), on_its_cpu(&stalls));
            Blocker { time: share(run.time, ran.saturating_sub(stalled), ran), ..run.clone() }
        };
        let runs = all_runs.iter().map(outside_stalls).collect();
        Blocked { throttling, stalls, runs, yields }
    }
}

impl Blocker {
    /// Whether this culprit's time was on one of `cpus`.
    pub(super) fn is_on(&self, cpus: &CpuSet) -> bool {
        cpus.contains(self.cpu)
    }
}

impl Blocked {
    /// The time that a `SCHED_DEADLINE` thread yielded. It chose that, though `schedstat` counts it as a wait.
    pub(super) fn yielded_by(&self, thread: &ThreadSample) -> Duration {
        let its_own = self
            .yields
            .iter()
            .filter(|one| one.is_on(&thread.cpus) && one.culprit.task.comm.as_ref() == Some(&thread.comm));
        sum(its_own.map(|one| one.time))
    }

    /// How long foreign tasks had `cpu` in this interval.
    pub(super) fn foreign_time(&self, cpu: Cpu) -> Duration {
        sum(self.stalls.iter().chain(&self.runs).filter(|one| one.cpu == cpu).map(|one| one.time))
    }

    /// How long throttling left the owner's CPUs idle. The fair server's time is left out, since another task ran in
    /// it.
    pub(super) fn throttled_time(&self) -> Duration {
        let left_idle = self.throttling.iter().filter(|one| one.culprit.mechanism != Some(Mechanism::FairServer));
        sum(left_idle.map(|one| one.time))
    }
}

/// Adds a culprit's time on `cpu` to `list`. Once the list is full, all further time counts as unlisted, even that of a
/// culprit already in it.
fn add(list: &mut Vec<Blocker>, cpu: Cpu, culprit: &Culprit, tally: Tally) {
    let unlisted = Culprit::of_class(CulpritClass::Unlisted);
    let culprit = if list.len() < KEPT { culprit } else { &unlisted };
    match list.iter_mut().find(|known| known.cpu == cpu && known.culprit.is_same(culprit)) {
        Some(known) => (known.time, known.longest) = (sum([known.time, tally.time]), known.longest.max(tally.longest)),
        None => list.push(Blocker { cpu, culprit: culprit.clone(), time: tally.time, longest: tally.longest }),
    }
}
