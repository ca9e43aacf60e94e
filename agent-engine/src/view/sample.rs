//! The kernel's counters for one owner, as their growth between two samples.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cpuset::{Cpu, CpuSet};
use crate::ids::Pid;
use crate::model::{Cause, Migration, NotSeen, Sent, Task};
use crate::text::Text;
use crate::time::{Duration, Timestamp, between, seconds};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OwnerSample {
    pub from: Timestamp,
    pub until: Timestamp,
    /// Every thread that lived in that time, those that have exited included.
    pub threads: Vec<ThreadSample>,
    /// In a storm, only the first few.
    pub migrations: Vec<Migration>,
    pub migration_count: u64,
    /// Whether every `sched_setaffinity` on its threads was seen.
    pub sees_affinity_calls: bool,
    pub starved_work: Vec<StarvedWork>,
    /// Its CPUs that are `nohz_full`.
    pub tickless: CpuSet,
    /// Interrupts by which receive packet steering (RPS) handed packets to each of its CPUs.
    pub steered: BTreeMap<Cpu, u64>,
    /// How long some thread was stalled for memory, by `memory.pressure`.
    #[serde(with = "seconds")]
    pub memory_stalled: Duration,
    /// How often it met `memory.high` or `memory.max`. Read only where PSI is off.
    pub memory_limit_hits: u64,
    /// System management interrupts, which stop every CPU at once.
    pub smis: u64,
    pub not_seen: BTreeSet<NotSeen>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadSample {
    pub tid: Pid,
    pub comm: Text,
    /// Whether it entered the running container, as `kubectl exec` and exec probes do, or descends from one that did.
    pub is_exec: bool,
    /// Runnable and not running.
    #[serde(with = "seconds")]
    pub waited: Duration,
    #[serde(with = "seconds")]
    pub ran: Duration,
    /// How often it got a CPU.
    pub arrivals: u64,
    pub major_faults: u64,
    /// The CPUs on which it may have run or waited.
    pub cpus: CpuSet,
    /// Its affinity mask; `None` once it has exited.
    pub mask: Option<CpuSet>,
    /// Who last called `sched_setaffinity` on it.
    pub mask_setter: Option<MaskSetter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaskSetter {
    /// A task of the same container.
    Itself,
    Other(Cause),
}

/// A kworker that has been waiting for one of the owner's CPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StarvedWork {
    pub cpu: Cpu,
    pub worker: Text,
    #[serde(with = "seconds")]
    pub waiting: Duration,
    /// The work that was queued for that CPU since it began to wait.
    pub queued: Vec<Sent>,
    /// The owner's thread that has the CPU.
    pub behind: Task,
}

impl OwnerSample {
    /// The CPUs on which the threads that are still alive may have run.
    pub fn cpus_used(&self) -> CpuSet {
        self.threads.iter().filter(|thread| thread.mask.is_some()).map(|thread| &thread.cpus).collect()
    }

    /// The length of the interval that the sample covers.
    pub(crate) fn length(&self) -> Duration {
        between(self.from, self.until)
    }
}
