//! Runs the probe's own switch code against [`OpenRuns`], on one simulated CPU with a simulated clock.

use std::cell::{Cell, RefCell};
use std::slice;

use agent_common::{Incoming, Kernel, Shared};
use proptest::prelude::*;

use super::*;

/// More than a slot has tallies for.
const CGROUPS: u64 = 10;

#[derive(Clone, Copy, Debug)]
enum Step {
    Pass(u64),
    /// Switches to a task of this cgroup, or to the idle task.
    Switch(Option<u64>),
    /// Gives the CPU to that cgroup, or to nobody.
    Promise(Option<u64>),
    Move(u64),
    Disarm,
    Collect,
    /// A collection with a switch in the middle of it.
    CollectDuringSwitch(Option<u64>),
}

#[derive(Default)]
struct Machine {
    slot: Slot,
    clock: Cell<u64>,
    clock_reads: Cell<u32>,
    fast_paths: Cell<u32>,
    owner: Cell<Option<u64>>,
    running: Cell<SchedTask>,
    outgoing: Cell<SchedTask>,
    spilled: RefCell<Charges>,
    /// A switch that happens when user space next reads the clock.
    pending_switch: Cell<Option<SchedTask>>,
}

/// A task in `cgroup`, or the idle task for `None`.
fn task(cgroup: Option<u64>) -> SchedTask {
    cgroup.map_or_else(SchedTask::default, |cgroup| SchedTask { cgroup, tid: 7, tgid: 7, ..SchedTask::default() })
}

/// A name of its own for each thread. Neighbours differ only in the second word, as `kworker/` threads do.
fn comm(tid: u32) -> Comm {
    [u64::from(tid / 2), u64::from(tid % 2)]
}

impl Machine {
    fn switch(&self, next: SchedTask) {
        self.outgoing.set(self.running.replace(next));
        if self.slot.take_fast_path(self) {
            self.fast_paths.update(|taken| taken + 1);
        } else {
            self.slot.switch(&next, self);
        }
    }

    /// Takes all that both sides have charged.
    fn totals(&self, open_runs: &mut OpenRuns) -> Charges {
        let mut totals = self.spilled.take();
        for (key, total) in self.slot.take_closed(0, 0).chain(open_runs.take_charges()) {
            totals.entry(key).or_default().add(&total);
        }
        totals
    }
}

impl Incoming for Machine {
    fn ids(&self) -> (u32, u32) {
        (self.running.get().tid, self.running.get().tgid)
    }

    fn cgroup_key(&self) -> u64 {
        self.running.get().cgroup
    }

    fn displaces(&self) -> bool {
        false
    }
}

impl Kernel for Machine {
    fn now(&self) -> u64 {
        self.clock_reads.update(|reads| reads + 1);
        self.clock.get() + 1
    }

    fn fence(&self, _: &Shared<u64>) {}

    fn home(&self, _: u32) -> Option<u64> {
        None
    }

    fn owns(&self, cgroup: u64, _: u32) -> Option<bool> {
        (self.owner.get() == Some(cgroup)).then_some(true)
    }

    fn incoming_comm(&self) -> Comm {
        comm(self.running.get().tid)
    }

    fn outgoing_comm(&self) -> Comm {
        comm(self.outgoing.get().tid)
    }

    fn spill(&self, _: usize, key: &RunKey, stretch: &RunTotal) {
        self.spilled.borrow_mut().entry(*key).or_default().add(stretch);
    }
}

impl SlotInputs for Machine {
    fn now(&self) -> u64 {
        if let Some(next) = self.pending_switch.take() {
            self.switch(next);
        }
        self.clock.get() + 1
    }

    fn home(&self, tid: u32) -> Option<u64> {
        Kernel::home(self, tid)
    }

    fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool> {
        Kernel::owns(self, cgroup, cpu)
    }

    fn comm(&self, _: u32) -> Option<Comm> {
        None
    }
}

