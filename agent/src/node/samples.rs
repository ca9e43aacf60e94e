//! Samples the kernel's own counters, which cost the scheduler nothing: CPU time, interrupts and quotas.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::{CgroupPath, ContainerId};
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{
    Activity, CpuLoad, Interrupts, Mode, NodeView, OwnerSample, Quietness, Quota, Source, Threads,
};

use super::cgroups::Cgroups;
use super::health;
use super::periodic::Periodic;
use crate::probes::OwnedCpus;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::procfs;
use cli_common::input::InputError;

/// How often an owner with no CFS quota is checked for one. A quota that it has is read with each sample.
const QUOTA_SEARCH_PERIOD: Duration = Duration::from_secs(10);
/// Quietness forgets over about this long.
const QUIETNESS_MEMORY: Duration = Duration::from_mins(1);

/// A CPU is nearly idle when it is busy for less than this share of the time.
const IDLE_SHARE: f64 = 0.1;
/// Threads cannot be queueing unless some CPU is busy for this share.
const BUSY_SHARE: f64 = 0.4;

pub(super) struct Sampler {
    proc_root: PathBuf,
    times: BTreeMap<Cpu, CpuLoad>,
    interrupts: HashMap<(Cpu, Text), u64>,
    /// Foreign time on promised CPUs since the last sample.
    foreign: BTreeMap<Cpu, Duration>,
    /// When each owner with no CFS quota is next checked for one.
    quota_searches: BTreeMap<ContainerId, Periodic>,
    started: Timestamp,
}

impl Sampler {
    pub(super) fn new(proc_root: PathBuf, now: Timestamp) -> Self {
        Self {
            proc_root,
            times: BTreeMap::new(),
            interrupts: HashMap::new(),
            foreign: BTreeMap::new(),
            quota_searches: BTreeMap::new(),
            started: now,
        }
    }

    /// Adds one judgement's misplaced runs to each CPU's total of foreign time. In `manage`, it also rereads the
    /// owners' CFS quotas if any cgroup's `cpu.max` was written.
    pub(super) fn note(&mut self, view: &NodeView, cgroups: &mut Cgroups, owners: &BTreeMap<ContainerId, OwnedCpus>) {
        for run in &view.activity.runs {
            *self.foreign.entry(run.cpu).or_default() += run.tally.time;
        }
        // `manage` lifts an owner's quota, and must hear of one before it has throttled for long.
        if std::mem::take(&mut cgroups.quota_was_written) && view.mode == Mode::Manage {
            for id in owners.keys() {
                let quota = cgroups
                    .containers
                    .get(id)
                    .map(|tracked| tightest_quota(&cgroups.cgroupfs, &tracked.container.cgroup, &tracked.root));
                // The next sample reports a failure.
                if let Some(Ok(quota)) = quota {
                    cgroups.containers.update(id, |container| container.quota = quota);
                }
            }
        }
    }

    /// Reads the CPUs' times and interrupts and the owners' CFS quotas, `interval` after the last sample, and updates
    /// each CPU's smoothed noise. Only an unreadable quota is returned as an error; other failures mark their sources
    /// down.
    pub(super) fn sample(
        &mut self,
        view: &mut NodeView,
        cgroups: &mut Cgroups,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
        interval: Duration,
        now: Timestamp,
    ) -> Result<(), InputError> {
        let load = self.load();
        view.activity.load = health::record(view, Source::CpuTimes, load).unwrap_or_default();
        let promised: CpuSet = owners.values().map(|owner| &owner.cpus).collect();
        let weight = self.weight(interval, now);
        for (&cpu, load) in &view.activity.load {
            let foreign = self.foreign.get(&cpu).copied().unwrap_or_default();
            let noise = if promised.contains(cpu) { foreign + load.interrupted } else { load.busy };
            let quietness: &mut Quietness = view.quietness.entry(cpu).or_default();
            quietness.noise += weight * (noise.div_duration_f64(interval).min(1.0) - quietness.noise);
        }
        self.foreign.clear();
        self.sample_interrupts(view, owners, interval, now);
        self.quota_searches.retain(|id, _| owners.contains_key(id));
        owners
            .iter()
            .map(|(id, owner)| self.sample_owner(id, &owner.cpus, cgroups, &view.activity, interval, now))
            .fold(Ok(()), Result::and)
    }

    /// The weight of a new sample in a CPU's smoothed noise. It is a plain average at first, so that early samples are
    /// not dragged toward zero.
    fn weight(&self, interval: Duration, now: Timestamp) -> f64 {
        let memory = agent_engine::time::between(self.started, now).min(QUIETNESS_MEMORY);
        interval.div_duration_f64(memory).min(1.0)
    }

    /// Each CPU's busy, idle and stolen time since the last call.
    fn load(&mut self) -> Result<BTreeMap<Cpu, CpuLoad>, InputError> {
        let before = std::mem::take(&mut self.times);
        self.times = procfs::cpu_times(&self.proc_root)?;
        let since = |(&cpu, total): (&Cpu, &CpuLoad)| {
            let before = before.get(&cpu)?;
            let (busy, idle) = (total.busy.saturating_sub(before.busy), total.idle.saturating_sub(before.idle));
            Some((
                cpu,
                CpuLoad {
                    busy,
                    idle,
                    interrupted: total.interrupted.saturating_sub(before.interrupted),
                    stolen: total.stolen.saturating_sub(before.stolen),
                },
            ))
        };
        Ok(self.times.iter().filter_map(since).collect())
    }

