//! What the probes report about the threads of containers with a promise.

use crate::{Comm, Shared};

/// The capacity of the queue of thread events, which user space empties with each sample.
pub const THREAD_EVENTS: u32 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ThreadEventKind {
    /// From the task iterator: an owner's thread as it is now.
    Sample,
    /// From the task iterator: a kworker that is waiting for a promised CPU.
    WaitingWorker,
    Exit,
    /// The task was moved into the container, as `runc exec` does.
    Join,
    /// A migration by the load balancer.
    Balanced,
    /// A migration at wake-up.
    Woken,
    /// A migration off a CPU that the thread's mask no longer has.
    Evicted,
    Stop,
    Continue,
    Freeze,
    Thaw,
    SetAffinity,
}

/// Events that share a rate limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventGroup {
    /// Joins and exits.
    Lifetime,
    Migration,
    /// Stops and freezes.
    Halt,
    Affinity,
}

impl ThreadEventKind {
    /// Decodes a probe's code for a kind of thread event; `None` if it is unknown.
    pub fn from_raw(raw: u32) -> Option<Self> {
        use ThreadEventKind::{
            Balanced, Continue, Evicted, Exit, Freeze, Join, Sample, SetAffinity, Stop, Thaw, WaitingWorker, Woken,
        };
        [Sample, WaitingWorker, Exit, Join, Balanced, Woken, Evicted, Stop, Continue, Freeze, Thaw, SetAffinity]
            .into_iter()
            .find(|&kind| kind as u32 == raw)
    }
}

impl EventGroup {
    /// How many events one owner may queue between two samples, so that no pod crowds out another's.
    #[inline]
    pub const fn limit(self) -> u64 {
        match self {
            Self::Lifetime => 1024,
            Self::Migration => 32,
            Self::Halt => 64,
            Self::Affinity => 256,
        }
    }
}

/// One owner's rate limit for one [`EventGroup`].
#[derive(Default)]
#[repr(C)]
pub struct EventQuota {
    /// All events, queued or not. Only the probes write it.
    pub seen: Shared<u64>,
    /// `seen` at the last sample. Only user space writes it.
    pub sampled: Shared<u64>,
    /// The events that were over the limit, or found the queue full.
    pub dropped: Shared<u64>,
}

/// One owner's rate limits, by [`EventGroup`].
pub type EventQuotas = [EventQuota; 4];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ThreadEvent {
    /// Nanoseconds on the monotonic clock.
    pub at: u64,
    /// A [`ThreadEventKind`].
    pub kind: u32,
    /// The owner's row in the maps.
    pub row: u32,
    /// For a freeze, the only field of the thread that is set.
    pub thread: TaskName,
    pub cpu: u32,
    /// Where a migration goes.
    pub to_cpu: u32,
    /// Who stopped or froze the thread, or set its mask.
    pub actor: TaskName,
    /// The thread's own; for `SetAffinity`, the actor's. Zero for a migration or a freeze.
    pub counters: ThreadCounters,
}

/// Its IDs are in the agent's PID namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct TaskName {
    pub cgroup: u64,
    pub comm: Comm,
    pub tid: u32,
    pub tgid: u32,
}

/// Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ThreadCounters {
    /// `sched_info.run_delay`, which grows only when a wait ends.
    pub run_delay: u64,
    /// The wait in progress.
    pub waiting: u64,
    pub runtime: u64,
    /// The turn in progress, which `runtime` can lack for a second on a CPU with no tick.
    pub running: u64,
    /// `sched_info.pcount`: how often it got a CPU.
    pub arrivals: u64,
    pub major_faults: u64,
    /// When the thread was created, on the monotonic clock.
    pub started: u64,
    /// The same of its topmost ancestor in the container. It is later for an exec'd process than for the workload.
    pub ancestor_started: u64,
    pub is_stopped: u32,
    pub is_frozen: u32,
}
