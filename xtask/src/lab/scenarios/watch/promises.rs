//! Faults in the promises themselves.

use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::status::FindingKind::{
    CheckpointInvalid, CpuOffline, CpusetDrift, Intrusion, Misaligned, Overlap, PromiseMoved, Unpinned,
};
use agent_engine::status::Verdict;
use anyhow::{Result, ensure};

use super::stand_in::StandIn;
use super::{ensure_all_held, owner, wait_for_kind, watch};
use crate::lab::{CHECKPOINT, Kubelet, Lab, Pod, Scenario, stays_true};

const ALIGNED: Kubelet = Kubelet::STATIC.options(&["full-pcpus-only"]).topology("single-numa-node", "container");

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("promise-on-offline-cpu", offline_cpu),
    Scenario::new("promise-returned-to-pool", returned_to_pool),
    Scenario::new("promise-missing", missing),
    Scenario::new("promise-moved", moved),
    Scenario::new("promise-misaligned", misaligned).kubelet(ALIGNED),
];

/// Proves that taking a promised CPU offline is reported, and clears when the CPU returns.
fn offline_cpu(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    let cpu = owner.cpu()?;
    let online = format!("/sys/devices/system/cpu/cpu{cpu}/online");
    lab.undo_later(&format!("echo 1 > {online}"));
    lab.write(&online, "0")?;
    let offline = lab.wait_for_finding("owner", CpuOffline)?;
    ensure!(offline.cpus == cpu.into(), "CPU {cpu} is offline, not {}", offline.cpus);
    wait_for_kind(lab, CheckpointInvalid)?;
    // The switch away from the thread that took the CPU down is never traced.
    let noise = || lab.metrics()?.sum("pinwarden_foreign_seconds_total", &[("pod", "owner"), ("class", "kernel")]);
    let before = noise()?;
    stays_true(Duration::from_secs(6), "no kernel thread runs on the offline CPU", || Ok(noise()? - before < 2.0))?;

    lab.write(&online, "1")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.ensure_no_violation_but(&[CpuOffline, CpusetDrift])
}

/// Proves that promised CPUs that are also in the shared pool give an overlap and an invalid checkpoint.
fn returned_to_pool(lab: &Lab) -> Result<()> {
    let [owner, neighbour] = watch(lab, [owner(""), Pod::shared("neighbour", "")])?;
    let mut kubelet = StandIn::take_over(lab)?;
    kubelet.assignments.shared |= &owner.cpus;
    kubelet.save()?;
    kubelet.apply(&neighbour, &kubelet.assignments.shared)?;
    let overlap = lab.wait_for_finding("owner", Overlap)?;
    ensure!(overlap.cpus == owner.cpus, "the overlap is on {}", overlap.cpus);
    wait_for_kind(lab, CheckpointInvalid)?;
    lab.ensure_no_violation_but(&[Overlap, Intrusion])
}

/// Proves that an owner that kubelet drops from its checkpoint is reported as unpinned.
fn missing(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    let mut kubelet = StandIn::take_over(lab)?;
    kubelet.forget(&owner)?;
    kubelet.save()?;
    kubelet.apply(&owner, &kubelet.assignments.shared)?;
    lab.wait_for_finding("owner", Unpinned)?;
    lab.wait_for_verdict("owner", Verdict::Broken)?;
    lab.ensure_no_violation_but(&[Unpinned, PromiseMoved])
}

/// Proves that a promise that moves when kubelet loses its checkpoint is reported.
fn moved(lab: &Lab) -> Result<()> {
    lab.run(&Pod::exclusive("earlier", 2, ""))?;
    let [owner] = watch(lab, [owner("")])?;
    lab.delete("earlier")?;
    lab.stop_kubelet()?;
    lab.sh(&format!("rm {CHECKPOINT}"))?;
    lab.start_kubelet()?;
    lab.wait_for_finding("owner", PromiseMoved)?;
    let after = lab.wait_for_verdict("owner", Verdict::Held)?;
    ensure!(after.promise != owner.cpus, "kubelet dealt the same CPUs again");
    lab.ensure_no_violation_but(&[PromiseMoved])
}

/// Proves that promises that split cores or span NUMA nodes, against kubelet's policy, are reported as misaligned.
fn misaligned(lab: &Lab) -> Result<()> {
    let [halves, spanning] = watch(lab, [Pod::exclusive("halves", 2, ""), Pod::exclusive("spanning", 4, "")])?;
    ensure_all_held(lab, &["halves", "spanning"])?;
    lab.stop_agent()?;
    let mut kubelet = StandIn::take_over(lab)?;
    for (container, cpus) in [(&halves, "9-10"), (&spanning, "4-7")] {
        let cpus: CpuSet = cpus.parse()?;
        kubelet.promise(container, &cpus, None)?;
        kubelet.apply(container, &cpus)?;
    }
    kubelet.save()?;
    lab.sh("rm -r /var/lib/pinwarden")?;
    lab.start_agent("")?;
    lab.wait_for_finding("halves", Misaligned)?;
    lab.wait_for_finding("spanning", Misaligned)?;
    lab.ensure_no_violation_but(&[Misaligned])
}
