//! Reads one CPU's stalls from its slot, and works out for what time they are all there.

use agent_common::order;
use agent_common::stalls::{CulpritKind, InterruptLevel, RawCulprit, StallRecord, StallSlot, StallTable};
use agent_engine::status::Tally;
use agent_engine::time::Duration;

/// How often to retry while a probe writes, which takes under a microsecond unless a hypervisor has taken its CPU.
const READ_ATTEMPTS: u32 = 1000;

/// One reading of a CPU's stalls. Times are on the monotonic clock, in nanoseconds.
#[derive(Debug, Default)]
pub(crate) struct CpuStalls {
    pub ended: Vec<StallRecord>,
    pub ongoing: Vec<StallRecord>,
    pub unlisted: Tally,
    pub shorter: Duration,
    /// The throttling that is not in `ended`: the stalls for which there was no room, and the shorter stretches.
    pub unlisted_throttling: Tally,
    pub shorter_throttling: Duration,
    /// The latest throttling's culprit, which stands in for those of the two totals above.
    pub latest_throttle: RawCulprit,
    /// What deadline threads gave up of their periods.
    pub yielded: Duration,
    /// From the start of the unbroken watch, to when a stall may have begun that is not known yet.
    pub covered: Option<(u64, u64)>,
}

/// The foreign task that has the CPU, with its thread's ID.
pub(super) type ForeignTask = Option<(u32, RawCulprit)>;

#[derive(Default)]
pub(super) struct CpuReader {
    /// `None` while a foreign task that came before the watch may still have the CPU.
    covered_since: Option<u64>,
    tables: [TableReader; 4],
    /// The yielded time that has been reported.
    yielded: u64,
}

#[derive(Default)]
struct TableReader {
    /// The halves were swapped, and the old one has yet to be emptied.
    is_flipped: bool,
    shorter: u64,
    /// The start and length of each burst that was reported before it was found in the table, the latest last.
    reported: Vec<(u64, u64)>,
}

impl CpuReader {
    /// Starts the watch afresh for a new owner, and discards the stalls from before.
    pub(super) fn restart(&mut self, slot: &StallSlot, now: u64) {
        slot.watched_since.set(now);
        self.read(slot, None, now);
        self.covered_since = None;
    }

    /// Starts the time in which every stall is recorded, once no foreign task from before the watch has the CPU.
    pub(super) fn update_coverage(&mut self, slot: &StallSlot, foreign_task: ForeignTask, now: u64) {
        if foreign_task.is_none() || slot.has_episode() {
            self.covered_since.get_or_insert(now);
        }
    }

    /// Takes one CPU's finished stalls from its slot, and adds those that are still going on.
    pub(super) fn read(&mut self, slot: &StallSlot, foreign_task: ForeignTask, now: u64) -> CpuStalls {
        let (mut found, threshold) = (CpuStalls::default(), slot.threshold.get());
        let open_before = slot.episode.began.get();
        let [tasks, soft, hard, throttles] = &mut self.tables;
        let (yielded, mut open_throttle) = (slot.throttle.yielded.get(), slot.throttle.ongoing(now));
        let open_yield = open_throttle.take_if(|open| open.culprit.kind == CulpritKind::DeadlineYield as u32);
        let open_yield = open_yield.filter(|open| open.began > slot.watched_since.get()).map_or(0, |open| open.nanos);
        let yielded = yielded.saturating_add(open_yield).max(self.yielded);
        found.yielded = Duration::from_nanos(yielded - std::mem::replace(&mut self.yielded, yielded));
        // A burst goes from its place to the table, so read in that order it cannot be missed.
        let mut is_whole = soft.read_burst(&slot.soft, threshold, now, &mut found);
        is_whole &= hard.read_burst(&slot.hard, threshold, now, &mut found);
        for (reader, table) in [(tasks, &slot.tasks), (soft, &slot.soft.table), (hard, &slot.hard.table)] {
            is_whole &= reader.read(table, &mut found);
        }

        let mut throttling = CpuStalls::default();
        is_whole &= throttles.read(&slot.throttle.table, &mut throttling);
        let has_ended = |stall: &StallRecord| throttling.ended.iter().any(|ended| ended.began == stall.began);
        found.ongoing.extend(open_throttle.filter(|stall| stall.nanos > threshold && !has_ended(stall)));
        found.ended.append(&mut throttling.ended);
        (found.unlisted_throttling, found.shorter_throttling) = (throttling.unlisted, throttling.shorter);
        found.latest_throttle = slot.throttle.latest_culprit();

        let (mut until, began) = (now, slot.episode.began.get());
        if began != 0 && slot.has_episode() {
            let nanos = now.saturating_sub(began);
            match foreign_task.filter(|_| slot.episode.preempted.get() != 0 && nanos > threshold) {
                Some((tid, culprit)) => {
                    let culprit = RawCulprit { function: slot.episode.work_of(tid), ..culprit };
                    found.ongoing.push(StallRecord { began, ended: now, nanos, culprit });
                }
                // Whether the owner is waiting shows only when the episode ends.
                None => until = began.min(now),
            }
        }
        // An episode that ended meanwhile may have come to the table after that was read.
        if open_before != 0 && open_before != began {
            until = until.min(open_before);
        }
        let is_this_owners = |stall: &StallRecord| stall.began >= slot.watched_since.get();
        found.ended.retain(is_this_owners);
        found.ongoing.retain(is_this_owners);
        self.update_coverage(slot, foreign_task, now);
        found.covered = self.covered_since.map(|since| (since, if is_whole { until.max(since) } else { since }));
        found
    }
}

