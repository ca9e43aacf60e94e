//! What the probes and user space share: the layout of the maps, and the protocol of the per-CPU slot.
//!
//! Both sides are built together and nothing is pinned, so these layouts need no version.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]
#![warn(unreachable_pub)]

mod event;
mod offsets;
pub mod order;
mod records;
mod shared;
mod slot;
pub mod stalls;
mod tasks;
pub mod threads;

pub use self::event::{EventHeader, EventTag, LONG_TEXT};
pub use self::offsets::{
    CGROUP_V1, Constants, FIELD_MARK, Field, HAS_TYPED_CURRENT, MAY_READ_KERNEL, PID_NAMESPACE, PLACEHOLDER, USES_RING,
};
pub use self::records::{Comm, Migrations, Ownership, RunKey, RunTotal, Signals, offends};
pub use self::shared::Shared;
pub use self::slot::{Incoming, Kernel, SchedTask, Slot};
pub use self::tasks::{EXIT_PLACES, Exit, TaskDetails};

/// The most owners at a time.
pub const MAX_OWNERS: u32 = 4096;
/// Only CPUs below this are disarmed, since a probe must reach them all in a loop that the verifier takes.
pub const DISARMABLE_CPUS: u32 = 1024;
/// The entries in each hash map.
pub const MAP_ENTRIES: u32 = 16_384;
pub const RING_BYTES: u32 = 1 << 20;
/// The events that the queue holds, where it takes the place of the ring.
pub const QUEUE_EVENTS: u32 = 8192;

const _: () = assert!(size_of::<Slot>() == 21 * 64);
