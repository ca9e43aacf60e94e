//! When an owner was frozen or stopped, and by whom. Its threads are not runnable then, so `schedstat` counts no wait.
//!
//! Events give the times and the sender. The threads' states catch what has no event: cgroup v1's freezer, SIGTSTP, a
//! debugger, and anything that began before the agent did.

use std::collections::BTreeMap;

use agent_common::threads::{TaskName, ThreadEvent, ThreadEventKind};
use agent_engine::stalls::{Culprit, CulpritClass, Stall};
use agent_engine::time::{Duration, Timestamp, between};
use agent_engine::view::OwnerSample;

use super::threads::exec_test;
use crate::clock::from_nanos;
use crate::node::cgroups::Cgroups;
use crate::probes::OwnerThreads;

/// A signal can take this long to stop a thread, so a sample that soon after it proves nothing.
const TAKES_EFFECT: Duration = Duration::from_millis(200);

/// An exec'd thread counts as the workload's once it has run for this many nanoseconds.
const WORKLOAD_RUNTIME: u64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Halted {
    Container,
    /// By its ID.
    Process(u32),
}

struct Halt {
    since: Timestamp,
    /// When it was last known to hold.
    until: Timestamp,
    culprit: Culprit,
    /// Whether events gave both its start and its end. Otherwise it was longer than it seems.
    is_exact: bool,
}

#[derive(Default)]
pub(super) struct Halts {
    open: BTreeMap<Halted, Halt>,
    ended: Vec<Halt>,
}

impl Halts {
    /// Tracks when the owner is frozen or stopped by a signal, from its threads' latest events and states.
    pub(super) fn advance(&mut self, read: &OwnerThreads, sample: &OwnerSample, cgroups: &Cgroups) {
        let is_exec = exec_test(read);
        // Someone's suspended editor in a `kubectl exec` is no stall of the workload, but a poller that was started so is.
        let is_workload =
            |thread: &&ThreadEvent| !is_exec(&thread.counters) || thread.counters.runtime >= WORKLOAD_RUNTIME;
        let workload = || read.living.iter().map(|(thread, _)| thread).filter(is_workload);
        let begin = |halted, name: TaskName, sender, since| {
            let culprit = match halted {
                Halted::Container => Culprit::of_class(CulpritClass::Frozen),
                Halted::Process(_) => Culprit {
                    task: cgroups.task(name.comm, name.tgid, name.cgroup),
                    ..Culprit::of_class(CulpritClass::Stopped)
                },
            };
            Halt { since, until: since, culprit: Culprit { sender, ..culprit }, is_exact: false }
        };
        for (kind, ThreadEvent { at, thread, actor, counters, .. }) in &read.events {
            let (halted, begins) = match kind {
                ThreadEventKind::Stop if !is_exec(counters) || workload().any(|one| one.thread.tgid == thread.tgid) => {
                    (Halted::Process(thread.tgid), true)
                }
                ThreadEventKind::Continue => (Halted::Process(thread.tgid), false),
                ThreadEventKind::Freeze | ThreadEventKind::Thaw
                    if workload().any(|one| one.thread.cgroup == thread.cgroup) =>
                {
                    (Halted::Container, *kind == ThreadEventKind::Freeze)
                }
                _ => continue,
            };
            if begins {
                let sender = cgroups.task(actor.comm, actor.tgid, actor.cgroup);
                self.open.entry(halted).or_insert_with(|| begin(halted, *thread, Some(sender), from_nanos(*at)));
            } else {
                self.ended.extend(self.open.remove(&halted).map(|halt| Halt {
                    until: from_nanos(*at),
                    is_exact: halt.culprit.sender.is_some(),
                    ..halt
                }));
            }
        }
        for thread in workload().filter(|thread| thread.counters.is_frozen != 0 || thread.counters.is_stopped != 0) {
            let halted =
                if thread.counters.is_frozen == 0 { Halted::Process(thread.thread.tgid) } else { Halted::Container };
            // It may have been resumed between the reading of its state and that of the events.
            if self.open.contains_key(&halted) || self.ended.iter().all(|halt| halt.until < sample.until) {
                let has_run = sample.threads.iter().any(|one| one.tid.0 == thread.thread.tid && !one.ran.is_zero());
                let since = if has_run { sample.until } else { sample.from };
                let halt = self.open.entry(halted).or_insert_with(|| begin(halted, thread.thread, None, since));
                halt.until = halt.until.max(sample.until);
            }
        }
        let is_over = |halt: &Halt| halt.until < sample.until && between(halt.since, sample.until) > TAKES_EFFECT;
        self.ended.extend(self.open.extract_if(.., |_, halt| is_over(halt)).map(|(_, halt)| halt));
    }

    /// The times for which the owner was frozen or stopped, as stalls: those that have ended since the last call, and
    /// those that go on. One whose exact length is known counts only if it is longer than `threshold`.
    pub(super) fn take_stalls(&mut self, threshold: Duration) -> Vec<Stall> {
        let ended = std::mem::take(&mut self.ended);
        let halts = ended.iter().map(|halt| (halt, false)).chain(self.open.values().map(|halt| (halt, true)));
        let stall = |(halt, ongoing): (&Halt, bool)| Stall {
            ongoing,
            ..Stall::new(halt.since, None, between(halt.since, halt.until), halt.culprit.clone())
        };
        let is_stall = |&(halt, _): &(&Halt, bool)| !halt.is_exact || between(halt.since, halt.until) > threshold;
        halts.filter(is_stall).map(stall).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_halt_that_is_known_to_be_short_is_no_stall() {
        let halt = |is_exact| Halt {
            since: Timestamp::UNIX_EPOCH,
            until: Timestamp::UNIX_EPOCH,
            culprit: Culprit::default(),
            is_exact,
        };
        let stalls = |is_exact| {
            Halts { ended: vec![halt(is_exact)], ..Halts::default() }.take_stalls(Duration::from_millis(1)).len()
        };
        assert_eq!([true, false].map(stalls), [0, 1]);
    }
}
