//! Each owner's running totals: its stalls, and the account of its time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::account::{self, Blockers, Interval};
use crate::ids::{CgroupPath, ContainerKey};
use crate::judge::context::{Owner, RuleContext};
use crate::model::{
    Account, AccountSlice, Culprit, CulpritClass, NotSeen, Source, SourceState, Stall, Tally, Task, Watch,
};
use crate::stalls::own_threshold;
use crate::status::StallStatus;
use crate::time::{Duration, Timestamp, seconds};
use crate::view::{NodeView, Occupant, Run};

/// What goes unseen while each of these is down.
const SEEN_BY: [(Source, NotSeen); 7] = [
    (Source::Interrupts, NotSeen::InterruptCounts),
    (Source::IpiProbes, NotSeen::IpiSenders),
    (Source::WorkProbes, NotSeen::WorkSenders),
    (Source::OwnerCounters, NotSeen::Throttling),
    (Source::OwnerMemory, NotSeen::Locality),
    (Source::Devices, NotSeen::Locality),
    (Source::CpuTimes, NotSeen::Siblings),
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::judge) struct StallAccounts(BTreeMap<ContainerKey, StallAccount>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct StallAccount {
    stalled: Tally,
    #[serde(with = "seconds")]
    shorter: Duration,
    worst: Option<Stall>,
    last: Option<Stall>,
    /// The cgroup with its quota, the time throttled there, and when that was read.
    throttled: Option<(CgroupPath, Duration, Timestamp)>,
    blockers: Blockers,
    account: Account,
    waits: BTreeMap<CulpritClass, Duration>,
}

impl StallAccounts {
    /// Drops the stall totals of containers that neither have a promise nor still run. The totals outlast a container's
    /// restart.
    pub(crate) fn forget_ended(&mut self, context: &RuleContext) {
        self.0.retain(|key, _| context.history.baseline(key).is_some());
    }

    /// Adds this view's stalls and account to an owner's totals, and returns them. Call it once for each owner in a
    /// judgement.
    pub(crate) fn charge(&mut self, context: &RuleContext, owner: &Owner) -> Option<StallStatus> {
        let view = context.view;
        let mut watch = view.activity.watches.get(owner.id).filter(|_| !owner.promise.is_empty())?.clone();
        let is_down = |source: &Source| matches!(view.sources.get(source), Some(SourceState::Down(_)));
        watch.not_seen.extend(SEEN_BY.iter().filter(|(source, _)| is_down(source)).map(|(_, what)| *what));
        watch.not_seen.insert(NotSeen::Firmware);
        count_interrupts(context, &mut watch);

        let account = self.0.entry(owner.key.clone()).or_default();
        let latest_slice = account.settle(context, owner, &watch);
        let (ongoing, ended): (Vec<&Stall>, Vec<&Stall>) = watch.seen.stalls.iter().partition(|stall| stall.ongoing);
        let tallies = ended.iter().map(|stall| Tally::of(stall.length));
        tallies.chain(watch.seen.unlisted.iter().map(|total| total.tally)).for_each(|tally| account.stalled.add(tally));
        account.shorter = account.shorter.saturating_add(watch.seen.shorter);
        account.last = ended.iter().copied().chain(&account.last).max_by_key(|stall| stall.end()).cloned();
        account.worst = ended.into_iter().chain(&account.worst).max_by_key(|stall| stall.length).cloned();

        let own_threshold = own_threshold(context.pod(&owner.key)).is_some();
        let interrupts_timed = !watch.not_seen.contains(&NotSeen::Interrupts);
        Some(StallStatus {
            threshold: watch.threshold,
            own_threshold,
            interrupts_timed,
            not_timed_because: view.tracing_refused.clone().filter(|_| own_threshold && !interrupts_timed),
            stalled: account.stalled,
            shorter: account.shorter,
            worst: account.worst.clone(),
            last: account.last.clone(),
            ongoing: ongoing.into_iter().max_by_key(|stall| stall.length).cloned(),
            account: account.account,
            waits: account.waits.clone(),
            latest_slice,
            latest: Some(watch),
        })
    }
}

impl StallAccount {
    /// Notes what had the owner's CPUs, and closes the interval's account if the view has a sample.
    fn settle(&mut self, context: &RuleContext, owner: &Owner, watch: &Watch) -> Option<AccountSlice> {
        let activity = &context.view.activity;
        self.blockers.add_stalls(&watch.seen);
        for run in activity.runs.iter().filter(|run| watch.cpus.contains(run.cpu)) {
            self.blockers.add_run(run.cpu, &culprit_of(context.view, run), run.tally);
        }
        activity
            .throttling
            .iter()
            .filter(|one| watch.cpus.contains(one.cpu))
            .for_each(|one| self.blockers.add_throttling(one));
        let sample = activity.samples.get(owner.id)?;
        let interval = Interval {
            sample,
            watch,
            container: Task {
                cgroup: Some(owner.container.cgroup.clone()),
                pod: Some(owner.subject.clone()),
                ..Task::default()
            },
            load: &activity.load,
            interrupts: &activity.interrupts,
            quota_throttled: self.quota_throttled(owner, context.now),
        };
        let slice = account::close_interval(&interval, &mut self.blockers);
        self.account.add(&slice.account);
        for wait in &slice.waits {
            let total = self.waits.entry(wait.culprit.class).or_default();
            *total = total.saturating_add(wait.time);
        }
        Some(slice)
    }

    /// How long the owner's CFS quota has throttled it since the last sample.
    fn quota_throttled(&mut self, owner: &Owner, now: Timestamp) -> Duration {
        let reading = owner.container.quota.as_ref().map(|quota| (quota.cgroup.clone(), quota.throttled, now));
        match (std::mem::replace(&mut self.throttled, reading), &self.throttled) {
            (Some((earlier, before, _)), Some((cgroup, total, _))) if earlier == *cgroup => {
                total.saturating_sub(before)
            }
            _ => Duration::ZERO,
        }
    }
}

/// Describes the task of a run on a promised CPU as a culprit.
fn culprit_of(view: &NodeView, run: &Run) -> Culprit {
    let in_container = |id| {
        let container = view.containers.get(id);
        let pod = container.and_then(|container| container.subject()).cloned();
        let class = if pod.is_some() { CulpritClass::Container } else { CulpritClass::Sandbox };
        (class, container.map(|container| container.cgroup.clone()), pod)
    };
    let (class, cgroup, pod) = match &run.occupant {
        Occupant::Container(id) | Occupant::Stray { home: id, .. } => in_container(id),
        Occupant::Helper(cgroup) => (CulpritClass::Sandbox, Some(cgroup.clone()), None),
        Occupant::Host(cgroup) => (CulpritClass::Host, Some(cgroup.clone()), None),
        Occupant::KernelThread => (CulpritClass::Kernel, None, None),
    };
    Culprit { task: Task { comm: Some(run.comm.clone()), pid: Some(run.pid), cgroup, pod }, ..Culprit::of_class(class) }
}

/// Adds to `watch` the counts of device interrupts and TLB shootdowns on its CPUs, and of function-call IPIs while
/// their senders are not seen. The rest are left out: the tick is always there, and most other IPIs wake the owner's
/// own threads.
fn count_interrupts(context: &RuleContext, watch: &mut Watch) {
    for interrupts in context.view.activity.interrupts.iter().filter(|counted| watch.cpus.contains(counted.cpu)) {
        let name = interrupts.name.raw();
        let is_unnamed_call = matches!(name, "CAL" | "IPI1") && watch.not_seen.contains(&NotSeen::IpiSenders);
        if interrupts.is_device() || is_unnamed_call || name == "TLB" {
            watch.seen.add_interrupts(&interrupts.name, interrupts.count);
        }
    }
}
