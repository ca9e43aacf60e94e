//! The probes on the scheduler's paths. They wake nobody.

use core::hint::cold_path;

use agent_common::stalls::{Handover, RawCulprit, Switching};
use agent_common::{Comm, Field, Incoming, Kernel, RunKey, RunTotal, SchedTask, Shared, order};
use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

use crate::kernel::{self, Pointer, Typed, this_cpu};
use crate::maps::{self, MIGRATIONS, RUNS_0, RUNS_1, SLOTS, STALLS};
use crate::{events, threads, throttling};

/// The arguments of `sched_switch`: whether it is a preemption, the outgoing task, and the incoming one.
#[derive(Clone, Copy)]
struct Switch(*const [u64; 3]);

impl Switch {
    /// One argument of `sched_switch`.
    fn argument<const INDEX: usize>(self) -> u64 {
        // SAFETY: the kernel passes the arguments as an array of words.
        unsafe { (*self.0)[INDEX] }
    }

    /// The task that is leaving the CPU.
    fn previous(self) -> Typed {
        Typed(self.argument::<1>() as *const u8)
    }

    /// The task that is getting the CPU.
    fn incoming(self) -> Typed {
        Typed(self.argument::<2>() as *const u8)
    }
}

impl Incoming for Switch {
    fn ids(&self) -> (u32, u32) {
        (self.incoming().get(Field::TaskPid), self.incoming().get(Field::TaskTgid))
    }

    fn cgroup_key(&self) -> u64 {
        self.incoming().cgroup_key()
    }

    fn displaces(&self) -> bool {
        self.outgoing_is_runnable()
    }
}

impl Switching for Switch {
    fn outgoing_tid(&self) -> u32 {
        self.previous().get(Field::TaskPid)
    }

    /// The state is read from the task, since the tracepoint has it as an argument only from Linux 5.18.
    fn outgoing_is_runnable(&self) -> bool {
        let was_preempted = self.argument::<0>() & 0xff != 0;
        was_preempted || self.previous().get::<u32>(Field::TaskState) == kernel::TASK_RUNNING
    }

    fn outgoing(&self) -> RawCulprit {
        self.previous().culprit()
    }

    fn incoming_is_idle(&self) -> bool {
        self.incoming().get::<u32>(Field::TaskPid) == 0
    }

    /// The kernel resets both times only after this tracepoint.
    fn incoming_queued_after(&self) -> Option<i64> {
        kernel::has(Field::TaskQueued).then(|| {
            self.incoming().get::<i64>(Field::TaskQueued).wrapping_sub(self.previous().get(Field::TaskArrived))
        })
    }
}

impl Kernel for Switch {
    fn now(&self) -> u64 {
        kernel::now()
    }

    fn fence(&self, word: &Shared<u64>) {
        order::add_then_full(word, 0);
    }

    fn home(&self, tid: u32) -> Option<u64> {
        maps::home(tid)
    }

    fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool> {
        maps::ownership(cgroup).map(|owner| maps::owns(owner, cpu))
    }

    fn incoming_comm(&self) -> Comm {
        self.incoming().comm()
    }

    fn outgoing_comm(&self) -> Comm {
        self.previous().comm()
    }

    fn outgoing_task(&self, cpu: u32) -> SchedTask {
        self.previous().task(cpu)
    }

    fn hand_over(&self, cpu: u32, handover: Handover) {
        if let Some(stalls) = STALLS.get(cpu) {
            stalls.hand_over(handover, self);
        }
    }

    fn spill(&self, half: usize, key: &RunKey, stretch: &RunTotal) {
        let runs = if half == 0 { &RUNS_0 } else { &RUNS_1 };
        if let Some(total) = runs.get_ptr_mut(key) {
            // SAFETY: the key holds this CPU's number, and user space keeps to the other half.
            unsafe { &mut *total }.add(stretch);
        } else if runs.insert(key, stretch, BPF_NOEXIST.into()).is_err() {
            maps::count_loss(|signals| &signals.runs_full);
        }
    }
}

/// On `sched_switch`: times each task that runs on a CPU where it does not belong.
#[btf_tracepoint(function = "sched_switch")]
fn pw_switch(context: BtfTracePointContext) {
    let cpu = this_cpu();
    let Some(slot) = SLOTS.get(cpu) else { return };
    let switch = Switch(context.as_ptr().cast());
    if slot.take_fast_path(&switch) {
        return;
    }
    // The slow path stays in this frame, since a BPF-to-BPF call would add a tenth to each offence.
    cold_path();
    slot.switch(&switch.incoming().task(cpu), &switch);
    if slot.promised.get() == 0 {
        events::announce();
    } else if slot.throttled.get() != 0 {
        throttling::end_if_resumed(slot, cpu);
    } else if (slot.tid.get() == 0 || slot.since.get() != 0) && switch.outgoing_is_runnable() {
        throttling::begin_if_throttled(slot, cpu, switch.previous(), switch.incoming());
    }
}

/// On `sched_migrate_task`: counts the migration of an owner's thread, and ends any stall that it was in.
#[btf_tracepoint(function = "sched_migrate_task")]
fn pw_migrate(context: BtfTracePointContext) {
    let (task, to) = (Typed(context.arg(0)), context.arg(1));
    let from = task.get(Field::TaskCpu);
    if from != to {
        end_wait(task.get(Field::TaskPid), from);
        count_migration(task, from, to);
    }
}

/// Counts the migration of an owner's thread as inside its promise, across NUMA nodes or outside the promise, and
/// queues an event for it. If the destination is a shared CPU, it also turns off the fast path there.
fn count_migration(task: Typed, from: u32, to: u32) -> Option<()> {
    let destination = SLOTS.get(to)?;
    let home = if destination.following.get() == 0 { None } else { maps::home(task.get(Field::TaskPid)) };
    let owner = maps::ownership(home.unwrap_or_else(|| task.task_cgroup()))?;
    let migrations = MIGRATIONS.get(owner.row)?;
    destination.arm();
    let counter = if !maps::owns(owner, to) {
        &migrations.outside
    } else if maps::owns(owner, from) && SLOTS.get(from)?.numa_node.get() != destination.numa_node.get() {
        &migrations.cross_numa
    } else {
        &migrations.inside
    };
    counter.add(1);
    threads::send_migration(task, owner.row, to);
    Some(())
}

/// Ends the stall of a thread that is moved off the CPU for which it was waiting.
#[inline(never)]
fn end_wait(tid: u32, from: u32) -> Option<()> {
    let (source, stalls) = (SLOTS.get(from)?, STALLS.get(from)?);
    if stalls.throttle.holds(tid) {
        stalls.end_throttle(kernel::now());
        source.throttled.set(0);
    }
    let running = || RawCulprit {
        kind: kernel::task_kind(source.kernel_thread.get()),
        number: if kernel::is_nested() { 0 } else { source.tgid.get() },
        cgroup: source.cgroup.get(),
        comm: [source.comm[0].get(), source.comm[1].get()],
        function: 0,
    };
    stalls.migrated(tid, kernel::now, source.tid.get(), running);
    Some(())
}
