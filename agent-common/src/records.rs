//! What the maps hold, beside the slots.

use crate::Shared;

/// A task's command name, padded with NULs; in words, so that a probe copies it with two loads.
pub type Comm = [u64; 2];

/// The ID of a hierarchy's root cgroup.
const ROOT_CGROUP: u64 = 1;

/// Whose time a stretch is, and where it was spent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct RunKey {
    pub cgroup: u64,
    /// The cgroup that a followed thread was moved out of, or zero.
    pub home: u64,
    pub cpu: u32,
    pub kernel_thread: u32,
    /// Empty unless [`Self::goes_by_comm`].
    pub comm: Comm,
}

impl RunKey {
    /// Whether each command name has a total of its own, since no cgroup tells these tasks apart. A container's tasks
    /// share one, so that it cannot fill the map by renaming them.
    #[inline]
    pub fn goes_by_comm(&self) -> bool {
        self.kernel_thread != 0 || self.cgroup == ROOT_CGROUP
    }

    /// The key for a task of this cgroup and kind that is called `comm`.
    #[inline]
    #[must_use]
    pub fn with_comm(self, comm: Comm) -> Self {
        if self.goes_by_comm() { Self { comm, ..self } } else { self }
    }
}

/// The stretches of one key that have closed since user space last took them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RunTotal {
    pub nanos: u64,
    pub count: u64,
    pub longest: u64,
    /// The name of the task that had the longest stretch.
    pub comm: Comm,
    pub tgid: u64,
}

impl RunTotal {
    /// Adds a later total of the same [`RunKey`] to this one, and keeps the task that had the longest stretch.
    #[inline]
    pub fn add(&mut self, later: &Self) {
        self.nanos = self.nanos.wrapping_add(later.nanos);
        self.count = self.count.wrapping_add(later.count);
        if later.longest >= self.longest {
            (self.longest, self.comm, self.tgid) = (later.longest, later.comm, later.tgid);
        }
    }
}

/// The map entry that marks a cgroup as an owner's.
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
    /// Every judged switch on a shared CPU reads the word above, so the counters stay out of its cache line.
    padding: [u64; 7],
    pub ring_full: Shared<u64>,
    pub runs_full: Shared<u64>,
    pub cgroups_full: Shared<u64>,
    /// Non-zero while the map of senders has entries.
    pub has_senders: Shared<u64>,
    /// The kernel function whose name user space asks for.
    pub function_to_name: Shared<u64>,
}

/// Whether a task is on the wrong CPU: an owner off its own CPUs, or anyone else on a promised one.
#[inline]
pub fn offends(owns_this_cpu: Option<bool>, promised: bool) -> bool {
    owns_this_cpu.map_or(promised, |owns| !owns)
}
