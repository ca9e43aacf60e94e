//! Drives the probes' own logic in `agent-common` against the reader.

use agent_common::stalls::{Handover, RawCulprit, StallRecord, StallSlot, Switching};
use proptest::prelude::*;

use super::cpu::{CpuReader, CpuStalls};

const THRESHOLD: u64 = 1_000_000;
const MS: u64 = 1_000_000;
const OWNER: u32 = 1;
const IDLE: u32 = 0;

/// A fake context switch. Threads other than `OWNER` and `IDLE` are foreign.
struct Switch {
    from: u32,
    to: u32,
    stays_runnable: bool,
    queued_after: Option<i64>,
}

impl Switching for Switch {
    fn outgoing_tid(&self) -> u32 {
        self.from
    }

    fn outgoing_is_runnable(&self) -> bool {
        self.stays_runnable
    }

    fn outgoing(&self) -> RawCulprit {
        culprit(self.from)
    }

    fn incoming_is_idle(&self) -> bool {
        self.to == IDLE
    }

    fn incoming_queued_after(&self) -> Option<i64> {
        self.queued_after
    }
}

fn culprit(number: u32) -> RawCulprit {
    RawCulprit { number, ..RawCulprit::default() }
}

struct Cpu {
    slot: StallSlot,
    reader: CpuReader,
    running: u32,
}

impl Cpu {
    fn running(running: u32) -> Self {
        let mut cpu = Self { slot: StallSlot::default(), reader: CpuReader::default(), running };
        cpu.reader.restart(&cpu.slot, 1);
        cpu.slot.threshold.set(THRESHOLD);
        cpu.read(1);
        cpu
    }

    fn switch(&mut self, now: u64, to: u32, queued_after: Option<i64>) {
        let from = std::mem::replace(&mut self.running, to);
        let handover = Handover { now, from_foreign: from > OWNER, to_foreign: to > OWNER };
        self.slot.hand_over(handover, &Switch { from, to, stays_runnable: true, queued_after });
    }

    fn interrupt(&self, line: u32, from: u64, to: u64) {
        self.slot.hard.enter(from, 0, 0, &culprit(line));
        self.slot.hard.leave(to, 0, 0, THRESHOLD);
    }

    fn read(&mut self, now: u64) -> CpuStalls {
        self.reader.read(&self.slot, (self.running > OWNER).then(|| (self.running, culprit(self.running))), now)
    }
}

fn reported(stalls: &[StallRecord]) -> Vec<(u64, u64, u32)> {
    stalls.iter().map(|stall| (stall.began / MS, stall.nanos / MS, stall.culprit.number)).collect()
}

#[test]
fn foreign_tasks_in_a_row_are_one_stall_and_the_longest_is_the_culprit() {
    let mut cpu = Cpu::running(OWNER);
    for (at, to) in [(10, 7), (11, 8), (19, 9)] {
        cpu.switch(at * MS, to, None);
    }
    let during = cpu.read(20 * MS);
    assert_eq!((reported(&during.ongoing), during.covered), (vec![(10, 10, 9)], Some((1, 20 * MS))));
    cpu.switch(21 * MS, OWNER, None);
    assert_eq!(reported(&cpu.read(30 * MS).ended), [(10, 11, 8)]);
    assert!(cpu.read(40 * MS).ended.is_empty());
}

#[test]
fn an_owner_that_slept_is_stalled_only_from_when_it_woke() {
    let mut cpu = Cpu::running(IDLE);
    cpu.switch(10 * MS, 7, None);
    assert_eq!(cpu.read(20 * MS).covered, Some((1, 10 * MS)), "it may be waiting");
    cpu.switch(30 * MS, IDLE, None);
    cpu.switch(40 * MS, 7, None);
    cpu.switch(50 * MS, OWNER, Some(6_000_000));
    let found = cpu.read(60 * MS);
    assert_eq!((reported(&found.ended), found.covered), (vec![(46, 4, 7)], Some((1, 60 * MS))));
}

#[test]
fn a_stall_ends_when_the_owner_is_moved_to_another_cpu() {
    let mut cpu = Cpu::running(OWNER);
    cpu.switch(10 * MS, 7, None);
    cpu.slot.migrated(OWNER, || 14 * MS, 7, || culprit(7));
    cpu.switch(90 * MS, IDLE, None);
    assert_eq!(reported(&cpu.read(100 * MS).ended), [(10, 4, 7)]);
}

#[test]
fn nothing_is_covered_while_a_foreign_task_from_before_the_watch_runs() {
    let mut cpu = Cpu::running(7);
    assert_eq!(cpu.read(10 * MS).covered, None);
    cpu.switch(15 * MS, OWNER, None);
    assert_eq!(cpu.read(20 * MS).covered, Some((20 * MS, 20 * MS)));
}

#[test]
fn a_burst_of_interrupts_is_reported_once_though_no_other_follows() {
    let mut cpu = Cpu::running(OWNER);
    (0..100).map(|nth| 10 * MS + nth * 40_000).for_each(|at| cpu.interrupt(24, at, at + 30_000));
    assert_eq!(reported(&cpu.read(14 * MS).ongoing), [(10, 3, 24)]);
    assert_eq!(reported(&cpu.read(20 * MS).ended), [(10, 3, 24)]);
    cpu.interrupt(25, 30 * MS, 30 * MS + 10);
    let later = cpu.read(40 * MS);
    assert!(later.ended.is_empty() && later.ongoing.is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn each_burst_is_reported_once_whenever_it_is_read(reads in prop::collection::vec(0..3_u64, 1..8)) {
        let (mut cpu, mut listed, mut expected) = (Cpu::running(OWNER), Vec::new(), Vec::new());
        for (began, reads) in (10..).step_by(10).zip(reads) {
            cpu.interrupt(24, began * MS, (began + 2) * MS);
            expected.push((began, 2, 24));
            listed.extend((0..reads).flat_map(|nth| reported(&cpu.read((began + 5 + nth) * MS).ended)));
        }
        listed.extend(reported(&cpu.read(1000 * MS).ended));
        listed.sort_unstable();
        prop_assert_eq!(listed, expected);
    }

    #[test]
    fn a_storm_loses_no_time_and_keeps_the_longest(turns in prop::collection::vec((1..5 * MS, 0..30_u8), 1..100)) {
        let (mut cpu, mut now, mut readings) = (Cpu::running(OWNER), MS, Vec::new());
        for &(length, reads) in &turns {
            cpu.switch(now, 7, None);
            cpu.switch(now + length, OWNER, None);
            now += length + MS;
            readings.extend((reads == 0).then(|| cpu.read(now)));
        }
        readings.push(cpu.read(now));
        let listed = || readings.iter().flat_map(|found| &found.ended).map(|stall| stall.nanos);
        let lengths = || turns.iter().map(|&(length, _)| length);
        let rest: u128 = readings.iter().map(|found| (found.unlisted.time + found.shorter).as_nanos()).sum();
        prop_assert_eq!(u128::from(listed().sum::<u64>()) + rest, u128::from(lengths().sum::<u64>()));
        let unlisted: u64 = readings.iter().map(|found| found.unlisted.count).sum();
        prop_assert_eq!(listed().count() as u64 + unlisted, lengths().filter(|&length| length > THRESHOLD).count() as u64);
        prop_assert_eq!(listed().max(), lengths().max().filter(|&length| length > THRESHOLD));
    }
}
