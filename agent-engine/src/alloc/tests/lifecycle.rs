//! Pending resizes, gates, restarts and preemption advice.

use super::{SINGLE_NODE, check, kubelet, run, two_nodes};
use crate::quantity::Quantity;
use crate::text::Text;

/// Scenario settings for a node with `cpus` allocatable.
fn accounted(cpus: u32) -> String {
    format!("allocatable: {{cpu: {cpus}}}\n{}", kubelet(""))
}

/// A step with a manifest whose one container has these fields.
fn manifest(action: &str, pod: &str, container: &str) -> String {
    format!("{{{action}: {{kind: Pod, metadata: {{name: {pod}}}, spec: {{containers: [{{name: c, {container}}}]}}}}}}")
}

#[test]
fn a_deferred_resize_is_retried_and_an_infeasible_one_is_not() {
    let steps = check(
        &accounted(7),
        &[
            ("admit a c=2", "applied c=2-3"),
            ("admit b c=2", "applied c=4-5"),
            ("admit x c=2500m", "applied"),
            ("admit y c=1", "rejected node_full"),
            ("resize a c=8", "infeasible exceeds_allocatable c=2-3"),
            ("resize b c=4", "deferred node_full c=4-5"),
            ("remove x", "applied +b"),
            ("remove b", "applied"),
        ],
    );
    let requests = steps[5].requests["c"];
    assert_eq!([requests.desired, requests.allocated, requests.actual], [4, 2, 2].map(Quantity::from_whole));
}

#[test]
fn retries_go_by_priority_then_class_then_age() {
    let burstable = manifest("admit", "first", "resources: {requests: {cpu: 1}}");
    for (first, second, winner) in [
        ("admit first c=1", "admit second c=1", "first"),
        ("admit first c=1", "admit second c=1 priority=1", "second"),
        (&burstable, "admit second c=1", "second"),
        (&burstable, "admit second c=1 priority=-1", "first"),
    ] {
        let steps = [second, first, "admit x c=2", "resize first c=3", "resize second c=3", "remove x"];
        let retried = &run(&two_nodes(), &accounted(4), &steps)[5].retried;
        assert_eq!(retried.iter().map(|retry| retry.pod.raw()).collect::<Vec<_>>(), [winner]);
    }
}

#[test]
fn a_later_request_replaces_a_waiting_one() {
    check(
        &accounted(4),
        &[
            ("admit a c=2", "applied c=2-3"),
            ("admit x c=2", "applied c=4-5"),
            ("resize a c=4", "deferred node_full c=2-3"),
            ("resize a c=2", "applied c=2-3"),
            ("remove x", "applied"),
        ],
    );
}

#[test]
fn a_gated_resize_holds_nothing_until_its_last_gate_goes() {
    check(
        &kubelet(""),
        &[
            ("admit a c=2 gates=[quota,night]", "applied c=2-3"),
            ("resize a c=4", "gated resize_gates c=2-3"),
            ("admit b c=2", "applied c=4-5"),
            ("ungate a gate=quota", "applied c=2-3"),
            ("ungate a gate=night", "applied c=2-3,6-7 +a"),
        ],
    );
}

#[test]
fn an_ungated_resize_that_does_not_fit_is_reported() {
    let steps = run(&two_nodes(), "", &["admit a c=2 gates=[g]", "resize a c=1", "ungate a gate=g"]);
    assert_eq!((steps[2].retried.len(), steps[2].refused.len()), (0, 1));
}

#[test]
fn resize_policy_says_who_restarts() {
    let policy = "resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]";
    let step = |action, cpu, memory| {
        manifest(action, "a", &format!("{policy}, resources: {{limits: {{cpu: {cpu}, memory: {memory}}}}}"))
    };
    let steps =
        run(&two_nodes(), "", &[&step("admit", 2, "1Gi"), &step("resize", 4, "1Gi"), &step("resize", 4, "2Gi")]);
    assert_eq!(steps.iter().map(|step| step.restarts.len()).collect::<Vec<_>>(), [0, 0, 1]);
}

#[test]
fn the_qos_class_cannot_change() {
    let resize = |resources| manifest("resize", "a", &format!("resources: {resources}"));
    check(
        "assigned: [{pod: a, container: c, cpus: '2-3'}]",
        &[
            (&resize("{limits: {cpu: 4, memory: 1Gi}}"), "applied c=0-3"),
            (&resize("{requests: {cpu: 2}, limits: {cpu: 4, memory: 1Gi}}"), "infeasible qos_change c=0-3"),
        ],
    );
}

#[test]
fn advice_names_the_fewest_pods_that_the_topology_allows() {
    for (neighbours, expected) in [
        // The largest pod is on the wrong node.
        ([("2-5", 0), ("8", 0), ("9", 0), ("10-11", 1)], &["p3"][..]),
        ([("2-5", 0), ("8", 0), ("9", 0), ("10-11", 5)], &["p1", "p2"]),
        ([("2-5", 0), ("8", 9), ("9", 0), ("10-11", 5)], &[]),
    ] {
        let entry = |(index, (cpus, priority))| {
            format!("{{pod: p{index}, container: c, cpus: '{cpus}', priority: {priority}}}")
        };
        let entries: Vec<String> = neighbours.into_iter().enumerate().map(entry).collect();
        let assigned =
            format!("assigned: [{{pod: a, container: c, cpus: '6-7', priority: 5}}, {}]", entries.join(", "));
        let steps = check(
            &format!("{assigned}\n{}", kubelet(SINGLE_NODE)),
            &[("resize a c=4", "infeasible topology_affinity c=6-7")],
        );
        assert_eq!(steps[0].would_fit_without.iter().map(Text::raw).collect::<Vec<_>>(), expected);
    }
}
