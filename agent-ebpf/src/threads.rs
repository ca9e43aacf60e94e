//! Reports the counters of owners' threads, and what happens to them: exits, migrations, stops and new masks.
//!
//! The events go through a queue that wakes nobody, so none of this interrupts a promised CPU.

use core::hint::black_box;

use agent_common::threads::{EventGroup, TaskName, ThreadCounters, ThreadEvent, ThreadEventKind};
use agent_common::{DISARMABLE_CPUS, Field, Ownership, Slot};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, kprobe};
use aya_ebpf::programs::{BtfTracePointContext, ProbeContext};

use crate::kernel::{
    PF_EXITING, PF_WQ_WORKER, Pointer, TASK_RUNNING, Typed, Untyped, current_task, may_read_kernel, now,
};
use crate::maps::{self, EVENT_QUOTAS, SLOTS, THREAD_QUEUE};
use crate::tasks::TaskVisit;

/// `__TASK_STOPPED | __TASK_TRACED`.
const TASK_STOPPED: u32 = 0xc;
const TASK_WAKING: u32 = 0x200;
/// Set by cgroup v1's freezer: the state from Linux 6.1, and the flag before.
const TASK_FROZEN: u32 = 0x8000;
const PF_FROZEN: u32 = 0x1_0000;
/// Set by cgroup v2's.
const JOBCTL_TRAP_FREEZE: u64 = 1 << 23;
const TRACE_SIGNAL_DELIVERED: u32 = 0;
const SIGCONT: u32 = 18;
const SIGSTOP: u32 = 19;
/// How far up a thread's ancestry its container's first process is looked for.
const ANCESTORS: usize = 8;

/// A task iterator that lists every owner's threads, and the kworkers that are waiting for a promised CPU, with their
/// counters. It also turns off the fast path on each shared CPU that has an owner's thread.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn pw_threads(visit: &TaskVisit) -> i32 {
    let task = visit.task;
    if task.0.is_null() {
        return 0;
    }
    let owner = owner_of(task).inspect(|_| arm_cpu_of(task));
    if task.get::<u32>(Field::TaskFlags) & PF_EXITING != 0 {
        return 0;
    }
    let (kind, row) = match owner {
        Some(owner) => (ThreadEventKind::Sample, owner.row),
        None if is_waiting_worker(task) => (ThreadEventKind::WaitingWorker, 0),
        None => return 0,
    };
    let mut event = event_about(task, kind, row);
    read_counters(task, &mut event.counters);
    visit.write(&event);
    0
}

/// Turns off the fast path on a shared CPU where an owner's new thread starts, since no migration reports a first
/// placement.
#[btf_tracepoint(function = "sched_wakeup_new")]
fn pw_thread_start(context: BtfTracePointContext) {
    let task = Typed(context.arg(0));
    if owner_of(task).is_some() {
        arm_cpu_of(task);
    }
}

/// Reports the final scheduler counters of an owner's exiting thread.
#[btf_tracepoint(function = "sched_process_exit")]
fn pw_thread_exit(context: BtfTracePointContext) {
    let task = Typed(context.arg(0));
    if let Some(owner) = owner_of(task) {
        send_counters(task, ThreadEventKind::Exit, owner);
    }
}

/// Reports the counters of a task that joins an owner's cgroup, so that its earlier waits are not charged to the
/// container.
#[btf_tracepoint(function = "cgroup_attach_task")]
fn pw_thread_join(context: BtfTracePointContext) {
    let (cgroup, task) = (Typed(context.arg(0)), Typed(context.arg(2)));
    if !cgroup.is_watched() {
        return;
    }
    let is_whole_process = context.arg::<u8>(3) != 0;
    // The tracepoint names only the main thread, which stays in its old cgroup if it has exited.
    if is_whole_process
        && task.follow(Field::TaskSignal).get::<u32>(Field::SignalThreads) > 1
        && maps::ownership(cgroup.cgroup_id()).is_some()
    {
        (0..DISARMABLE_CPUS).map_while(|cpu| SLOTS.get(cpu)).for_each(Slot::arm);
    }
    let Some(owner) = owner_of(task) else { return };
    arm_cpu_of(task);
    send_counters(task, ThreadEventKind::Join, owner);
}

