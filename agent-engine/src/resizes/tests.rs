use serde_json::{Value, json};

use super::*;
use crate::model::{FindingKind, Mode, SourceState};
use crate::view::{Lifecycle, Notice};

/// A node with `p/app` on CPUs 2-3 and a shared neighbour. Each step changes some fields and takes one second.
struct Node {
    view: Value,
    notices: Vec<Notice>,
    timelines: Timelines,
    second: i64,
    changes: Vec<Change>,
}

const REQUEST: &str = "/pods/p/spec/containers/0/resources/requests/cpu";
const GENERATION: &str = "/pods/p/metadata/generation";
const CONDITIONS: &str = "/pods/p/status/conditions";
const GRANT: &str = "/allocated/p/containers/app/requests/cpu";
const PROMISE: &str = "/assignments/containers/p/app/cpus";
const EFFECTIVE: &str = "/containers/1/effective";
const NEIGHBOUR: &str = "/containers/2/effective";

/// The key of the container under test.
fn key() -> ContainerKey {
    ContainerKey { pod: "p".into(), container: "app".into() }
}

/// A list of pod conditions with only `PodResizePending`.
fn pending(reason: &str, generation: Option<i64>) -> Value {
    json!([{"type": "PodResizePending", "status": "True", "reason": reason, "message": "no room", "observedGeneration": generation}])
}

