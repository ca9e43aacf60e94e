//! The text of `plan`, on nodes that the lab saved.

use agent_engine::alloc::plan::{Question, plan};
use agent_engine::judge::Snapshot;
use agent_engine::view::NodeView;

const STATIC: &str = include_str!("snapshots/held.json");
const MANAGED: &str = include_str!("compatibility/9205618/snapshots/manage-resized.json");

/// The text that `plan` prints for resizing the snapshot's first container to `cpus`.
fn text(snapshot: &str, cpus: &str) -> anyhow::Result<String> {
    let view: NodeView = serde_json::from_value(serde_json::from_str::<serde_json::Value>(snapshot)?["view"].take())?;
    let status = Snapshot::parse(snapshot)?.replay();
    let owner = status.containers[0].subject.clone();
    let (namespace, pod, container) = (owner.namespace, owner.pod, Some(owner.container));
    let question = Question {
        namespace,
        pod,
        target: agent_engine::alloc::plan::Target::Container(container),
        cpus: cpus.parse()?,
        prefer_quiet: false,
        version: None,
    };
    Ok(agent_text::allocation::plan(&plan(&view, &status, &question)?, question.cpus, &view))
}

#[test]
fn this_nodes_answer_comes_first_and_only_another_is_a_what_if() {
    let refused = text(STATIC, "4").unwrap();
    assert!(refused.lines().nth(2) == Some("On this node: infeasible") && refused.contains("What-if"), "{refused}");
    let applied = text(MANAGED, "3").unwrap();
    assert!(applied.lines().nth(2) == Some("On this node: applied") && !applied.contains("What-if"), "{applied}");
}

#[test]
fn cpus_that_span_numa_nodes_get_a_warning() {
    assert_eq!(["3", "8"].map(|cpus| text(MANAGED, cpus).unwrap().contains("span NUMA nodes 0, 1")), [false, true]);
}