    /// Records new interrupts on promised CPUs, and updates every online CPU's smoothed rate.
    fn sample_interrupts(
        &mut self,
        view: &mut NodeView,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
        interval: Duration,
        now: Timestamp,
    ) {
        let (totals, before) =
            (procfs::interrupts(&self.proc_root, &view.topology.online()), std::mem::take(&mut self.interrupts));
        let Some(totals) = health::record(view, Source::Interrupts, totals) else { return };
        let promised: CpuSet = owners.values().map(|owner| &owner.cpus).collect();
        let counted: CpuSet = before.keys().map(|(cpu, _)| *cpu).collect();
        let mut by_cpu = BTreeMap::<Cpu, u32>::new();
        for Interrupts { cpu, name, count: total } in totals {
            let key = (cpu, name.clone());
            let count = total.saturating_sub(before.get(&key).copied().unwrap_or_default());
            self.interrupts.insert(key, total);
            // The first reading of a CPU is its total since boot.
            if counted.contains(cpu) {
                let sum = by_cpu.entry(cpu).or_default();
                *sum = sum.saturating_add(count.try_into().unwrap_or(u32::MAX));
                if count > 0 && promised.contains(cpu) {
                    view.activity.interrupts.push(Interrupts { cpu, name, count });
                }
            }
        }
        let weight = self.weight(interval, now);
        for (cpu, count) in by_cpu {
            let rate = &mut view.quietness.entry(cpu).or_default().interrupts_per_second;
            *rate += weight * (f64::from(count) / interval.as_secs_f64() - *rate);
        }
    }

    /// Reads an owner's CFS quota, and sums its threads if they may be leaving a CPU unused.
    fn sample_owner(
        &mut self,
        id: &ContainerId,
        promise: &CpuSet,
        cgroups: &mut Cgroups,
        activity: &Activity,
        interval: Duration,
        now: Timestamp,
    ) -> Result<(), InputError> {
        let Some(tracked) = cgroups.containers.get(id) else { return Ok(()) };
        let (container, root) = (tracked.container.clone(), tracked.root.clone());
        let quota_search = self.quota_searches.entry(id.clone()).or_default();
        // By idle time, because a CPU without a tick reports its busy time late.
        let busy_share = |cpu: Cpu| activity.load.get(&cpu).map(|load| 1.0 - load.idle.div_duration_f64(interval));
        let idle: CpuSet =
            promise.iter().filter(|&cpu| busy_share(cpu).is_some_and(|share| share < IDLE_SHARE)).collect();
        let lopsided = !idle.is_empty() && promise.iter().filter_map(busy_share).any(|share| share > BUSY_SHARE);

        let sample = activity.samples.get(id).filter(|sample| lopsided && !sample.threads.is_empty());
        let threads = sample.map(|sample| sum_threads(sample, idle, interval, now));
        let mut quota = Ok(None);
        if container.quota.is_some() || quota_search.is_due(QUOTA_SEARCH_PERIOD, now) {
            quota = tightest_quota(&cgroups.cgroupfs, &container.cgroup, &root);
            if quota.is_err() {
                quota_search.make_due();
            }
        }
        let known = (quota.as_ref().ok().cloned().flatten(), threads);
        if (&known.0, &known.1) != (&container.quota, &container.threads) {
            cgroups.containers.update(id, |container| (container.quota, container.threads) = known);
        }
        quota.map(drop)
    }
}

/// Sums up an owner's threads for the `idle_cpus` check: how many there are, and how many are queueing.
fn sum_threads(sample: &OwnerSample, idle: CpuSet, interval: Duration, now: Timestamp) -> Threads {
    let living = || sample.threads.iter().filter(|thread| thread.mask.is_some());
    let queueing = living().filter(|thread| thread.waited > interval.mul_f64(IDLE_SHARE));
    Threads {
        sampled: now,
        interval,
        count: living().count(),
        queued: living().map(|thread| thread.waited).sum(),
        queued_masks: queueing.filter_map(|thread| thread.mask.as_ref()).collect(),
        used: sample.cpus_used(),
        idle,
    }
}

/// The tightest CFS quota of a container, its pod, and the child cgroup that crun makes.
fn tightest_quota(cgroupfs: &Cgroupfs, cgroup: &CgroupPath, root: &CgroupPath) -> Result<Option<Quota>, InputError> {
    let in_subgroup = if cgroup == root { None } else { cgroupfs.quota(cgroup)? };
    let quotas = in_subgroup.into_iter().chain(cgroupfs.quota(root)?);
    Ok(quotas.min_by_key(|quota| (quota.cpus, std::cmp::Reverse(quota.throttled))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn a_quota_on_the_child_cgroup_that_crun_makes_is_found() {
        let tree = Tree::with(&[
            ("cgroup.controllers", "cpuset cpu"),
            ("app/cpu.max", "max 100000"),
            ("app/container/cpu.max", "100000 100000"),
            ("app/container/cpu.stat", "throttled_usec 0"),
        ]);
        let (cgroupfs, child) = (Cgroupfs::open(tree.root()).unwrap(), "/app/container".into());
        assert_eq!(tightest_quota(&cgroupfs, &child, &"/app".into()).unwrap().unwrap().cgroup, child);
    }
}
