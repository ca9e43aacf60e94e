//! One cause is one incident.

use super::node::*;
use crate::judge::{Judge, Settings};
use crate::status::{Change, Incident};

/// How many incidents have opened.
fn opened(node: &Node) -> usize {
    node.changes.iter().filter(|change| matches!(change, Change::IncidentOpened(_))).count()
}

/// The incidents that have closed, in order.
fn closed(node: &Node) -> Vec<&Incident> {
    node.changes
        .iter()
        .filter_map(|change| if let Change::IncidentClosed(incident) = change { Some(incident) } else { None })
        .collect()
}

/// A settled node where `du` owns CPUs 2-3 and `cu` owns 4-5.
fn two_owners() -> Node {
    let mut node = Node::new();
    node.pod("cu", "2").promise("cu", "4-5").start("cu", "4-5").write("web", "0-1,6-7", "runc").wait(2 * WINDOW);
    node
}

#[test]
fn a_drift_and_what_follows_from_it_are_one_story() {
    let mut node = two_owners();
    node.write("du", "0-7", "tuned").wait(1).run("du", 4).wait(1).write("du", "2-3", "sh").wait(CLEAR_AFTER + 1);
    let kinds: Vec<_> = closed(&node)[0].findings.iter().map(|finding| finding.kind).collect();
    assert_eq!((opened(&node), kinds), (1, vec![CpusetDrift, Overlap, Escape, Intrusion]));
}

#[test]
fn pods_share_an_incident_only_if_they_share_a_writer() {
    for (second, incidents) in [("tuned", 1), ("other", 2)] {
        let mut node = two_owners();
        node.write("du", "2", "tuned").wait(1).write("cu", "4", second).wait(1);
        assert_eq!(opened(&node), incidents);
    }
}

#[test]
fn writers_in_the_root_cgroup_are_told_apart_by_name() {
    let mut node = two_owners();
    node.write("du", "2", "tuned").write("cu", "4", "other");
    for write in &mut node.view.activity.writes {
        write.writer.cgroup = "/".into();
    }
    assert_eq!(opened(node.wait(1)), 2);
}

#[test]
fn whoever_mends_a_drift_is_not_among_its_causes() {
    let mut node = Node::new();
    node.write("du", "0-7", "tuned").wait(1).run("du", 5).write("du", "2-3", "sh").wait(1);
    assert_eq!((node.writer(Escape), node.finding(Escape).other_causes.len()), (Some("tuned"), 0));
}

#[test]
fn two_controllers_taking_turns_are_one_incident_that_names_both() {
    for second_value in ["2-3", "0-3"] {
        let mut node = Node::new();
        for _ in 0..5 {
            node.write("du", "0-7", "tuned").wait(2).write("du", second_value, "nri").wait(2);
        }
        node.write("du", "2-3", "nri").wait(CLEAR_AFTER + 1);
        let drift = &closed(&node)[0].findings[0];
        let mut writers: Vec<_> = drift.cause.iter().chain(&drift.other_causes).map(|cause| cause.comm.raw()).collect();
        writers.sort_unstable();
        assert_eq!((opened(&node), writers), (1, vec!["nri", "tuned"]));
    }
}

#[test]
fn a_standing_fault_does_not_swallow_a_later_one() {
    let mut node = Node::new();
    node.pod("cu", "2").start("cu", "0-1,4-7").wait(10 * WINDOW).view.topology.cpus.remove(3);
    assert_eq!((node.wait(1).violations(), opened(&node)), (vec![Unpinned, CpuOffline], 2));
}

#[test]
fn a_fault_that_blindness_hid_for_a_moment_is_the_same_incident() {
    let mut node = Node::new();
    let assignments = node.pod("du", "4").wait(WINDOW + 1).view.assignments.take();
    node.wait(1).view.assignments = assignments;
    assert_eq!((node.wait(WINDOW + 1).active(), opened(&node)), (vec![SizeMismatch], 1));
}

#[test]
fn an_incident_goes_on_after_a_restart_with_its_writer() {
    let mut node = Node::new();
    node.write("du", "0-7", "tuned").wait(1);
    let Some(Change::IncidentOpened(incident)) = node.changes.pop() else { panic!("no incident") };
    node.judge = Judge::new(Settings::default());
    node.judge.resume([], vec![incident.clone()], node.now);
    node.wait(1);
    assert_eq!((opened(&node), node.finding(CpusetDrift).incident), (0, Some(incident.id)));
    assert_eq!(node.writer(CpusetDrift), Some("tuned"));
}

#[test]
fn an_incident_does_not_end_because_the_agent_went_blind() {
    let mut node = Node::new();
    node.write("du", "0-7", "tuned").wait(1).view.assignments = None;
    node.wait(2 * CLEAR_AFTER);
    assert_eq!((node.verdict("du"), closed(&node).len()), (Some(Unknown), 0));
}

/// Restarts the judge with the incident as last reported, and returns that incident.
fn restart(node: &mut Node) -> Incident {
    let reported = node.changes.iter().rev().find_map(|change| match change {
        Change::IncidentOpened(incident) | Change::IncidentGrew(incident) => Some(incident.clone()),
        _ => None,
    });
    node.judge = Judge::new(Settings::default());
    node.judge.resume([], reported.clone().into_iter().collect(), node.now);
    reported.unwrap()
}

/// The command names of the writers blamed in the incident's first finding.
fn writers(incident: &Incident) -> Vec<&str> {
    let drift = &incident.findings[0];
    drift.cause.iter().chain(&drift.other_causes).map(|cause| cause.comm.raw()).collect()
}

#[test]
fn a_resumed_incident_keeps_its_writers_and_its_figures() {
    let mut node = Node::new();
    node.write("du", "0-7", "a").wait(1).run("du", 5).wait(3).write("du", "2-3", "mender").wait(1);
    let before = restart(&mut node);
    node.wait(2).write("du", "0-7", "b").wait(1).run("du", 6).wait(3);
    node.write("du", "2-3", "mender").wait(CLEAR_AFTER + 1);

    let incident = closed(&node)[0];
    assert_eq!((opened(&node), writers(incident)), (1, vec!["b", "a"]));
    let escape = incident.findings.iter().find(|finding| finding.kind == Escape).unwrap();
    assert_eq!((escape.time.unwrap().count, &escape.cpus), (2, &cpus("5-6")));
    assert_eq!(incident.findings[0].since, before.findings[0].since);
}

#[test]
fn writers_that_come_one_after_another_are_all_kept_until_the_incident_is_over() {
    for (pause, expected) in [(2, vec!["f", "e", "d", "c", "b", "a"]), (CLEAR_AFTER + 2, vec!["f"])] {
        let mut node = Node::new();
        for writer in ["a", "b", "c", "d", "e", "f"] {
            node.write("du", "0-7", writer).wait(1).write("du", "2-3", writer).wait(pause);
        }
        assert_eq!(writers(closed(node.wait(CLEAR_AFTER + 1)).last().unwrap()), expected);
    }
}
