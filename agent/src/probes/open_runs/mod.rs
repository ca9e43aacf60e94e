//! The user-space half of the slot protocol: it accounts for CPU time that no context switch has ended yet.
//!
//! A turn is one task's time on a CPU between two switches, and a stretch is a turn that offends a promise. User space
//! claims a turn when it is an open stretch, when the promises changed during it, or when its task is not what the last
//! switch recorded. See [`Slot`] for the probe's half.

use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;
use std::{mem, thread};

use agent_common::{Comm, RunKey, RunTotal, SchedTask, Slot, order};

/// A switch lasts well under a microsecond, unless a hypervisor has taken that CPU away.
const READ_ATTEMPTS: u32 = 1000;
/// If every attempt fails: how many times, and for how long, to sleep between rounds of attempts.
const SLEEPS: u32 = 10;
const SLEEP: Duration = Duration::from_millis(1);

/// The clock and the lookups that user space needs to judge a turn as the probe does.
pub(super) trait SlotInputs {
    /// `CLOCK_MONOTONIC` in nanoseconds, as the probes read it.
    fn now(&self) -> u64;
    /// The home cgroup of a thread that was moved out of its container.
    fn home(&self, tid: u32) -> Option<u64>;
    /// Whether `cpu` is in the cgroup's promise, or `None` if the cgroup has no promise.
    fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool>;
    /// The command name that thread `tid` has now.
    fn comm(&self, tid: u32) -> Option<Comm>;
}

/// By CPU: the task seen on it, and the slot's sequence from just before.
pub(super) type RunningTasks = BTreeMap<u32, (u64, SchedTask)>;
type Charges = BTreeMap<RunKey, RunTotal>;

#[derive(Default)]
pub(super) struct OpenRuns {
    claims: BTreeMap<u32, Claim>,
    charges: Charges,
    /// A CPU whose slot could not be read.
    unread: Option<u32>,
    /// The CPUs whose turn the last catch-up left unjudged, for lack of its task's cgroup.
    unjudged: Vec<u32>,
}

/// A turn as its slot showed it at one instant.
struct Turn {
    sequence: u64,
    task: SchedTask,
    /// The generation of promises by which the turn was judged; `None` if it must be judged again.
    judged: Option<u32>,
    stretch: Option<Stretch>,
}

/// A turn that user space accounts for.
struct Claim(Turn);

struct Stretch {
    key: RunKey,
    comm: Comm,
    began: u64,
    /// `None` until its first charge.
    charged_until: Option<u64>,
}

impl OpenRuns {
    /// Counts the time of each misplaced task that is still running, and then judges every CPU's task by the current
    /// promises.
    pub(super) fn catch_up(&mut self, slots: &[Slot], running: &RunningTasks, node: &impl SlotInputs) {
        // Orders the caller's writes to the slots before the reads below.
        order::full();
        self.unjudged.clear();
        for (cpu, slot) in (0..).zip(slots) {
            self.catch_up_cpu(cpu, slot, running.get(&cpu), node);
        }
    }

    /// The CPUs whose task the kernel must be asked for, since it came by the fast path and the promises changed under it.
    pub(super) fn unjudged_cpus(&self) -> &[u32] {
        &self.unjudged
    }

    /// Takes the time that was counted for misplaced tasks while they were still running.
    pub(super) fn take_charges(&mut self) -> Charges {
        mem::take(&mut self.charges)
    }

    /// The misplaced task that this CPU was running when it was last read.
    pub(super) fn offender(&self, cpu: u32) -> Option<(SchedTask, Comm)> {
        let Claim(turn) = self.claims.get(&cpu)?;
        Some((turn.task, turn.stretch.as_ref()?.comm))
    }

    /// Takes a CPU whose slot could not be read since the last call. Some of that CPU's time may be missing.
    pub(super) fn take_unread(&mut self) -> Option<u32> {
        self.unread.take()
    }

    /// Whether a running task's recorded cgroup differs from the one that `moves` gives for its thread or process.
    pub(super) fn any_moved(&self, slots: &[Slot], moves: &BTreeMap<u32, u64>) -> bool {
        let misplaced = |task: &SchedTask| {
            [task.tid, task.tgid].iter().any(|id| moves.get(id).is_some_and(|&to| to != task.cgroup))
        };
        !moves.is_empty()
            && (0..).zip(slots).any(|(cpu, slot)| match (Turn::read(cpu, slot), self.claims.get(&cpu)) {
                (Some(turn), Some(Claim(claimed))) if claimed.sequence == turn.sequence => misplaced(&claimed.task),
                (turn, _) => turn.is_none_or(|turn| turn.task.tid != 0 && misplaced(&turn.task)),
            })
    }