impl TableReader {
    /// Moves the table's stalls to `found`. Returns false if some may be left for the next reading.
    fn read(&mut self, table: &StallTable, found: &mut CpuStalls) -> bool {
        let shorter = table.shorter.get();
        found.shorter += Duration::from_nanos(shorter.wrapping_sub(std::mem::replace(&mut self.shorter, shorter)));
        let was_flipped = self.is_flipped;
        if !was_flipped {
            if !table.has_stalls() {
                self.forget_all_but_the_latest();
                return true;
            }
            table.flip();
            self.is_flipped = true;
        }
        order::full();
        if with_retries(|| table.sequence.get().is_multiple_of(2).then_some(())).is_none() {
            return false;
        }
        order::acquire();
        let rest = table.take(|stall| found.ended.extend((!self.has_reported(&stall)).then_some(stall)));
        let (time, longest) = (Duration::from_nanos(rest.nanos), Duration::from_nanos(rest.longest));
        found.unlisted.add(Tally { time, count: rest.count, longest });
        self.is_flipped = false;
        if !was_flipped {
            self.forget_all_but_the_latest();
        }
        !was_flipped
    }

    /// Whether this burst of interrupts was already reported as a stall.
    fn has_reported(&self, burst: &StallRecord) -> bool {
        self.reported.contains(&(burst.began, burst.nanos))
    }

    /// Forgets which bursts of interrupts were already reported as stalls, except the latest: only that one can still
    /// reach a table that was read in full.
    fn forget_all_but_the_latest(&mut self) {
        self.reported.drain(..self.reported.len().saturating_sub(1));
    }

    /// Adds the CPU's latest burst of interrupts or softirqs to `found`, if it is longer than `threshold` and not yet
    /// reported. Returns whether it could be read.
    fn read_burst(&mut self, level: &InterruptLevel, threshold: u64, now: u64, found: &mut CpuStalls) -> bool {
        let read = with_retries(|| {
            let sequence = level.sequence.get();
            order::acquire();
            let seen = (level.entered.get(), level.latest_burst());
            order::acquire();
            (sequence.is_multiple_of(2) && level.sequence.get() == sequence).then_some(seen)
        });
        let Some((entered, burst)) = read else { return false };
        if burst.nanos > threshold && !self.has_reported(&burst) {
            // No pause within a burst is longer than the threshold.
            if entered == 0 && now.saturating_sub(burst.ended) > threshold {
                self.reported.push((burst.began, burst.nanos));
                found.ended.push(burst);
            } else {
                found.ongoing.push(burst);
            }
        }
        true
    }
}

/// Repeats a read of memory that a probe may be writing, a bounded number of times.
fn with_retries<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    (0..READ_ATTEMPTS).find_map(|_| {
        attempt().or_else(|| {
            order::pause();
            None
        })
    })
}
