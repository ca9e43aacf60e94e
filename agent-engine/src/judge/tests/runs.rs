//! Escapes, intrusions and noise.

use serde_json::json;

use super::node::*;
use crate::judge::Settings;
use crate::model::Severity;
use crate::status::{Change, ForeignClass};
use crate::time::{Duration, after};
use crate::view::{Join, Lifecycle, Occupant};

/// A host process in `sshd.service`.
fn daemon() -> Occupant {
    Occupant::Host("/system.slice/sshd.service/child".into())
}

#[test]
fn an_escape_carries_its_time_and_clears_later() {
    let mut node = Node::new();
    node.write("du", "0-7", "tuned").run("du", 5).wait(1).run("du", 6).write("du", "2-3", "sh").wait(1);
    let escape = node.finding(Escape);
    assert_eq!((escape.time.unwrap().time, &escape.cpus), (Duration::from_secs(1), &cpus("5-6")));
    assert_eq!(node.writer(Escape), Some("tuned"));
    assert_eq!(node.wait(CLEAR_AFTER - 1).verdict("du"), Some(Broken));
    assert_eq!(node.wait(1).verdict("du"), Some(Held));
    assert_eq!(node.status.containers[0].effect.escaped.time, Duration::from_secs(1));
}

#[test]
fn a_widened_neighbour_intrudes_once_it_runs_there() {
    let mut node = Node::new();
    assert_eq!(node.write("web", "0-7", "tuned").wait(1).active(), [Overlap]);
    assert_eq!(node.run("web", 2).wait(1).active(), [Overlap, Intrusion]);
    assert_eq!(node.writer(Intrusion), Some("tuned"));
}

#[test]
fn settling_time_is_counted_and_is_no_violation() {
    let mut node = Node::new();
    node.pod("cu", "2").promise("cu", "4-5").start("cu", "4-5").run("web", 4).wait(1);
    assert_eq!(node.status.containers[0].effect.foreign[&ForeignClass::Container].time, Duration::from_millis(500));
    assert_eq!(node.violations(), []);
}

#[test]
fn what_runs_while_a_container_starts_is_noise() {
    let mut node = Node::new();
    node.start("job", "0-7").container("job").lifecycle = Lifecycle::Starting;
    node.container("job").started = None;
    node.run("job", 2).wait(1).write("job", "0-1,4-7", "runc").run("job", 2);
    let started = after(node.now, Duration::from_millis(900));
    (node.container("job").lifecycle, node.container("job").started) = (Lifecycle::Running, Some(started));
    assert_eq!(node.wait(1).active(), [Noise]);
    node.assert_quiet();
}

#[test]
fn a_run_that_the_cpuset_forbids_is_an_escape_unless_the_task_was_joining() {
    for (joiner, expected) in [(TASK.0, vec![]), (TASK.0 + 1, vec![Escape])] {
        let mut node = Node::new();
        assert_eq!(node.run("du", 5).wait(1).verdict("du"), Some(Settling));
        node.view.activity.joins.push(Join { container: "du".into(), pid: crate::ids::Pid(joiner) });
        assert_eq!(node.wait(3).violations(), expected);
    }
}

#[test]
fn a_window_excuses_only_what_a_cpuset_allowed() {
    let mut node = Node::unseen(Settings::default());
    node.assignments().modified = node.now;
    assert_eq!(node.run("du", 5).wait(4).violations(), [Escape]);
}

#[test]
fn a_run_is_not_held_against_anyone_if_its_join_may_have_been_lost() {
    let mut node = Node::new();
    node.run("du", 5).wait(1).view.activity.gap = Some("events were lost".into());
    node.assert_quiet();
}

#[test]
fn a_task_moved_out_is_still_its_containers() {
    for (home, cpu, kind) in [("du", 5, Escape), ("web", 2, Intrusion)] {
        let mut node = Node::new();
        node.occupy(Occupant::Stray { home: home.into(), now_in: "/".into(), mover: Some(process("script")) }, cpu)
            .wait(1);
        assert_eq!((node.active(), node.writer(kind)), (vec![kind], Some("script")));
    }
}

#[test]
fn an_owner_on_its_own_cpu_is_nothing() {
    let mut node = Node::new();
    assert_eq!(node.run("du", 2).wait(1).active(), []);
}

#[test]
fn noise_names_its_unit_and_breaks_nothing() {
    let mut node = Node::new();
    node.occupy(daemon(), 2).wait(1);
    assert!(node.finding(Noise).message.raw().contains("sshd.service"));
    node.assert_quiet();
}

#[test]
fn a_pods_budget_comes_before_the_nodes() {
    for (of_node, of_pod, expected) in [
        (Some("1%"), None, Severity::Violation),
        (Some("10%"), None, Severity::Advisory),
        (None, Some("1%"), Severity::Violation),
        (Some("1%"), Some("10%"), Severity::Advisory),
        (Some("1%"), Some("plenty"), Severity::Violation),
    ] {
        let mut node =
            Node::with(Settings { noise_budget: of_node.map(|text| text.parse().unwrap()), ..Settings::default() });
        if let Some(budget) = of_pod {
            node.pod_with("du", "2", |pod| {
                pod["metadata"]["annotations"] = json!({"pinwarden.io/noise-budget": budget});
            });
        }
        node.occupy(daemon(), 2).wait(3);
        assert_eq!((node.active(), node.finding(Noise).severity), (vec![Noise], expected), "{of_node:?} {of_pod:?}");
        let complaints = node.changes.iter().filter(|change| matches!(change, Change::BadAnnotation { .. }));
        assert_eq!(complaints.count(), usize::from(of_pod == Some("plenty")));
    }
}
