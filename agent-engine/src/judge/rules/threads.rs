//! What an owner's threads show: `thread_pins_lost` and `kernel_work_starved`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cgroup_path;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, Pid};
use crate::judge::context::{Owner, RuleContext};
use crate::judge::evidence::{Evidence, RuleOutput, named};
use crate::model::Cause;
use crate::model::FindingKind::{KernelWorkStarved, ThreadPinsLost};
use crate::text::Text;
use crate::time::{Duration, Timestamp, format_duration};
use crate::view::{MaskSetter, OwnerSample, StarvedWork, ThreadSample};

/// Time for a program to pin its threads again, as after a resize. It is two samples.
const REPIN_WITHIN: Duration = Duration::from_secs(4);
/// Real-time throttling and the fair server each let a kworker run within a second.
const STARVED_AFTER: Duration = Duration::from_secs(3);
const NAMES_SHOWN: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::judge) struct ThreadWatch(BTreeMap<ContainerId, OwnerThreads>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct OwnerThreads {
    /// The threads whose mask is, or was, narrower than the cpuset.
    masks: BTreeMap<Pid, NarrowMask>,
    /// The last write to its cpuset since the last sample.
    writer: Option<Cause>,
    /// Whether the cpuset or the online CPUs changed in that time.
    was_reset: bool,
    /// Whether the container wrote a cpuset of its own children in that time.
    has_own_writer: bool,
    effective: CpuSet,
    starved: Vec<StarvedWork>,
    /// The end of the last sample that had its threads.
    sampled: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum NarrowMask {
    /// Seen once, with no setter. It could be a cpuset write in progress.
    Unconfirmed(CpuSet),
    /// Set by another process, so it is not the thread's own pin.
    Imposed,
    Pinned(CpuSet),
    Lost(LostPin),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct LostPin {
    comm: Text,
    pin: CpuSet,
    mask: CpuSet,
    cause: Option<Cause>,
}

impl ThreadWatch {
    /// Checks each owner's threads for lost affinity pins, and its CPUs for starved kernel work.
    pub(crate) fn check(&mut self, context: &RuleContext, output: &mut RuleOutput) {
        self.0.retain(|id, _| context.view.containers.contains_key(id));
        for owner in context.owners.iter().filter(|owner| !owner.promise.is_empty()) {
            let threads = self.0.entry(owner.id.clone()).or_default();
            threads.note_cpuset_changes(context, owner);
            if let Some(sample) = context.view.activity.samples.get(owner.id) {
                threads.advance(sample, owner.promise);
            }
            if owner.is_judged() {
                output.evidence.extend(threads.pins_lost(owner));
                output.evidence.extend(threads.starved.iter().map(|work| starved(owner, work)));
            }
        }
    }
}

impl OwnerThreads {
    /// Notes whether the owner's cpuset was written or changed in this view, which can reset its threads' masks.
    fn note_cpuset_changes(&mut self, context: &RuleContext, owner: &Owner) {
        let cgroup = &owner.container.cgroup;
        let mut writes = context.view.activity.writes.iter();
        let write = writes.rfind(|write| {
            cgroup_path::is_within(cgroup, &write.cgroup) || cgroup_path::is_within(&write.cgroup, cgroup)
        });
        let is_own = write.is_some_and(|write| cgroup_path::is_within(&write.writer.cgroup, cgroup));
        let write = write.filter(|_| !is_own);
        self.has_own_writer |= is_own;
        self.was_reset |= write.is_some() || self.effective != owner.container.effective;
        self.writer = write.map(|write| write.writer.clone()).or(self.writer.take());
        self.effective.clone_from(&owner.container.effective);
    }

    /// Updates the state of each thread's affinity mask, and the starved kernel work, from a new sample.
    fn advance(&mut self, sample: &OwnerSample, promise: &CpuSet) {
        self.starved = sample.starved_work.iter().filter(|work| work.waiting >= STARVED_AFTER).cloned().collect();
        // A sample with no threads is a source that is down, and says nothing of their masks.
        if sample.threads.is_empty() {
            return;
        }
        // The calls in a sample that was missed are not known.
        let sees_calls =
            std::mem::replace(&mut self.sampled, sample.until) == sample.from && sample.sees_affinity_calls;
        let mut earlier = std::mem::take(&mut self.masks);
        for thread in sample.threads.iter().filter(|thread| !thread.is_exec) {
            let Some(mask) = &thread.mask else { continue };
            let next = self.next_state(earlier.remove(&thread.tid), thread, mask, sees_calls && !self.has_own_writer);
            // A mask off the promise was inherited, as from systemd's `CPUAffinity`, before the container was placed.
            let next = next.filter(|state| matches!(state, NarrowMask::Lost(_)) || mask.is_subset(promise));
            self.masks.extend(next.map(|state| (thread.tid, state)));
        }
        (self.writer, self.was_reset, self.has_own_writer) = (None, false, false);
    }

    /// Classifies a thread's affinity mask, given its earlier state: pinned by the thread, imposed by another, or lost.
    fn next_state(
        &self,
        earlier: Option<NarrowMask>,
        thread: &ThreadSample,
        mask: &CpuSet,
        sees_calls: bool,
    ) -> Option<NarrowMask> {
        use NarrowMask::{Imposed, Lost, Pinned, Unconfirmed};
        let is_narrow = mask.is_subset(&self.effective) && *mask != self.effective;
        let lost = |pin, cause| Some(Lost(LostPin { comm: thread.comm.clone(), pin, mask: mask.clone(), cause }));
        match (earlier, &thread.mask_setter) {
            (Some(Pinned(pin) | Lost(LostPin { pin, .. })), _) if pin == *mask => Some(Pinned(pin)),
            (_, Some(MaskSetter::Itself)) if is_narrow => Some(Pinned(mask.clone())),
            (Some(Pinned(pin)), Some(MaskSetter::Itself)) if self.was_reset => lost(pin, self.writer.clone()),
            (_, Some(MaskSetter::Itself)) => None,
            (Some(Lost(known)), _) if known.mask == *mask => Some(Lost(known)),
            (Some(Pinned(pin) | Lost(LostPin { pin, .. })), Some(MaskSetter::Other(setter))) => {
                lost(pin, Some(setter.clone()))
            }
            // With no call seen it was the kernel. Where calls go unseen, only a reset to the whole cpuset shows that.
            (Some(Pinned(pin) | Lost(LostPin { pin, .. })), None) if sees_calls || (self.was_reset && !is_narrow) => {
                lost(pin, self.writer.clone())
            }
            _ if !is_narrow => None,
            (Some(Imposed), _) | (_, Some(MaskSetter::Other(_))) => Some(Imposed),
            (Some(Unconfirmed(seen)), _) if seen == *mask => Some(Pinned(seen)),
            _ => Some(Unconfirmed(mask.clone())),
        }
    }

    /// Evidence for `thread_pins_lost`, if any of the owner's threads has lost the mask that it set for itself.
    fn pins_lost(&self, owner: &Owner) -> Option<Evidence> {
        let lost = self
            .masks
            .iter()
            .filter_map(|(tid, state)| if let NarrowMask::Lost(lost) = state { Some((tid, lost)) } else { None });
        let lost: Vec<_> = lost.collect();
        let cause = lost.iter().find_map(|(_, one)| one.cause.clone());
        let by = match &cause {
            _ if lost.is_empty() => return None,
            Some(Cause { value: Some(_), .. }) => "a write of its cpuset",
            Some(_) => "another process",
            None => "hotplug or a change of its cpuset or cgroup",
        };
        let describe = |(tid, one): &(&Pid, &LostPin)| {
            format!(
                "{} (tid {tid}) had pinned itself to {} and now has {}",
                one.comm,
                named(&one.pin),
                named(&one.mask)
            )
        };
        let message = format!("{by} changed its threads' masks: {}", first_few(lost.iter().map(describe)));
        let cpus = lost.iter().map(|(_, one)| &one.pin).collect();
        let evidence = Evidence::new(ThreadPinsLost, &owner.subject, cpus, message).traced_to(&owner.key);
        Some(evidence.caused_by(cause.into_iter().collect()).after(REPIN_WITHIN))
    }
}

/// Evidence for `kernel_work_starved`: a kworker has long waited behind the owner's thread.
fn starved(owner: &Owner, work: &StarvedWork) -> Evidence {
    let items = work.queued.iter().map(|sent| {
        let function = sent.function.as_ref().map_or("work".to_owned(), Text::to_string);
        let sender = sent.sender.as_ref().map_or("a timer or an interrupt".to_owned(), ToString::to_string);
        format!("{function}, queued by {sender}")
    });
    let items = if work.queued.is_empty() { String::new() } else { format!(", with {}", first_few(items)) };
    let StarvedWork { worker, cpu, behind, .. } = work;
    let message = format!("{worker} has waited {} for CPU {cpu} behind {behind}{items}", format_duration(work.waiting));
    Evidence::new(KernelWorkStarved, &owner.subject, [*cpu].into_iter().collect(), message)
}

/// Joins the first few items for a message, and counts the rest.
fn first_few(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(NAMES_SHOWN).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    items.take(NAMES_SHOWN).chain(more).collect::<Vec<_>>().join("; ")
}
