//! From what the probes saw, through the judge and the records, to what `explain` concludes.

use serde_json::{Value, json};

use super::node::*;
use crate::explain::{Conclusion, Explanation, When, explain};
use crate::ids::PodRef;
use crate::journal::{History, Record, Recorder};
use crate::model::{Source, SourceState};
use crate::stalls::{
    CulpritClass, NotSeen, Period, StallReport, Tracing, TracingPolicy, WatchLog, WatchRecord, WatchRecords,
};
use crate::time::{Duration, Timestamp, after};
use crate::topology::NumaId;
use crate::view::{CpuLoad, Interrupts, Quota};

const SECOND: Duration = Duration::from_secs(1);

struct Watched {
    node: Node,
    log: WatchLog,
    recorder: Recorder,
    journal: String,
    lines: Vec<String>,
    /// The counters of the next second, beside those of a quiet one.
    sample: Value,
}

impl Watched {
    fn new() -> Self {
        Self {
            node: Node::new(),
            log: WatchLog::default(),
            recorder: Recorder::default(),
            journal: String::default(),
            lines: Vec::default(),
            sample: json!({}),
        }
    }

    /// One second, in which the probes saw this.
    fn see(&mut self, mut seen: Value) {
        let watch = json!({"from": self.node.now, "until": self.node.now + SECOND, "cpus": "2-3", "threshold_seconds": 0.001, "not_seen": ["interrupts"]});
        seen.as_object_mut().unwrap().extend(watch.as_object().unwrap().clone());
        self.node.view.activity.watches.insert("du".into(), serde_json::from_value(seen).unwrap());
        let mut sample = std::mem::replace(&mut self.sample, json!({}));
        (sample["from"], sample["until"]) = (json!(self.node.now), json!(self.node.now + SECOND));
        let activity = &mut self.node.view.activity;
        activity.samples.insert("du".into(), serde_json::from_value(sample).unwrap());
        activity.load.extend(cpus("2-3").iter().map(|cpu| (cpu, CpuLoad { busy: SECOND, ..CpuLoad::default() })));
        self.unwatched();
    }

    /// One second, in which its thread waited for that long.
    fn wait(&mut self, seconds: f64) {
        self.sample = json!({"threads": [{"tid": 41, "comm": "poller", "waited": seconds, "cpus": "2"}]});
        self.quiet(1);
    }

    fn unwatched(&mut self) {
        let status = &self.node.wait(1).status;
        self.lines.extend(self.log.advance(status).iter().map(WatchRecord::line));
        self.journal.extend(self.recorder.advance(status, &[]).iter().map(Record::line));
    }

    fn quiet(&mut self, seconds: u32) -> &mut Self {
        (0..seconds).for_each(|_| self.see(json!({})));
        self
    }

    fn stall(&mut self, at: Timestamp, seconds: f64, ongoing: bool) {
        self.see(json!({"stalls": [{"at": at, "cpu": 2, "seconds": seconds, "ongoing": ongoing, "culprit": {"class": "host"}}]}));
    }

    fn explain(&self, when: When) -> Explanation {
        let (mut history, mut records) = (History::default(), WatchRecords::default());
        history.read((self.journal.clone() + &self.recorder.alive().unwrap().line()).as_bytes());
        records.read(self.lines.concat().as_bytes());
        records.extend(self.log.open());
        explain(
            PodRef { namespace: "ran".into(), name: "du".into() },
            self.node.status.clone(),
            &self.node.view,
            Ok(history),
            &records,
            when,
        )
        .unwrap()
    }

    fn all(&self) -> Explanation {
        self.explain(When::Since(Timestamp::UNIX_EPOCH))
    }
}

#[test]
fn a_stall_is_found_by_its_time_and_clouds_no_other() {
    let mut du = Watched::new();
    let quiet = du.quiet(200).node.now - 100 * SECOND;
    let at = du.node.now;
    du.stall(at, 0.858, false);
    du.quiet(200);
    let then = du.explain(When::Around(at));
    assert_eq!((then.conclusion, then.stalls.lost().as_millis(), then.acquittal), (Conclusion::Noisy, 858, None));
    let cleared = du.explain(When::Around(quiet)).acquittal.unwrap();
    assert_eq!(cleared.watched, [Period { from: quiet - 60 * SECOND, to: quiet + 60 * SECOND }]);
}

