//! The probes' records of single tasks.

use crate::{Comm, SchedTask, Shared, order};

/// The places in the table of exits. Process IDs rise, so a record lasts until this many more have been given out.
pub const EXIT_PLACES: u32 = 4096;

/// One record of a task iterator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct TaskDetails {
    pub task: SchedTask,
    pub comm: Comm,
    /// Its ID in the agent's PID namespace.
    pub local_tid: u32,
    /// Such as `SCHED_FIFO`.
    pub policy: u32,
}

/// A process that has exited, at the place of its ID modulo [`EXIT_PLACES`].
#[derive(Default)]
#[repr(C)]
pub struct Exit {
    /// In the agent's PID namespace; zero while the rest is being written.
    pid: Shared<u64>,
    cgroup: Shared<u64>,
    comm: [Shared<u64>; 2],
}

impl Exit {
    /// Stores an exiting process's cgroup and name, so that the agent can still name it as a writer.
    #[inline]
    pub fn record(&self, pid: u32, cgroup: u64, comm: Comm) {
        self.pid.set(0);
        order::release();
        self.cgroup.set(cgroup);
        self.comm[0].set(comm[0]);
        self.comm[1].set(comm[1]);
        order::release();
        self.pid.set(pid.into());
    }

    /// The cgroup and name that the exited process `pid` had, unless a later exit has overwritten its entry.
    pub fn of(&self, pid: u32) -> Option<(u64, Comm)> {
        let is_here = || self.pid.get() == u64::from(pid);
        let was_here = is_here();
        order::acquire();
        let found = (self.cgroup.get(), [self.comm[0].get(), self.comm[1].get()]);
        order::acquire();
        (was_here && is_here()).then_some(found)
    }
}
