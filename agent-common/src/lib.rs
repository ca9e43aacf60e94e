//! What the probes and user space share: the layout of the maps, and the protocol of the per-CPU slot.
//!
//! Both sides are built together and nothing is pinned, so these layouts need no version.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]
#![warn(unreachable_pub)]

mod event;
mod offsets;
mod slot;
pub mod stalls;
mod tasks;

use core::cell::UnsafeCell;

pub use self::event::{EventHeader, EventTag, LONG_TEXT};
pub use self::offsets::{CGROUP_V1, Constants, Field, MAY_READ_KERNEL, PID_NAMESPACE, PLACEHOLDER, USES_RING};
pub use self::slot::{Kernel, Slot, Task};
pub use self::tasks::{EXIT_PLACES, Exit, TaskDetails};

/// The most owners at a time.
pub const MAX_OWNERS: u32 = 4096;
/// The entries in each hash map.
pub const MAP_ENTRIES: u32 = 16_384;
pub const RING_BYTES: u32 = 1 << 20;
/// The events that the queue holds, where it takes the place of the ring.
pub const QUEUE_EVENTS: u32 = 8192;

/// A task's command name, padded with NULs; in words, so that a probe copies it with two loads.
pub type Comm = [u64; 2];

/// A word of memory that the other side may read or write at any moment.
#[derive(Default)]
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

macro_rules! shared_words {
    ($($word:ty),*) => {$(
        // SAFETY: an aligned word is loaded and stored whole. Volatile stands in for atomic, which the BPF target
        // has only in instructions that older kernels refuse.
        unsafe impl Sync for Shared<$word> {}

        impl Shared<$word> {
            #[inline]
            pub fn get(&self) -> $word {
                // SAFETY: the cell is valid and aligned, and every bit pattern is a value.
                unsafe { self.0.get().read_volatile() }
            }

            #[inline]
            pub fn set(&self, value: $word) {
                // SAFETY: as in `get`; no reference to the inside of the cell is ever made.
                unsafe { self.0.get().write_volatile(value) }
            }

            /// Reads and clears it, in two steps. A word that is zero is not written, which spares its cache line.
            #[inline]
            pub fn take(&self) -> $word {
                let value = self.get();
                if value != 0 {
                    self.set(0);
                }
                value
            }

            #[inline]
            pub fn as_ptr(&self) -> *mut $word {
                self.0.get()
            }
        }
    )*};
}
shared_words!(u32, u64);

impl Shared<u64> {
    /// In a probe this is an atomic addition, which on x86 is also a full fence.
    #[inline]
    pub fn add(&self, amount: u64) {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the word is valid and aligned. `core` has no atomic arithmetic for this target.
        unsafe {
            core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) self.as_ptr(), in(reg) amount);
        }
        #[cfg(not(target_arch = "bpf"))]
        self.set(self.get().wrapping_add(amount));
    }
}

/// Whose time a stretch is, and where it was spent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct RunKey {
    pub cgroup: u64,
    /// The cgroup that a followed thread was moved out of, or zero.
    pub home: u64,
    pub cpu: u32,
    pub kernel_thread: u32,
}

/// The stretches of one key that have closed since user space last took them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RunTotal {
    pub nanos: u64,
    pub count: u64,
    pub longest: u64,
    /// Of the last task.
    pub comm: Comm,
    pub tgid: u64,
}

impl RunTotal {
    #[inline]
    pub fn add(&mut self, later: &Self) {
        self.nanos = self.nanos.wrapping_add(later.nanos);
        self.count = self.count.wrapping_add(later.count);
        self.longest = self.longest.max(later.longest);
        self.comm = later.comm;
        self.tgid = later.tgid;
    }
}

/// Makes a cgroup an owner's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Ownership {
    /// The owner's row in the maps of CPUs and of migrations.
    pub row: u32,
    /// Non-zero if a probe copied this from the parent cgroup, and so must remove it again.
    pub inherited: u32,
}

/// One owner's migrations, alone in a cache line.
#[derive(Default)]
#[repr(C)]
pub struct Migrations {
    pub inside: Shared<u64>,
    pub cross_numa: Shared<u64>,
    pub outside: Shared<u64>,
    padding: [u64; 5],
}

/// The state that all CPUs share.
#[derive(Default)]
#[repr(C)]
pub struct Signals {
    /// Non-zero while the ring holds an event for which nobody has woken user space.
    pub unannounced: Shared<u64>,
    /// Every switch on a shared CPU reads the word above, so the counters stay out of its cache line.
    padding: [u64; 7],
    pub ring_full: Shared<u64>,
    pub runs_full: Shared<u64>,
    pub cgroups_full: Shared<u64>,
    /// Non-zero while the map of senders has entries.
    pub has_senders: Shared<u64>,
    /// The kernel function whose name user space asks for.
    pub function_to_name: Shared<u64>,
}

/// The rule that the probes apply. An owner offends off its own CPUs, and anyone else on a promised one.
#[inline]
pub fn offends(owns_this_cpu: Option<bool>, promised: bool) -> bool {
    owns_this_cpu.map_or(promised, |owns| !owns)
}
