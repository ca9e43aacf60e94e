//! Resizes of exclusive containers. No released kubelet re-pins one, so where CPUs change a stand-in changes them.

use agent_engine::cpuset::CpuSet;
use agent_engine::status::FindingKind::{BaselineLost, IdleCpus, SizeMismatch};
use agent_engine::status::{Resize, ResizeStage, ResizeState, Verdict};
use anyhow::{Result, ensure};

use super::stand_in::StandIn;
use super::{PAST_SETTLING, crowded_owner, ensure_all_held, owner, stay_quiet, watch};
use crate::lab::{Kubelet, Lab, Pod, Running, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("resize-infeasible", infeasible),
    Scenario::new("resize-deferred", deferred).kubelet(Kubelet::CLAIMS_RESIZES),
    Scenario::new("resize-only-claimed", only_claimed).kubelet(Kubelet::CLAIMS_RESIZES).core(),
    Scenario::new("resize-followed", followed).kubelet(Kubelet::CLAIMS_RESIZES),
    Scenario::new("resize-leaves-masks-behind", leaves_masks_behind).kubelet(Kubelet::CLAIMS_RESIZES),
    Scenario::new("resize-loses-baseline", loses_baseline).kubelet(Kubelet::CLAIMS_RESIZES),
];

/// Proves that an infeasible resize raises no violation, even after kubelet restarts.
fn infeasible(lab: &Lab) -> Result<()> {
    watch(lab, [owner("")])?;
    lab.resize("owner", 4)?;
    wait_for_stage(lab, ResizeStage::Infeasible)?;
    lab.restart_kubelet()?;
    stay_quiet(lab, PAST_SETTLING)?;
    ensure_all_held(lab, &["owner"])
}

/// Proves that a deferred resize raises no violation.
fn deferred(lab: &Lab) -> Result<()> {
    watch(lab, [owner(""), Pod::exclusive("other", 6, "")])?;
    lab.resize("owner", 8)?;
    wait_for_stage(lab, ResizeStage::Deferred)?;
    stay_quiet(lab, PAST_SETTLING)?;
    ensure_all_held(lab, &["owner", "other"])
}

/// Proves that a resize that kubelet grants without adding CPUs is a size mismatch, even with no API server.
fn only_claimed(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    lab.resize("owner", 4)?;
    lab.wait_for_grant("owner", 4)?;
    lab.wait_for_finding("owner", SizeMismatch)?;
    let broken = lab.wait_for_verdict("owner", Verdict::Broken)?;
    ensure!(broken.promise == owner.cpus && broken.effective == owner.cpus, "{broken:?}");
    lab.ensure_no_violation_but(&[SizeMismatch])?;

    // Kubelet's own files are proof enough.
    lab.stop_agent()?;
    lab.start_agent_without_api("")?;
    lab.wait_for_finding("owner", SizeMismatch)?;

    lab.resize("owner", 2)?;
    lab.wait_for_verdict("owner", Verdict::Held).map(drop)
}

/// Proves that a real growth passes its stages in order, and leaves the promise held with its baseline.
fn followed(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [crowded_owner()])?;
    let grown = grow(lab, &owner)?;
    let resize = wait_for_stage(lab, ResizeStage::ThreadsMoved)?;
    let expected =
        [ResizeStage::Requested, ResizeStage::Allocated, ResizeStage::PromiseChanged, ResizeStage::CpusetWritten];
    // With no neighbours and no quota, the other stages hold as soon as the promise has changed.
    let stages = resize.stages.iter().map(|reached| reached.stage).filter(|stage| expected.contains(stage));
    ensure!(resize.state == ResizeState::Done && stages.eq(expected), "{resize:?}");
    let held = lab.wait_for_verdict("owner", Verdict::Held)?;
    ensure!(held.promise == grown && held.baseline == owner.cpus, "{held:?}");
    let timed = lab.metrics()?.sum("pinwarden_resize_stage_seconds_count", &[("stage", "cpuset_written")])?;
    ensure!(timed > 0.0, "the histogram has not counted the resize");
    ensure_all_held(lab, &["owner"])
}

/// Proves that new CPUs that the threads' affinity masks exclude are reported as idle.
fn leaves_masks_behind(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("--threads 4 --spread")])?;
    let grown = grow(lab, &owner)?;
    let idle = lab.wait_for_finding("owner", IdleCpus)?;
    ensure!(idle.cpus == &grown - &owner.cpus, "{idle:?}");
    ensure_all_held(lab, &["owner"])
}

/// Proves that a shrink that takes away baseline CPUs is reported.
fn loses_baseline(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [Pod::exclusive("owner", 4, "")])?;
    let shrunk = owner.cpus.iter().take(2).collect();
    repin(lab, &owner, &shrunk)?;
    let lost = lab.wait_for_finding("owner", BaselineLost)?;
    ensure!(lost.cpus == &owner.cpus - &shrunk, "{lost:?}");
    lab.ensure_no_violation_but(&[BaselineLost])
}

/// Grows the owner by CPUs 10-11, and returns its new cpuset.
fn grow(lab: &Lab, owner: &Running) -> Result<CpuSet> {
    let grown = &owner.cpus | &"10-11".parse()?;
    repin(lab, owner, &grown)?;
    Ok(grown)
}

/// Resizes the owner to `cpus`: kubelet grants it, and the stand-in re-pins it as a kubelet with KEP-5554 would.
fn repin(lab: &Lab, owner: &Running, cpus: &CpuSet) -> Result<()> {
    let count = cpus.len().try_into()?;
    lab.resize("owner", count)?;
    lab.wait_for_grant("owner", count)?;
    let mut kubelet = StandIn::take_over(lab)?;
    kubelet.promise(owner, cpus, Some(&owner.cpus))?;
    kubelet.save()?;
    kubelet.apply(owner, cpus)
}

/// Waits until any resize has reached `stage`, and returns that resize.
fn wait_for_stage(lab: &Lab, stage: ResizeStage) -> Result<Resize> {
    lab.wait_for_status(&format!("a resize has reached the stage {stage}"), |status| {
        let mut resizes = status.containers.into_iter().flat_map(|container| container.resizes);
        resizes.find(|resize| resize.stages.iter().any(|reached| reached.stage == stage))
    })
}
