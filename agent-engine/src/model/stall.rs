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
    /// `None` if it was not of one CPU, as when the container was frozen.
    pub cpu: Option<Cpu>,
    #[serde(rename = "seconds", with = "seconds")]
    pub length: Duration,
    /// Set if the time was lost in pieces, between `at` and this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// Whether the stall had not ended when it was last seen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ongoing: bool,
    pub culprit: Culprit,
}

impl Stall {
    /// A finished stall that began at `at`.
    pub fn new(at: Timestamp, cpu: Option<Cpu>, length: Duration, culprit: Culprit) -> Self {
        Self { at, cpu, length, culprit, ..Self::default() }
    }

    /// When the stall ended, or how far an ongoing one has got.
    pub fn end(&self) -> Timestamp {
        self.until.unwrap_or_else(|| after(self.at, self.length))
    }

    /// Whether both are reports of one stall, since an ongoing one is reported again as it grows.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.at, self.cpu) == (other.at, other.cpu)
    }

    /// Maps the stall's times through `to`: from the steady clock to the wall clock, or across a step of that.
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
    /// By the cgroup freezer.
    Frozen,
    /// By a signal or a debugger.
    Stopped,
    /// Another task of the same container.
    Own,
    /// The hypervisor.
    Steal,
    Memory,
    Firmware,
    /// A wait that the kernel counted, and that no culprit accounts for.
    Unexplained,
    /// Counted in a storm, with no room to say whose it was.
    #[default]
    Unlisted,
    /// One that only a newer pinwarden knows.
    #[serde(other)]
    #[strum(disabled)]
    Other,
}

named_with_other!(CulpritClass);

impl CulpritClass {
    /// Whether a stall can have this class. The others show only in counters.
    pub fn can_stall(self) -> bool {
        !matches!(self, Self::Own | Self::Steal | Self::Memory | Self::Firmware | Self::Unexplained)
    }

    /// Whether a wait in a run queue can have this class.
    pub fn can_cause_wait(self) -> bool {
        !matches!(self, Self::Ipi | Self::Frozen | Self::Stopped | Self::Memory | Self::Firmware)
    }
}

/// How a culprit took the time, where its class has several ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Mechanism {
    #[strum(to_string = "throttling by a CFS quota")]
    CfsQuota,
    #[strum(to_string = "real-time throttling")]
    RealTime,
    #[strum(to_string = "deadline throttling")]
    Deadline,
    /// It is never a cause, and only takes time out of a wait.
    #[strum(to_string = "a deadline thread's own yield")]
    Yield,
    #[strum(to_string = "throttling by the fair server")]
    FairServer,
    #[strum(to_string = "throttling by forced idle")]
    ForcedIdle,
    #[strum(to_string = "a task exec'd in its container")]
    Exec,
    #[strum(to_string = "its own threads sharing a CPU while another is idle")]
    Stacked,
    #[strum(to_string = "more busy threads than CPUs")]
    Oversubscribed,
    #[strum(to_string = "a tick that did not stop")]
    Tick,
    #[strum(to_string = "NMIs")]
    Nmi,
    #[strum(to_string = "SMIs")]
    Smi,
    #[strum(to_string = "memory reclaim")]
    Reclaim,
    #[strum(to_string = "major page faults")]
    MajorFaults,
    #[strum(to_string = "packets steered to its CPUs by RPS")]
    Rps,
    #[serde(other)]
    #[strum(to_string = "something that only a newer pinwarden knows")]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Culprit {
    pub class: CulpritClass,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mechanism: Option<Mechanism>,
    #[serde(flatten)]
    pub task: Task,
    /// An interrupt's line and device, or a softirq's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Text>,
    /// The kernel function of the work or the IPI.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<Text>,
    /// Who queued that work, sent that IPI, or froze or stopped the owner.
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
    /// Whether both have the same name and cgroup. The PID is ignored, since a script has a new one each time.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (&self.comm, &self.cgroup) == (&other.comm, &other.cgroup)
    }
}

impl Culprit {
    /// A culprit of which only the class is known.
    pub fn of_class(class: CulpritClass) -> Self {
        Self { class, ..Self::default() }
    }

    /// A culprit of which the class and the kernel mechanism are known, and no task.
    pub fn by(class: CulpritClass, mechanism: Mechanism) -> Self {
        Self { mechanism: Some(mechanism), ..Self::of_class(class) }
    }

    /// Whether both name the same culprit, whatever the process IDs.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.class, self.mechanism, &self.name, &self.function)
            == (other.class, other.mechanism, &other.name, &other.function)
            && self.task.is_same(&other.task)
            && is_same_sender(self.sender.as_ref(), other.sender.as_ref())
    }
}

/// Whether both name the same sending task, or neither names any.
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
        match self.mechanism {
            Some(mechanism) => write!(out, "{mechanism}{}", if self.task.comm.is_some() { ":" } else { "" })?,
            None => write!(out, "{}", self.class)?,
        }
        self.name.iter().try_for_each(|name| write!(out, " {name}"))?;
        if self.task != Task::default() {
            write!(out, "{} {}", if self.name.is_some() { ", in" } else { "" }, self.task)?;
        }
        self.function.iter().try_for_each(|function| write!(out, ", running {function}"))?;
        let how = if matches!(self.class, CulpritClass::Frozen | CulpritClass::Stopped) { " by" } else { ", sent by" };
        self.sender.iter().try_for_each(|sender| write!(out, "{how} {sender}"))
    }
}
