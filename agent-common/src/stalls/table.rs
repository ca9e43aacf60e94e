//! A double buffer that keeps the longest stalls since it was last read, and counts the rest.

use crate::{Comm, Shared, order};

const KEPT: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CulpritKind {
    #[default]
    Process,
    KernelThread,
    Device,
    Timer,
    Ipi,
    Softirq,
    CfsQuota,
    /// `sched_rt_runtime_us`.
    RealTime,
    /// A `SCHED_DEADLINE` task has used its runtime.
    Deadline,
    /// It has given up the rest of its period, which is no stall.
    DeadlineYield,
    /// From Linux 6.12 it runs a waiting normal task ahead of a real-time one.
    FairServer,
    /// The CPU went idle for no reason that the task shows, as under core scheduling or `sched_ext`.
    ForcedIdle,
}

impl CulpritKind {
    /// Decodes a probe's code for a kind of culprit; `None` if it is unknown.
    pub fn from_raw(raw: u32) -> Option<Self> {
        use CulpritKind::{
            CfsQuota, Deadline, DeadlineYield, Device, FairServer, ForcedIdle, Ipi, KernelThread, Process, RealTime,
            Softirq, Timer,
        };
        [
            Process,
            KernelThread,
            Device,
            Timer,
            Ipi,
            Softirq,
            CfsQuota,
            RealTime,
            Deadline,
            DeadlineYield,
            FairServer,
            ForcedIdle,
        ]
        .into_iter()
        .find(|&kind| kind as u32 == raw)
    }
}

/// What had the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawCulprit {
    /// A [`CulpritKind`].
    pub kind: u32,
    /// A process's ID, a device's interrupt line, or a softirq's vector.
    pub number: u32,
    pub cgroup: u64,
    pub comm: Comm,
    /// The address of the work's or the IPI's function, or zero.
    pub function: u64,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct SharedCulprit {
    pub kind: Shared<u32>,
    number: Shared<u32>,
    cgroup: Shared<u64>,
    comm: [Shared<u64>; 2],
    pub function: Shared<u64>,
}

impl SharedCulprit {
    /// Copies a stall's culprit out of the memory shared with the probe.
    #[inline]
    pub(super) fn get(&self) -> RawCulprit {
        let (comm, function) = ([self.comm[0].get(), self.comm[1].get()], self.function.get());
        RawCulprit { kind: self.kind.get(), number: self.number.get(), cgroup: self.cgroup.get(), comm, function }
    }

    /// Copies a stall's culprit into the memory shared with the agent.
    #[inline]
    pub(super) fn set(&self, culprit: &RawCulprit) {
        self.kind.set(culprit.kind);
        self.number.set(culprit.number);
        self.cgroup.set(culprit.cgroup);
        self.comm[0].set(culprit.comm[0]);
        self.comm[1].set(culprit.comm[1]);
        self.function.set(culprit.function);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StallRecord {
    pub began: u64,
    pub ended: u64,
    /// The time lost, which is less than `ended - began` if it was lost in pieces.
    pub nanos: u64,
    pub culprit: RawCulprit,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct SharedRecord {
    pub began: Shared<u64>,
    pub ended: Shared<u64>,
    pub nanos: Shared<u64>,
    pub culprit: SharedCulprit,
}

impl SharedRecord {
    /// Copies a stall's record out of the memory shared with the probe.
    #[inline]
    pub(super) fn get(&self) -> StallRecord {
        StallRecord {
            began: self.began.get(),
            ended: self.ended.get(),
            nanos: self.nanos.get(),
            culprit: self.culprit.get(),
        }
    }
}

/// The stalls that longer ones pushed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unlisted {
    pub count: u64,
    pub nanos: u64,
    pub longest: u64,
}

#[derive(Default)]
#[repr(C)]
struct Half {
    /// One is free while its `nanos` is zero.
    records: [SharedRecord; KEPT],
    count: Shared<u64>,
    unlisted_nanos: Shared<u64>,
    unlisted_longest: Shared<u64>,
}

#[derive(Default)]
#[repr(C)]
pub struct StallTable {
    /// Odd while a probe writes.
    pub sequence: Shared<u64>,
    /// The half that the probe writes to.
    pub half: Shared<u64>,
    /// All the time that was taken for no longer than the threshold. It only grows.
    pub shorter: Shared<u64>,
    halves: [Half; 2],
}

impl StallTable {
    /// Counts lost time that was too short to be a stall.
    #[inline]
    pub(super) fn add_shorter(&self, nanos: u64) {
        self.shorter.set(self.shorter.get().wrapping_add(nanos));
    }

    /// Records a stall. When the table is full, the shortest one is only counted.
    ///
    /// Inlined, the search would enlarge the switch probe's frame, and the verifier allows 512 bytes to a chain of calls.
    #[inline(never)]
    pub(super) fn add(&self, stall: &StallRecord) {
        // User space writes `half` and then reads `sequence`, so at least one side sees the other's write.
        order::add_then_full(&self.sequence, 1);
        let half = if self.half.get() == 0 { &self.halves[0] } else { &self.halves[1] };
        order::acquire();
        let (mut shortest, mut place) = (u64::MAX, &half.records[0]);
        for record in &half.records {
            let nanos = record.nanos.get();
            if nanos < shortest {
                (shortest, place) = (nanos, record);
            }
        }
        let dropped = shortest.min(stall.nanos);
        half.count.set(half.count.get().wrapping_add(1));
        half.unlisted_nanos.set(half.unlisted_nanos.get().wrapping_add(dropped));
        half.unlisted_longest.set(half.unlisted_longest.get().max(dropped));
        if stall.nanos > shortest {
            place.began.set(stall.began);
            place.ended.set(stall.ended);
            place.nanos.set(stall.nanos);
            place.culprit.set(&stall.culprit);
        }
        order::release();
        self.sequence.add(1);
    }

    /// Swaps the halves of the table's double buffer. User space must have emptied the one that the probe fills next.
    pub fn flip(&self) {
        order::release();
        self.half.set(self.half.get() ^ 1);
    }

    /// Whether the half that is being filled has any stall.
    pub fn has_stalls(&self) -> bool {
        self.halves[usize::from(self.half.get() != 0)].count.get() != 0
    }

    /// Empties the half of the double buffer that is not being filled: passes each kept stall to `listed`, and returns
    /// the totals of the rest. The caller must first wait until no probe is still writing that half.
    pub fn take(&self, mut listed: impl FnMut(StallRecord)) -> Unlisted {
        let half = &self.halves[usize::from(self.half.get() == 0)];
        let mut count = half.count.take();
        for record in half.records.iter().filter(|record| record.nanos.get() != 0) {
            listed(record.get());
            record.nanos.set(0);
            count = count.saturating_sub(1);
        }
        Unlisted { count, nanos: half.unlisted_nanos.take(), longest: half.unlisted_longest.take() }
    }
}
