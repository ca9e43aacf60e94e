//! Times the interrupts that a traced CPU takes while its owner runs. These are attached only on request.
//!
//! They are raw tracepoint programs, so that one can serve several hooks. The kernel skips a program that is already
//! running, which is why hard and soft interrupts share none.

use agent_common::Field;
use agent_common::stalls::{CulpritKind, RawCulprit, StallSlot};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::kernel::{Pointer, current_task, now, this_cpu};
use crate::maps::{SLOTS, STALLS};

/// This CPU's stall slot and the number of its running task's turn, if its interrupts are being timed.
fn traced() -> Option<(&'static StallSlot, u64)> {
    let cpu = this_cpu();
    Some((STALLS.get(cpu).filter(|stalls| stalls.traced.get() != 0)?, SLOTS.get(cpu)?.sequence.get()))
}

/// Whether this CPU runs its owner. Any other task's interrupts are part of its stall, or delay nobody if it is idle.
fn owner_is_running() -> bool {
    SLOTS.get(this_cpu()).is_some_and(|slot| slot.since.get() == 0) && current_task().get::<u32>(Field::TaskPid) != 0
}

/// The raw tracepoint's first argument.
fn first_argument(context: &RawTracePointContext) -> u64 {
    // SAFETY: the context is the array of the tracepoint's arguments, and each of these hooks has one.
    unsafe { context.as_ptr().cast::<u64>().read() }
}

/// Describes the interrupt that a tracepoint reports as the culprit of a stall.
#[expect(clippy::cast_possible_truncation, reason = "the argument is an `int`")]
fn culprit(kind: CulpritKind, context: &RawTracePointContext) -> RawCulprit {
    RawCulprit { kind: kind as u32, number: first_argument(context) as u32, cgroup: 0, comm: [0; 2], function: 0 }
}

/// Starts timing a hard interrupt, if this CPU is traced and runs its owner.
fn enter_hard(kind: CulpritKind, context: &RawTracePointContext) -> u32 {
    if let Some((stalls, turn)) = traced().filter(|_| owner_is_running()) {
        stalls.hard.enter(now(), turn, 0, &culprit(kind, context));
    }
    0
}

/// On `irq_handler_entry`: starts timing a device's interrupt.
#[raw_tracepoint]
fn pw_device_in(context: RawTracePointContext) -> u32 {
    enter_hard(CulpritKind::Device, &context)
}

/// On `local_timer_entry`: starts timing a local timer interrupt, whether for the tick or for another timer.
#[raw_tracepoint]
fn pw_timer_in(context: RawTracePointContext) -> u32 {
    enter_hard(CulpritKind::Timer, &context)
}

/// On an IPI's entry tracepoint: starts timing it.
#[raw_tracepoint]
fn pw_ipi_in(context: RawTracePointContext) -> u32 {
    enter_hard(CulpritKind::Ipi, &context)
}

/// Records which function the IPI in progress calls.
#[raw_tracepoint]
fn pw_call(context: RawTracePointContext) -> u32 {
    if let Some((stalls, _)) = traced() {
        stalls.hard.call(first_argument(&context));
    }
    0
}

/// Stops timing a hard interrupt of any kind.
#[raw_tracepoint]
fn pw_hard_out(_: RawTracePointContext) -> u32 {
    if let Some((stalls, turn)) = traced() {
        stalls.hard.leave(now(), turn, 0, stalls.threshold.get());
    }
    0
}

/// Starts timing a softirq, if this CPU is traced and runs its owner.
#[raw_tracepoint]
fn pw_soft_in(context: RawTracePointContext) -> u32 {
    if let Some((stalls, turn)) = traced().filter(|_| owner_is_running()) {
        stalls.soft.enter(now(), turn, stalls.hard.total.get(), &culprit(CulpritKind::Softirq, &context));
    }
    0
}

/// Stops timing a softirq, leaving out the hard interrupts within it.
#[raw_tracepoint]
fn pw_soft_out(_: RawTracePointContext) -> u32 {
    if let Some((stalls, turn)) = traced() {
        stalls.soft.leave(now(), turn, stalls.hard.total.get(), stalls.threshold.get());
    }
    0
}
