use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::model::Subject;
use crate::sealed;
use Verdict::{Broken, Exempt, Held, Settling, Unknown};

fn at(second: u64) -> Timestamp {
    crate::time::after("2026-01-05T00:00:00Z".parse().unwrap(), Duration::from_secs(second))
}

/// A status with one container, whose name needs escaping in JSON.
fn status(second: u64, cpus: &str, verdict: Verdict) -> Status {
    let subject =
        Subject { namespace: "ran".into(), pod: "du\n\"7".into(), container: "l1".into(), pod_uid: "u".into() };
    let (promise, baseline) = (cpus.parse().unwrap(), "2".parse().unwrap());
    let container = ContainerStatus { subject, verdict, promise, baseline, ..ContainerStatus::default() };
    Status { at: at(second), containers: vec![container], ..Status::default() }
}

fn incident(opened: u64, closed: Option<u64>) -> Incident {
    Incident { id: IncidentId(opened), opened: at(opened), closed: closed.map(at), findings: Vec::new() }
}

/// An agent that judges once a second, and the lines that it has written.
#[derive(Default)]
struct Agent {
    recorder: Recorder,
    lines: Vec<String>,
    second: u64,
}

impl Agent {
    /// Records one judgement and advances one second.
    fn judge(&mut self, status: &Status, changes: &[Change]) {
        self.lines.extend(self.recorder.advance(status, changes).iter().map(Record::line));
        self.second += 1;
    }

    /// Records `verdict` for a promise of `cpus`, once a second.
    fn run(&mut self, seconds: u64, cpus: &str, verdict: Verdict) -> &mut Self {
        (0..seconds).for_each(|_| self.judge(&status(self.second, cpus, verdict), &[]));
        self
    }

    /// Reads back the lines written so far, and the current heartbeat.
    fn history(&self) -> History {
        let mut history = History::default();
        history.read(self.lines.concat().as_bytes());
        history.read(self.recorder.alive().as_ref().map(Record::line).unwrap_or_default().as_bytes());
        history
    }

    /// Kills the agent, and resumes it from the journal `seconds` later.
    fn kill_for(&mut self, seconds: u64) -> &mut Self {
        self.recorder = Recorder::resume(&self.history());
        self.second += seconds;
        self
    }

    /// Each promise's held, settling, broken and unknown seconds between `since` and `now`.
    fn seconds(&self, since: u64, now: u64) -> Vec<[u64; 4]> {
        let columns = |row: &PromiseReport| [Held, Settling, Broken, Unknown].map(|v| row.seconds.of(v).as_secs());
        self.history().report(at(since), at(now)).promises.iter().map(columns).collect()
    }
}

/// An agent whose promise was settling for 4 s, held for 100 s, broken for 20 s, then held for 50 s.
fn eventful() -> Agent {
    let mut agent = Agent::default();
    agent.run(4, "2-3", Settling).run(100, "2-3", Held).run(20, "2-3", Broken).run(51, "2-3", Held);
    agent
}

#[test]
fn time_is_summed_by_verdict_within_the_period() {
    for (since, now, expected) in [(0, 174, [150, 4, 20, 0]), (114, 175, [50, 0, 10, 0]), (0, 274, [150, 4, 20, 100])] {
        assert_eq!(eventful().seconds(since, now), [expected], "from {since} to {now}");
    }
}

#[test]
fn a_quiet_hour_takes_few_records() {
    assert_eq!(Agent::default().run(3600, "2-3", Held).lines.len(), 13);
}

#[test]
fn a_restart_keeps_the_promise_and_its_gap_is_unknown() {
    let mut agent = Agent::default();
    agent.run(11, "2-3", Held).judge(&status(11, "2-3", Held), &[Change::IncidentOpened(incident(11, None))]);
    let memory = agent.kill_for(1).history().memory();
    assert_eq!(memory.open_incidents, [incident(11, None)]);
    assert_eq!(memory.baselines.values().map(|(_, cpus)| cpus.to_string()).collect::<Vec<_>>(), ["2"]);
    assert_eq!(agent.run(6, "2-3", Held).seconds(0, 18), [[16, 0, 0, 2]]);
}

#[test]
fn a_stalled_agent_vouches_for_nothing() {
    let mut agent = Agent::default();
    agent.run(6, "2-3", Held).second += 59;
    assert_eq!(agent.run(6, "2-3", Held).seconds(0, 70), [[10, 0, 0, 60]]);
}

#[test]
fn a_resize_starts_a_new_promise() {
    assert_eq!(Agent::default().run(5, "2-3", Held).run(8, "2-5", Held).seconds(0, 12), [[5, 0, 0, 0], [7, 0, 0, 0]]);
}

