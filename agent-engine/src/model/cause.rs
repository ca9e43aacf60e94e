//! Who wrote a cgroup or moved a task.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::{CgroupPath, Pid};
use crate::text::Text;
use crate::time::Timestamp;

/// The process that did something.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    pub pid: Pid,
    pub comm: Text,
    pub cgroup: CgroupPath,
    /// What it wrote, if the cause is a write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Text>,
    /// When it last did so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<Timestamp>,
}

impl Cause {
    /// Whether both causes name the same writer, by command name and cgroup. The PID is ignored, since a script has a
    /// new one for each write.
    pub(crate) fn is_same_writer(&self, other: &Self) -> bool {
        self.comm == other.comm && self.cgroup == other.cgroup
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pid == Pid::default() && self.cgroup.raw().is_empty() {
            return self.comm.fmt(out);
        }
        write!(out, "{} (pid {}, {})", self.comm, self.pid, self.cgroup)
    }
}