#[test]
fn time_that_was_not_watched_or_whose_record_is_lost_is_not_cleared() {
    let mut du = Watched::new();
    let gap = du.quiet(10).node.now + 5 * SECOND;
    (0..10).for_each(|_| du.unwatched());
    assert_eq!(du.quiet(100).explain(When::Around(gap)).acquittal, None);
    assert_eq!(du.all().acquittal.unwrap().watched.len(), 2);

    let at = du.node.now;
    du.stall(at, 0.5, false);
    du.lines.last_mut().unwrap().insert(30, 'x');
    assert_eq!(du.quiet(100).explain(When::Around(at)).acquittal, None);
    assert_eq!(du.all().acquittal, None);
}

#[test]
fn a_stall_that_is_told_as_it_grows_counts_once() {
    let mut du = Watched::new();
    let at = du.node.now;
    (1..100).for_each(|second| du.stall(at, second.into(), true));
    assert_eq!(du.node.status.containers[0].stalls.as_ref().unwrap().lost(), 99 * SECOND);
    du.stall(at, 99.5, false);
    let stalled = du.all().stalls.stalled;
    assert_eq!((stalled.count, stalled.time.as_millis()), (1, 99_500));
}

#[test]
fn an_hour_of_stalls_is_written_at_the_limited_rate_and_loses_no_time() {
    let mut du = Watched::new();
    for second in 0..3600 {
        du.stall(du.node.now, if second == 2000 { 0.5 } else { 0.25 }, false);
    }
    let report = du.all().stalls;
    assert!(du.lines.len() <= 30 + 60, "{} records", du.lines.len());
    assert_eq!((report.stalled.count, report.stalled.time.as_millis()), (3600, 900_250));
    assert_eq!(report.stalls[0].stall.length.as_millis(), 500);
}

#[test]
fn each_other_sign_of_trouble_bars_an_acquittal() {
    let cpu = |list| cpus(list).first().unwrap();
    let faults: [&dyn Fn(&mut Node); 5] = [
        &|node| node.view.activity.interrupts.push(Interrupts { cpu: cpu("2"), name: "TLB".into(), count: 36_780 }),
        &|node| {
            let place = json!({"resident": {"0": 2, "1": 900}, "allowed": [0, 1], "available": [0, 1]});
            node.container("du").memory = serde_json::from_value(place).unwrap();
        },
        &|node| drop(node.view.devices.insert(subject("du").key(), [NumaId(1)].into())),
        &|node| drop(node.view.sources.insert(Source::CpuTimes, SourceState::Down("masked".into()))),
        &|node| drop(node.view.sources.insert(Source::Interrupts, SourceState::Down("masked".into()))),
    ];
    for (nth, fault) in faults.into_iter().enumerate() {
        let mut du = Watched::new();
        assert!(du.quiet(5).all().acquittal.is_some());
        fault(&mut du.node);
        assert_eq!(du.quiet(5).all().acquittal, None, "fault {nth}");
    }
}

#[test]
fn memory_is_remote_only_where_it_could_be_local() {
    for (place, expected) in [
        (json!({"resident": {"0": 900, "1": 3}, "allowed": [0, 1], "available": [0, 1]}), vec![]),
        (json!({"resident": {"0": 900, "1": 200}, "allowed": [0, 1], "available": [0, 1]}), vec![RemoteMemory]),
        (json!({"allowed": [1], "available": [0, 1]}), vec![RemoteMemory]),
        (json!({"resident": {"1": 900}, "allowed": [1], "available": [1]}), vec![]),
    ] {
        let mut node = Node::new();
        node.container("du").memory = serde_json::from_value(place).unwrap();
        assert_eq!(node.wait(1).active(), expected);
    }
}

#[test]
fn a_sibling_is_busy_only_with_anothers_work() {
    for (promise, busy, expected) in [("2", "3", true), ("2-3", "3", false), ("2", "4", false)] {
        let mut node = Node::new();
        node.promise("du", promise);
        let load = CpuLoad { busy: SECOND, ..CpuLoad::default() };
        node.view.activity.load.insert(cpus(busy).first().unwrap(), load);
        assert_eq!(node.wait(6).active().contains(&BusySibling), expected, "{promise} beside {busy}");
    }
}

#[test]
fn a_quotas_own_counter_explains_a_wait() {
    let mut du = Watched::new();
    for (millis, waited) in [(9000, 0.0), (9040, 0.04)] {
        let quota =
            Quota { cgroup: "/pod".into(), cpus: "1".parse().unwrap(), throttled: Duration::from_millis(millis) };
        du.node.container("du").quota = Some(quota);
        du.wait(waited);
    }
    let cause = du.all().stalls.causes.remove(0);
    assert_eq!((cause.culprit.class, cause.time.as_millis()), (CulpritClass::Throttling, 40));
}

