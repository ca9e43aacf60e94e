//! Has the probes watch each owner's CPUs for stalls, and puts what they saw in the view.

mod culprits;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use agent_common::stalls::StallRecord;
use agent_engine::account::Mechanism;
use agent_engine::cpuset::Cpu;
use agent_engine::ids::{ContainerId, PodRef};
use agent_engine::stalls::{Culprit, CulpritClass, NotSeen, Sent, SentKind, Stall, StallSettings, Tracing, Watch};
use agent_engine::status::Tally;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{NodeView, Source, SourceState, UnlistedThrottling};

use self::culprits::{Culprits, IDLE_KICK, RecentSends};
use super::cgroups::Cgroups;
use super::health;
use crate::clock::{self, from_nanos};
use crate::probes::{CpuStalls, OwnedCpus, Probes, TakenStalls, WatchedCpu};

/// Of the work items that were last queued for each CPU.
const WORK_KEPT: usize = 16;
/// A kworker's wait is dated by the scheduler's clock, which can lag by this many nanoseconds.
const CLOCK_SLACK: u64 = 100_000_000;

pub(super) struct StallWatcher {
    sys_root: PathBuf,
    tracing: Tracing,
    /// The pod that the operator is tracing by hand.
    pub requested: Option<PodRef>,
    /// Where each owner's last watch ended.
    until: BTreeMap<ContainerId, Timestamp>,
    sends: RecentSends,
    /// Each with the time when it was queued, in nanoseconds.
    queued_work: BTreeMap<Cpu, VecDeque<(u64, Sent)>>,
}

impl StallWatcher {
    pub(super) fn new(sys_root: PathBuf) -> Self {
        Self {
            sys_root,
            tracing: Tracing::default(),
            requested: None,
            until: BTreeMap::default(),
            sends: RecentSends::default(),
            queued_work: BTreeMap::new(),
        }
    }

    /// Tells the probes which CPUs to watch for stalls, with what threshold, and whose interrupts to time.
    pub(super) fn plan(
        &mut self,
        view: &mut NodeView,
        probes: &mut Probes,
        cgroups: &Cgroups,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
        settings: &StallSettings,
        now: Timestamp,
    ) {
        let plan = self.tracing.plan(view, settings.tracing, self.requested.as_ref(), now);
        (view.tracing_refused, view.has_trace_request) = (plan.refused, plan.has_manual_request);
        match probes.time_interrupts(!plan.pods.is_empty()) {
            Some(state) => {
                if let SourceState::Down(why) = &state {
                    view.tracing_refused = Some(why.clone());
                }
                health::set(view, Source::InterruptProbes, state);
            }
            None => drop(view.sources.remove(&Source::InterruptProbes)),
        }
        let mut cpus = BTreeMap::new();
        for (id, owned) in owners {
            let (Some(tracked), Some(&owner)) = (cgroups.containers.get(id), owned.cgroups.first()) else { continue };
            let pod = &tracked.container.pod;
            let threshold = settings.threshold_of(view.pods.get(pod).map(AsRef::as_ref));
            let times_interrupts = view.is_up(Source::InterruptProbes) && plan.pods.contains(pod);
            cpus.extend(owned.cpus.iter().map(|cpu| (cpu, WatchedCpu { owner, threshold, times_interrupts })));
        }
        probes.watch(cpus);
    }

    /// The work items that were queued for a CPU from this monotonic time on, oldest first. Only each CPU's last
    /// `WORK_KEPT` are known.
    pub(super) fn work_queued_since(&self, cpu: Cpu, nanos: u64) -> Vec<Sent> {
        let queued = self.queued_work.get(&cpu).into_iter().flatten().rev();
        queued.filter(|(at, _)| at.saturating_add(CLOCK_SLACK) >= nanos).map(|(_, sent)| sent.clone()).collect()
    }

