use serde_json::json;

use super::*;
use crate::enforce::test_node::{TestNode, store};

const ALL: &str = "0-7";
/// `exempt` has the shared pool's CPUs by chance, and `late` started after the agent had stopped.
const PODS: [(&str, &str); 6] =
    [("du", "2-3"), ("web", "0-1,4-7"), ("exempt", "0-1,4-7"), ("nri", "2-3"), ("etcd", "0"), ("late", "")];

/// A node with `PODS` and a `manage` store.
fn managed() -> TestNode {
    let node = TestNode::with(&PODS);
    node.0.write("state/assignments.json", &store().encode());
    node
}

/// `PODS` as API objects, each in a namespace named after the pod.
fn pods(du_is_annotated: bool) -> Vec<Arc<Pod>> {
    let pod = |(name, _)| {
        let annotations = match name {
            "du" if du_is_annotated => json!({"pinwarden.io/cpus": r#"{"app":"2-3"}"#}),
            "etcd" => json!({"target.workload.openshift.io/management": "{}"}),
            _ => json!({}),
        };
        serde_json::from_value(json!({"metadata": {"uid": name, "namespace": name, "annotations": annotations}}))
            .unwrap()
    };
    PODS.map(pod).into()
}

/// Runs `release` on the test node, with a fake API server that returns `pods`.
fn run(node: &TestNode, all: bool, exempt: &[&str], pods: Pods) -> Released {
    let flags = ReleaseFlags {
        all,
        exempt: exempt.iter().map(|selector| selector.parse().unwrap()).collect(),
        runtime_socket: None,
    };
    let systemd = SystemdSocket { systemd_socket: node.path("systemd") };
    undo(&node.flags(), &node.path("state"), &systemd, &flags, || pods, |_| Ok(())).unwrap()
}

/// The pods whose cpusets changed. Asserts that each now has every CPU.
fn widened(node: &TestNode) -> Vec<&'static str> {
    let changed = PODS.into_iter().filter(|(pod, before)| node.cpuset(pod) != *before);
    changed.map(|(pod, _)| pod).inspect(|pod| assert_eq!(node.cpuset(pod), ALL)).collect()
}

#[test]
fn only_what_manage_did_is_undone() {
    let node = managed();
    let released = run(&node, false, &[], Ok(pods(true)));
    assert_eq!(widened(&node), ["du", "web"]);
    assert_eq!((released.containers, released.left_alone, released.pods), (2, 3, 1));
    assert_eq!((released.store, released.failures), (StoreAfterRelease::Removed, vec![]));
    assert!(!node.path("state/assignments.json").exists());
}

#[test]
fn where_manage_never_ran_nothing_is_written() {
    let node = TestNode::with(&PODS);
    let released = run(&node, false, &[], Ok(pods(false)));
    assert_eq!((widened(&node), released.store, released.failures), (vec![], StoreAfterRelease::Absent, vec![]));
}

#[test]
fn under_policy_static_only_the_records_go() {
    let node = managed();
    node.set_policy(CpuPolicy::Static);
    let released = run(&node, true, &[], Ok(pods(true)));
    assert_eq!((widened(&node), released.pods, released.store), (vec![], 1, StoreAfterRelease::Removed));
}

#[test]
fn a_lost_or_damaged_store_needs_the_flag_which_spares_exempt_and_management_pods() {
    for is_damaged in [false, true] {
        let node = TestNode::with(&PODS);
        if is_damaged {
            node.0.write("state/assignments.json", "{torn");
        }
        let refused = run(&node, false, &[], Ok(pods(true)));
        assert!(refused.failures[0].raw().contains("--all") && refused.pods == 0, "{refused:?}");
        let blind = run(&node, true, &["exempt"], Err("away".into()));
        assert!(blind.failures[0].raw().contains("not known: away") && widened(&node).is_empty(), "{blind:?}");

        let released = run(&node, true, &["exempt"], Ok(pods(true)));
        assert_eq!((widened(&node), released.pods, released.failures), (vec!["du", "web", "nri"], 1, vec![]));
    }
}

#[test]
fn a_failure_keeps_the_store_for_the_next_attempt() {
    let node = managed();
    node.write("du", "cpuset.cpus", "torn");
    let first = run(&node, false, &[], Ok(pods(true)));
    assert_eq!((first.failures.len(), first.store, first.pods), (1, StoreAfterRelease::Kept, 0));
    node.write("du", "cpuset.cpus", "2-3");
    assert_eq!(run(&node, false, &[], Ok(pods(true))).store, StoreAfterRelease::Removed);
    assert_eq!(widened(&node), ["du", "web"]);
}

#[test]
fn the_cpusets_are_undone_without_the_api_server() {
    let node = managed();
    let released = run(&node, false, &[], Err("away".into()));
    assert_eq!(widened(&node), ["du", "web"]);
    assert!(released.failures[0].raw().contains("annotations"), "{released:?}");
    let again = run(&node, false, &[], Ok(pods(true)));
    assert_eq!((again.pods, again.store, again.failures), (1, StoreAfterRelease::Removed, vec![]));
}
