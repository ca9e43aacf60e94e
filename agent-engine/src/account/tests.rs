//! Each cause on constructed counters, with its evidence and without.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::model::Tally;
use crate::time::Timestamp;

/// Two seconds of an owner on CPUs 2 and 3, whose thread `poller` is on the first. The second is idle.
struct Case {
    sample: Value,
    load: Value,
    stalls: Value,
    interrupts: Value,
    threshold: f64,
    runs: Vec<(Culprit, Tally)>,
    quota_throttled: Duration,
}

type Change<'a> = &'a dyn Fn(&mut Case);
type SetCount<'a> = &'a dyn Fn(&mut Case, u64);

fn at(millis: i64) -> Timestamp {
    Timestamp::from_millisecond(1_800_000_000_000 + millis).unwrap()
}

fn thread(tid: u32, comm: &str, waited: f64, ran: f64) -> Value {
    json!({"tid": tid, "comm": comm, "waited": waited, "ran": ran, "cpus": "2", "arrivals": 10})
}

fn load(idle: f64, stolen: f64) -> Value {
    json!({"busy": 2.0 - idle - stolen, "idle": idle, "interrupted": 0, "stolen": stolen})
}

impl Case {
    fn waited(seconds: f64) -> Self {
        Self {
            sample: json!({"from": at(0), "until": at(2000), "threads": [thread(10, "poller", seconds, 2.0 - seconds)]}),
            load: json!({"2": load(0.0, 0.0), "3": load(2.0, 0.0)}),
            stalls: json!([]),
            interrupts: json!([]),
            threshold: 0.001,
            runs: Vec::new(),
            quota_throttled: Duration::ZERO,
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn stall(&mut self, cpu: u32, from: i64, seconds: f64, culprit: Value) {
        let mut stall = json!({"at": at(from), "cpu": cpu, "seconds": seconds});
        stall["culprit"] = culprit;
        self.stalls.as_array_mut().unwrap().push(stall);
    }

    fn add_thread(&mut self, thread: Value) {
        self.sample["threads"].as_array_mut().unwrap().push(thread);
    }

    fn settle(&self) -> AccountSlice {
        fn parsed<T: serde::de::DeserializeOwned>(value: &Value) -> T {
            serde_json::from_str(&value.to_string()).unwrap()
        }
        let watch: Watch = parsed(
            &json!({"cpus": "2-3", "threshold_seconds": self.threshold, "not_seen": ["interrupts"], "stalls": self.stalls}),
        );
        let mut blockers = Blockers::default();
        blockers.add_stalls(&watch.seen);
        self.runs.iter().for_each(|(culprit, tally)| blockers.add_run(watch.cpus.first().unwrap(), culprit, *tally));
        let interval = Interval {
            sample: &parsed(&self.sample),
            watch: &watch,
            container: Task::default(),
            load: &parsed(&self.load),
            interrupts: &parsed::<Vec<_>>(&self.interrupts),
            quota_throttled: self.quota_throttled,
        };
        close_interval(&interval, &mut blockers)
    }

    /// Each culprit that matters, with its milliseconds.
    fn blamed(&self) -> Vec<String> {
        let slice = self.settle();
        let charges = slice.waits.iter().chain(&slice.slowdowns).filter(|charge| charge.matters);
        charges.map(|charge| format!("{} {}", charge.culprit, charge.time.as_millis())).collect()
    }
}

fn throttling(mechanism: &str) -> Value {
    json!({"class": "throttling", "mechanism": mechanism})
}

#[test]
fn each_wait_goes_to_its_culprit_and_without_that_evidence_is_unexplained() {
    let short_runs = Tally { time: Duration::from_millis(500), count: 1000, longest: Duration::from_micros(500) };
    let evidence: [(Change, &str); 10] = [
        (&|case| case.stall(2, 300, 0.5, json!({"class": "host", "comm": "cron"})), "host cron"),
        (&|case| case.runs.push((Culprit::of_class(CulpritClass::Kernel), short_runs)), "kernel"),
        (&|case| case.stall(2, 300, 0.5, throttling("real_time")), "real-time throttling"),
        (&|case| case.stall(2, 300, 0.5, throttling("fair_server")), "throttling by the fair server"),
        (&|case| case.stall(2, 300, 0.5, throttling("forced_idle")), "throttling by forced idle"),
        (&|case| case.stall(2, 300, 0.5, throttling("cfs_quota")), "throttling by a CFS quota"),
        (&|case| case.stall(2, 300, 0.5, throttling("deadline")), "deadline throttling"),
        (&|case| case.quota_throttled = Duration::from_millis(500), "throttling by a CFS quota"),
        (
            &|case| case.add_thread(thread(11, "logger", 0.0, 0.5)),
            "its own threads sharing a CPU while another is idle: logger (pid 11)",
        ),
        (
            &|case| case.add_thread(json!({"tid": 12, "comm": "curl", "ran": 0.5, "cpus": "2", "is_exec": true})),
            "a task exec'd in its container: curl (pid 12)",
        ),
    ];
    for (add_evidence, culprit) in evidence {
        let case = Case::waited(0.5).with(add_evidence);
        assert_eq!(case.blamed(), [format!("{culprit} 500")]);
        assert_eq!(case.settle().account.unexplained, Duration::ZERO);
    }
    assert_eq!(Case::waited(0.5).blamed(), ["unexplained 500"]);
    assert_eq!(Case::waited(0.5).settle().account.unexplained.as_millis(), 500);
}

#[test]
fn a_culprit_explains_only_its_own_cpu_and_its_own_time() {
    let cron = || json!({"class": "host", "comm": "cron"});
    assert_eq!(Case::waited(0.5).with(|case| case.stall(3, 300, 0.5, cron())).blamed(), ["unexplained 500"]);
    assert_eq!(
        Case::waited(0.5).with(|case| case.stall(2, -800, 1.0, cron())).blamed(),
        ["host cron 200", "unexplained 300"]
    );
}

#[test]
fn more_threads_than_cpus_is_told_from_an_idle_cpu() {
    let crowded = Case::waited(1.0).with(|case| {
        case.add_thread(thread(11, "poller", 1.0, 1.0));
        case.load["3"] = load(0.0, 0.0);
    });
    assert_eq!(crowded.blamed(), ["more busy threads than CPUs: poller (pid 11) 2000"]);
}

#[test]
fn waking_up_is_within_the_tolerance() {
    let sleeper = |waited| Case::waited(waited).with(|case| case.sample["threads"][0]["arrivals"] = 200.into());
    assert!(sleeper(0.011).blamed().is_empty() && sleeper(0.011).settle().account.unexplained.as_millis() == 11);
    assert_eq!(sleeper(0.012).blamed(), ["unexplained 12"]);
}

#[test]
fn a_long_wait_in_pieces_below_the_threshold_is_still_blamed() {
    let mut case =
        Case::waited(1.0).with(|case| (case.sample["threads"][0]["arrivals"], case.threshold) = (100_000.into(), 0.3));
    assert_eq!(case.blamed(), ["unexplained 1000"]);
    (11..15).for_each(|tid| case.add_thread(thread(tid, &format!("t{tid}"), 0.0, 0.25)));
    assert_eq!(case.blamed().len(), 1, "among its own threads");
    let pieces = Tally { time: Duration::from_millis(250), count: 100, longest: Duration::from_millis(4) };
    let host = |name: &str| (Culprit { name: Some(name.into()), ..Culprit::of_class(CulpritClass::Host) }, pieces);
    case.runs = ["a", "b", "c", "d"].map(host).into();
    assert!(case.blamed()[0].starts_with("host a"), "among others");
}

#[test]
fn an_exec_probe_is_not_hidden_by_a_thread_that_wakes_often() {
    let case = Case::waited(0.009).with(|case| {
        case.sample["threads"][0]["arrivals"] = 2000.into();
        case.add_thread(json!({"tid": 12, "comm": "curl", "ran": 0.009, "arrivals": 3, "cpus": "2", "is_exec": true}));
    });
    assert_eq!(case.blamed(), ["a task exec'd in its container: curl (pid 12) 9"]);
}

#[test]
fn steal_and_throttling_are_taken_time() {
    let case = Case::waited(0.25).with(|case| {
        case.load["2"] = load(0.25, 0.5);
        case.stall(2, 0, 0.25, throttling("deadline"));
    });
    let Account { promised, used, idle, taken, .. } = case.settle().account;
    assert_eq!([promised, used, idle, taken].map(|time| time.as_millis()), [4000, 1250, 2000, 750]);
    assert_eq!(case.blamed(), ["deadline throttling 250", "steal 500"]);
    assert!(case.with(|case| case.load = json!({})).settle().not_seen.contains(&NotSeen::Steal));
}

#[test]
fn a_counted_cause_is_blamed_only_when_it_is_large_against_the_threshold() {
    let row = |name: &'static str| {
        move |case: &mut Case, count: u64| case.interrupts = json!([{"cpu": 2, "name": name, "count": count}])
    };
    let causes: [(SetCount, &str); 8] = [
        (&row("24 eth0"), "interrupt 24 eth0"),
        (&row("TLB"), "ipi TLB shootdown"),
        (&row("CAL"), "ipi function call"),
        (&row("NMI"), "NMIs"),
        (&|case, count| case.sample["steered"] = json!({"2": count}), "packets steered to its CPUs by RPS"),
        (&|case, count| case.sample["smis"] = count.into(), "SMIs"),
        (&|case, count| case.sample["threads"][0]["major_faults"] = count.into(), "major page faults"),
        (&|case, count| case.sample["memory_limit_hits"] = count.into(), "memory reclaim"),
    ];
    for (count, culprit) in causes {
        assert_eq!(Case::waited(0.0).with(|case| count(case, 5000)).blamed(), [format!("{culprit} 0")]);
        let few = Case::waited(0.0).with(|case| count(case, 15));
        assert!(few.blamed().is_empty() && few.settle().slowdowns.len() == 1, "{culprit}");
    }
    let strict = Case::waited(0.0).with(|case| (case.sample["smis"], case.threshold) = (1.into(), 20e-6));
    assert_eq!(strict.blamed(), ["SMIs 0"]);
    assert_eq!(
        Case::waited(0.0).with(|case| case.sample["memory_stalled"] = 0.3.into()).blamed(),
        ["memory reclaim 300"]
    );
}

#[test]
fn kicks_to_an_idle_cpu_and_the_owners_own_wake_ups_are_not_interrupts_to_blame() {
    let calls =
        |cpu| Case::waited(0.0).with(|case| case.interrupts = json!([{"cpu": cpu, "name": "CAL", "count": 50_000}]));
    assert_eq!(calls(3).settle().slowdowns, []);
    assert_eq!(calls(2).with(|case| case.sample["threads"][0]["arrivals"] = 50_000.into()).settle().slowdowns, []);
}

#[test]
fn a_tick_is_a_cause_only_on_a_cpu_that_should_have_none() {
    let ticks = |tickless: &str, count| {
        let case = Case::waited(0.0).with(|case| {
            (case.sample["tickless"], case.threshold) = (tickless.into(), 5e-6);
            case.interrupts = json!([{"cpu": 2, "name": "LOC", "count": count}]);
        });
        case.blamed().len()
    };
    assert_eq!([ticks("2-3", 500), ticks("2-3", 2), ticks("", 500)], [1, 0, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_time_is_lost_or_counted_twice(
        threads in prop::collection::vec((0..2000_u32, 0..2000_u32), 0..12),
        stalls in prop::collection::vec((-3000..3000_i64, 1..3000_u32, any::<bool>()), 0..6),
        idle in 0..1500_u32,
    ) {
        let seconds = |millis: u32| f64::from(millis) / 1000.0;
        let mut case = Case::waited(0.0);
        case.load["2"] = load(seconds(idle), 0.1);
        for (tid, &(waited, ran)) in (20..).zip(&threads) {
            case.add_thread(thread(tid, &format!("t{tid}"), seconds(waited), seconds(ran)));
        }
        for (from, length, is_task) in stalls {
            case.stall(2, from, seconds(length), if is_task { json!({"class": "host", "comm": "x"}) } else { throttling("real_time") });
        }
        let Account { promised, used, idle, taken, waited, .. } = case.settle().account;
        prop_assert_eq!(promised, used + idle + taken);
        prop_assert_eq!(waited, Duration::from_millis(threads.iter().map(|thread| u64::from(thread.0)).sum()));
    }
}