impl Node {
    /// The node before the timelines have seen any view of it.
    fn unseen() -> Self {
        let named = |pod, name| json!({"named": {"pod": pod, "pod_uid": pod, "container": name}});
        let view = json!({
            "sources": {"pods": SourceState::Up},
            "pods": {"p": {"metadata": {"generation": 1}, "status": {},
                           "spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "2"}}}]}}},
            "allocated": {"p": {"containers": {"app": {"requests": {"cpu": "2"}}}}},
            "assignments": {"containers": {"p": {"app": {"cpus": "2-3"}}}},
            "containers": {"1": {"pod": "p", "identity": named("p", "app"), "effective": "2-3"},
                           "2": {"pod": "q", "identity": named("q", "web"), "effective": "0-1,4-7"},
                           "3": {"pod": "p", "identity": "sandbox", "effective": "0-7"}},
        });
        Self { view, notices: Vec::new(), timelines: Timelines::default(), second: 0, changes: Vec::new() }
    }

    fn new() -> Self {
        let mut node = Self::unseen();
        node.step(&[]);
        node
    }

    /// Sets the view's field at a JSON pointer.
    fn set(&mut self, pointer: &str, value: Value) -> &mut Self {
        let (parent, field) = pointer.rsplit_once('/').unwrap();
        self.view.pointer_mut(parent).unwrap()[field] = value;
        self
    }

    /// Applies `edits` to the view, advances the timelines, and moves the clock on by one second.
    fn step(&mut self, edits: &[(&str, &str)]) -> &mut Self {
        for (pointer, value) in edits {
            self.set(pointer, json!(value));
        }
        let view = NodeView { notices: self.notices.clone(), ..serde_json::from_value(self.view.clone()).unwrap() };
        self.changes.extend(self.timelines.advance(&view, Timestamp::from_second(self.second).unwrap()));
        // Every state must survive a snapshot.
        self.timelines = serde_json::from_str(&serde_json::to_string(&self.timelines).unwrap()).unwrap();
        self.second += 1;
        self
    }

    /// Formats each resize as `FROM>TO STATE: STAGE@SECOND ...`.
    fn story(&self) -> Vec<String> {
        let line = |resize: &Resize| {
            let stages = resize.stages.iter().map(|reached| format!("{}@{}", reached.stage, reached.at.as_second()));
            format!("{}>{} {}: {}", resize.from, resize.to, resize.state, stages.collect::<Vec<_>>().join(" "))
        };
        self.timelines.resizes(&key()).iter().map(line).collect()
    }

    /// The latest resize's reason.
    fn reason(&self) -> String {
        self.timelines.resizes(&key()).pop().unwrap().reason.unwrap_or_default().to_string()
    }
}

#[test]
fn growth_passes_every_stage_and_times_each_from_the_request() {
    let mut node = Node::new();
    node.set("/containers/1/quota", json!({"cgroup": "/c", "cpus": "2", "throttled": 0})).step(&[(REQUEST, "4")]);
    node.set(CONDITIONS, pending("Deferred", Some(1))).step(&[]);
    assert_eq!(node.reason(), "no room");
    node.step(&[(GRANT, "4")]).step(&[(PROMISE, "2-5")]).step(&[(EFFECTIVE, "2-5")]).step(&[(NEIGHBOUR, "0-1,6-7")]);
    assert!(node.story()[0].starts_with("2>4 applying"));
    let ran_on =
        |cpus| json!({"samples": {"1": {"until": "1970-01-01T00:00:07Z", "threads": [{"cpus": cpus, "mask": "2-5"}]}}});
    node.set("/activity", ran_on("2-3")).step(&[("/containers/1/quota/cpus", "4")]);
    node.set("/activity", ran_on("2-4")).step(&[]).step(&[]);
    let expected = "2>4 done: requested@1 deferred@2 allocated@3 promise_changed@4 cpuset_written@5 neighbours_gone@6 \
                    quota_right@7 threads_moved@8";
    assert_eq!(node.story(), [expected]);
    let timed = node.changes.iter().filter_map(|change| match change {
        Change::ResizeReached { subject, since_request, .. } if subject.key() == key() => Some(since_request.as_secs()),
        _ => None,
    });
    assert!(timed.eq(0..8));
}

#[test]
fn sources_in_any_order_make_one_resize() {
    let edits = [(REQUEST, "4"), (GRANT, "4"), (PROMISE, "2-5")];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut node = Node::new();
        for index in order {
            node.step(&[edits[index]]);
        }
        let story = node.step(&[(EFFECTIVE, "2-5"), (NEIGHBOUR, "0-1")]).story();
        assert!(
            story.len() == 1 && story[0].starts_with("2>4 done") && story[0].contains("promise_changed"),
            "{story:?}"
        );
    }
}

#[test]
fn other_changes_are_no_resize() {
    let mut node = Node::new();
    node.set(CONDITIONS, pending("Infeasible", Some(2))).step(&[]).step(&[(PROMISE, "4-7")]);
    node.set("/allocated", json!({})).set("/sources", json!({})).step(&[]).set("/assignments", Value::Null).step(&[]);
    assert!(node.story().is_empty() && node.changes.is_empty());
}

#[test]
fn a_refusal_outlasts_its_condition_and_is_not_taken_for_the_next_requests() {
    for generation in [Some(2), None] {
        let mut node = Node::new();
        node.set(GENERATION, json!(2)).step(&[(REQUEST, "64")]);
        node.set(CONDITIONS, pending("Infeasible", generation)).step(&[]).set(CONDITIONS, json!([])).step(&[]);
        node.set(CONDITIONS, pending("Infeasible", generation)).set(GENERATION, json!(3)).step(&[(REQUEST, "4")]);
        assert_eq!(node.story(), ["2>64 infeasible: requested@1 infeasible@2", "2>4 waiting: requested@4"]);
        assert_eq!(node.step(&[(REQUEST, "2")]).story()[1..], ["2>4 replaced: requested@4"]);
    }
}

#[test]
fn the_older_status_field_is_read() {
    let mut node = Node::new();
    node.step(&[(REQUEST, "4"), ("/pods/p/status/resize", "Proposed")]).step(&[("/pods/p/status/resize", "Deferred")]);
    assert_eq!(node.story(), ["2>4 waiting: requested@1 deferred@2"]);
}

#[test]
fn a_resize_that_only_claims_success_is_never_done() {
    let mut node = Node::new();
    node.set("/pods/p/status/containerStatuses", json!([{"name": "app", "resources": {"requests": {"cpu": "4"}}}]));
    assert_eq!(node.step(&[(REQUEST, "4"), (GRANT, "4")]).story(), ["2>4 applying: requested@1 allocated@1"]);
    assert_eq!(node.reason(), "kubelet reports it complete, but the promise is still 2-3");
    assert_eq!(
        node.step(&[(REQUEST, "2"), (GRANT, "2")]).story(),
        ["2>4 replaced: requested@1 allocated@1", "4>2 done: requested@2 allocated@2 quota_right@2"]
    );
}

#[test]
fn a_resize_found_under_way_is_shown_and_not_timed() {
    let mut node = Node::unseen();
    node.set(CONDITIONS, pending("Deferred", Some(1))).step(&[(REQUEST, "6"), (GRANT, "4")]);
    assert_eq!(node.story(), ["2>4 applying: requested@0 allocated@0", "4>6 waiting: requested@0 deferred@0"]);
    assert_eq!(node.changes, []);
}

#[test]
fn only_a_shrink_gets_the_delay_and_only_up_to_the_limit() {
    let by_option = ("/kubelet", json!({"cpu_policy_options": {"scale-delay-time": "4s"}}));
    let by_pod = |seconds| ("/pods/p/spec/scaleDownGracePeriodSeconds", json!(seconds));
    for ((pointer, setting), size, expected) in [(by_option, "1", 4), (by_pod(900), "1", 10), (by_pod(5), "4", 0)] {
        let mut node = Node::new();
        node.set(pointer, setting).step(&[(REQUEST, size), (GRANT, size)]);
        assert_eq!(node.timelines.shrink_delay(&key()).as_secs(), expected);
        assert_eq!(node.reason().contains("scale-down delay"), expected > 0);
        assert!(node.step(&[(PROMISE, "2")]).timelines.shrink_delay(&key()).is_zero());
    }
}

#[test]
fn a_resize_by_restart_goes_on_in_the_new_container() {
    let mut node = Node::new();
    let policy = json!([{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]);
    node.set("/pods/p/spec/containers/0/resizePolicy", policy).step(&[(REQUEST, "1"), (GRANT, "1"), (PROMISE, "2")]);
    assert!(node.reason().contains("restarting"));
    let successor = node.view["containers"]["1"].clone();
    node.set("/containers/1/lifecycle", json!(Lifecycle::Exited)).step(&[]);
    node.set("/containers/0", successor).step(&[("/containers/0/effective", "2")]);
    assert_eq!(node.story(), ["2>1 done: requested@1 allocated@1 promise_changed@1 quota_right@1 cpuset_written@3"]);
}

#[test]
fn a_container_without_its_own_request_follows_the_pods_budget() {
    let mut node = Node::unseen();
    let budget = |cpu| json!({"requests": {"cpu": cpu}});
    node.set("/pods/p/spec", json!({"containers": [{"name": "app"}], "resources": budget("3")}));
    node.set("/allocated/p", json!({"budget": budget("3")}))
        .set("/assignments/pod_sets", json!({"p": "1-3"}))
        .step(&[]);
    node.set("/pods/p/spec/resources", budget("4")).set("/allocated/p/budget", budget("4")).step(&[]);
    node.step(&[("/assignments/pod_sets/p", "1-4"), (PROMISE, "2-4"), (EFFECTIVE, "2-4"), (NEIGHBOUR, "0")]);
    assert!(node.story().len() == 1 && node.story()[0].starts_with("3>4 done"), "{:?}", node.story());
}

#[test]
fn gates_and_refusals_hold_a_resize_under_manage_only() {
    for (mode, expected) in [(Mode::Manage, "waiting: requested@1 allocated@1 gated@1"), (Mode::Observe, "applying")] {
        let mut node = Node::new();
        node.set("/mode", json!(mode))
            .set("/pods/p/metadata/annotations", json!({"pinwarden.io/resize-gates": "quota"}));
        assert!(node.step(&[(REQUEST, "4"), (GRANT, "4")]).story()[0].contains(expected), "{:?}", node.story());
    }
    let mut node = Node::new();
    let notice = json!({"kind": FindingKind::ResizeRefused, "container": key(), "cpus": "", "message": "no room",
                        "stage": "infeasible"});
    node.notices.push(serde_json::from_value(notice).unwrap());
    node.set("/mode", json!(Mode::Manage)).step(&[(REQUEST, "4"), (GRANT, "4")]);
    assert_eq!(
        (node.story(), node.reason()),
        (vec!["2>4 infeasible: requested@1 allocated@1 infeasible@1".into()], "no room".into())
    );
}

#[test]
fn history_is_bounded_and_goes_with_the_pod() {
    let mut node = Node::new();
    for size in 3..30 {
        node.step(&[(REQUEST, &size.to_string())]);
    }
    assert_eq!(node.story().len(), HISTORY);
    node.set("/pods", json!({})).set("/assignments", json!({})).step(&[]);
    assert_eq!(node.timelines, Timelines::default());
}
