//! Findings that break no promise.

use serde_json::json;

use super::node::*;
use crate::model::Assignment;
use crate::quantity::Quantity;
use crate::time::Duration;
use crate::view::{Quota, Threads};

#[test]
fn a_quota_is_reported_only_while_it_throttles() {
    let mut node = Node::new();
    let quota = |seconds| Quota {
        cgroup: "/pod".into(),
        cpus: Quantity::from_whole(1),
        throttled: Duration::from_secs(seconds),
    };
    node.container("du").quota = Some(quota(9));
    assert_eq!(node.wait(3).active(), []);
    node.container("du").quota = Some(quota(10));
    assert_eq!(node.wait(3).active(), [Throttled]);
    node.container("du").quota = None;
    assert_eq!(node.wait(1).active(), []);
}

#[test]
fn idle_cpus_need_both_an_idle_cpu_and_a_queue() {
    for (idle, queued, expected) in [("3", 2, vec![IdleCpus]), ("", 2, vec![]), ("3", 0, vec![])] {
        let mut node = Node::new();
        node.container("du").threads = Some(Threads {
            sampled: node.now,
            interval: Duration::from_secs(2),
            count: 2,
            queued: Duration::from_secs(queued),
            queued_masks: cpus("2"),
            used: cpus("2"),
            idle: cpus(idle),
        });
        assert_eq!(node.wait(10).active(), expected);
    }
}

#[test]
fn a_finished_init_container_strands_only_the_cpus_that_nobody_reused() {
    let mut node = Node::new();
    let init = Assignment { cpus: cpus("2-5"), baseline: None };
    node.assignments().containers.get_mut("du").unwrap().insert("init".into(), init);
    node.assignments().shared = cpus("0-1,6-7");
    node.write("web", "0-1,6-7", "runc").assert_quiet();
    let finding = node.finding(Stranded);
    assert_eq!((&finding.cpus, finding.subject.container.raw()), (&cpus("4-5"), "init"));
}

#[test]
fn a_pod_that_has_yet_to_start_strands_nothing() {
    for (phase, expected) in [("Pending", vec![]), ("Running", vec![Stranded])] {
        let mut node = Node::new();
        node.pod_with("cu", "2", |pod| pod["status"]["phase"] = json!(phase)).promise("cu", "4-5");
        assert_eq!(node.wait(2 * WINDOW).active(), expected);
    }
}

#[test]
fn a_half_written_checkpoint_is_quiet() {
    let mut node = Node::new();
    node.assignments().shared = cpus("0-1,6-7");
    node.wait(1).pod("cu", "2").promise("cu", "4-5").start("cu", "4-5").write("web", "0-1,6-7", "runc").assert_quiet();
    assert_eq!(node.changes, []);
}

#[test]
fn looks_pinned_names_the_container_responsible() {
    let mut node = Node::new();
    node.pod_with("cu", "2", |pod| pod["spec"]["initContainers"] = json!([{"name": "setup"}])).start("cu", "0-1,4-7");
    node.assert_quiet();
    assert!(node.finding(LooksPinned).message.raw().contains("container setup"));
}
