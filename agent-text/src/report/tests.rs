//! The report's texts, with hostile names. The plugin's tests open the page in a browser.

use agent_engine::journal::{History, Record, Recorder};
use agent_engine::stalls::{Period, WatchRecords};
use agent_engine::status::{ContainerStatus, Status, Subject, Verdict};
use agent_engine::time::Timestamp;

use super::*;

/// The report, up to the second `end`, of an agent that saw `pod` held for its first second and then died.
fn report(pod: &str, end: i64) -> [NodeReport; 1] {
    let at = |second| Timestamp::from_second(second).unwrap();
    let subject = Subject { namespace: "ran".into(), pod: pod.into(), ..Subject::default() };
    let promise = "2-3".parse().unwrap();
    let containers = vec![ContainerStatus { subject, promise, verdict: Verdict::Held, ..ContainerStatus::default() }];
    let mut recorder = Recorder::default();
    let mut judge =
        |second| recorder.advance(&Status { at: at(second), containers: containers.clone(), ..Status::default() }, &[]);
    let records = [judge(0), judge(1), Vec::from_iter(recorder.alive())].concat();
    let mut history = History::default();
    history.read(records.iter().map(Record::line).collect::<String>().as_bytes());
    [NodeReport::new(&history, &WatchRecords::default(), Period { from: at(0), to: at(end) }, None)]
}

#[test]
fn the_answer_comes_first_and_a_dead_agent_is_pointed_out() {
    let until = |end| Fleet::new(&report("\x1b[2J", end), &[], &Zone::UTC).text();
    let text = until(100);
    let start = "Yes: no promise was broken, as far as they were watched.\nHeld for 100% of the watched time; 1% of";
    assert!(text.starts_with(start) && text.contains("recorded nothing since 1970-01-01T00:00:01Z"), "{text}");
    assert!(text.contains("ran/\\u{1b}[2J/  2-3") && text.contains("not watched"), "{text}");
    assert!(until(1).starts_with("Yes: every promise was held.") && !until(1).contains("recorded nothing"));
    assert_eq!([0.999_999_9, 1.0].map(percent), ["99.999%", "100%"]);
}

#[test]
fn a_node_that_does_not_answer_leaves_the_answer_open() {
    let (nodes, silent) = (report("du", 1), [("n2".into(), "it has no agent".into())]);
    let zone = Zone::UTC;
    let fleet = Fleet::new(&nodes, &silent, &zone);
    assert!(fleet.text().starts_with("Not known: 1 of 2 nodes"));
    assert!(
        [fleet.text(), fleet.csv().unwrap(), fleet.html().unwrap()].iter().all(|text| text.contains("it has no agent"))
    );
}

#[test]
fn no_cell_starts_a_formula() {
    for name in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", "a\",=1", "a\n=1", "＝1"] {
        let sheet = Fleet::new(&report(name, 1), &[], &Zone::UTC).csv().unwrap();
        let rows: Vec<_> = ::csv::Reader::from_reader(sheet.as_bytes()).into_records().map(Result::unwrap).collect();
        let mut parts = rows[0].iter().flat_map(|cell| cell.split(';'));
        assert!(
            rows.len() == 1 && !parts.any(|part| part.trim_start().starts_with(['=', '+', '-', '@', '＝'])),
            "{sheet}"
        );
    }
}