    /// Counts the time of one CPU's running task if it is misplaced, claiming its turn from the probe if needed. `None`
    /// only marks an early return.
    fn catch_up_cpu(
        &mut self,
        cpu: u32,
        slot: &Slot,
        sighting: Option<&(u64, SchedTask)>,
        node: &impl SlotInputs,
    ) -> Option<()> {
        let turn = self.current_turn(cpu, slot)?;
        let generation = slot.generation.get();
        // Both tasks of a switch are on the CPU for a moment; the slot knows which is the incoming one.
        let sighted = sighting
            .filter(|(sequence, task)| *sequence == turn.sequence && (*sequence == 0 || task.tgid == turn.task.tgid))
            .map(|&(_, task)| task);
        if let Entry::Vacant(unclaimed) = self.claims.entry(cpu) {
            let outdated = turn.task.tid != 0 && turn.judged != Some(generation);
            if turn.stretch.is_none() && !outdated && sighted.is_none_or(|task| task == turn.task) {
                return None;
            }
            if turn.task.cgroup == 0 && sighted.is_none() {
                self.unjudged.push(cpu);
                return None;
            }
            slot.claim.set(turn.sequence + 1);
            slot.close_fast_path();
            unclaimed.insert(Claim(turn));
            order::full();
        }

        // If the turn is still in progress after this reading of the clock, it has lasted until then and the probe
        // is sure to see the claim.
        let now = node.now();
        self.current_turn(cpu, slot)?;
        let claim = self.claims.get_mut(&cpu)?;
        claim.rename(node);
        claim.charge(now, &mut self.charges);
        if let Some(task) = sighted.filter(|&task| task != claim.0.task) {
            (claim.0.task, claim.0.judged) = (task, None);
        }
        if claim.0.judged.replace(generation) != Some(generation) {
            claim.judge(slot.promised.get() != 0, now, node);
        }
        Some(())
    }

    /// Reads what a CPU is running from its slot, and finishes counting the task that the agent had claimed if that has
    /// left.
    fn current_turn(&mut self, cpu: u32, slot: &Slot) -> Option<Turn> {
        let after_sleep = |_| {
            thread::sleep(SLEEP);
            Turn::read(cpu, slot)
        };
        let Some(turn) = Turn::read(cpu, slot).or_else(|| (0..SLEEPS).find_map(after_sleep)) else {
            self.unread = Some(cpu);
            return None;
        };
        if self.claims.get(&cpu).is_some_and(|claim| claim.0.sequence != turn.sequence)
            && let Some(mut claim) = self.claims.remove(&cpu)
            // Otherwise the claim came too late, and the probe has charged the whole turn.
            && slot.ended_claim.get() == claim.0.sequence + 1
        {
            claim.charge(slot.ended_at.get(), &mut self.charges);
        }
        Some(turn)
    }
}

impl Turn {
    /// Reads a consistent copy of the slot, as with a seqlock. `None` if a switch was in progress at every attempt.
    fn read(cpu: u32, slot: &Slot) -> Option<Self> {
        (0..READ_ATTEMPTS).find_map(|_| {
            let sequence = slot.sequence.get();
            order::acquire();
            let (key, began) = (slot.key(cpu), slot.since.get());
            let comm = [slot.comm[0].get(), slot.comm[1].get()];
            let turn = Self {
                sequence,
                task: SchedTask {
                    cgroup: key.cgroup,
                    tid: slot.tid.get(),
                    tgid: slot.tgid.get(),
                    kernel_thread: key.kernel_thread,
                    cpu,
                },
                judged: Some(slot.judged.get()),
                stretch: (began != 0).then_some(Stretch { key, comm, began, charged_until: None }),
            };
            order::acquire();
            if sequence.is_multiple_of(2) && slot.sequence.get() == sequence {
                return Some(turn);
            }
            order::pause();
            None
        })
    }
}

impl Claim {
    /// Adds the claimed task's time that is not yet counted, up to `until`, to `charges`.
    fn charge(&mut self, until: u64, charges: &mut Charges) {
        let Some(stretch) = &mut self.0.stretch else { return };
        let from = stretch.charged_until.unwrap_or(stretch.began);
        charges.entry(stretch.key.with_comm(stretch.comm)).or_default().add(&RunTotal {
            nanos: until.saturating_sub(from),
            count: stretch.charged_until.is_none().into(),
            longest: until.saturating_sub(stretch.began),
            comm: stretch.comm,
            tgid: self.0.task.tgid.into(),
        });
        stretch.charged_until = Some(until.max(from));
    }

    /// Refreshes the claimed task's `comm`, since a task can exec or rename itself without leaving its CPU.
    fn rename(&mut self, node: &impl SlotInputs) {
        if let Some(stretch) = self.0.stretch.as_mut().filter(|stretch| stretch.charged_until.is_some()) {
            stretch.comm = node.comm(self.0.task.tid).unwrap_or(stretch.comm);
        }
    }

    /// Starts, stops or goes on timing the claimed task, by whether the current promises make it misplaced.
    fn judge(&mut self, promised: bool, now: u64, node: &impl SlotInputs) {
        let SchedTask { cgroup, tid, kernel_thread, cpu, .. } = self.0.task;
        let home = node.home(tid).filter(|&home| home != cgroup);
        let key = RunKey { cgroup, home: home.unwrap_or(0), cpu, kernel_thread, comm: Comm::default() };
        if !agent_common::offends(node.owns(home.unwrap_or(cgroup), cpu), promised) {
            self.0.stretch = None;
        } else if self.0.stretch.as_ref().is_none_or(|stretch| stretch.key != key) {
            let comm = node.comm(tid).unwrap_or_default();
            self.0.stretch = Some(Stretch { key, comm, began: now, charged_until: None });
        }
    }
}

#[cfg(test)]
mod tests;
