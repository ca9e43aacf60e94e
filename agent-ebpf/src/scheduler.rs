//! The probes on the scheduler's paths. They wake nobody.

use agent_common::stalls::{Handover, RawCulprit, Switching};
use agent_common::{Comm, Field, Kernel, RunKey, RunTotal, SchedTask, Shared, order};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

use crate::kernel::{self, Typed, this_cpu};
use crate::maps::{self, MIGRATIONS, RUNS_0, RUNS_1, SLOTS, STALLS};
use crate::{events, threads, throttling};

struct Switch<'a> {
    context: &'a BtfTracePointContext,
    incoming: Typed,
}

impl Switch<'_> {
    fn previous(&self) -> Typed {
        Typed(self.context.arg(1))
    }
}

impl Switching for Switch<'_> {
    fn outgoing_tid(&self) -> u32 {
        self.previous().get(Field::TaskPid)
    }

    fn outgoing_is_runnable(&self) -> bool {
        let (was_preempted, state): (u8, u32) = (self.context.arg(0), self.context.arg(3));
        was_preempted != 0 || state == 0
    }

    fn outgoing(&self) -> RawCulprit {
        self.previous().culprit()
    }

    fn incoming_is_idle(&self) -> bool {
        self.incoming.get::<u32>(Field::TaskPid) == 0
    }

    /// The kernel resets both times only after this tracepoint.
    fn incoming_queued_after(&self) -> Option<i64> {
        kernel::has(Field::TaskQueued)
            .then(|| self.incoming.get::<i64>(Field::TaskQueued).wrapping_sub(self.previous().get(Field::TaskArrived)))
    }
}

impl Kernel for Switch<'_> {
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
        self.incoming.comm()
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

#[btf_tracepoint(function = "sched_switch")]
fn pw_switch(context: BtfTracePointContext) {
    let cpu = this_cpu();
    let Some(slot) = SLOTS.get(cpu) else { return };
    let switch = Switch { context: &context, incoming: Typed(context.arg(2)) };
    slot.switch(&switch.incoming.task(cpu), &switch);
    if slot.promised.get() == 0 {
        events::announce();
    } else if slot.throttled.get() != 0
        || (switch.outgoing_is_runnable() && (switch.incoming_is_idle() || slot.since.get() != 0))
    {
        core::hint::cold_path();
        throttling::on_switch(slot, cpu, switch.previous(), switch.outgoing_is_runnable(), switch.incoming);
    }
}

#[btf_tracepoint(function = "sched_migrate_task")]
fn pw_migrate(context: BtfTracePointContext) {
    let (task, to) = (Typed(context.arg(0)), context.arg(1));
    let from = task.get(Field::TaskCpu);
    if from != to {
        end_wait(task.get(Field::TaskPid), from);
        count_migration(task, from, to);
    }
}

fn count_migration(task: Typed, from: u32, to: u32) -> Option<()> {
    let destination = SLOTS.get(to)?;
    let home = if destination.following.get() == 0 { None } else { maps::home(task.get(Field::TaskPid)) };
    let owner = maps::ownership(home.unwrap_or_else(|| task.task_cgroup()))?;
    let migrations = MIGRATIONS.get(owner.row)?;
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
