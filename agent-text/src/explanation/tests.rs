use agent_engine::explain::{When, explain};
use agent_engine::ids::PodRef;
use agent_engine::journal::{History, Record, Recorder};
use agent_engine::stalls::WatchRecords;
use agent_engine::status::{Change, Incident, IncidentId, Status, Verdict};
use agent_engine::text::Text;
use agent_engine::view::{NodeView, Source, SourceState};
use serde_json::json;

use agent_engine::explain::Conclusion;
use agent_engine::time::Duration;

use super::*;
use crate::samples::{finding, held};

/// A journal in which the pod was held for the last five seconds, after `changes`.
fn journal(changes: &[Change]) -> History {
    let (mut recorder, now) = (Recorder::default(), held());
    let mut records = recorder.advance(&Status { at: now.at - Duration::from_secs(5), ..held() }, changes);
    records.extend(recorder.advance(&Status { containers: Vec::new(), ..now }, &[]));
    let mut history = History::default();
    history.read(records.iter().map(Record::line).collect::<String>().as_bytes());
    history
}

/// A ledger with one row for those five seconds, in which one of the two CPUs was idle.
fn ledger(keys: &serde_json::Value, figures: &serde_json::Value) -> serde_json::Value {
    json!({"keys": keys, "rows": [[0, 5000, [10_000_000, 5_000_000, 0], figures]]})
}

/// Those five seconds were watched for stalls, and this was seen.
fn watched(mut seen: serde_json::Value) -> WatchRecords {
    let (from, until) = (held().at - Duration::from_secs(5), held().at);
    let watch = json!({"from": from, "until": until, "cpus": "2-3", "threshold_seconds": 0.000_02, "not_seen": ["interrupts", "firmware"]});
    seen.as_object_mut().unwrap().extend(watch.as_object().unwrap().clone());
    let ledger = seen.as_object_mut().unwrap().remove("ledger").unwrap_or(ledger(&json!([]), &json!([])));
    let record = json!({"subject": held().containers[0].subject, "opened": from, "judged": until, "watch": seen, "ledger": ledger});
    let mut records = WatchRecords::default();
    records.extend([serde_json::from_value(record).unwrap()]);
    records
}

fn explained(status: Status, history: Result<History, Text>, watches: &WatchRecords) -> Explanation {
    let day = When::Since(status.at - Duration::from_hours(24));
    explain(
        PodRef { namespace: "ran".into(), name: "du-7".into() },
        status,
        &NodeView::default(),
        history,
        watches,
        day,
    )
    .unwrap()
}

/// The whole story, once the short one has been seen to fit a screen and to begin the same way.
fn verbose(explanation: &Explanation) -> String {
    let [short, long] =
        [Detail::OneScreen, Detail::Verbose].map(|detail| explanation_text(explanation, detail, &Zone::UTC));
    let lines: Vec<_> = short.lines().collect();
    assert!(lines.len() <= ROWS && lines.iter().all(|line| textwrap::core::display_width(line) <= COLUMNS), "{short}");
    assert!(
        lines[1].starts_with("Cause: ") && lines[2].starts_with("Next: ") && long.starts_with(&lines[..3].join("\n")),
        "{short}"
    );
    long
}

fn told(status: Status, history: Result<History, Text>) -> (Conclusion, String) {
    let explanation = explained(status, history, &watched(json!({})));
    (explanation.conclusion, verbose(&explanation))
}

#[test]
fn stalls_are_listed_with_their_culprits_as_text() {
    let culprit = json!({"class": "kernel", "comm": "kworker/2:1", "pid": 61, "function": "refresh_vm_stats",
                         "sender": {"comm": "sysctl\x1b[2J", "pid": 812, "cgroup": "/cron.service"}});
    let seen = json!({"stalls": [{"at": "2026-01-05T03:08:12.0312Z", "cpu": 2, "seconds": 0.004, "culprit": culprit}]});
    let explanation = explained(held(), Ok(journal(&[])), &watched(seen));
    let named =
        r"kernel kworker/2:1 (pid 61), running refresh_vm_stats, sent by sysctl\u{1b}[2J (pid 812, /cron.service)";
    let (story, list) = (verbose(&explanation), crate::stalls_text(&explanation, &Zone::UTC));
    assert!(
        story.contains("Cause: 03:08:12 UTC, 4.0 ms lost to kernel work refresh_vm_stats\n") && story.contains(named),
        "{story}"
    );
    let timeline = format!("CPU 2  |{}▆{}|", "·".repeat(24), "·".repeat(35));
    assert!(list.contains("03:08:12.031200Z  4.0 ms  2") && list.contains(named) && list.contains(&timeline), "{list}");
    assert!(!crate::perfetto_trace(&explanation).contains('\x1b'));
}

