//! The resize timeline. Kubelet's own refusals and grants are real. No released kubelet re-pins a container, so from
//! there on the test stands in for it, with v4 checkpoints and real cgroups.

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::ContainerKey;
use agent_engine::kubelet::checkpoint::{decode, encode_v4};
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::status::ResizeStage::{
    self, Allocated, CpusetWritten, Deferred, Infeasible, NeighboursGone, PromiseChanged, Requested, ThreadsMoved,
};
use agent_engine::status::{Resize, ResizeState, Verdict};
use agent_engine::view::Assignment;
use anyhow::{Result, ensure};
use serde_json::json;

use crate::lab::{APP, CHECKPOINT, Kubelet, Lab, Pod, Running, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("timeline-infeasible", infeasible),
    Scenario::new("timeline-grow-and-shrink", grow_and_shrink).kubelet(Kubelet::CLAIMS_RESIZES),
];

/// Proves that the timeline records a resize that kubelet refuses as infeasible, with kubelet's reason.
fn infeasible(lab: &Lab) -> Result<()> {
    lab.run(&Pod::exclusive("owner", 2, ""))?;
    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.resize("owner", 4)?;
    let resize = wait_for_stage(lab, 1, Infeasible)?;
    let quotes_kubelet = resize.reason.as_ref().is_some_and(|reason| reason.raw().contains("Guaranteed"));
    ensure!(resize.state == ResizeState::Infeasible && quotes_kubelet, "{resize:?}");
    lab.ensure_no_violation()
}

/// Proves that the timeline records each stage of a deferred growth, in order, and of a shrink.
fn grow_and_shrink(lab: &Lab) -> Result<()> {
    let owner = lab.run(&Pod::exclusive("owner", 2, "--threads 4 --duty 30"))?;
    let [neighbour, _] = lab.run_all([Pod::shared("neighbour", ""), Pod::exclusive("filler", 8, "")])?;
    // The stand-in is slower than kubelet would be.
    lab.start_agent("--settle 2m")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;

    lab.resize("owner", 4)?;
    wait_for_stage(lab, 1, Deferred)?;
    lab.delete("filler")?;
    let claimed = wait_for_stage(lab, 1, Allocated)?;
    ensure!(claimed.state == ResizeState::Applying, "{claimed:?}");

    lab.kill_kubelet_between_updates()?;
    let grown = &owner.cpus | &"10-11".parse()?;
    let shared = promise(lab, &owner, &grown)?;
    // Put the neighbour on the new CPUs, so that it must leave: kubelet may have kept it off the filler's.
    lab.write(&neighbour.file("cpuset.cpus"), (&shared | &(&grown - &owner.cpus)).to_string())?;
    wait_for_stage(lab, 1, PromiseChanged)?;
    lab.write(&owner.file("cpuset.cpus"), grown.to_string())?;
    wait_for_stage(lab, 1, CpusetWritten)?;
    lab.write(&neighbour.file("cpuset.cpus"), shared.to_string())?;
    wait_for_stage(lab, 1, NeighboursGone)?;
    let growth = wait_for_stage(lab, 1, ThreadsMoved)?;
    let order = [Requested, Deferred, Allocated, PromiseChanged, CpusetWritten, ThreadsMoved];
    let reached = growth.stages.iter().map(|reached| reached.stage).filter(|stage| order.contains(stage));
    ensure!(growth.state == ResizeState::Done && reached.eq(order), "{growth:?}");
    lab.wait_for_verdict("owner", Verdict::Held)?;

    // With kubelet's own record gone, the grant is the one in the pod's status.
    lab.sh("rm /var/lib/kubelet/allocated_pods_state")?;
    lab.resize("owner", 2)?;
    wait_for_stage(lab, 2, Requested)?;
    let mut reports = lab.pod("owner")?["status"]["containerStatuses"].take();
    reports[0]["allocatedResources"]["cpu"] = json!("2");
    lab.patch("owner", "status", &json!({"status": {"containerStatuses": reports}}))?;
    wait_for_stage(lab, 2, Allocated)?;
    promise(lab, &owner, &owner.cpus)?;
    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    let shrink = wait_for_stage(lab, 2, CpusetWritten)?;
    ensure!(shrink.state == ResizeState::Done, "{shrink:?}");

    let timed = lab.metrics()?.sum("pinwarden_resize_stage_seconds_count", &[("stage", "cpuset_written")])?;
    ensure!((timed - 2.0).abs() < 0.5, "{timed} resizes were timed to cpuset_written");
    let explanation = lab.pinwarden("explain default/owner --verbose")?.stdout;
    std::fs::write(lab.logs().join("explain.txt"), &explanation)?;
    ensure!(explanation.contains("2 → 4 CPUs, done") && explanation.contains("4 → 2 CPUs, done"), "{explanation}");
    lab.ensure_no_violation()
}

/// Gives `owner` these CPUs in a v4 checkpoint, renamed into place as kubelet would. Returns the shared pool.
fn promise(lab: &Lab, owner: &Running, cpus: &CpuSet) -> Result<CpuSet> {
    let mut assignments = decode(&lab.read(CHECKPOINT)?)?.assignments;
    let key = ContainerKey { pod: owner.pod_uid.as_str().into(), container: APP.into() };
    assignments.shared = &(&assignments.shared | assignments.due(&key)) - cpus;
    let entry = Assignment { cpus: cpus.clone(), baseline: Some(owner.cpus.clone()) };
    assignments.containers.entry(key.pod).or_default().insert(key.container, entry);
    lab.write("/var/lib/kubelet/.next", encode_v4(CpuPolicy::Static, &assignments))?;
    lab.sh(&format!("mv /var/lib/kubelet/.next {CHECKPOINT}"))?;
    Ok(assignments.shared)
}

/// Waits until the owner has exactly `count` resizes, and the last has reached `stage`.
fn wait_for_stage(lab: &Lab, count: usize, stage: ResizeStage) -> Result<Resize> {
    lab.wait_for_status(&format!("resize {count} has reached {stage}"), |status| {
        let mut owner = status.containers.into_iter().find(|container| container.subject.pod.raw() == "owner")?;
        let last = owner.resizes.pop().filter(|_| owner.resizes.len() + 1 == count)?;
        last.stages.iter().any(|reached| reached.stage == stage).then_some(last)
    })
}