/// Runs `steps`. Returns the time charged to each cgroup, and the time for which each really offended.
fn play(already_running: Option<u64>, steps: &[Step]) -> [BTreeMap<u64, u64>; 2] {
    let (machine, mut open_runs) = (Machine::default(), OpenRuns::default());
    let mut catch_up = |mut reseed: bool| {
        for _ in 0..2 {
            let seen = Some(machine.running.get()).filter(|task| reseed && task.tid != 0);
            let running = seen.map(|task| (0, (machine.slot.sequence.get(), task))).into_iter().collect();
            open_runs.catch_up(slice::from_ref(&machine.slot), &running, &machine);
            reseed = !open_runs.unjudged_cpus().is_empty();
        }
    };
    machine.running.set(task(already_running));
    catch_up(true);
    let mut truth = BTreeMap::new();
    for &step in steps {
        let running = machine.running.get();
        match step {
            Step::Pass(nanos) => {
                machine.clock.update(|now| now + nanos);
                if running.tid != 0 && machine.owner.get().is_some_and(|owner| owner != running.cgroup) {
                    *truth.entry(running.cgroup).or_default() += nanos;
                }
            }
            Step::Switch(cgroup) => machine.switch(task(cgroup)),
            Step::Promise(owner) => {
                machine.owner.set(owner);
                machine.slot.promised.set(owner.is_some().into());
                machine.slot.advance_generation();
                catch_up(false);
            }
            Step::Move(cgroup) => {
                machine.running.set(SchedTask { cgroup, ..running });
                catch_up(true);
            }
            Step::Collect => catch_up(false),
            Step::Disarm => machine.slot.disarm(machine.slot.sightings.get()),
            Step::CollectDuringSwitch(cgroup) => {
                machine.pending_switch.set(Some(task(cgroup)));
                catch_up(false);
                machine.pending_switch.take().into_iter().for_each(|next| machine.switch(next));
            }
        }
    }
    catch_up(false);
    let mut charged = BTreeMap::new();
    for (key, total) in machine.totals(&mut open_runs) {
        *charged.entry(key.cgroup).or_default() += total.nanos;
    }
    charged.retain(|_, nanos| *nanos > 0);
    [charged, truth]
}

/// Gives a promised CPU to each of `turns`: a thread like `like`, for how long, and whether the agent claims its turn.
/// Returns the time that is charged under each name.
fn time_by_comm(like: SchedTask, turns: &[(u32, u64, bool)]) -> BTreeMap<Comm, u64> {
    let (machine, mut open_runs) = (Machine::default(), OpenRuns::default());
    let mut catch_up = || open_runs.catch_up(slice::from_ref(&machine.slot), &RunningTasks::new(), &machine);
    machine.slot.promised.set(1);
    machine.slot.advance_generation();
    for &(tid, nanos, is_claimed) in turns {
        machine.switch(SchedTask { tid, tgid: tid, ..like });
        machine.clock.update(|now| now + nanos);
        if is_claimed {
            catch_up();
        }
    }
    machine.switch(task(None));
    catch_up();
    machine.totals(&mut open_runs).values().map(|total| (total.comm, total.nanos)).collect()
}

