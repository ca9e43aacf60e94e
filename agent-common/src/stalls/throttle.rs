//! Stalls by throttling: the scheduler took a runnable owner off its CPU for a limit, and not for a more urgent task.

use super::StallSlot;
use super::table::{CulpritKind, RawCulprit, SharedCulprit, StallRecord, StallTable};
use crate::Shared;

#[derive(Default)]
#[repr(C)]
pub struct Throttle {
    /// Zero while no thread is throttled.
    pub began: Shared<u64>,
    tid: Shared<u64>,
    culprit: SharedCulprit,
    pub table: StallTable,
    /// All the time that deadline threads have yielded. It only grows.
    pub yielded: Shared<u64>,
}

impl Throttle {
    /// The throttling in progress, as a stall that ends at `now`.
    #[inline]
    pub fn ongoing(&self, now: u64) -> Option<StallRecord> {
        let began = self.began.get();
        (began != 0).then(|| StallRecord {
            began,
            ended: now,
            nanos: now.saturating_sub(began),
            culprit: self.culprit.get(),
        })
    }

    /// The culprit of the latest throttling on this CPU, whether or not it is over.
    pub fn latest_culprit(&self) -> RawCulprit {
        self.culprit.get()
    }

    /// Whether the throttling ends when this thread of the owner gets the CPU. A CFS quota holds all of them back, and
    /// the other kinds only one.
    #[inline]
    pub fn ends_with(&self, tid: u32) -> bool {
        self.holds(tid) || self.culprit.kind.get() == CulpritKind::CfsQuota as u32
    }

    /// Whether `tid` is the thread that is being throttled.
    #[inline]
    pub fn holds(&self, tid: u32) -> bool {
        self.tid.get() == u64::from(tid)
    }
}

impl StallSlot {
    /// Records that the owner's thread `tid` is throttled from `now` on.
    #[inline]
    pub fn begin_throttle(&self, now: u64, tid: u32, culprit: &RawCulprit) {
        self.throttle.tid.set(tid.into());
        self.throttle.culprit.set(culprit);
        self.throttle.began.set(now);
    }

    /// Ends the throttling in progress, and records it as a stall or as shorter lost time. A `SCHED_DEADLINE` thread's
    /// yield is neither, and is added to `yielded`.
    #[inline]
    pub fn end_throttle(&self, now: u64) {
        let began = self.throttle.began.get();
        let nanos = if began > self.watched_since.get() { now.saturating_sub(began) } else { 0 };
        if self.throttle.culprit.kind.get() == CulpritKind::DeadlineYield as u32 {
            self.throttle.yielded.set(self.throttle.yielded.get().wrapping_add(nanos));
        } else if nanos > self.threshold.get() {
            self.throttle.table.add(&StallRecord { began, ended: now, nanos, culprit: self.throttle.culprit.get() });
        } else {
            self.throttle.table.add_shorter(nanos);
        }
        self.throttle.began.set(0);
        self.throttle.tid.set(0);
    }
}
