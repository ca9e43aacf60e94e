//! A stall that ends while the agent reads the CPU's stalls.

use std::sync::Arc;

use super::side_by_side;
use crate::stall_reader::CpuReader;
use crate::stalls::{RawCulprit, StallRecord, StallSlot};

const NOW: u64 = 1_000_000;

/// A stall slot for a CPU that is being watched.
fn watched() -> Arc<StallSlot> {
    let slot = StallSlot::default();
    slot.threshold.set(1);
    Arc::new(slot)
}

/// Records a stall that begins at time `nanos`, lasts as long, and ends with a migration.
fn stall(slot: &StallSlot, nanos: u64) {
    slot.episode.began.set(nanos);
    slot.episode.preempted.set(7);
    slot.migrated(7, || 2 * nanos, 8, RawCulprit::default);
}

/// Whether, once the probe is at rest, the stalls of these lengths were each reported once and whole.
fn reported_once(slot: &StallSlot, mut reader: CpuReader, mut reported: Vec<StallRecord>, lengths: &[u64]) -> bool {
    let last = reader.read(slot, None, NOW);
    reported.extend(last.ended);
    reported.sort_by_key(|stall| stall.nanos);
    let expected = lengths.iter().map(|&nanos| (nanos, 2 * nanos, nanos));
    last.unlisted.count == 0 && reported.iter().map(|stall| (stall.began, stall.ended, stall.nanos)).eq(expected)
}

/// Whether a stall that ends while the agent swaps the table's halves is reported once.
pub(super) fn flipped_table() -> bool {
    let (slot, mut reader) = (watched(), CpuReader::default());
    stall(&slot, 10);
    let first = side_by_side(&slot, |slot| stall(slot, 20), |slot| reader.read(slot, None, NOW));
    first.unlisted.count == 0 && reported_once(&slot, reader, first.ended, &[10, 20])
}

/// Whether a stall that ends while the agent empties a half and swaps back to it is reported once.
pub(super) fn emptied_table() -> bool {
    let slot = watched();
    stall(&slot, 10);
    slot.tasks.flip();
    let mut reported = Vec::new();
    side_by_side(
        &slot,
        |slot| stall(slot, 20),
        |slot| {
            slot.tasks.take(|stall| reported.push(stall));
            slot.tasks.flip();
        },
    );
    let elsewhere = slot.tasks.take(|stall| reported.push(stall));
    elsewhere.count == 0 && reported_once(&slot, CpuReader::default(), reported, &[10, 20])
}

/// Whether the agent never reads a torn record of a burst of interrupts.
pub(super) fn burst_is_read_whole() -> bool {
    let slot = watched();
    slot.hard.enter(10, 0, 0, &RawCulprit::default());
    let found =
        side_by_side(&slot, |slot| slot.hard.leave(20, 0, 0, 1), |slot| CpuReader::default().read(slot, None, NOW));
    found.ended.iter().chain(&found.ongoing).all(|burst| (burst.began, burst.ended, burst.nanos) == (10, 20, 10))
}
