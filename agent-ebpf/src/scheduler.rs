//! The probes on the scheduler's paths. They count, and send nothing.

use agent_common::{Comm, Field, Kernel, RunKey, RunTotal, Shared};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

use crate::events;
use crate::kernel::{Typed, this_cpu};
use crate::maps::{self, MIGRATIONS, RUNS_0, RUNS_1, SLOTS};

struct Switch {
    outgoing: Typed,
    incoming: Typed,
}

impl Kernel for Switch {
    fn now(&self) -> u64 {
        // SAFETY: the helper has no preconditions.
        unsafe { bpf_ktime_get_ns() }
    }

    fn fence(&self, word: &Shared<u64>) {
        maps::add(word, 0);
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
        self.outgoing.comm()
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
    let switch = Switch { outgoing: Typed(context.arg(1)), incoming: Typed(context.arg(2)) };
    slot.switch(&switch.incoming.task(cpu), &switch);
    if slot.promised.get() == 0 {
        events::announce();
    }
}

#[btf_tracepoint(function = "sched_migrate_task")]
fn pw_migrate(context: BtfTracePointContext) {
    count_migration(Typed(context.arg(0)), context.arg(1));
}

fn count_migration(task: Typed, to: u32) -> Option<()> {
    let from: u32 = task.get(Field::TaskCpu);
    if from == to {
        return None;
    }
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
    maps::add(counter, 1);
    Some(())
}