#[test]
fn the_headline_has_the_worst_cause_or_says_that_it_is_unknown() {
    let exec = json!({"class": "own", "mechanism": "exec", "comm": "curl\x1b[2J"});
    for (culprit, expected) in [
        (json!({"class": "unexplained"}), "waited 3.3 s, cause unknown"),
        (exec, r"3.3 s lost to its own exec'd task curl\u{1b}[2J"),
    ] {
        let ledger = ledger(&json!([{"wait": {"culprit": culprit, "matters": true}}]), &json!([[0, 3_300_000, 0, 0]]));
        let text = verbose(&explained(held(), Ok(journal(&[])), &watched(json!({"ledger": ledger}))));
        assert!(text.lines().nth(1).unwrap().ends_with(expected), "{text}");
        assert!(text.contains("10.0 s promised: 5.0 s used, 5.0 s idle") && text.contains("next step"), "{text}");
    }
}

#[test]
fn a_record_without_the_kernels_count_clears_nothing() {
    let text = verbose(&explained(held(), Ok(journal(&[])), &watched(json!({"ledger": {}}))));
    assert!(text.contains("Not seen: the kernel's count of waits") && !text.contains("not the CPUs"), "{text}");
}

#[test]
fn the_cpus_are_cleared_only_on_evidence() {
    let (conclusion, text) = told(held(), Ok(journal(&[])));
    assert!(conclusion == Conclusion::Held && text.starts_with("ran/du-7: no, it was not the CPUs"), "{text}");
    let looked_at = "no stall over 20 µs from 2026-01-05T03:08:10Z to 2026-01-05T03:08:15Z; not seen: how long interrupts took, time in firmware";
    assert!(text.contains(looked_at), "{text}");
    let unwatched = verbose(&explained(held(), Ok(journal(&[])), &WatchRecords::default()));
    assert!(unwatched.contains("too little of that time was watched"), "{unwatched}");

    let mut unknown = held();
    unknown.containers[0].verdict = Verdict::Unknown;
    let with_noise = |seconds: f64, longest: f64| {
        let mut status = held();
        let tally = json!({"seconds": seconds, "count": 9, "longest_seconds": longest});
        status.containers[0].effect = serde_json::from_value(json!({"foreign": {"host": tally}})).unwrap();
        status
    };
    for (status, history, expected) in [
        (with_noise(0.5, 0.002), Ok(journal(&[])), Conclusion::Noisy),
        (with_noise(0.02, 0.02), Ok(journal(&[])), Conclusion::Noisy),
        (held(), Err("disk full".into()), Conclusion::Held),
        (unknown, Ok(journal(&[])), Conclusion::Unknown),
        (
            Status { findings: vec![finding("throttled", "du-7", None)], ..held() },
            Ok(journal(&[])),
            Conclusion::Hindered,
        ),
    ] {
        let (conclusion, text) = told(status, history);
        assert!(conclusion == expected && !text.contains("not the CPUs"), "{text}");
    }
}

#[test]
fn a_broken_pod_gets_cause_effect_resizes_and_next_step() {
    let findings = vec![
        finding("cpuset_drift", "du-7", Some(1)),
        finding("escape", "other", Some(1)),
        finding("noise", "du-7", None),
    ];
    let incidents_opened = [(IncidentId(1), findings[0].since)].into();
    let mut status = Status { findings, incidents_opened, ..held() };
    let tally = json!({"seconds": 1.5, "count": 9, "longest_seconds": 0.25});
    let noise = json!({"kind": "interrupt", "name": "24 nvme0q1", "seconds": 0, "count": 70, "longest_seconds": 0});
    let total = json!({"kind": "interrupt", "name": "all interrupts", "seconds": 2, "count": 0, "longest_seconds": 0});
    let stages = json!([{"stage": "requested", "at": "2026-01-05T03:00:00Z"}, {"stage": "deferred", "at": "2026-01-05T03:00:02Z"}]);
    let container = &mut status.containers[0];
    container.verdict = Verdict::Broken;
    container.effect = serde_json::from_value(json!({"foreign": {"host": tally}, "noise": [noise, total]})).unwrap();
    container.resizes =
        serde_json::from_value(json!([{"from": 2, "to": 4, "state": "waiting", "stages": stages}])).unwrap();
    let (_, text) = told(status, Ok(History::default()));
    for expected in [
        "is broken",
        "others ran on its CPUs for 1.5 s (host 1.5 s)",
        "interrupt 24 nvme0q1: 70 times",
        "  all interrupts: 2.0 s\n",
        "2 → 4 CPUs, waiting",
        "deferred +2.0 s",
        "pid 812",
        "mend cpuset_drift",
    ] {
        assert!(text.contains(expected), "{expected} in\n{text}");
    }
    assert!(!text.contains("ran/other") && !text.contains("mend noise"));
}

