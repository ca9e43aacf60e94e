//! `plan`: the engine's answer beside what the node would really do.

use std::sync::Arc;

use super::{brief, two_nodes};
use crate::alloc::plan::{Plan, PlanError, Question, plan};
use crate::alloc::testing::{config, cpus, guaranteed};
use crate::alloc::{Outcome, parse_version};
use crate::kubelet::config::{CpuPolicy, TopologyPolicy};
use crate::model::{Assignment, Assignments, Mode};
use crate::status::Status;
use crate::view::NodeView;

/// A view in which pod `ran/pod` was granted `granted` CPUs and has 2-3. `gate` sets the exclusive-resize gate.
fn view(granted: u32, policy: TopologyPolicy, gate: bool) -> NodeView {
    let mut pod = guaranteed(&format!("app={granted}"));
    pod.metadata.namespace = "ran".into();
    let mut kubelet = config("0", &[], policy);
    kubelet.feature_gates.insert("InPlacePodVerticalScalingExclusiveCPUs".into(), gate);
    let entries = [("app".into(), Assignment { cpus: cpus("2-3"), baseline: None })].into();
    let assignments = Assignments {
        shared: cpus("0-1,4-11"),
        containers: [("uid".into(), entries)].into(),
        ..Assignments::default()
    };
    NodeView {
        topology: two_nodes(),
        kubelet: Some(kubelet),
        policy: Some(CpuPolicy::Static),
        assignments: Some(assignments),
        pods: [("uid".into(), Arc::new(pod))].into(),
        ..NodeView::default()
    }
}

/// Plans a resize of `pod`, in namespace `ran`, to `cpus`.
fn ask(view: &NodeView, pod: &str, cpus: &str, version: &str) -> Result<Plan, PlanError> {
    let (cpus, version) = (cpus.parse().unwrap(), parse_version(version));
    let question = Question {
        namespace: "ran".into(),
        pod: pod.into(),
        target: crate::alloc::plan::Target::Container(None),
        cpus,
        prefer_quiet: false,
        version,
    };
    plan(view, &Status::default(), &question)
}

#[test]
fn the_forecast_follows_version_gate_and_mode() {
    use Outcome::{Applied, Deferred, Infeasible};
    use TopologyPolicy::{None, Restricted};
    let managed = NodeView { mode: Mode::Manage, policy: Some(CpuPolicy::None), ..view(2, None, false) };
    for (view, version, outcome, held) in [
        (view(2, None, false), "", Infeasible, "2-3"),
        (view(2, None, true), "", Applied, "2-3"),
        (view(2, None, true), "1.32", Infeasible, "2-3"),
        (view(2, Restricted, true), "1.36", Deferred, "2-3"),
        (view(4, None, true), "", Applied, "2-3"),
        (managed, "", Applied, "2-5"),
    ] {
        let plan = ask(&view, "pod", "4", version).unwrap();
        assert_eq!(brief(&plan.step), "applied app=2-5");
        assert_eq!(
            (plan.this_node.outcome, &plan.this_node.cpus["app"]),
            (outcome, &cpus(held)),
            "{}",
            plan.this_node.message
        );
    }
}

#[test]
fn the_node_has_its_cpus_less_the_reserved_ones() {
    let plan = ask(&view(2, TopologyPolicy::None, true), "pod", "12", "").unwrap();
    assert_eq!(brief(&plan.step), "infeasible exceeds_allocatable app=2-3");
}

#[test]
fn no_answer_is_made_up() {
    let known = view(2, TopologyPolicy::None, false);
    assert!(matches!(ask(&known, "other", "4", ""), Err(PlanError::UnknownPod(..))));
    assert!(matches!(ask(&NodeView { assignments: None, ..known }, "pod", "4", ""), Err(PlanError::Blind(_))));
}

#[test]
fn a_partitioned_nodes_reserved_cpus_stay_out_of_the_predicted_pool() {
    for (is_partitioned, pool) in [(true, "1,6-11"), (false, "0-1,6-11")] {
        let mut view = view(2, TopologyPolicy::None, false);
        view.kubelet.as_mut().unwrap().workload_partitioning = is_partitioned;
        assert_eq!(ask(&view, "pod", "4", "").unwrap().step.shared, cpus(pool));
    }
}
