//! Each owner's account of stalls. It adds to what the probes saw the things that only counters show.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ids::{CgroupPath, ContainerKey};
use crate::judge::context::{Owner, RuleContext};
use crate::model::{Culprit, CulpritClass, NotSeen, Source, SourceState, Stall, Tally, Watch};
use crate::stalls::own_threshold;
use crate::status::StallStatus;
use crate::time::{Duration, Timestamp, seconds};

/// A quota is read at least this often.
const QUOTA_READ_WITHIN: Duration = Duration::from_secs(3);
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
    /// The cgroup with its quota, the time throttled there, and when that last grew.
    throttled: Option<(CgroupPath, Duration, Timestamp)>,
}

impl StallAccounts {
    pub(crate) fn forget_ended(&mut self, context: &RuleContext) {
        self.0.retain(|key, _| context.history.baseline(key).is_some());
    }

    /// Call it once for each owner in a judgement.
    pub(crate) fn charge(&mut self, context: &RuleContext, owner: &Owner) -> Option<StallStatus> {
        let view = context.view;
        let mut watch = view.activity.watches.get(owner.id).filter(|_| !owner.promise.is_empty())?.clone();
        let is_down = |source: &Source| matches!(view.sources.get(source), Some(SourceState::Down(_)));
        watch.not_seen.extend(SEEN_BY.iter().filter(|(source, _)| is_down(source)).map(|(_, what)| *what));
        watch.not_seen.insert(NotSeen::Firmware);
        count_interrupts(context, &mut watch);

        let account = self.0.entry(owner.key.clone()).or_default();
        account.note_throttling(owner, &mut watch, context.now);
        let (ongoing, ended): (Vec<&Stall>, Vec<&Stall>) = watch.seen.stalls.iter().partition(|stall| stall.ongoing);
        let tallies = ended.iter().map(|stall| Tally::of(stall.length));
        tallies.chain(watch.seen.unlisted.iter().map(|total| total.tally)).for_each(|tally| account.stalled.add(tally));
        account.shorter = account.shorter.saturating_add(watch.seen.shorter);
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
            ongoing: ongoing.into_iter().max_by_key(|stall| stall.length).cloned(),
            latest: Some(watch),
        })
    }
}

impl StallAccount {
    /// The kernel gives only a total, so all of it between two readings is one stall.
    fn note_throttling(&mut self, owner: &Owner, watch: &mut Watch, now: Timestamp) {
        let Some(quota) = &owner.container.quota else { return };
        match &mut self.throttled {
            Some((cgroup, total, grew)) if *cgroup == quota.cgroup && *total <= quota.throttled => {
                let length = quota.throttled.saturating_sub(std::mem::replace(total, quota.throttled));
                if length > watch.threshold {
                    let at = std::mem::replace(grew, now).max(now.checked_sub(QUOTA_READ_WITHIN).unwrap_or(now));
                    let mut culprit = Culprit::of_class(CulpritClass::Throttling);
                    culprit.task.cgroup = Some(quota.cgroup.clone());
                    watch.seen.add_stall(Stall { until: Some(now), ..Stall::new(at, None, length, culprit) });
                } else {
                    watch.seen.shorter = watch.seen.shorter.saturating_add(length);
                }
            }
            unknown => *unknown = Some((quota.cgroup.clone(), quota.throttled, now)),
        }
    }
}

/// Devices' interrupts and TLB shootdowns. The tick is always there, and most other IPIs wake the owner's own threads.
fn count_interrupts(context: &RuleContext, watch: &mut Watch) {
    for interrupts in context.view.activity.interrupts.iter().filter(|counted| watch.cpus.contains(counted.cpu)) {
        let name = interrupts.name.raw();
        let is_device = name.starts_with(|first: char| first.is_ascii_digit()) && !name.ends_with("timer");
        let is_unnamed_call = matches!(name, "CAL" | "IPI1") && watch.not_seen.contains(&NotSeen::IpiSenders);
        if is_device || is_unnamed_call || name == "TLB" {
            watch.seen.add_interrupts(&interrupts.name, interrupts.count);
        }
    }
}
