use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::journal::ClockReading;
use crate::time::{Duration, Shift, Timestamp};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn record(container: &str, from: i64, until: i64) -> WatchRecord {
    let mut record = WatchRecord {
        opened: at(from),
        judged: at(until),
        boot: "b".into(),
        booted: at(-100),
        ..WatchRecord::default()
    };
    (record.subject.container, record.watch.from, record.watch.until) = (container.into(), at(from), at(until));
    record
}

fn report(lines: &[u8], booted: i64) -> StallReport {
    let mut records = WatchRecords::default();
    records.read(lines);
    records.settle(&ClockReading { boot: "b".into(), booted: at(booted), now: at(0), to_wall: Shift::default() });
    StallReport::new(&records, Period { from: at(-9000), to: at(9000) }, |_| true)
}

#[test]
fn a_pod_is_watched_only_while_none_of_its_containers_has_a_gap() {
    let lines = [record("a", 0, 30), record("b", 0, 10), record("b", 20, 40)].map(|record| record.line()).concat();
    assert_eq!(
        report(lines.as_bytes(), -100).watched,
        [(0, 10), (20, 40)].map(|(from, to)| Period { from: at(from), to: at(to) })
    );
}

#[test]
fn the_time_between_two_runs_of_a_container_is_no_gap() {
    let run = |id: &str, from, until| WatchRecord { container_id: Some(id.into()), ..record("b", from, until) };
    let lines = [record("a", 0, 40), run("1", 0, 10), run("2", 20, 40)].map(|record| record.line()).concat();
    assert_eq!(report(lines.as_bytes(), -100).watched, [Period { from: at(0), to: at(40) }]);
}

#[test]
fn a_record_that_is_written_twice_counts_once_and_follows_a_step_of_the_clock() {
    let mut stalled = record("a", 0, 30);
    stalled.watch.seen.add_stall(Stall::new(at(7), None, Duration::from_secs(1), Culprit::default()));
    let stalls = report(stalled.line().repeat(2).as_bytes(), -3700).stalls;
    assert_eq!(stalls.iter().map(|one| one.stall.at).collect::<Vec<_>>(), [at(7 - 3600)]);
}

#[test]
fn a_stall_that_ends_no_longer_than_it_was_seen_is_listed_once() {
    for millis in [19, 20, 21] {
        let stall = |millis| Stall::new(at(7), None, Duration::from_millis(millis), Culprit::default());
        let [mut during, mut later] = [record("a", 0, 8), record("a", 8, 9)];
        during.watch.seen.add_stall(Stall { ongoing: true, ..stall(20) });
        later.watch.seen.add_stall(stall(millis));
        let stalls = report((during.line() + &later.line()).as_bytes(), -100).stalls;
        assert_eq!(stalls.into_iter().map(|one| one.stall).collect::<Vec<_>>(), [stall(millis)]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn damage_never_turns_a_stall_into_clean_time(place: prop::sample::Index, byte: u8) {
        let mut stalled = record("a", 10, 20);
        stalled.watch.seen.add_stall(Stall::new(at(15), None, Duration::from_secs(1), Culprit::default()));
        let mut lines = [record("a", 0, 10), stalled, record("a", 20, 30)].map(|record| record.line()).concat().into_bytes();
        *place.get_mut(&mut lines) = byte;
        let report = report(&lines, -100);
        prop_assert!(report.stalls.len() == 1 || !report.watched.iter().any(|part| part.touches(at(15), at(15))));
    }
}
