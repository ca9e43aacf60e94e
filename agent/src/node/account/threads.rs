//! Follows one owner's threads from sample to sample, through their births and exits.

use std::collections::BTreeMap;

use agent_common::threads::{EventGroup, ThreadCounters, ThreadEvent, ThreadEventKind};
use agent_engine::account::{Migration, MigrationReason};
use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::{CgroupId, Pid};
use agent_engine::status::Cause;
use agent_engine::time::{Duration, between};
use agent_engine::view::{MaskSetter, NodeView, OwnerSample, Source, ThreadSample};

use crate::clock::from_nanos;
use crate::node::cgroups::Cgroups;
use crate::probes::{OwnedCpus, OwnerThreads, comm_text};

/// A runtime starts all of a container's own processes within this many nanoseconds. Later ones are exec'd.
const STARTUP: u64 = 1_000_000_000;

#[derive(Default)]
pub(super) struct ThreadTracker {
    /// Each thread's last reading, by its ID and start time, since IDs are reused.
    last: BTreeMap<(u32, u64), ThreadEvent>,
    /// Who set a mask in the last interval. The call is seen before it takes effect, so the new mask can come a sample late.
    setters: BTreeMap<u32, MaskSetter>,
}

impl ThreadTracker {
    /// Fills in the sample with each thread's run time and wait since the last reading, and with its migrations.
    pub(super) fn sample(
        &mut self,
        read: &OwnerThreads,
        owned: &OwnedCpus,
        cgroups: &Cgroups,
        view: &NodeView,
        sample: &mut OwnerSample,
    ) {
        sample.migrations = read.events.iter().filter_map(|(kind, event)| migration(*kind, event)).collect();
        sample.migration_count = sample.migrations.len() as u64 + read.dropped(EventGroup::Migration);
        sample.sees_affinity_calls = view.is_up(Source::AffinityProbes) && read.dropped(EventGroup::Affinity) == 0;
        let sees_migrations = view.is_up(Source::MigrationProbes) && read.dropped(EventGroup::Migration) == 0;
        let is_exec = exec_test(read);
        let mut setters = std::mem::take(&mut self.setters);
        // A thread that is moved to a child cgroup, as KubeVirt's are, gets that one's cpuset by design.
        setters.extend(of_kind(read, ThreadEventKind::Join).map(|join| (join.thread.tid, MaskSetter::Itself)));
        for call in of_kind(read, ThreadEventKind::SetAffinity) {
            // For this event the counters are the caller's.
            let is_own = owned.cgroups.contains(&CgroupId(call.actor.cgroup)) && !is_exec(&call.counters);
            self.setters.insert(
                call.thread.tid,
                if is_own { MaskSetter::Itself } else { MaskSetter::Other(caller(call, cgroups)) },
            );
        }
        setters.extend(self.setters.clone());

        let mut earlier = std::mem::take(&mut self.last);
        // A thread that is exiting during one reading is in neither list, and its exit comes with the next.
        self.last.extend(earlier.iter().filter(|(_, thread)| from_nanos(thread.at) >= sample.from));
        for join in of_kind(read, ThreadEventKind::Join) {
            self.last.insert(identity(join), *earlier.entry(identity(join)).or_insert(*join));
        }
        // A thread that exited during the reading is in both, and its exit is the later.
        let living = read.living.iter().map(|(thread, mask)| (identity(thread), (thread, mask.as_ref())));
        let exited = of_kind(read, ThreadEventKind::Exit).map(|thread| (identity(thread), (thread, None)));
        for (key, (thread, mask)) in living.chain(exited).collect::<BTreeMap<_, _>>() {
            let born = ThreadEvent { counters: ThreadCounters::default(), ..*thread };
            let is_new = from_nanos(thread.counters.started) >= sample.from;
            let before = earlier.get(&key).unwrap_or(if is_new { &born } else { thread });
            let mut sampled = growth(before, thread, between(sample.from, sample.until));
            let moves =
                sample.migrations.iter().filter(|one| one.tid == sampled.tid).flat_map(|one| [one.from, one.to]);
            sampled.cpus =
                [before.cpu, thread.cpu].into_iter().filter_map(|cpu| Cpu::try_from(cpu).ok()).chain(moves).collect();
            if !sees_migrations {
                sampled.cpus |= mask.unwrap_or(&owned.cpus);
            }
            (sampled.is_exec, sampled.mask, sampled.mask_setter) =
                (is_exec(&thread.counters), mask.cloned(), setters.remove(&key.0));
            sample.threads.push(sampled);
            // The wait in progress is read by another CPU's clock, so the total can seem to shrink.
            let counters = ThreadCounters {
                run_delay: waited(&thread.counters).max(waited(&before.counters)),
                waiting: 0,
                ..thread.counters
            };
            self.last.insert(key, ThreadEvent { counters, ..*thread });
        }
    }
}