/// Reports a `SIGSTOP` or `SIGCONT` to an owner's thread, with its sender.
#[btf_tracepoint(function = "signal_generate")]
fn pw_signal(context: BtfTracePointContext) {
    let kind = match context.arg(0) {
        SIGSTOP if context.arg::<u32>(4) == TRACE_SIGNAL_DELIVERED => ThreadEventKind::Stop,
        SIGCONT => ThreadEventKind::Continue,
        _ => return,
    };
    let task = Typed(context.arg(2));
    let Some(owner) = owner_of(task) else { return };
    let mut event = event_about(task, kind, owner.row);
    read_counters(task, &mut event.counters);
    event.actor = name_of(current_task());
    send(EventGroup::Halt, &event);
}

/// Reports that an owner's cgroup is frozen, and by whom.
#[btf_tracepoint(function = "cgroup_freeze")]
fn pw_freeze(context: BtfTracePointContext) {
    send_freeze(Typed(context.arg(0)), ThreadEventKind::Freeze);
}

/// Reports that an owner's cgroup is thawed.
#[btf_tracepoint(function = "cgroup_unfreeze")]
fn pw_thaw(context: BtfTracePointContext) {
    send_freeze(Typed(context.arg(0)), ThreadEventKind::Thaw);
}

/// Reports who sets the affinity of an owner's thread. On `cpuset_cpus_allowed`, which `sched_setaffinity` calls with
/// its target. There is no tracepoint, and attaching an fentry program can hang beside a real-time poller.
#[kprobe]
fn pw_affinity(context: ProbeContext) -> u32 {
    let task: Untyped = Typed(context.as_ptr().cast()).get(Field::RegistersFirstArgument);
    if let Some(owner) = maps::ownership(task.task_cgroup()) {
        let mut event = new_event(ThreadEventKind::SetAffinity, owner.row);
        event.thread.tid = task.local_tid();
        read_counters(current_task(), &mut event.counters);
        event.actor = name_of(current_task());
        send(EventGroup::Affinity, &event);
    }
    0
}

/// Queues a migration of an owner's thread, with its reason.
#[inline(never)]
pub fn send_migration(task: Typed, row: u32, to: u32) {
    let kind = if !is_allowed_on(task, task.get(Field::TaskCpu)) {
        ThreadEventKind::Evicted
    } else if task.get::<u32>(Field::TaskState) == TASK_WAKING {
        ThreadEventKind::Woken
    } else {
        ThreadEventKind::Balanced
    };
    let mut event = event_about(task, kind, row);
    event.to_cpu = to;
    send(EventGroup::Migration, &event);
}

/// Whether the task's mask has `cpu`. Under lockdown only the first 64 CPUs can be read, and the others count as allowed.
fn is_allowed_on(task: Typed, cpu: u32) -> bool {
    let word: u64 = if cpu < u64::BITS {
        task.get(Field::TaskMask)
    } else if may_read_kernel() {
        Untyped(task.untyped().0 + (cpu / u64::BITS) as usize * size_of::<u64>()).get(Field::TaskMask)
    } else {
        u64::MAX
    };
    word >> (cpu % u64::BITS) & 1 != 0
}

/// The container with a promise that `task` belongs to, even if it was moved out of that container's cgroup.
fn owner_of(task: Typed) -> Option<Ownership> {
    maps::ownership(maps::home(task.get(Field::TaskPid)).unwrap_or_else(|| task.task_cgroup()))
}

/// Whether `task` is a kworker that is waiting in a promised CPU's run queue.
fn is_waiting_worker(task: Typed) -> bool {
    task.get::<u32>(Field::TaskFlags) & PF_WQ_WORKER != 0
        && task.get::<u64>(Field::TaskQueued) != 0
        && SLOTS.get(task.get(Field::TaskCpu)).is_some_and(|slot| slot.promised.get() != 0)
}

/// Turns off the context switch's fast path on the task's CPU, if that is a shared one.
fn arm_cpu_of(task: Typed) {
    if let Some(slot) = SLOTS.get(task.get(Field::TaskCpu)) {
        slot.arm();
    }
}

/// Queues an event with the scheduler's counters of an owner's thread.
fn send_counters(task: Typed, kind: ThreadEventKind, owner: Ownership) {
    let mut event = event_about(task, kind, owner.row);
    read_counters(task, &mut event.counters);
    send(EventGroup::Lifetime, &event);
}

