//! A node whose wall clock is stepped, under the agent, between its runs and across reboots.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use Verdict::{Broken, Held, Unknown};

const HOUR: i64 = 3600;
const START: i64 = 1_800_000_000;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(START + second).unwrap()
}

#[derive(Default)]
struct Node {
    /// The true time, in seconds since `START`.
    second: i64,
    /// How many seconds the wall clock is ahead.
    error: i64,
    /// The value of `error` when the agent started.
    steady_error: i64,
    booted: i64,
    recorder: Recorder,
    lines: Vec<String>,
    pulse: String,
    changes: Vec<Change>,
}

impl Node {
    /// A node with a running agent, whose wall clock is `error` seconds ahead.
    fn with_error(error: i64) -> Self {
        let mut node = Self { error, booted: -100, ..Self::default() };
        node.start();
        node
    }

    fn reading(&self) -> ClockReading {
        ClockReading {
            boot: self.booted.to_string().into(),
            booted: at(self.booted + self.error),
            now: at(self.second + self.error),
            to_wall: Shift::between(at(self.steady_error), at(self.error)),
        }
    }

    /// Reads the journal and the pulse file back, on the current clock.
    fn history(&self) -> History {
        let mut history = History::default();
        history.read(self.lines.concat().as_bytes());
        if !self.pulse.is_empty() {
            history.read_pulse(self.pulse.as_bytes());
        }
        history.follow(&self.reading());
        history
    }

    /// Starts or restarts the agent from the journal.
    fn start(&mut self) -> &mut Self {
        self.steady_error = self.error;
        self.recorder = Recorder::resume(&self.history());
        self.judge(Held)
    }

    /// Records one judgement with `verdict` for the node's only promise.
    fn judge(&mut self, verdict: Verdict) -> &mut Self {
        let container = ContainerStatus { verdict, promise: "2".parse().unwrap(), ..ContainerStatus::default() };
        let status =
            Status { at: at(self.second + self.steady_error), containers: vec![container], ..Status::default() };
        self.recorder.set_clock(&self.reading());
        let records = self.recorder.advance(&status, &std::mem::take(&mut self.changes));
        self.lines.extend(records.iter().map(|record| self.recorder.line(record)));
        self.pulse = self.recorder.line(&self.recorder.alive().unwrap());
        self
    }

    /// Records `verdict` now and then once a second for `seconds`.
    fn run(&mut self, seconds: i64, verdict: Verdict) -> &mut Self {
        self.judge(verdict);
        for _ in 0..seconds {
            self.pass(1).judge(verdict);
        }
        self
    }

    /// Advances time without judging.
    fn pass(&mut self, seconds: i64) -> &mut Self {
        self.second += seconds;
        self
    }

    /// Steps the wall clock by `by` seconds.
    fn step(&mut self, by: i64) -> &mut Self {
        self.error += by;
        self
    }

    /// Reboots, which takes a minute, with a wall clock that is `error` seconds ahead.
    fn reboot(&mut self, error: i64) -> &mut Self {
        (self.booted, self.error) = (self.second + 50, error);
        self.pass(60).start()
    }

    /// The report for the last `period` seconds.
    fn report(&self, period: i64) -> Report {
        self.history().report(at(self.second + self.error - period), self.reading().now)
    }

    /// When the node's only promise began, and its held, broken and unknown seconds.
    fn account(&self) -> (Timestamp, [u64; 3]) {
        let [row] = &self.report(1000 * HOUR).promises[..] else { panic!("not one promise") };
        (row.from, [Held, Broken, Unknown].map(|verdict| row.seconds.of(verdict).as_secs()))
    }

    /// The clock steps in the journal, as text.
    fn steps(&self) -> Vec<String> {
        self.history().clock_steps(Timestamp::MIN).iter().map(|step| step.by.to_string()).collect()
    }
}

const STEPS: [(i64, &[&str]); 3] = [(HOUR, &["back by 1 h 0 min"]), (-HOUR, &["forward by 1 h 0 min"]), (0, &[])];

#[test]
fn a_step_between_two_runs_loses_no_time() {
    for (error, steps) in STEPS {
        let mut node = Node::with_error(error);
        node.run(20, Held).pass(5).step(-error);
        assert_eq!(node.account(), (at(0), [20, 0, 5]), "before the next run");
        assert_eq!(node.steps(), steps);
        assert_eq!(node.start().run(7, Broken).account(), (at(0), [20, 7, 5]));
        assert_eq!(node.steps(), steps);
    }
}

#[test]
fn a_step_under_a_running_agent_loses_no_time() {
    for (error, steps) in STEPS {
        let mut node = Node::with_error(error);
        let mut incident = Incident { id: IncidentId(1), opened: at(20 + error), closed: None, findings: Vec::new() };
        node.run(20, Held).changes.push(Change::IncidentOpened(incident.clone()));
        node.run(3, Broken).step(-error).run(4, Broken);
        incident.closed = Some(at(27 + error));
        node.changes.push(Change::IncidentClosed(incident.clone()));
        assert_eq!(node.run(2, Held).account(), (at(0), [22, 7, 0]));
        assert_eq!(node.steps(), steps);
        let recent = node.report(10);
        assert_eq!(recent.promises[0].seconds.total().as_secs(), 10);
        assert_eq!(recent.incidents, [Incident { opened: at(20), closed: Some(at(27)), ..incident }]);
    }
}

#[test]
fn a_boot_with_a_wrong_clock_leaves_earlier_boots_where_they_were() {
    for error in [HOUR, -HOUR, -START, 0] {
        let mut node = Node::with_error(0);
        let [held, broken, _] = node.run(20, Held).reboot(error).run(7, Broken).account().1;
        assert_eq!([held, broken], [20, 7], "before the correction");
        assert_eq!(node.step(-error).run(3, Held).account(), (at(0), [23, 7, 60]), "after an error of {error}");
    }
}

#[test]
fn records_that_name_no_clock_and_lie_in_the_future_are_moved_back() {
    let mut node = Node::with_error(HOUR);
    node.run(20, Held);
    let lines = node.lines.iter().chain([&node.pulse]).map(|line| Line::parse(line.as_bytes()).unwrap().record.line());
    (node.lines, node.pulse) = (lines.collect(), String::new());
    assert_eq!(node.pass(5).step(-HOUR).start().run(7, Broken).account().1, [20, 7, 0]);
    assert!(!node.history().clock_steps(at(0))[0].exact);
}

#[test]
fn a_pulse_from_before_a_step_is_no_step_back() {
    let mut node = Node::with_error(HOUR);
    let stale = node.run(20, Held).pulse.clone();
    node.step(-HOUR).run(0, Held).pulse = stale;
    assert_eq!((node.account(), node.steps().len()), ((at(0), [20, 0, 0]), 1));
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn no_series_of_steps_changes_the_account(events in prop::collection::vec((0..4, -HOUR..HOUR), 0..12)) {
        let (mut stepped, mut right) = (Node::with_error(0), Node::with_error(0));
        for (event, by) in events {
            for (node, by) in [(&mut stepped, by), (&mut right, 0)] {
                let error = node.error;
                match event {
                    0 => node.step(by).run(2, Held),
                    1 => node.run(1, Broken).step(by),
                    2 => node.pass(3).step(by).start(),
                    _ => node.step(-error).run(1, Held).reboot(by),
                };
            }
        }
        let error = stepped.error;
        prop_assert_eq!(stepped.step(-error).account(), right.account());
    }
}