    /// Puts each owner's stalls in the view. `owners` are those of the last plan.
    pub(super) fn show(
        &mut self,
        view: &mut NodeView,
        taken: &TakenStalls,
        cgroups: &Cgroups,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
    ) {
        self.until.retain(|id, _| owners.contains_key(id));
        if !view.is_up(Source::SchedulerProbes) {
            return;
        }
        self.sends.add(&taken.sends);
        let culprits = Culprits { cgroups, functions: &taken.functions, sends: &self.sends, sys_root: &self.sys_root };
        for (id, owned) in owners {
            let (mut watch, mut covered) = (Watch::default(), Some((0, u64::MAX)));
            for cpu in owned.cpus.iter() {
                // Two containers can be promised one CPU, and then only one is watched there.
                let its_own = taken.cpus.get(&cpu).filter(|(watched, _)| owned.cgroups.first() == Some(&watched.owner));
                let Some((watched, found)) = its_own else {
                    covered = None;
                    continue;
                };
                covered = covered.zip(found.covered).map(|(all, one)| (all.0.max(one.0), all.1.min(one.1)));
                watch.cpus.insert(cpu);
                watch.threshold = watched.threshold;
                watch.not_seen.extend((!watched.times_interrupts).then_some(NotSeen::Interrupts));
                for (records, ongoing) in [(&found.ongoing, true), (&found.ended, false)] {
                    for record in records {
                        watch.seen.add_stall(stall(cpu, record, ongoing, &culprits));
                    }
                }
                if found.unlisted.count > 0 {
                    watch.seen.add_unlisted(&Culprit::of_class(CulpritClass::Unlisted), found.unlisted);
                }
                add_unlisted_throttling(cpu, found, &culprits, &mut watch, &mut view.activity.throttling);
                watch.seen.shorter += found.shorter + found.shorter_throttling;
                for (key, total) in taken.sends.iter().filter(|(key, _)| key.cpu == cpu.number()) {
                    let sent = culprits.sent(key, total);
                    if sent.kind == SentKind::Work {
                        let queued = self.queued_work.entry(cpu).or_default();
                        queued.push_front((total.last_at, sent.clone()));
                        queued.truncate(WORK_KEPT);
                    }
                    if sent.function.as_ref().is_none_or(|function| function.raw() != IDLE_KICK) {
                        watch.seen.add_sent(sent);
                    }
                }
            }
            let earlier = self.until.get(id).copied();
            (watch.from, watch.until) = match covered.filter(|_| view.activity.gap.is_none()) {
                _ if watch.cpus.is_empty() => continue,
                Some((since, until)) => {
                    let from = earlier.map_or(from_nanos(since), |earlier| earlier.max(from_nanos(since)));
                    (from, from_nanos(until).max(from))
                }
                None => {
                    let now = clock::now();
                    (now, now)
                }
            };
            self.until.insert(id.clone(), watch.until);
            view.activity.watches.insert(id.clone(), watch);
        }
    }
}

/// Adds a CPU's throttled time that is in no listed stall, and the time that deadline threads yielded, to `all` for the
/// account. Stalls among it also go in `watch`. The probes keep no culprit for this time, so that of the latest
/// throttling is used.
fn add_unlisted_throttling(
    cpu: Cpu,
    found: &CpuStalls,
    culprits: &Culprits,
    watch: &mut Watch,
    all: &mut Vec<UnlistedThrottling>,
) {
    let latest = || culprits.of(cpu, &StallRecord { culprit: found.latest_throttle, ..StallRecord::default() });
    let tally = Tally { time: found.unlisted_throttling.time + found.shorter_throttling, ..found.unlisted_throttling };
    if tally.count > 0 {
        watch.seen.add_unlisted(&latest(), found.unlisted_throttling);
    }
    if !tally.time.is_zero() {
        all.push(UnlistedThrottling { cpu, culprit: latest(), tally });
    }
    if !found.yielded.is_zero() {
        let culprit = Culprit { mechanism: Some(Mechanism::Yield), ..latest() };
        all.push(UnlistedThrottling { cpu, culprit, tally: Tally::of(found.yielded) });
    }
}

/// Converts a probe's record of a stall to the engine's, with its culprit named.
fn stall(cpu: Cpu, record: &StallRecord, ongoing: bool, culprits: &Culprits) -> Stall {
    let mut stall =
        Stall::new(from_nanos(record.began), Some(cpu), Duration::from_nanos(record.nanos), culprits.of(cpu, record));
    stall.until = (record.ended.saturating_sub(record.began) > record.nanos).then(|| from_nanos(record.ended));
    stall.ongoing = ongoing;
    stall
}
