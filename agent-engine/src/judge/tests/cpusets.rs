//! Drift, overlap, hotplug and the settle window.

use serde_json::json;

use super::node::*;
use crate::ids::Pid;
use crate::judge::Settings;
use crate::model::{Assignment, Source, SourceState, Subject};
use crate::view::{CpusetWrite, Identity, Lifecycle};

#[test]
fn a_write_breaks_the_promise_and_restoring_it_mends_it() {
    let mut node = Node::new();
    assert_eq!(node.verdict("du"), Some(Held));
    node.write("du", "0-7", "tuned").wait(1);
    assert_eq!((node.verdict("du"), node.active()), (Some(Broken), vec![CpusetDrift]));
    assert_eq!((node.writer(CpusetDrift), &node.finding(CpusetDrift).cpus), (Some("tuned"), &cpus("0-1,4-7")));
    node.write("du", "2-3", "sh").wait(1);
    assert_eq!(node.verdict("du"), Some(Held));
}

#[test]
fn rewriting_the_right_value_is_quiet() {
    Node::new().write("du", "2-3", "systemd").write("web", "0-1,4-7", "systemd").assert_quiet();
}

#[test]
fn rewriting_a_wrong_value_does_not_take_the_blame() {
    let mut node = Node::new();
    node.write("du", "0-7", "tuned").wait(1).write("du", "0-7", "systemd").wait(1);
    assert_eq!(node.writer(CpusetDrift), Some("tuned"));
}

#[test]
fn a_drift_undone_before_it_is_read_back_still_counts() {
    for (pod, right, kind) in [("du", "2-3", CpusetDrift), ("web", "0-1,4-7", Overlap)] {
        let mut node = Node::new();
        node.write(pod, "0-7", "tuned").write(pod, right, "sh").wait(1);
        assert_eq!(node.writer(kind), Some("tuned"));
        node.wait(1);
        assert_eq!((node.verdict("du"), node.violations()), (Some(Held), vec![kind]));
    }
}

#[test]
fn a_change_seen_before_its_write_returns_waits_for_the_writer() {
    let mut node = Node::new();
    node.container("du").effective = cpus("0-7");
    assert_eq!(node.run("du", 5).wait(1).active(), []);
    assert_eq!(node.write("du", "0-7", "tuned").wait(1).writer(CpusetDrift), Some("tuned"));
    assert_eq!(node.wait(1).writer(Escape), Some("tuned"));
}

#[test]
fn a_change_with_no_write_is_held_back_only_if_writes_can_be_seen() {
    for (probes, seconds) in [(SourceState::Up, 3), (SourceState::Down("no fexit".into()), 1)] {
        let mut node = Node::new();
        node.view.sources.insert(Source::WriteProbes, probes);
        node.container("du").effective = cpus("0-7");
        assert_eq!(node.wait(seconds).active(), [CpusetDrift]);
    }
}

#[test]
fn a_write_above_the_container_is_named() {
    let mut node = Node::new();
    node.container("du").effective = cpus("2");
    let write =
        CpusetWrite { at: node.now, cgroup: "/kubepods".into(), applied: Some(cpus("0-2")), writer: process("tuned") };
    node.view.activity.writes.push(write);
    assert_eq!(node.wait(1).writer(CpusetDrift), Some("tuned"));
}

#[test]
fn a_new_promise_settles_until_the_neighbours_leave() {
    let mut node = Node::new();
    node.pod("cu", "2").promise("cu", "4-5").wait(1).start("cu", "4-5").run("web", 4).wait(10);
    assert_eq!((node.verdict("cu"), node.verdict("du")), (Some(Settling), Some(Held)));
    node.run("web", 4).write("web", "0-1,6-7", "runc").wait(2);
    assert_eq!(node.verdict("cu"), Some(Held));
    node.assert_quiet();
}

#[test]
fn a_neighbour_that_never_leaves_overlaps_with_no_writer_to_blame() {
    let mut node = Node::new();
    node.write("web", "0-1,4-7", "runc").wait(1).pod("cu", "2").promise("cu", "4-5").start("cu", "4-5").wait(WINDOW);
    assert_eq!(node.verdict("cu"), Some(Settling));
    node.wait(1);
    assert_eq!((node.verdict("cu"), node.writer(Overlap)), (Some(Broken), None));
}

