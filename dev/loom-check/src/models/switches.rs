//! A context switch beside the agent's accounting.

use std::collections::BTreeMap;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::side_by_side;
use crate::open_runs::{OpenRuns, RunningTasks, SlotInputs};
use crate::{Comm, Incoming, Kernel, RunKey, RunTotal, SchedTask, Shared, Slot, order};

const OWNER: u64 = 1;
const FOREIGN_TASK: u64 = 2;
/// The length of each turn.
const LENGTH: u64 = 10;

#[derive(Default)]
struct Cpu {
    slot: Slot,
    /// Stands for the maps.
    owner: Shared<u64>,
    /// Not loom's, since a clock is never stale.
    clock: AtomicU64,
}

impl Cpu {
    /// A CPU promised to [`OWNER`] that has run these cgroups in turn, and still runs the last.
    fn after(turns: &[u64]) -> Arc<Self> {
        let cpu = Self::default();
        cpu.owner.set(OWNER);
        cpu.slot.promised.set(1);
        for &cgroup in turns {
            cpu.switch(cgroup);
        }
        Arc::new(cpu)
    }

    /// Runs the probe's side of a context switch to a task of `cgroup`.
    fn switch(&self, cgroup: u64) {
        self.clock.fetch_add(LENGTH, Relaxed);
        self.slot.switch(&SchedTask { cgroup, tid: 7, ..SchedTask::default() }, self);
    }

    /// Runs the agent's side: counts the time of the task that is running.
    fn catch_up(&self, runs: &mut OpenRuns) {
        runs.catch_up(slice::from_ref(&self.slot), &RunningTasks::new(), self);
    }

    /// Takes the finished runs from one half of the slot's double buffer.
    fn take_closed(&self, half: usize) -> Vec<(RunKey, RunTotal)> {
        self.slot.take_closed(half, 0).collect()
    }

    /// The time counted for each cgroup once the probe is at rest, with what was `taken` before.
    fn charged(&self, mut runs: OpenRuns, taken: Vec<(RunKey, RunTotal)>) -> Vec<(u64, u64)> {
        self.catch_up(&mut runs);
        let mut times = BTreeMap::new();
        for (key, total) in
            [taken, self.take_closed(0), self.take_closed(1)].concat().into_iter().chain(runs.take_charges())
        {
            *times.entry(key.cgroup).or_default() += total.nanos;
        }
        times.into_iter().filter(|&(_, nanos)| nanos > 0).collect()
    }
}

/// A task of [`OWNER`].
impl Incoming for Cpu {
    fn ids(&self) -> (u32, u32) {
        (7, 7)
    }

    fn cgroup_key(&self) -> u64 {
        OWNER
    }

    fn displaces(&self) -> bool {
        false
    }
}

impl Kernel for Cpu {
    fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    #[track_caller]
    fn fence(&self, word: &Shared<u64>) {
        order::add_then_full(word, 0);
    }

    fn home(&self, _: u32) -> Option<u64> {
        None
    }

    fn owns(&self, cgroup: u64, _: u32) -> Option<bool> {
        (self.owner.get() == cgroup).then_some(true)
    }

    fn incoming_comm(&self) -> Comm {
        Comm::default()
    }

    fn outgoing_comm(&self) -> Comm {
        Comm::default()
    }

    /// Stands for adding run time to the overflow map. It does nothing, since the models never fill the slot.
    fn spill(&self, _: usize, _: &RunKey, _: &RunTotal) {}
}

impl SlotInputs for Cpu {
    fn now(&self) -> u64 {
        Kernel::now(self)
    }

    fn home(&self, _: u32) -> Option<u64> {
        None
    }

    fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool> {
        Kernel::owns(self, cgroup, cpu)
    }

    fn comm(&self, _: u32) -> Option<Comm> {
        None
    }
}

/// Whether the agent never reads a torn turn, whose mix of two tasks would look like a moved thread.
pub(super) fn turn_is_read_whole() -> bool {
    let cpu = Cpu::after(&[OWNER]);
    let to_idle = |cpu: &Cpu| cpu.slot.switch(&SchedTask::default(), cpu);
    !side_by_side(&cpu, to_idle, |cpu| OpenRuns::default().any_moved(slice::from_ref(&cpu.slot), &[(7, OWNER)].into()))
}

/// Whether a stretch that ends while the agent claims it is charged once.
pub(super) fn claimed_stretch() -> bool {
    let (cpu, mut runs) = (Cpu::after(&[OWNER, FOREIGN_TASK]), OpenRuns::default());
    side_by_side(&cpu, |cpu| cpu.switch(OWNER), |cpu| cpu.catch_up(&mut runs));
    cpu.charged(runs, Vec::new()) == [(FOREIGN_TASK, LENGTH)]
}

/// Whether a stretch that closes while the halves are swapped is charged once, and none is left in the old half.
pub(super) fn flipped_half() -> bool {
    let (cpu, mut runs) = (Cpu::after(&[OWNER]), OpenRuns::default());
    let visit = |cpu: &Cpu| [FOREIGN_TASK, OWNER].into_iter().for_each(|cgroup| cpu.switch(cgroup));
    let taken = side_by_side(&cpu, visit, |cpu| {
        cpu.slot.fill_half(1);
        cpu.catch_up(&mut runs);
        cpu.take_closed(0)
    });
    cpu.take_closed(0).is_empty() && cpu.charged(runs, taken) == [(FOREIGN_TASK, LENGTH)]
}

/// Whether no time is lost or doubled when the agent empties a half and hands it back during a switch.
pub(super) fn emptied_half() -> bool {
    let cpu = Cpu::after(&[FOREIGN_TASK, OWNER, FOREIGN_TASK]);
    cpu.slot.fill_half(1);
    let taken = side_by_side(
        &cpu,
        |cpu| cpu.switch(OWNER),
        |cpu| {
            let taken = cpu.take_closed(0);
            cpu.slot.fill_half(0);
            taken
        },
    );
    cpu.charged(OpenRuns::default(), taken) == [(FOREIGN_TASK, 2 * LENGTH)]
}

/// Whether the probe stops counting a foreign task as misplaced when the CPU is promised to its cgroup during a switch,
/// and so has cached no stale answer.
pub(super) fn changed_promise() -> bool {
    let cpu = Cpu::after(&[OWNER]);
    side_by_side(
        &cpu,
        |cpu| cpu.switch(FOREIGN_TASK),
        |cpu| {
            cpu.owner.set(FOREIGN_TASK);
            cpu.slot.advance_generation();
        },
    );
    cpu.switch(FOREIGN_TASK);
    cpu.slot.since.get() == 0
}

/// Whether the fast path ends up disabled when the CPU changes hands as it is being enabled.
pub(super) fn fast_path_and_promise() -> bool {
    let cpu = Cpu::after(&[OWNER]);
    side_by_side(&cpu, |cpu| cpu.switch(OWNER), |cpu| cpu.slot.advance_generation());
    !cpu.slot.take_fast_path(&*cpu)
}

/// Whether the fast path ends up disabled when an owner's thread arrives on a shared CPU as it is being enabled.
pub(super) fn fast_path_and_arrival() -> bool {
    let cpu = Arc::new(Cpu::default());
    cpu.slot.disarm(0);
    cpu.switch(FOREIGN_TASK);
    side_by_side(&cpu, |cpu| cpu.switch(FOREIGN_TASK), |cpu| cpu.slot.arm());
    !cpu.slot.take_fast_path(&*cpu)
}