fn any_step() -> impl Strategy<Value = Step> {
    let cgroup = || proptest::option::of(1..=CGROUPS);
    prop_oneof![
        3 => (1..1000_u64).prop_map(Step::Pass),
        4 => cgroup().prop_map(Step::Switch),
        1 => Just(Step::Disarm),
        1 => cgroup().prop_map(Step::Promise),
        1 => (1..=CGROUPS).prop_map(Step::Move),
        1 => Just(Step::Collect),
        1 => cgroup().prop_map(Step::CollectDuringSwitch),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_offending_nanosecond_is_charged_once(
        already_running in proptest::option::of(1..=CGROUPS),
        steps in proptest::collection::vec(any_step(), 0..60),
    ) {
        let [charged, truth] = play(already_running, &steps);
        prop_assert_eq!(charged, truth);
    }

    #[test]
    fn kernel_threads_and_the_root_cgroups_tasks_are_charged_by_name(
        (cgroup, kernel_thread) in proptest::sample::select(&[(1, 0), (1, 1), (2, 1)]),
        turns in proptest::collection::vec((1..20_u32, 1..1000_u64, proptest::bool::weighted(0.2)), 0..60),
    ) {
        let mut truth = BTreeMap::new();
        for &(tid, nanos, _) in &turns {
            *truth.entry(comm(tid)).or_default() += nanos;
        }
        prop_assert_eq!(time_by_comm(SchedTask { cgroup, kernel_thread, ..SchedTask::default() }, &turns), truth);
    }
}

#[test]
fn a_cgroups_total_names_the_task_with_the_longest_stretch() {
    for is_claimed in [false, true] {
        let turns = [(3, 2, true), (4, 100, is_claimed), (5, 1, false), (6, 1, true)];
        assert_eq!(time_by_comm(task(Some(2)), &turns), BTreeMap::from([(comm(4), 104)]));
    }
}

#[test]
fn a_long_stretch_counts_once_and_keeps_growing() {
    let (machine, mut open_runs) = (Machine::default(), OpenRuns::default());
    machine.slot.promised.set(1);
    machine.switch(task(Some(1)));
    for expected in [(10, 1, 10), (10, 0, 20), (10, 0, 30)] {
        machine.clock.update(|now| now + 10);
        open_runs.catch_up(slice::from_ref(&machine.slot), &RunningTasks::new(), &machine);
        let totals: Vec<_> =
            open_runs.take_charges().values().map(|total| (total.nanos, total.count, total.longest)).collect();
        assert_eq!(totals, [expected]);
    }
}

#[test]
fn only_an_offence_reads_the_clock() {
    for (other, reads) in [(None, 0), (Some(2), 2)] {
        let machine = Machine::default();
        machine.owner.set(Some(1));
        machine.slot.promised.set(1);
        for cgroup in [Some(1), other, Some(1)] {
            machine.switch(task(cgroup));
        }
        assert_eq!(machine.clock_reads.get(), reads);
    }
}

#[test]
fn the_fast_path_is_for_the_owner_and_for_a_disarmed_shared_cpu() {
    let machine = Machine::default();
    let takes_it = |cgroups: [Option<u64>; 2]| {
        (0..6).for_each(|turn| machine.switch(task(cgroups[turn % 2])));
        let before = machine.fast_paths.get();
        (0..2).for_each(|turn| machine.switch(task(cgroups[turn])));
        machine.fast_paths.get() - before == 2
    };
    let neighbours = [Some(2), Some(3)];
    assert!(!takes_it(neighbours));
    machine.slot.disarm(0);
    assert!(takes_it(neighbours));
    machine.slot.arm();
    assert!(!takes_it(neighbours));

    machine.slot.disarm(1);
    machine.owner.set(Some(1));
    machine.slot.promised.set(1);
    machine.slot.advance_generation();
    assert!(takes_it([Some(1), None]) && !takes_it([Some(1), Some(2)]));
}

#[test]
fn only_a_move_of_the_running_task_calls_for_a_reseed() {
    let machine = Machine::default();
    machine.switch(task(Some(1)));
    for (pid, to, expected) in [(7, 2, true), (7, 1, false), (8, 2, false)] {
        assert_eq!(
            OpenRuns::default().any_moved(slice::from_ref(&machine.slot), &BTreeMap::from([(pid, to)])),
            expected
        );
    }
}

#[test]
fn a_slot_that_stays_in_the_middle_of_a_switch_is_reported() {
    for (sequence, unread) in [(1, Some(0)), (2, None)] {
        let (machine, mut open_runs) = (Machine::default(), OpenRuns::default());
        machine.slot.sequence.set(sequence);
        open_runs.catch_up(slice::from_ref(&machine.slot), &RunningTasks::new(), &machine);
        assert_eq!((open_runs.take_unread(), open_runs.take_unread()), (unread, None));
    }
}