#[test]
fn a_promise_whose_start_was_held_up_still_gets_its_window() {
    let mut node = Node::new();
    node.pod("cu", "2").promise("cu", "4-5").wait(3 * WINDOW).start("cu", "4-5").wait(10);
    node.write("web", "0-1,6-7", "runc").assert_quiet();
}

#[test]
fn a_late_start_does_not_make_an_old_pool_due_again() {
    let mut node = Node::new();
    node.pod("cu", "2")
        .promise("cu", "4-5")
        .write("web", "0-1,6-7", "runc")
        .wait(2 * WINDOW)
        .start("cu", "4-5")
        .wait(1);
    assert_eq!(node.write("web", "0-1,4-7", "tuned").wait(1).writer(Overlap), Some("tuned"));
}

#[test]
fn whoever_wrote_an_outdated_pool_is_named_when_the_window_ends() {
    let mut node = Node::new();
    node.pod("cu", "2").promise("cu", "4-5").start("cu", "4-5").write("web", "0-1,6-7", "runc").wait(1);
    assert_eq!(node.write("web", "0-1,4-7", "tuned").wait(1).verdict("cu"), Some(Settling));
    assert_eq!(node.wait(WINDOW).writer(Overlap), Some("tuned"));
}

#[test]
fn only_a_value_that_was_due_gets_the_window() {
    for (pod, value, expected) in [
        ("web", "0-1,4-7", Settling),
        // Between two admissions, in a checkpoint that was never read.
        ("web", "0-1,4-5,7", Settling),
        ("web", "0-1,4", Broken),
        ("web", "0-7", Broken),
        ("cu", "4", Broken),
        ("cu", "0-1,4-7", Broken),
    ] {
        let mut node = Node::new();
        node.pod("cu", "2")
            .promise("cu", "4-5")
            .promise("ru", "6")
            .start("cu", "4-5")
            .write("web", "0-1,7", "runc")
            .wait(2);
        assert_eq!(node.write(pod, value, "writer").wait(1).verdict("cu"), Some(expected), "{pod} {value}");
    }
}

#[test]
fn an_owner_is_not_excused_by_another_pods_window() {
    let mut node = Node::new();
    node.write("du", "2-5", "tuned").wait(1).promise("cu", "4-5").wait(1);
    assert_eq!(node.verdict("du"), Some(Broken));
}

#[test]
fn a_container_that_starts_with_no_cpuset_has_drifted() {
    let mut node = Node::new();
    node.pod("cu", "2").promise("cu", "4-5").start("cu", "0-7").container("cu").lifecycle = Lifecycle::Starting;
    assert_eq!((node.wait(2).verdict("cu"), node.violations()), (None, vec![]));
    node.container("cu").lifecycle = Lifecycle::Running;
    assert_eq!((node.wait(1).verdict("cu"), node.writer(CpusetDrift)), (Some(Broken), None));
}

#[test]
fn a_container_that_outlives_its_pod_is_a_neighbour() {
    let mut node = Node::new();
    node.view.pods.remove("du");
    node.promise("du", "").wait(1).pod("cu", "2").promise("cu", "2-3").start("cu", "2-3").wait(1);
    assert_eq!((node.verdict("du"), node.verdict("cu")), (None, Some(Settling)));
    assert_eq!(node.wait(WINDOW).violations(), [Overlap]);
}

#[test]
fn the_next_pod_may_take_a_deleted_pods_cpus_at_once() {
    let mut node = Node::new();
    node.promise("du", "").pod("cu", "2").promise("cu", "2-3").start("cu", "2-3").run("du", 2).wait(2);
    node.container("du").lifecycle = Lifecycle::Exited;
    node.run("du", 2).assert_quiet();
}

