//! Sends rare events to user space without interrupting a promised CPU.
//!
//! Waking the reader raises an interrupt on the CPU that does it. So an event on a promised CPU only leaves a mark,
//! and the next context switch on a shared CPU does the waking.
//!
//! Tracepoints must not sleep, and on older real-time kernels the ring's lock can. There the events go through a queue,
//! with no text, and wake nobody.

use agent_common::{EventHeader, EventTag, LONG_TEXT, Slot};
use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated;

use crate::kernel::{Pointer, Untyped, current_task, now, this_cpu, uses_ring};
use crate::maps::{self, EVENTS, QUEUE, SIGNALS, SLOTS};

#[repr(C)]
struct Record<const TEXT: usize> {
    header: EventHeader,
    text: [u8; TEXT],
}

/// The header of a cgroup event, which names the current task as the one that acted on `cgroup`.
pub fn header(tag: EventTag, cgroup: u64) -> EventHeader {
    let actor = current_task();
    EventHeader {
        at: now(),
        cgroup,
        result: 0,
        text_len: 0,
        actor_cgroup: actor.task_cgroup(),
        actor_comm: actor.comm(),
        actor_tgid: actor.local_tgid(),
        tid: 0,
        tag: tag as u32,
        padding: 0,
        file: [0; _],
        parent: 0,
        local_tid: 0,
    }
}

/// Whether this probe is running on a CPU that is promised to nobody.
pub fn on_shared_cpu() -> bool {
    SLOTS.get(this_cpu()).is_some_and(|slot| slot.promised.get() == 0)
}

/// Sends an event with no text, through the ring buffer or else the queue.
pub fn send(header: &EventHeader) {
    if uses_ring() {
        send_record::<0>(header, Untyped(0));
    } else if QUEUE.push(header, 0).is_err() {
        maps::count_loss(|signals| &signals.ring_full);
    }
}

/// Sends an event with its text through the ring buffer. A record's size must be a constant, so there are three.
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
pub fn send_with_text(header: &EventHeader, text: Untyped) {
    match header.text_len {
        0..=32 => send_record::<32>(header, text),
        33..=SHORT_TEXT => send_record::<{ SHORT_TEXT as usize }>(header, text),
        _ => send_record::<LONG_TEXT>(header, text),
    }
}

/// Enough for a container's cgroup path.
const SHORT_TEXT: u64 = 288;

/// Submits an event to the ring buffer with `TEXT` bytes of room for its text, or counts a loss if the ring is full.
#[expect(clippy::cast_possible_truncation, reason = "the length is at most `TEXT`")]
fn send_record<const TEXT: usize>(header: &EventHeader, text: Untyped) {
    let Some(mut entry) = EVENTS.reserve::<Record<TEXT>>(0) else {
        maps::count_loss(|signals| &signals.ring_full);
        return;
    };
    let record = entry.as_mut_ptr();
    // SAFETY: the record is ours until it is submitted, and the helper checks the source. The read is volatile so
    // that the bound on the length stays where the verifier can see it.
    unsafe {
        (&raw mut (*record).header).write(*header);
        if TEXT > 0 {
            let length = (&raw const (*record).header.text_len).read_volatile().min(TEXT as u64);
            generated::bpf_probe_read_kernel((&raw mut (*record).text).cast(), length as u32, text.0 as *const _);
        }
    }
    if on_shared_cpu() {
        entry.submit(0);
    } else {
        entry.submit(BPF_RB_NO_WAKEUP.into());
        ask_to_announce();
    }
}

/// Asks a shared CPU to wake the agent at its next context switch, since waking it from a promised CPU would raise an
/// interrupt there.
#[inline(never)]
fn ask_to_announce() {
    const ANNOUNCING_CPUS: u32 = 64;
    if let Some(signals) = SIGNALS.get(0) {
        signals.unannounced.set(1);
        let slots = (0..ANNOUNCING_CPUS).map_while(|cpu| SLOTS.get(cpu));
        slots.filter(|slot| slot.promised.get() == 0).for_each(Slot::close_fast_path);
    }
}

/// Wakes the ring buffer's reader on behalf of a promised CPU that has queued an event.
pub fn announce() {
    if let Some(signals) = SIGNALS.get(0)
        && signals.unannounced.get() != 0
        && uses_ring()
    {
        signals.unannounced.set(0);
        if let Some(entry) = EVENTS.reserve::<u64>(0) {
            entry.discard(BPF_RB_FORCE_WAKEUP.into());
        }
    }
}