#[test]
fn a_container_that_is_not_listed_is_unknown_only_while_a_source_is_down() {
    for (state, unknown) in [(SourceState::Up, 0), (SourceState::Down("unreadable".into()), 1)] {
        let mut agent = Agent::default();
        let empty = Status { at: at(5), sources: [(Source::Checkpoint, state)].into(), ..Status::default() };
        agent.run(5, "2-3", Held).judge(&empty, &[]);
        assert_eq!(agent.run(3, "2-3", Held).seconds(0, 8), [[7, 0, 0, unknown]]);
    }
}

#[test]
fn exempt_time_is_never_held() {
    let mut agent = Agent::default();
    assert_eq!(agent.run(6, "2-3", Exempt).seconds(0, 5), [[0; 4]]);
    assert_eq!(agent.history().report(at(0), at(5)).exemptions[0].seconds.as_secs(), 5);
}

#[test]
fn an_open_promise_stays_whole_when_older_files_go() {
    let mut agent = eventful();
    agent.lines = agent.recorder.open_records().iter().map(Record::line).collect();
    assert_eq!(agent.seconds(0, 174), [[150, 4, 20, 0]]);
    // It can no longer be told which verdicts the first 10 s had.
    assert_eq!(agent.seconds(10, 174), [[140, 0, 10, 14]]);
}

#[test]
fn a_lost_change_of_verdict_is_unknown_and_not_held() {
    let mut agent = Agent::default();
    agent.run(10, "2-3", Held).run(11, "2-3", Broken).lines.pop();
    let report = agent.history().report(at(0), at(20));
    assert_eq!(report.promises[0].seconds.held.as_secs(), 10);
    assert_eq!((report.promises[0].to, report.promises[0].seconds.unknown.as_secs()), (None, 10));
}

#[test]
fn an_incident_whose_end_was_lost_does_not_stay_open() {
    let mut agent = Agent::default();
    agent.judge(&status(0, "2", Held), &[Change::IncidentOpened(incident(0, None))]);
    agent.judge(&status(1, "2", Held), &[Change::IncidentClosed(incident(0, Some(1)))]);
    agent.lines.pop();
    assert_eq!(agent.history().report(at(0), at(1)).incidents, [incident(0, Some(1))]);
}

#[test]
fn records_of_a_newer_version_are_counted_apart() {
    let mut history = History::default();
    history.read(sealed::seal(2, &json!({"novel": 1})).as_bytes());
    assert_eq!((history.newer, history.damaged), (1, 0));
}

#[test]
fn a_sound_record_of_an_unknown_kind_is_not_damaged() {
    for (record, expected) in [(json!({"stall": {"cpu": 2}}), (1, 0)), (json!({"span": {"id": "x"}}), (0, 1))] {
        let mut history = History::default();
        history.read(sealed::seal(1, &record).as_bytes());
        assert_eq!((history.newer, history.damaged), expected);
    }
}

/// An `escape` finding that has lasted `seconds`, as JSON.
fn escape(seconds: u64) -> Value {
    json!({"kind": "escape", "severity": "violation", "namespace": "", "pod": "", "container": "", "pod_uid": "",
        "cpus": "5", "since": at(0), "message": format!("{seconds} s"), "next_step": "", "incident": 0,
        "time": {"seconds": seconds, "count": seconds, "longest_seconds": 1}})
}

#[test]
fn figures_that_grow_between_an_incidents_records_outlive_the_agent() {
    let findings = |seconds| vec![serde_json::from_value(escape(seconds)).unwrap()];
    let mut agent = Agent::default();
    agent.judge(
        &status(0, "2", Broken),
        &[Change::IncidentOpened(Incident { findings: findings(1), ..incident(0, None) })],
    );
    agent.judge(&Status { findings: findings(9), ..status(1, "2", Broken) }, &[]);
    for _ in 0..2 {
        assert_eq!(agent.history().memory().open_incidents[0].findings, findings(9));
        agent.kill_for(1).run(1, "2", Broken);
    }
}

proptest! {
    #[test]
    fn one_damaged_byte_costs_one_record_at_most(place: prop::sample::Index, byte: u8) {
        let lines: String = (0..5).map(|second| Record::Incident(incident(second, None)).line()).collect();
        let mut bytes = lines.into_bytes();
        *place.get_mut(&mut bytes) = byte;
        let mut history = History::default();
        history.read(&bytes);
        prop_assert!(history.incidents.len() >= 4);
        prop_assert!(history.incidents.values().all(|found| *found == incident(found.id.0, None)));
    }

    #[test]
    fn lost_records_never_add_held_time(kept in prop::collection::vec(any::<bool>(), 8)) {
        let mut agent = eventful();
        let mut kept = kept.into_iter();
        agent.lines.retain(|_| kept.next().unwrap_or(true));
        for [held, _, broken, _] in agent.seconds(0, 174) {
            prop_assert!(held <= 150 && broken <= 20);
        }
    }
}
