//! Samples the counters from which the engine makes each owner's account.

mod halts;
mod threads;

use std::collections::BTreeMap;
use std::path::PathBuf;

use agent_common::threads::{EventGroup, TaskName};
use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::{CgroupPath, ContainerId};
use agent_engine::stalls::NotSeen;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{NodeView, OwnerSample, Source, StarvedWork};

use self::halts::Halts;
use self::threads::ThreadTracker;
use super::cgroups::Cgroups;
use super::health;
use super::stalls::StallWatcher;
use crate::config::NodeFlags;
use crate::probes::{OwnedCpus, OwnerThreads, ThreadReadings, comm_text};
use crate::sources::cgroups::{CgroupVersion, MemoryStalls};
use crate::sources::smi::SmiCounter;
use crate::sources::{optional, procfs, topology};
use cli_common::input::InputError;

/// What the probes gave for one sample, and when they were asked.
pub(super) struct Reading {
    pub at: Timestamp,
    pub threads: ThreadReadings,
}

pub(super) struct AccountSampler {
    proc_root: PathBuf,
    sys_root: PathBuf,
    owners: BTreeMap<ContainerId, OwnerCounters>,
    steered: BTreeMap<Cpu, u32>,
    smis: SmiCounter,
}

/// One owner's counters at the last sample.
#[derive(Default)]
struct OwnerCounters {
    at: Option<Timestamp>,
    /// Whether that reading had no threads, so that there is nothing to count from.
    was_blind: bool,
    threads: ThreadTracker,
    halts: Halts,
    memory: Option<MemoryStalls>,
}

impl AccountSampler {
    pub(super) fn new(flags: &NodeFlags) -> Self {
        Self {
            proc_root: flags.proc_root.clone(),
            sys_root: flags.sys_root.clone(),
            owners: BTreeMap::new(),
            steered: BTreeMap::new(),
            smis: SmiCounter::new(&flags.sys_root),
        }
    }

    /// Adds to the view each owner's thread and memory counters since the previous reading. After an error the samples
    /// lack that counter.
    pub(super) fn sample(
        &mut self,
        view: &mut NodeView,
        mut reading: Reading,
        cgroups: &Cgroups,
        stalls: &StallWatcher,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
    ) -> Result<(), InputError> {
        self.owners.retain(|id, _| owners.contains_key(id));
        if owners.is_empty() {
            return Ok(());
        }
        let promised: CpuSet = owners.values().map(|owner| &owner.cpus).collect();
        let smis = self.smis.since_last(&(&(&view.topology.online() - &view.isolated) - &promised));
        let smis = smis.transpose().and_then(|read| health::record(view, Source::SmiCounter, read));
        let (tickless, steered) = (topology::tickless(&self.sys_root), self.steered_since_last());
        let mut read = Ok(());
        for (id, owned) in owners {
            let Some((tracked, root)) = cgroups.containers.get(id).zip(owned.cgroups.first()) else { continue };
            // An owner that the probes were told of only after the reading is in the next.
            let threads = reading.threads.owners.remove(root);
            if threads.is_none() && view.is_up(Source::ThreadProbes) && !self.owners.contains_key(id) {
                continue;
            }
            let (threads, counters) = (threads.unwrap_or_default(), self.owners.entry(id.clone()).or_default());
            let earlier = counters.at.replace(reading.at);
            let mut sample =
                OwnerSample { from: earlier.unwrap_or(reading.at), until: reading.at, ..OwnerSample::default() };
            counters.threads.sample(&threads, owned, cgroups, view, &mut sample);
            counters.halts.advance(&threads, &sample, cgroups);
            read = read.and(counters.sample_memory(cgroups, &tracked.root, &mut sample));
            sample.starved_work = starved_work(&reading.threads, &threads, &owned.cpus, cgroups, stalls);
            sample.tickless = tickless.as_ref().map(|cpus| cpus & &owned.cpus).unwrap_or_default();
            sample
                .steered
                .extend(steered.iter().flatten().filter(|&(&cpu, &count)| count > 0 && owned.cpus.contains(cpu)));
            sample.smis = smis.unwrap_or_default();
            // A running container has a thread, so with none the agent cannot see them.
            let is_blind = std::mem::replace(&mut counters.was_blind, threads.living.is_empty()) || counters.was_blind;
            let unseen = [
                (NotSeen::Waits, is_blind || threads.dropped(EventGroup::Lifetime) > 0),
                (NotSeen::Halts, is_blind || threads.dropped(EventGroup::Halt) > 0),
                (NotSeen::Packets, steered.is_err()),
                (NotSeen::ShortFreezes, cgroups.cgroupfs.version() == CgroupVersion::V1),
            ];
            sample.not_seen.extend(unseen.into_iter().filter_map(|(what, is_unseen)| is_unseen.then_some(what)));
            view.activity.samples.extend(earlier.map(|_| (id.clone(), sample)));
        }
        read.and(tickless.map(drop)).and(optional(steered).map(drop))
    }

