//! The shield's state machine, on one setting of a node with CPUs 0-7.

use super::ShieldStep::{Contested, NoOtherCpu, Nothing, Write};
use super::*;
use crate::time::after;

const KNOB: Knob = Knob::Workqueues;

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn at(second: u64) -> Timestamp {
    after(Timestamp::UNIX_EPOCH, Duration::from_secs(second))
}

/// Decides on a setting that reads `current`, on a node with no isolated CPUs.
fn decide(shield: &mut Shield, knob: &Knob, current: &str, promised: &str, second: u64) -> ShieldStep {
    let node = ShieldCpus { promised: &cpus(promised), online: &cpus("0-7"), avoided: &CpuSet::new() };
    shield.decide(knob, &cpus(current), node, at(second))
}

/// Runs one shield pass on a setting that reads `current`, and reports any write as successful.
fn pass(shield: &mut Shield, knob: &Knob, current: &str, promised: &str, second: u64) -> ShieldStep {
    let step = decide(shield, knob, current, promised, second);
    if matches!(step, Write(_)) {
        shield.wrote(knob, at(second));
    }
    step
}

/// A shield that has narrowed the operator's 0-5 to keep off CPUs 2-3.
fn narrowed(knob: &Knob) -> Shield {
    let mut shield = Shield::resume(ShieldStore::default(), "boot".into());
    assert_eq!(pass(&mut shield, knob, "0-5", "2-3", 0), Write(cpus("0-1,4-5")));
    shield
}

#[test]
fn it_follows_the_promises_within_the_operators_set_and_gives_that_back() {
    let mut shield = narrowed(&KNOB);
    assert_eq!(pass(&mut shield, &KNOB, "0-1,4-5", "2-3", 1), Nothing);
    assert_eq!(pass(&mut shield, &KNOB, "0-1,4-5", "3-4,7", 2), Write(cpus("0-2,5")));
    assert_eq!(pass(&mut shield, &KNOB, "0-2,5", "", 3), Write(cpus("0-5")));
    assert!(shield.store().is_empty());
}

#[test]
fn a_setting_that_needs_no_change_or_would_be_emptied_is_left_alone() {
    for (current, expected) in [("0-1", Nothing), ("2-3", NoOtherCpu), ("2-3,8-9", NoOtherCpu)] {
        let mut shield = Shield::default();
        assert_eq!(pass(&mut shield, &KNOB, current, "2-3", 0), expected, "{current}");
        assert!(shield.store().is_empty());
    }
}

#[test]
fn a_value_that_the_operator_sets_meanwhile_is_the_one_given_back() {
    let mut shield = narrowed(&KNOB);
    assert_eq!(pass(&mut shield, &KNOB, "0-3", "2-3", 1), Write(cpus("0-1")));
    assert_eq!(pass(&mut shield, &KNOB, "0-1", "", 2), Write(cpus("0-3")));
}

#[test]
fn the_store_carries_the_original_across_a_restart_but_not_a_reboot() {
    for (boot, expected) in [("boot", Write(cpus("0-5"))), ("next boot", Nothing)] {
        let store = ShieldStore::decode(narrowed(&KNOB).store().encode().as_bytes()).unwrap();
        assert_eq!(pass(&mut Shield::resume(store, boot.into()), &KNOB, "0-1,4-5", "", 1), expected);
    }
}

#[test]
fn a_kill_between_saving_and_writing_loses_no_original() {
    let mut shield = narrowed(&KNOB);
    assert_eq!(decide(&mut shield, &KNOB, "0-1,4-5", "2-4", 1), Write(cpus("0-1,5")));
    for current in ["0-1,4-5", "0-1,5"] {
        assert_eq!(pass(&mut Shield::resume(shield.store(), "boot".into()), &KNOB, current, "", 2), Write(cpus("0-5")));
    }
}

#[test]
fn a_refused_write_leaves_nothing_to_give_back() {
    let mut shield = Shield::default();
    decide(&mut shield, &KNOB, "0-5", "2-3", 0);
    assert!(!shield.store().is_empty());
    shield.failed(&KNOB);
    assert!(shield.store().is_empty());
}

#[test]
fn irqbalance_gets_a_round_to_show_its_ban_before_it_is_sent_again() {
    let mut shield = narrowed(&Knob::Irqbalance);
    assert_eq!(pass(&mut shield, &Knob::Irqbalance, "0-5", "2-3", 10), Nothing);
    assert!(shield.awaits(&Knob::Irqbalance));
    assert_eq!(pass(&mut shield, &Knob::Irqbalance, "0-5", "2-3", 30), Write(cpus("0-1,4-5")));
    assert_eq!(pass(&mut shield, &Knob::Irqbalance, "0-1,4-5", "2-3", 40), Nothing);
    assert!(!shield.awaits(&Knob::Irqbalance));
}

#[test]
fn it_stops_narrowing_what_another_writer_keeps_widening() {
    let mut shield = narrowed(&KNOB);
    let gave_up = (1..20).find(|&second| pass(&mut shield, &KNOB, "0-5", "2-3", second) == Contested);
    assert_eq!(gave_up, Some(6));
    assert_eq!(pass(&mut shield, &KNOB, "0-5", "", 20), Nothing);
}

#[test]
fn a_writer_that_flips_bits_does_not_make_the_narrowing_the_operators() {
    // It clears the CPUs of a new promise, and then of none; it sets them again as the promise ends.
    for (flipped, promised, restored) in [("0-1", "2-5", "0-1,4-5"), ("0-1,4", "2-3", "0-1,4-5")] {
        let mut shield = narrowed(&KNOB);
        assert_eq!(pass(&mut shield, &KNOB, flipped, promised, 1), Nothing);
        assert_eq!(pass(&mut shield, &KNOB, restored, "2-3", 2), Nothing);
        assert_eq!(pass(&mut shield, &KNOB, restored, "", 3), Write(cpus("0-5")));
    }
    let mut shield = narrowed(&KNOB);
    assert_eq!(pass(&mut shield, &KNOB, "0-1", "2-3", 1), Nothing);
    assert_eq!(pass(&mut shield, &KNOB, "0-1", "", 2), Nothing, "a whole new value is the operator's");
}
