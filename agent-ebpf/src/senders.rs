//! Names who sends IPIs and work to a watched CPU, and the work that runs there.

use agent_common::stalls::{SendKey, SendKind, SendTotal, StallSlot};
use agent_common::{Field, Shared};
use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

use crate::kernel::{PF_WQ_WORKER, Pointer, Typed, current_task, is_in_task, now, this_cpu};
use crate::maps::{SENDERS, SIGNALS, STALLS};

const CALL_TYPE: u32 = 0xf0;
/// The sender waits for the call, which it cannot do in an interrupt. So it is the running task.
const SYNCHRONOUS: u32 = 0x10;
/// It only wakes a task there, which is mostly the owner.
const WAKE_UP: u32 = 0x30;

/// The stall slot of `cpu`, if stalls are being recorded there.
fn watched(cpu: u32) -> Option<&'static StallSlot> {
    STALLS.get(cpu).filter(|stalls| stalls.threshold.get() != 0)
}

/// Counts a function-call IPI that is queued for a promised CPU, by its sender and function. One that only wakes a task
/// is left out.
#[btf_tracepoint(function = "csd_queue_cpu")]
fn pw_send_ipi(context: BtfTracePointContext) {
    let cpu = context.arg(0);
    let Some(stalls) = watched(cpu) else { return };
    // The function is an argument too, but Linux 6.12 lets no program read one of that type.
    let call = Typed(context.arg(3));
    let call_type = call.get::<u32>(Field::CallFlags) & CALL_TYPE;
    if call_type != WAKE_UP {
        count(stalls, cpu, SendKind::Ipi, call.get(Field::CallFunction), call_type == SYNCHRONOUS);
    }
}

/// Counts a work item that is queued for a promised CPU, by its sender and function.
#[btf_tracepoint(function = "workqueue_queue_work")]
fn pw_send_work(context: BtfTracePointContext) {
    let (queue, work) = (Typed(context.arg(1)), Typed(context.arg(2)));
    // An unbound pool's is -1, which no CPU has.
    let cpu = queue.follow(Field::QueuePool).get(Field::PoolCpu);
    let Some(stalls) = watched(cpu) else { return };
    count(stalls, cpu, SendKind::Work, work.get(Field::WorkFunction), is_in_task(context.as_ptr().cast()));
}

/// Records which function a kworker begins on a promised CPU, so that a stall can name it.
#[btf_tracepoint(function = "workqueue_execute_start")]
fn pw_work(context: BtfTracePointContext) {
    let Some(stalls) = watched(this_cpu()) else { return };
    let (worker, function) = (current_task(), Typed(context.arg(0)).get(Field::WorkFunction));
    // A BH workqueue runs its work in a softirq, on top of whichever task is there.
    if worker.get::<u32>(Field::TaskFlags) & PF_WQ_WORKER != 0 && is_in_task(context.as_ptr().cast()) {
        stalls.begin_work(now(), worker.get(Field::TaskPid), function, || worker.culprit());
    }
}

/// Adds one IPI or work item for `cpu` to the totals by sender and function.
fn count(stalls: &StallSlot, cpu: u32, kind: SendKind, function: u64, is_by_task: bool) {
    let (mut key, mut tgid, at) = (SendKey { cpu, kind: kind as u32, function, cgroup: 0, comm: [0; 2] }, 0, now());
    if is_by_task {
        let sender = current_task();
        (key.cgroup, key.comm, tgid) = (sender.task_cgroup(), sender.comm(), sender.local_tgid().into());
    }
    if let Some(total) = SENDERS.get_ptr_mut(key) {
        // SAFETY: the entry stays allocated while the program runs, and each word is written whole.
        unsafe {
            (*(&raw mut (*total).count).cast::<Shared<u64>>()).add(1);
            ((*total).last_at, (*total).tgid) = (at, tgid);
        }
    } else if SENDERS.insert(key, SendTotal { count: 1, first_at: at, last_at: at, tgid }, BPF_NOEXIST.into()).is_err()
    {
        stalls.unnamed_sends.add(1);
    } else if let Some(signals) = SIGNALS.get(0) {
        signals.has_senders.set(1);
    }
}