/// Queues the freeze or thaw of an owner's cgroup, naming the current task as its cause.
fn send_freeze(cgroup: Typed, kind: ThreadEventKind) {
    let Some(owner) = maps::ownership(cgroup.cgroup_id()).filter(|_| cgroup.is_watched()) else { return };
    let mut event = new_event(kind, owner.row);
    event.thread.cgroup = cgroup.cgroup_id();
    event.actor = name_of(current_task());
    send(EventGroup::Halt, &event);
}

/// Queues a thread event for the agent, unless its owner is over the rate limit of the event's group.
#[inline(always)]
#[expect(clippy::inline_always, reason = "the group must be a constant index")]
fn send(group: EventGroup, event: &ThreadEvent) {
    let Some(quota) = EVENT_QUOTAS.get(event.row).map(|quotas| &quotas[group as usize]) else { return };
    quota.seen.add(1);
    if quota.seen.get().wrapping_sub(quota.sampled.get()) > group.limit() || THREAD_QUEUE.push(event, 0).is_err() {
        quota.dropped.add(1);
    }
}

/// An empty thread event for the owner in `row` of the maps, stamped with the present time.
#[inline(always)]
#[expect(clippy::inline_always, reason = "BPF cannot return a structure")]
fn new_event(kind: ThreadEventKind, row: u32) -> ThreadEvent {
    ThreadEvent { at: now(), kind: kind as u32, row, ..ThreadEvent::default() }
}

/// A thread event with this task's name and CPU filled in.
#[inline(always)]
#[expect(clippy::inline_always, reason = "as above")]
fn event_about(task: Typed, kind: ThreadEventKind, row: u32) -> ThreadEvent {
    ThreadEvent { thread: name_of(task), cpu: task.get(Field::TaskCpu), ..new_event(kind, row) }
}

/// A task's IDs, cgroup and command name.
#[inline(always)]
#[expect(clippy::inline_always, reason = "as above")]
fn name_of(task: impl Pointer) -> TaskName {
    TaskName { cgroup: task.task_cgroup(), comm: task.comm(), tid: task.local_tid(), tgid: task.local_tgid() }
}

/// Reads the task's run time, run-queue wait and other scheduler counters.
fn read_counters(task: impl Pointer, counters: &mut ThreadCounters) {
    // The kernel clears `last_queued` and then adds to `run_delay`. Read in the other order, no wait counts twice.
    counters.run_delay = black_box(task.get(Field::TaskRunDelay));
    let task = black_box(task);
    let (state, queued): (u32, u64) = (task.get(Field::TaskState), task.get(Field::TaskQueued));
    // This CPU's scheduler clock. That of a CPU with no tick can be a second old.
    let clock: u64 =
        current_task().follow(Field::TaskFairQueue).follow(Field::FairQueueRunQueue).get(Field::RunQueueClock);
    if task.get::<u8>(Field::TaskOnCpu) != 0 {
        counters.running = clock.saturating_sub(task.get(Field::TaskArrived));
    } else if state == TASK_RUNNING && queued != 0 {
        counters.waiting = clock.saturating_sub(queued);
    }
    counters.runtime = task.get(Field::TaskRuntime);
    counters.arrivals = task.get(Field::TaskArrivals);
    counters.major_faults = task.get(Field::TaskMajorFaults);
    counters.started = task.get(Field::TaskStarted);
    counters.is_stopped = state & TASK_STOPPED;
    counters.is_frozen = u32::from(
        state & TASK_FROZEN != 0
            || task.get::<u32>(Field::TaskFlags) & PF_FROZEN != 0
            || task.get::<u64>(Field::TaskJobControl) & JOBCTL_TRAP_FREEZE != 0,
    );
    let mut ancestor = task.follow(Field::TaskLeader);
    for _ in 0..ANCESTORS {
        counters.ancestor_started = ancestor.get(Field::TaskStarted);
        ancestor = ancestor.follow(Field::TaskParent).follow(Field::TaskLeader);
        if maps::ownership(ancestor.task_cgroup()).is_none() {
            return;
        }
    }
    // Too deep to tell, so it counts as the workload's.
    counters.ancestor_started = 0;
}