#[test]
fn a_checkpoint_that_shares_a_promised_cpu_overlaps_and_is_invalid() {
    let mut node = Node::new();
    node.assignments().shared = cpus("0-7");
    assert_eq!(node.wait(WINDOW + 1).active(), [Overlap, CheckpointInvalid]);
}

#[test]
fn two_promises_of_one_cpu_overlap() {
    let mut node = Node::new();
    node.pod("cu", "1").promise("cu", "3").start("cu", "3").wait(WINDOW + 1);
    assert_eq!((node.verdict("du"), node.verdict("cu")), (Some(Broken), Some(Broken)));
}

#[test]
fn containers_of_one_pod_may_share_a_cpu_only_if_one_is_an_init_container() {
    for (restart_policy, expected) in [(json!(null), Held), (json!("Always"), Broken)] {
        let mut node = Node::new();
        node.pod_with("du", "2", |pod| {
            pod["spec"]["initContainers"] = json!([{"name": "first", "restartPolicy": restart_policy}]);
        });
        node.assignments()
            .containers
            .get_mut("du")
            .unwrap()
            .insert("first".into(), Assignment { cpus: cpus("2"), baseline: None });
        let first = node.start("first", "2").container("first");
        (first.pod, first.identity) =
            ("du".into(), Identity::Named(Subject { container: "first".into(), ..subject("du") }));
        assert_eq!(node.wait(WINDOW + 1).verdict("du"), Some(expected));
    }
}

#[test]
fn an_owners_stale_cpuset_is_not_its_last_writers_fault() {
    let mut node = Node::new();
    node.write("du", "2-3", "runc").wait(1).pod("du", "4").promise("du", "2-5").wait(WINDOW + 1);
    assert_eq!(node.writer(CpusetDrift), None);
}

#[test]
fn an_offline_cpu_is_not_also_a_drift_going_or_coming_back() {
    let mut node = Node::new();
    let place = node.view.topology.cpus.remove(3);
    node.wait(1).container("du").effective = cpus("2");
    assert_eq!(node.wait(5).active(), [CpuOffline, CheckpointInvalid]);
    node.view.topology.cpus.insert(3, place);
    node.wait(1).container("du").effective = cpus("2-3");
    assert_eq!((node.wait(1).verdict("du"), node.violations()), (Some(Held), vec![CpuOffline]));
}

#[test]
fn with_no_history_the_window_runs_from_the_checkpoints_time() {
    for (recent, expected) in [(true, Settling), (false, Broken)] {
        let mut node = Node::unseen(Settings::default());
        node.container("web").effective = cpus("0-7");
        if recent {
            node.assignments().modified = node.now;
        }
        assert_eq!(node.wait(1).verdict("du"), Some(expected));
    }
}

#[test]
fn an_escape_that_trails_a_restored_cpuset_is_part_of_its_drift() {
    let mut node =
        Node::with(crate::judge::Settings { clear_after: crate::time::Duration::from_secs(2), ..Default::default() });
    node.write("du", "0-7", "tuned").wait(1).write("du", "2-3", "sh").wait(1);
    let opened = node.status.incidents_opened.clone();
    node.run("du", 5).wait(1);
    assert_eq!((node.writer(Escape), &node.status.incidents_opened), (Some("tuned"), &opened));
    node.wait(10);
    assert_eq!(
        node.changes.iter().filter(|change| matches!(change, crate::status::Change::IncidentOpened(_))).count(),
        1
    );
}

#[test]
fn repair_is_neither_blamed_nor_advised_to_do_what_it_does() {
    for (enforcer, others, step) in [(Some(Pid(9)), 0, "`repair` writes"), (None, 1, "Write the promise back")] {
        let mut node = Node::new();
        (node.view.mode, node.view.enforcer) = (crate::view::Mode::Repair, enforcer);
        node.write("du", "0-7", "tuned").wait(1).write("du", "2-3", "pinwarden");
        node.view.activity.writes[0].writer.pid = Pid(9);
        node.wait(1).write("du", "0-7", "tuned").wait(1);
        let drift = node.finding(CpusetDrift);
        assert!(drift.other_causes.len() == others && drift.next_step.raw().contains(step), "{drift:?}");
    }
}
