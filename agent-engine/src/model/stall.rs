//! A stall, and who is to blame for it.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::EnumIter;

use super::subject::Subject;
use crate::cpuset::Cpu;
use crate::ids::{CgroupPath, Pid};
use crate::newer::named_with_other;
use crate::text::Text;
use crate::time::{Duration, Timestamp, after, seconds};

/// A stretch in which a promised CPU was taken from a runnable owner.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stall {
    pub at: Timestamp,
    /// `None` for throttling, which the kernel does not count by CPU.
    pub cpu: Option<Cpu>,
    #[serde(rename = "seconds", with = "seconds")]
    pub length: Duration,
    /// Set if the time was lost in pieces, between `at` and this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// It was not over when it was last seen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ongoing: bool,
    pub culprit: Culprit,
}

impl Stall {
    pub fn new(at: Timestamp, cpu: Option<Cpu>, length: Duration, culprit: Culprit) -> Self {
        Self { at, cpu, length, culprit, ..Self::default() }
    }

    pub fn end(&self) -> Timestamp {
        self.until.unwrap_or_else(|| after(self.at, self.length))
    }

    /// An ongoing stall is told again as it grows.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.at, self.cpu) == (other.at, other.cpu)
    }

    pub(crate) fn retime(&mut self, to: &impl Fn(Timestamp) -> Timestamp) {
        (self.at, self.until) = (to(self.at), self.until.map(to));
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumIter, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CulpritClass {
    Container,
    /// A pause container, a runtime's helper, or a container with no name yet.
    Sandbox,
    Host,
    Kernel,
    /// A device's or the timer's, with the thread that handles it on a real-time kernel.
    Interrupt,
    Ipi,
    Softirq,
    Throttling,
    /// Counted in a storm, with no room to say whose it was.
    #[default]
    Unlisted,
    /// One that only a newer pinwarden knows.
    #[serde(other)]
    #[strum(disabled)]
    Other,
}

named_with_other!(CulpritClass);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Culprit {
    pub class: CulpritClass,
    #[serde(flatten)]
    pub task: Task,
    /// An interrupt's line and device, or a softirq's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Text>,
    /// The kernel function of the work or the IPI.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<Text>,
    /// Who queued that work or sent that IPI.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<Task>,
}

/// A process or a kernel thread, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comm: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<CgroupPath>,
    /// The container that it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Subject>,
}

impl Task {
    /// A script is a new process each time, so the process ID does not count.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (&self.comm, &self.cgroup) == (&other.comm, &other.cgroup)
    }
}

impl Culprit {
    pub fn of_class(class: CulpritClass) -> Self {
        Self { class, ..Self::default() }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.class, &self.name, &self.function) == (other.class, &other.name, &other.function)
            && self.task.is_same(&other.task)
            && is_same_sender(self.sender.as_ref(), other.sender.as_ref())
    }
}

pub(crate) fn is_same_sender(left: Option<&Task>, right: Option<&Task>) -> bool {
    left.zip(right).map_or(left == right, |(left, right)| left.is_same(right))
}

impl fmt::Display for Task {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.pod.as_ref().map(Subject::to_string).or(self.cgroup.as_ref().map(CgroupPath::to_string));
        let details: Vec<String> = self.pid.map(|pid| format!("pid {pid}")).into_iter().chain(place).collect();
        let details = (!details.is_empty()).then(|| format!("({})", details.join(", ")));
        out.pad(&self.comm.iter().map(Text::to_string).chain(details).collect::<Vec<_>>().join(" "))
    }
}

/// Such as `kernel kworker/2:1 (pid 61), running refresh_vm_stats, sent by sysctl (pid 812, /cron.service)`.
impl fmt::Display for Culprit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.class)?;
        self.name.iter().try_for_each(|name| write!(out, " {name}"))?;
        if self.task != Task::default() {
            write!(out, "{} {}", if self.name.is_some() { ", in" } else { "" }, self.task)?;
        }
        self.function.iter().try_for_each(|function| write!(out, ", running {function}"))?;
        self.sender.iter().try_for_each(|sender| write!(out, ", sent by {sender}"))
    }
}