    /// Adds the times for which each owner was frozen or stopped to its stalls.
    pub(super) fn show_halts(&mut self, view: &mut NodeView) {
        for (id, counters) in &mut self.owners {
            if let Some(watch) = view.activity.watches.get_mut(id) {
                watch.seen.stalls.extend(counters.halts.take_stalls(watch.threshold));
            }
        }
    }

    /// How many RPS interrupts each CPU has taken since the last call.
    fn steered_since_last(&mut self) -> Result<BTreeMap<Cpu, u64>, InputError> {
        let before = std::mem::take(&mut self.steered);
        self.steered = procfs::rps_interrupts(&self.proc_root)?;
        let growth = |(cpu, total): (&Cpu, &u32)| Some((*cpu, total.wrapping_sub(*before.get(cpu)?).into()));
        Ok(self.steered.iter().filter_map(growth).collect())
    }
}

impl OwnerCounters {
    /// Adds to the sample how long, or how often, the owner has stalled on memory since the last.
    fn sample_memory(
        &mut self,
        cgroups: &Cgroups,
        root: &CgroupPath,
        sample: &mut OwnerSample,
    ) -> Result<(), InputError> {
        let (before, read) = (self.memory.take(), cgroups.cgroupfs.memory_stalls(root));
        self.memory = read.as_ref().ok().copied().flatten();
        match before.zip(self.memory) {
            Some((MemoryStalls::Time(before), MemoryStalls::Time(now))) => {
                sample.memory_stalled = now.saturating_sub(before);
            }
            Some((MemoryStalls::LimitHits(before), MemoryStalls::LimitHits(now))) => {
                sample.memory_limit_hits = now.saturating_sub(before);
                // Reclaim for the whole node leaves no count in the cgroup.
                sample.not_seen.insert(NotSeen::Reclaim);
            }
            _ => drop(sample.not_seen.insert(NotSeen::Reclaim)),
        }
        read.map(drop)
    }
}

/// For each of the owner's CPUs on which one of its threads is running, the kworker that has waited longest for that
/// CPU, with the work queued meanwhile.
fn starved_work(
    all: &ThreadReadings,
    owner: &OwnerThreads,
    cpus: &CpuSet,
    cgroups: &Cgroups,
    stalls: &StallWatcher,
) -> Vec<StarvedWork> {
    let mut by_cpu = BTreeMap::<Cpu, StarvedWork>::new();
    for worker in &all.waiting_workers {
        let running = owner
            .living
            .iter()
            .map(|(thread, _)| thread)
            .find(|thread| thread.cpu == worker.cpu && thread.counters.running > 0);
        let cpu = Cpu::try_from(worker.cpu).ok().filter(|&cpu| cpus.contains(cpu));
        let Some((cpu, running)) = cpu.zip(running) else { continue };
        let waiting = Duration::from_nanos(worker.counters.waiting);
        if by_cpu.get(&cpu).is_none_or(|known| known.waiting < waiting) {
            let TaskName { comm, tid, cgroup, .. } = running.thread;
            let queued = stalls.work_queued_since(cpu, worker.at.saturating_sub(worker.counters.waiting));
            by_cpu.insert(
                cpu,
                StarvedWork {
                    cpu,
                    worker: comm_text(worker.thread.comm),
                    waiting,
                    queued,
                    behind: cgroups.task(comm, tid, cgroup),
                },
            );
        }
    }
    by_cpu.into_values().collect()
}
