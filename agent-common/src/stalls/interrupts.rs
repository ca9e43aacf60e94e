//! Stalls by interrupts. Those that follow closely on one another are a *burst*, which is one stall if their times
//! add up to more than the threshold. The longest of them is the culprit.

use super::table::{RawCulprit, SharedCulprit, SharedRecord, StallRecord, StallTable};
use crate::{Shared, order};

/// Entering and leaving an interrupt take about this many nanoseconds, which no tracepoint sees.
const NO_PAUSE: u64 = 5000;
/// A pause of up to this many times the interrupts on either side of it does not end a burst.
const PAUSE_FACTOR: u64 = 4;

/// The hard or the soft interrupts of one CPU.
#[derive(Default)]
#[repr(C)]
pub struct InterruptLevel {
    /// When the interrupt in progress began, or zero.
    pub entered: Shared<u64>,
    /// The turn that it interrupted. On a real-time kernel a softirq can be preempted.
    turn: Shared<u64>,
    /// The total of the level above, when it began.
    nested: Shared<u64>,
    current: SharedCulprit,
    /// All the time at this level. It only grows.
    pub total: Shared<u64>,
    /// Odd while the burst changes.
    pub sequence: Shared<u64>,
    /// The latest burst. It goes to the table only when the next begins, which on a tickless CPU may be never.
    burst: SharedRecord,
    last: Shared<u64>,
    longest: Shared<u64>,
    pub table: StallTable,
}

impl InterruptLevel {
    /// Starts timing an interrupt. `nested` is the total time so far of the level that can interrupt this one.
    #[inline]
    pub fn enter(&self, now: u64, turn: u64, nested: u64, culprit: &RawCulprit) {
        self.turn.set(turn);
        self.nested.set(nested);
        self.current.set(culprit);
        self.entered.set(now);
    }

    /// Records the function that the interrupt in progress runs for another CPU.
    #[inline]
    pub fn call(&self, function: u64) {
        self.current.function.set(function);
    }

    /// Stops timing an interrupt and adds it to the burst, unless a context switch came in between.
    #[inline]
    pub fn leave(&self, now: u64, turn: u64, nested: u64, threshold: u64) {
        let entered = self.entered.get();
        if entered != 0 && self.turn.get() == turn {
            let nanos = now.saturating_sub(entered).saturating_sub(nested.wrapping_sub(self.nested.get()));
            self.total.set(self.total.get().wrapping_add(nanos));
            self.sequence.set(self.sequence.get().wrapping_add(1));
            order::release();
            self.extend_burst(entered, now, nanos, threshold);
            order::release();
            self.sequence.set(self.sequence.get().wrapping_add(1));
        }
        self.entered.set(0);
    }

    /// Adds an interrupt to the latest burst of closely spaced ones. After a long pause, it records that burst and
    /// starts another.
    #[inline]
    fn extend_burst(&self, entered: u64, now: u64, nanos: u64, threshold: u64) {
        let (burst, mut earlier) = (&self.burst, self.burst.nanos.get());
        let close = (nanos.min(self.last.get()).wrapping_mul(PAUSE_FACTOR)).max(NO_PAUSE).min(threshold);
        if entered.saturating_sub(burst.ended.get()) >= close {
            if earlier > threshold {
                self.table.add(&burst.get());
            } else {
                self.table.add_shorter(earlier);
            }
            earlier = 0;
            burst.began.set(entered);
            self.longest.set(0);
        }
        burst.ended.set(now);
        burst.nanos.set(earlier.wrapping_add(nanos));
        self.last.set(nanos);
        if nanos >= self.longest.get() {
            self.longest.set(nanos);
            burst.culprit.set(&self.current.get());
        }
    }

    /// Copies the latest burst. The copy is consistent only if `sequence` was even and the same before and after.
    pub fn latest_burst(&self) -> StallRecord {
        self.burst.get()
    }
}
