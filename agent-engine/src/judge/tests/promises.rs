//! Resizes, baselines, and promises that are missing or in the wrong place.

use serde_json::json;

use super::node::*;
use crate::judge::{RememberedBaseline, Settings};
use crate::view::Notice;

/// Resizes `du` to `count` CPUs on `list`, as a kubelet that supports resizing exclusive CPUs would.
fn resize(node: &mut Node, count: &str, list: &str) {
    node.pod("du", count).wait(1).promise("du", list).wait(5);
    let shared = node.assignments().shared.to_string();
    node.write("du", list, "runc").write("web", &shared, "runc").wait(1);
}

#[test]
fn a_resize_that_is_only_claimed_is_a_mismatch_in_either_direction() {
    for granted in ["4", "1", "2500m"] {
        let mut node = Node::new();
        assert_eq!(node.pod("du", granted).wait(WINDOW).verdict("du"), Some(Settling));
        assert_eq!(node.wait(1).active(), [SizeMismatch]);
    }
}

#[test]
fn a_pod_that_is_deleted_with_its_resize_refused_is_no_mismatch() {
    let mut node = Node::new();
    node.pod_with("du", "4", |pod| pod["metadata"]["deletionTimestamp"] = json!("2026-01-05T03:00:00Z"));
    assert_eq!(node.wait(2 * WINDOW).active(), []);
}

/// Puts the node in `manage`, with `granted` CPUs for `du`, of which kubelet reports `applied`.
fn grant_under_manage<'a>(node: &'a mut Node, granted: &str, applied: &str) -> &'a mut Node {
    node.view.mode = crate::view::Mode::Manage;
    node.pod_with("du", granted, |pod| {
        pod["status"]["containerStatuses"][0]["resources"] = json!({"requests": {"cpu": applied}});
    })
}

#[test]
fn manage_may_stay_a_step_behind_while_grants_keep_coming() {
    let mut node = Node::new();
    for granted in ["3", "4", "3", "4"] {
        assert_eq!(grant_under_manage(&mut node, granted, granted).wait(WINDOW / 2).active(), []);
    }
    assert_eq!(node.wait(2 * WINDOW).active(), [SizeMismatch]);
}

#[test]
fn manage_may_wait_for_kubelet_to_apply_a_growth() {
    for (applied, findings) in [("2", vec![]), ("4", vec![SizeMismatch])] {
        assert_eq!(grant_under_manage(&mut Node::new(), "4", applied).wait(3 * WINDOW).active(), findings);
    }
}

#[test]
fn a_resize_that_kubelet_has_not_granted_is_quiet() {
    let wanted = json!({"cpu": "4", "memory": "64Mi"});
    let resources = json!({"requests": wanted, "limits": wanted});
    Node::new().pod_with("du", "2", |pod| pod["spec"]["containers"][0]["resources"] = resources).assert_quiet();
}

#[test]
fn a_refusal_by_manage_stands_in_for_the_mismatch() {
    let mut node = Node::new();
    let container = Some(subject("du").key());
    node.view.notices.push(Notice {
        kind: ResizeRefused,
        container,
        cpus: cpus("2-3"),
        message: "no".into(),
        cause: None,
        stage: None,
    });
    node.pod("du", "1").assert_quiet();
    assert_eq!(node.active(), [ResizeRefused]);
}

#[test]
fn growing_and_shrinking_back_is_quiet() {
    let mut node = Node::new();
    resize(&mut node, "4", "2-5");
    resize(&mut node, "2", "2-3");
    node.assert_quiet();
}

#[test]
fn a_shrink_that_gives_up_the_baseline_is_caught() {
    let mut node = Node::new();
    resize(&mut node, "4", "2-5");
    resize(&mut node, "2", "4-5");
    assert_eq!((node.violations(), &node.finding(BaselineLost).cpus), (vec![BaselineLost], &cpus("2-3")));
    let restarted = node.view.containers.remove("du").unwrap();
    node.view.containers.insert("du-again".into(), restarted);
    assert_eq!(node.wait(1).verdict("du"), Some(Held));
}

#[test]
fn a_remembered_baseline_binds_only_the_container_that_had_it() {
    for (container, expected) in [("du", vec![BaselineLost]), ("before-the-reboot", vec![])] {
        let mut node = Node::unseen(Settings::default());
        let baseline = RememberedBaseline { container: container.into(), cpus: cpus("4-5") };
        node.judge.resume([(subject("du").key(), baseline)], Vec::new(), node.now);
        assert_eq!(node.wait(1).violations(), expected);
    }
}

#[test]
fn a_lost_checkpoint_matters_only_if_the_promise_moves() {
    for (dealt, expected) in [("2-3", vec![]), ("4-5", vec![PromiseMoved])] {
        let mut node = Node::new();
        let assignments = node.view.assignments.take();
        node.wait(3).view.assignments = assignments;
        node.promise("du", "").wait(1).promise("du", dealt).wait(2);
        let shared = node.assignments().shared.to_string();
        node.write("du", dealt, "runc").write("web", &shared, "runc").wait(2 * WINDOW);
        assert_eq!((node.violations(), node.verdict("du")), (expected, Some(Held)));
    }
}

#[test]
fn a_qualifying_container_with_no_entry_is_unpinned_unless_its_pod_is_going() {
    for (deleted, expected) in [(json!(null), vec![Unpinned]), (json!("2027-01-15T08:00:00Z"), vec![])] {
        let mut node = Node::new();
        node.pod_with("cu", "2", |pod| pod["metadata"]["deletionTimestamp"] = deleted).start("cu", "0-1,4-7");
        assert_eq!(node.wait(WINDOW + 1).violations(), expected);
    }
}

#[test]
fn half_a_core_is_misaligned_only_under_the_option() {
    for (value, expected) in [("true", vec![Misaligned]), ("false", vec![])] {
        let mut node = Node::new();
        node.view.kubelet.as_mut().unwrap().cpu_policy_options.0.insert("full-pcpus-only".into(), value.into());
        node.pod("cu", "2").promise("cu", "5-6").start("cu", "5-6");
        assert_eq!(node.wait(1).violations(), expected);
    }
}
