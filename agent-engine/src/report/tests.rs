//! A node with two tenants, of which one intrudes on the other.

use serde_json::json;

use super::*;
use crate::journal::{Record, Recorder};
use crate::status::{Change, Verdict};

const STRANGERS_CGROUP: &str = "/kubepods/podbbb";

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// `ran/du` is held for 60 s, broken for 20 s and then not watched for 20 s. `bank/secret` is held for those 80 s.
fn two_tenants() -> NodeReport {
    let du = json!({"namespace": "ran", "pod": "du", "container": "l1", "pod_uid": "aaa"});
    let stranger = json!({"namespace": "bank", "pod": "secret", "container": "c", "pod_uid": "bbb"});
    let with = |subject: &serde_json::Value, fields: serde_json::Value| {
        let mut all = subject.as_object().unwrap().clone();
        all.extend(fields.as_object().unwrap().clone());
        all
    };
    let finding = |subject, kind| {
        let cause = json!({"pid": 7, "comm": "secret-tuner", "cgroup": STRANGERS_CGROUP});
        with(
            subject,
            json!({"kind": kind, "severity": "violation", "cpus": "2", "since": at(60), "cause": cause,
            "message": "bank/secret ran there", "next_step": "Stop secret-tuner"}),
        )
    };
    let incident = json!({"id": 1, "opened": at(60), "closed": at(80), "findings": [finding(&du, "intrusion")]});
    let (mut recorder, mut records) = (Recorder::default(), Vec::new());
    for second in 0..=80 {
        let containers = [
            with(&du, json!({"id": "1", "promise": "2", "verdict": if second < 60 { "held" } else { "broken" }})),
            with(&stranger, json!({"id": "2", "promise": "3", "verdict": "held"})),
        ];
        let mut status: Status = serde_json::from_value(json!({"at": at(second), "containers": containers})).unwrap();
        status.containers[0].pod = serde_json::from_value(json!({"metadata": {"labels": {"app": "du"}}})).unwrap();
        let closed = (second == 80).then(|| Change::IncidentClosed(serde_json::from_value(incident.clone()).unwrap()));
        records.extend(recorder.advance(&status, &Vec::from_iter(closed)));
    }
    let mut history = History::default();
    history.read(records.iter().chain(&recorder.alive()).map(Record::line).collect::<String>().as_bytes());

    let stall = |second, culprit| json!({"at": at(second), "cpu": 2, "seconds": 0.5, "culprit": culprit});
    let stalls = [
        stall(10, json!({"class": "container", "comm": "secret-job", "cgroup": STRANGERS_CGROUP, "pod": stranger})),
        stall(20, json!({"class": "kernel", "comm": "kworker", "sender": {"comm": "secret-sender"}})),
        stall(30, json!({"class": "host", "comm": "logrotate", "cgroup": "/cron.service"})),
    ];
    let watch = json!({"from": at(0), "until": at(80), "cpus": "2", "stalls": stalls});
    let mut watches = WatchRecords::default();
    watches
        .extend(serde_json::from_value(json!({"subject": du, "opened": at(0), "judged": at(80), "watch": watch})).ok());
    NodeReport::new(&history, &watches, Period { from: at(0), to: at(100) }, None)
}

fn limited(namespace: Option<&str>, selector: Option<&str>) -> NodeReport {
    let mut report = two_tenants();
    report
        .limit_to(Scope { namespace: namespace.map(Into::into), selector: selector.map(|text| text.parse().unwrap()) });
    report
}

#[test]
fn the_summary_has_the_answer_both_shares_and_the_worst_case() {
    let summary = Summary::of(&[two_tenants()]);
    assert_eq!((summary.answer, summary.held, summary.watched), (Answer::No, Some(0.875), Some(0.8)));
    assert_eq!((summary.worst.len(), summary.worst[0].broken.as_secs()), (1, 20));
    let answers = ["bank", "nobody"].map(|namespace| Summary::of(&[limited(Some(namespace), None)]).answer);
    assert_eq!(answers, [Answer::Yes, Answer::NoPromise]);
}

#[test]
fn a_timeline_covers_the_promise_and_marks_unwatched_time() {
    let timeline = &limited(Some("ran"), None).report.promises[0].timeline;
    let stretches: Vec<_> = timeline.iter().map(|one| (one.verdict, one.to.as_second())).collect();
    assert_eq!(stretches, [(Verdict::Held, 60), (Verdict::Broken, 80), (Verdict::Unknown, 100)]);
}

#[test]
fn a_limited_report_names_the_host_and_no_other_tenant() {
    for (report, unlabelled) in [(limited(Some("ran"), None), 0), (limited(None, Some("app=du")), 1)] {
        let json = json!([report, Summary::of(std::slice::from_ref(&report))]).to_string();
        assert!(["secret", "bank", "bbb"].iter().all(|name| !json.contains(name)), "{json}");
        assert!(["logrotate", "kworker", "intrusion"].iter().all(|name| json.contains(name)), "{json}");
        assert_eq!(report.unlabelled, unlabelled);
    }
}
