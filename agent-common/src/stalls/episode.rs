//! Stalls by tasks. An *episode* is a run of other tasks' turns on a promised CPU, with neither the owner nor the idle
//! task between them. The part of it in which the owner waited is a stall, and its longest turn is the culprit.

use super::StallSlot;
use super::table::{RawCulprit, SharedCulprit, StallRecord};
use crate::Shared;

/// A switch to or from a task that should not be on the CPU.
#[derive(Clone, Copy, Debug)]
pub struct Handover {
    pub now: u64,
    pub from_foreign: bool,
    pub to_foreign: bool,
}

/// Reads the outgoing and incoming tasks of a context switch.
pub trait Switching {
    /// The thread ID of the task that is leaving the CPU.
    fn outgoing_tid(&self) -> u32;
    /// Whether the task that is leaving the CPU is still runnable.
    fn outgoing_is_runnable(&self) -> bool;
    /// The task that is leaving the CPU, described as the culprit of a stall.
    fn outgoing(&self) -> RawCulprit;
    /// Whether the CPU is switching to its idle task.
    fn incoming_is_idle(&self) -> bool;
    /// How long after the outgoing task got the CPU the incoming one was queued; negative if it was before. `None`
    /// if the kernel does not keep these times.
    fn incoming_queued_after(&self) -> Option<i64>;
}

#[derive(Default)]
#[repr(C)]
pub struct Episode {
    /// Zero between episodes.
    pub began: Shared<u64>,
    /// The owner's thread from which the CPU was taken, if that was runnable; otherwise zero.
    pub preempted: Shared<u32>,
    /// The kernel worker that last began a work item here, and the item's function.
    worker: Shared<u32>,
    work: Shared<u64>,
    turn_began: Shared<u64>,
    /// A worker's turn has a part for each work item.
    part_began: Shared<u64>,
    /// The longest part before the present one.
    longest: Shared<u64>,
    longest_ended: Shared<u64>,
    longest_culprit: SharedCulprit,
}

impl Episode {
    /// Opens an episode: a time in which foreign tasks have a promised CPU. If `now` is zero, it leaves none open.
    /// `preempted` is the owner's runnable thread that lost the CPU, or zero.
    #[inline]
    fn begin(&self, now: u64, preempted: u32) {
        self.began.set(now);
        self.preempted.set(preempted);
        self.turn_began.set(now);
        self.part_began.set(now);
        self.longest.set(0);
    }

    /// The address of the work function that thread `tid` is running, or zero if it is not the CPU's kworker.
    #[inline]
    pub fn work_of(&self, tid: u32) -> u64 {
        if self.worker.get() == tid { self.work.get() } else { 0 }
    }

    /// Ends one foreign task's turn or work item within an episode, and blames it if it is the longest so far.
    #[inline]
    fn end_part(&self, now: u64, tid: u32, culprit: impl FnOnce() -> RawCulprit) {
        let length = now.saturating_sub(self.part_began.get());
        self.part_began.set(now);
        if length > self.longest.get() {
            self.longest.set(length);
            self.longest_ended.set(now);
            self.longest_culprit.set(&RawCulprit { function: self.work_of(tid), ..culprit() });
        }
    }
}

impl StallSlot {
    /// Whether foreign tasks have this CPU now, in an episode that began under its present owner.
    #[inline]
    pub fn has_episode(&self) -> bool {
        self.episode.began.get() > self.watched_since.get() && self.threshold.get() != 0
    }

    /// Tracks stalls at a context switch to or from a foreign task: begins, continues or ends an episode.
    #[inline]
    pub fn hand_over(&self, Handover { now, from_foreign, to_foreign }: Handover, switch: &impl Switching) {
        let episode = &self.episode;
        if !from_foreign || !self.has_episode() {
            let was_taken = !from_foreign && switch.outgoing_is_runnable();
            episode.begin(if to_foreign { now } else { 0 }, if was_taken { switch.outgoing_tid() } else { 0 });
        } else if to_foreign {
            episode.end_part(now, switch.outgoing_tid(), || switch.outgoing());
            episode.turn_began.set(now);
        } else {
            let began = episode.began.get();
            let waited_since = if episode.preempted.get() != 0 {
                began
            } else if switch.incoming_is_idle() {
                now
            } else {
                let queued = |after| episode.turn_began.get().saturating_add_signed(after).max(began);
                switch.incoming_queued_after().map_or(began, queued)
            };
            self.end_wait(waited_since, now, switch.outgoing_tid(), || switch.outgoing());
            episode.began.set(0);
        }
    }

    /// Ends a preempted owner's wait when it migrates away. The caller then holds this CPU's run queue lock.
    #[inline]
    pub fn migrated(
        &self,
        tid: u32,
        now: impl FnOnce() -> u64,
        running_tid: u32,
        running: impl FnOnce() -> RawCulprit,
    ) {
        if self.episode.preempted.get() == tid && self.has_episode() {
            let now = now();
            self.end_wait(self.episode.began.get(), now, running_tid, running);
            self.episode.began.set(now);
            self.episode.preempted.set(0);
        }
    }

    /// Records that a kernel worker begins a work item on this CPU, so that a stall can name its function.
    #[inline]
    pub fn begin_work(&self, now: u64, tid: u32, function: u64, worker: impl FnOnce() -> RawCulprit) {
        if self.has_episode() {
            self.episode.end_part(now, tid, worker);
        }
        self.episode.worker.set(tid);
        self.episode.work.set(function);
    }

    /// Records the owner's wait as a stall, or as shorter lost time if it is within the threshold.
    #[inline]
    fn end_wait(&self, began: u64, now: u64, tid: u32, culprit: impl FnOnce() -> RawCulprit) {
        let (episode, nanos) = (&self.episode, now.saturating_sub(began));
        if nanos <= self.threshold.get() {
            return self.tasks.add_shorter(nanos);
        }
        // Only the time for which the owner waited counts against an earlier part.
        episode.longest.set(episode.longest.get().min(episode.longest_ended.get().saturating_sub(began)));
        episode.end_part(now, tid, culprit);
        self.tasks.add(&StallRecord { began, ended: now, nanos, culprit: episode.longest_culprit.get() });
    }
}
