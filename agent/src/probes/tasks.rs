//! Asks the kernel about tasks, through iterators that interrupt none of them.

use std::io;
use std::os::fd::AsFd;

use agent_common::TaskDetails;
use agent_engine::ids::Pid;
use aya::programs::ProgramFd;

use super::sys;

pub(super) struct TaskQueries {
    pub running: ProgramFd,
    pub one: ProgramFd,
}

impl TaskQueries {
    /// The tasks that are on a CPU. It visits every thread, so it is for rare occasions.
    pub(super) fn running(&self) -> io::Result<Vec<TaskDetails>> {
        sys::iterate_tasks(self.running.as_fd(), None)
    }

    /// The task that has this ID in the agent's PID namespace, unless it is gone.
    pub(super) fn find(&self, tid: Pid) -> io::Result<Option<TaskDetails>> {
        // A kernel that cannot visit one task visits all.
        Ok(sys::iterate_tasks::<TaskDetails>(self.one.as_fd(), Some(tid))?
            .into_iter()
            .find(|task| task.local_tid == tid.0))
    }
}