#[test]
fn a_pod_that_healed_or_went_keeps_its_incidents() {
    let findings = vec![finding("cpuset_drift", "du-7", Some(1))];
    let incident = Incident { id: IncidentId(1), opened: findings[0].since, closed: Some(held().at), findings };
    for (status, expected) in
        [(held(), Conclusion::Healed), (Status { containers: Vec::new(), ..held() }, Conclusion::Gone)]
    {
        let (conclusion, text) = told(status, Ok(journal(&[Change::IncidentClosed(incident.clone())])));
        assert!(conclusion == expected && text.contains("over after 6 min 4 s") && text.contains("pid 812"), "{text}");
    }
}

#[test]
fn a_pod_that_nobody_knows_is_an_error() {
    let stranger = PodRef { namespace: "ran".into(), name: "du-8".into() };
    assert!(
        explain(
            stranger,
            held(),
            &NodeView::default(),
            Ok(journal(&[])),
            &WatchRecords::default(),
            When::Since(held().at)
        )
        .is_err()
    );
}

#[test]
fn a_journal_that_lacks_records_does_not_pass_for_a_clean_one() {
    let mut damaged = journal(&[]);
    damaged.read(b"torn");
    assert!(told(held(), Ok(damaged)).1.contains("could be an incident: 1"));
    assert!(!told(held(), Ok(journal(&[]))).1.contains("could be an incident"));

    let (mut recorder, mut broken) = (Recorder::default(), Status { at: held().at - Duration::from_secs(5), ..held() });
    broken.containers[0].verdict = Verdict::Broken;
    let records = [recorder.advance(&broken, &[]), recorder.advance(&held(), &[])].concat();
    let mut without_its_incident = History::default();
    without_its_incident.read(records.iter().map(Record::line).collect::<String>().as_bytes());
    assert_eq!(told(held(), Ok(without_its_incident)).0, Conclusion::Healed);
}

#[test]
fn the_cpus_are_not_cleared_while_interrupts_are_unseen() {
    for (state, is_cleared) in [(SourceState::Up, true), (SourceState::Down("masked".into()), false)] {
        let status = Status { sources: [(Source::Interrupts, state)].into(), ..held() };
        let text = told(status, Ok(journal(&[]))).1;
        assert_eq!((text.contains("not the CPUs"), text.contains("interrupts: masked")), (is_cleared, !is_cleared));
    }
}

#[test]
fn the_event_nearest_to_the_moment_leads_and_times_are_in_the_readers_zone() {
    let stall =
        |at, seconds, comm| json!({"at": at, "cpu": 2, "seconds": seconds, "culprit": {"class": "host", "comm": comm}});
    let stalls = [stall("2026-01-05T03:08:10Z", 0.004, "cron"), stall("2026-01-05T03:08:14.5Z", 0.4, "backup")];
    let findings = vec![finding("cpuset_drift", "du-7", Some(1))];
    let later = Incident { id: IncidentId(1), opened: held().at, closed: Some(held().at), findings };
    let pod = PodRef { namespace: "ran".into(), name: "du-7".into() };
    let (history, when) =
        (journal(&[Change::IncidentClosed(later)]), When::Around("2026-01-05T03:08:10Z".parse().unwrap()));
    let explanation =
        explain(pod, held(), &NodeView::default(), Ok(history), &watched(json!({"stalls": stalls})), when).unwrap();
    let zone = Zone(jiff::tz::TimeZone::posix("CET-1").unwrap());
    let text = explanation_text(&explanation, Detail::OneScreen, &zone);
    assert_eq!(text.lines().nth(1), Some("Cause: 04:08:10 CET, 4.0 ms lost to host process cron"), "{text}");
    assert!(text.contains("04:08:14 CET (4 s later), 400.0 ms lost to host process backup"), "{text}");
    assert!(explanation_text(&explanation, Detail::Verbose, &zone).contains("T04:08:10.000+01:00"));
}

#[test]
fn the_answer_fits_the_screen_however_long_the_names_are() {
    let long = "宽".repeat(250);
    let stall = |nth| json!({"at": "2026-01-05T03:08:12Z", "cpu": nth, "seconds": 0.1, "culprit": {"class": "host", "comm": format!("{nth}{long}")}});
    let mut explanation = explained(
        held(),
        Err(long.as_str().into()),
        &watched(json!({"stalls": (0..30).map(stall).collect::<Vec<_>>()})),
    );
    (explanation.pod, explanation.blind) = (long.as_str().into(), vec![long.as_str().into(); 9]);
    explanation.containers = vec![explanation.containers[0].clone(); 40];
    assert!(verbose(&explanation).lines().next().unwrap().ends_with("宽: yes, it was the CPUs; it lost time on them."));
}