/// Makes a test for whether a thread was exec'd into the container, or descends from one that was, and so is not the
/// workload's own.
pub(super) fn exec_test(read: &OwnerThreads) -> impl Fn(&ThreadCounters) -> bool + use<> {
    let starts = read.living.iter().map(|(thread, _)| thread.counters.ancestor_started);
    let workload = starts.filter(|&started| started != 0).min().unwrap_or(u64::MAX);
    move |counters| counters.ancestor_started > workload.saturating_add(STARTUP)
}

/// The owner's thread events of one kind.
fn of_kind(read: &OwnerThreads, wanted: ThreadEventKind) -> impl Iterator<Item = &ThreadEvent> {
    read.events.iter().filter(move |(kind, _)| *kind == wanted).map(|(_, event)| event)
}

/// A thread's ID and start time, which together outlast the reuse of IDs.
fn identity(thread: &ThreadEvent) -> (u32, u64) {
    (thread.thread.tid, thread.counters.started)
}

/// A thread's total run-queue wait in nanoseconds, including the wait in progress.
fn waited(counters: &ThreadCounters) -> u64 {
    counters.run_delay.saturating_add(counters.waiting)
}

/// The growth of a thread's counters over an interval of this length.
fn growth(before: &ThreadEvent, now: &ThreadEvent, length: Duration) -> ThreadSample {
    let grown = |counter: fn(&ThreadCounters) -> u64| counter(&now.counters).saturating_sub(counter(&before.counters));
    let this_turn = Duration::from_nanos(now.counters.running).min(length);
    ThreadSample {
        tid: Pid(now.thread.tid),
        comm: comm_text(now.thread.comm),
        waited: Duration::from_nanos(grown(waited)),
        ran: Duration::from_nanos(grown(|counters| counters.runtime)).max(this_turn),
        arrivals: grown(|counters| counters.arrivals),
        major_faults: grown(|counters| counters.major_faults),
        cpus: CpuSet::new(),
        ..ThreadSample::default()
    }
}

/// The process that set a thread's affinity, as the cause of a finding.
fn caller(call: &ThreadEvent, cgroups: &Cgroups) -> Cause {
    let (pid, comm, cgroup) =
        (Pid(call.actor.tgid), comm_text(call.actor.comm), cgroups.tree.path(CgroupId(call.actor.cgroup)));
    Cause { pid, comm, cgroup, value: None, at: Some(from_nanos(call.at)) }
}

/// Decodes a thread event as a migration, if it is one.
fn migration(kind: ThreadEventKind, event: &ThreadEvent) -> Option<Migration> {
    let reason = match kind {
        ThreadEventKind::Balanced => MigrationReason::Balancer,
        ThreadEventKind::Woken => MigrationReason::WakeUp,
        ThreadEventKind::Evicted => MigrationReason::Affinity,
        _ => return None,
    };
    let (from, to) = (event.cpu.try_into().ok()?, event.to_cpu.try_into().ok()?);
    Some(Migration {
        at: from_nanos(event.at),
        tid: Pid(event.thread.tid),
        comm: comm_text(event.thread.comm),
        from,
        to,
        reason,
    })
}