#[test]
fn a_wait_with_no_culprit_is_not_acquitted() {
    let mut du = Watched::new();
    du.quiet(5).wait(0.7);
    let all = du.quiet(5).all();
    assert_eq!((all.conclusion, all.acquittal, all.account.unexplained.as_millis()), (Conclusion::Noisy, None, 700));
}

#[test]
fn a_missing_source_is_named_and_bars_an_acquittal() {
    for missing in [NotSeen::Waits, NotSeen::Halts, NotSeen::Steal, NotSeen::Throttling] {
        let mut du = Watched::new();
        du.quiet(5).sample = json!({"not_seen": [missing]});
        let all = du.quiet(5).all();
        assert!(all.acquittal.is_none() && all.stalls.not_seen.contains(&missing), "{missing}");
    }
}

#[test]
fn an_answer_is_of_its_period_and_never_changes() {
    let mut du = Watched::new();
    let from = du.quiet(10).node.now;
    let disturb = |du: &mut Watched, second: u32| {
        let migration = json!({"at": du.node.now + SECOND / 2, "tid": 41, "comm": "poller", "from": 2, "to": 3, "reason": "balancer"});
        du.sample = json!({"threads": [{"waited": 0.25}], "migrations": [migration], "migration_count": 2});
        let stall = json!({"at": from, "seconds": second, "ongoing": true, "culprit": {"class": "frozen"}});
        du.see(
            json!({"stalls": [stall], "senders": [{"kind": "work", "function": format!("work_{second}"), "count": 3}]}),
        );
    };
    (1..=10).for_each(|second| disturb(&mut du, second));
    let period = When::Between(Period { from, to: from + 7 * SECOND });
    let first = du.explain(period).stalls;
    let figures = (
        first.account.waited.as_millis(),
        first.lost().as_secs(),
        first.senders.len(),
        first.migrations.len(),
        first.migration_count,
    );
    assert_eq!(figures, (1750, 7, 7, 7, 14));
    (11..400).for_each(|second| disturb(&mut du, second));
    assert_eq!(du.explain(period).stalls, first);
}

#[test]
fn merging_rows_keeps_a_records_totals() {
    let mut du = Watched::new();
    (0..1500).for_each(|second| du.wait(f64::from(second % 3) / 10.0));
    let (mut records, period) = (WatchRecords::default(), Period { from: Timestamp::UNIX_EPOCH, to: du.node.now });
    records.read(du.lines.concat().as_bytes());
    let size = |records: &WatchRecords| records.iter().map(|record| record.line().len()).sum::<usize>();
    let (whole, before) = (StallReport::new(&records, period, |_| true), size(&records));
    records.keep_totals(0, period);
    assert!(size(&records) < before / 2);
    assert_eq!(StallReport::new(&records, period, |_| true).account, whole.account);
}

#[test]
fn time_before_the_agent_first_saw_a_container_is_unknown() {
    let mut du = Watched::new();
    let started = du.node.now - 90 * SECOND;
    let status = json!([{"name": "c", "state": {"running": {"startedAt": started}}}]);
    du.node.pod_with("du", "2", |pod| pod["status"]["containerStatuses"] = status).container("du").created = None;
    let promise = du.quiet(10).all().promises.remove(0);
    assert_eq!((promise.from, promise.seconds.unknown.as_secs(), promise.seconds.held.as_secs()), (started, 91, 9));
}

#[test]
fn one_pods_annotation_attaches_nothing_beside_anothers_promise() {
    let mut node = Node::new();
    node.pod_with("du", "2", |pod| pod["metadata"]["annotations"] = json!({"pinwarden.io/stall-threshold": "20µs"}));
    let traced = |node: &Node, policy, by_hand: Option<&_>| {
        Tracing::default().plan(&node.view, policy, by_hand, node.now).pods.len()
    };
    let (du, policies) = (
        PodRef { namespace: "ran".into(), name: "du".into() },
        [TracingPolicy::Forbid, TracingPolicy::Unanimous, TracingPolicy::Allow],
    );
    assert_eq!(policies.map(|policy| traced(&node, policy, None)), [0, 1, 1]);

    let (mut tracing, alone) = (Tracing::default(), node.view.clone());
    node.promise("web", "4");
    assert_eq!(policies.map(|policy| traced(&node, policy, None)), [0, 0, 1]);
    assert_eq!(policies.map(|policy| traced(&node, policy, Some(&du))), [0, 1, 1]);
    let is_on = [(&alone, 0), (&node.view, 1), (&alone, 2), (&alone, 60)].map(|(view, second)| {
        !tracing.plan(view, TracingPolicy::Unanimous, None, after(node.now, second * SECOND)).pods.is_empty()
    });
    assert_eq!(is_on, [true, false, false, true]);
}
