//! Times the throttling of an owner's thread, and tells its kinds apart.

use agent_common::stalls::{CulpritKind, RawCulprit};
use agent_common::{Field, Slot};

use crate::kernel::{self, Pointer, Typed};
use crate::maps::{self, STALLS};

const SCHED_FIFO: u32 = 1;
const SCHED_RR: u32 = 2;
const SCHED_DEADLINE: u32 = 6;
/// `MAX_RT_PRIO`: from here on, a task's `prio` is not real-time.
const FIRST_NORMAL_PRIO: i32 = 100;

/// Handles a switch on a CPU whose owner is throttled, which may end that. The slot already has the incoming task.
#[inline(never)]
pub fn end_if_resumed(slot: &Slot, cpu: u32) {
    let Some(stalls) = STALLS.get(cpu) else { return };
    let incoming_tid = slot.tid.get();
    // The CPU can change hands, and then its last owner's thread may never come back.
    let is_stale = stalls.throttle.began.get() < stalls.watched_since.get();
    if is_stale || (incoming_tid != 0 && slot.since.get() == 0 && stalls.throttle.ends_with(incoming_tid)) {
        stalls.end_throttle(kernel::now());
        slot.throttled.set(0);
    }
    if !is_stale {
        // Whatever runs meanwhile is not what keeps the owner waiting.
        stalls.episode.began.set(0);
    }
}

/// Handles a runnable task's loss of a promised CPU to a foreign or the idle task, which may be throttling.
#[inline(always)]
#[expect(clippy::inline_always, reason = "every preemption of an owner asks")]
pub fn begin_if_throttled(slot: &Slot, cpu: u32, outgoing: Typed, incoming: Typed) {
    if let Some(kind) = kind_of(outgoing, incoming) {
        begin(slot, cpu, outgoing, incoming, kind);
    }
}

/// Starts timing a throttling, if the `outgoing` task is the owner's.
#[inline(never)]
fn begin(slot: &Slot, cpu: u32, outgoing: Typed, incoming: Typed, kind: CulpritKind) {
    let tid: u32 = outgoing.get(Field::TaskPid);
    if tid != 0
        && maps::ownership(outgoing.task_cgroup()).is_some_and(|owner| maps::owns(owner, cpu))
        && let Some(stalls) = STALLS.get(cpu)
    {
        let named = if kind == CulpritKind::FairServer { incoming } else { outgoing };
        stalls.begin_throttle(kernel::now(), tid, &RawCulprit { kind: kind as u32, ..named.culprit() });
        stalls.episode.began.set(0);
        slot.throttled.set(1);
        slot.close_fast_path();
    }
}

/// Why a runnable task lost the CPU to `incoming`, which is foreign or the idle task. `None` if it was only preempted.
#[inline(always)]
#[expect(clippy::inline_always, reason = "every preemption of an owner asks")]
fn kind_of(task: Typed, incoming: Typed) -> Option<CulpritKind> {
    let goes_idle = incoming.get::<u32>(Field::TaskPid) == 0;
    match task.get(Field::TaskPolicy) {
        SCHED_DEADLINE if task.get::<i64>(Field::TaskDeadlineRuntime) <= 0 => Some(CulpritKind::Deadline),
        // With runtime left, it has yielded unless an earlier deadline or the stop task preempts it.
        SCHED_DEADLINE => (incoming.get::<i32>(Field::TaskPrio) > 0).then_some(CulpritKind::DeadlineYield),
        SCHED_FIFO | SCHED_RR if goes_idle => Some(CulpritKind::RealTime),
        SCHED_FIFO | SCHED_RR if incoming.get::<i32>(Field::TaskPrio) < FIRST_NORMAL_PRIO => None,
        SCHED_FIFO | SCHED_RR if kernel::has(Field::RunQueueFairServer) => Some(CulpritKind::FairServer),
        SCHED_FIFO | SCHED_RR => Some(CulpritKind::RealTime),
        _ if is_over_quota(task) => Some(CulpritKind::CfsQuota),
        _ => goes_idle.then_some(CulpritKind::ForcedIdle),
    }
}

/// Whether the task's cgroup has used up its CFS quota.
fn is_over_quota(task: Typed) -> bool {
    kernel::has(Field::FairQueueThrottles)
        && task.follow(Field::TaskFairQueue).get::<u32>(Field::FairQueueThrottles) != 0
}
