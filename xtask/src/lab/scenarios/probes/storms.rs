//! The whole agent under load: its memory stays bounded, it counts its losses, and it still catches a fault after.

use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Context, Result, ensure};

use super::probe_check::{PROBE_CHECK, install_probe_check};
use crate::lab::{Lab, Pod, Running, wait_until};

/// How much the agent's heap may have grown at the worst moment of a storm.
const GROWTH_LIMIT_KIB: u64 = 16 << 10;

/// Floods the owner's cpuset with writes until the ring buffer overflows, and checks that the drops are counted.
fn write_storm(lab: &Lab, owner: &Running) -> Result<()> {
    let (pid, cpus, file) = (lab.agent_pid()?, &owner.cpus, owner.file("cpuset.cpus"));
    let line = cpus.to_string().len() + 1;
    let write = |count: u32| format!("yes {cpus} | dd bs={line} count={count} iflag=fullblock of={file}");
    for _ in 0..4 {
        lab.sh(&write(25_000))?;
    }
    // An agent that keeps up loses nothing, so hold it back until the ring is sure to overflow.
    lab.sh(&format!("kill -STOP {pid}; {} || true; kill -CONT {pid}", write(10_000)))?;
    // The ring stays full until the agent's next judgement.
    lab.wait_for_next_judgement()?;
    wait_until("the lost events are counted", || {
        Ok(lab.metrics()?.sum("pinwarden_probe_drops_total", &[("reason", "ring_full")])? > 0.0)
    })
}

/// Runs a fork storm in the owner, while creating and removing cgroups in it and in `system.slice`.
fn cgroups_and_forks(lab: &Lab, owner: &Running) -> Result<()> {
    install_probe_check(lab)?;
    let join = format!("echo 0 > {}", owner.file("cgroup.procs"));
    lab.spawn("forks", &format!("sh -c '{join}; exec timeout 10 {PROBE_CHECK} work fork'"))?;
    for parent in [&owner.cgroup, &format!("{}/system.slice", lab.cgroup_root())] {
        let round = "seq -f storm%g 200 | xargs mkdir; seq -f storm%g 200 | xargs rmdir";
        lab.sh(&format!("cd {parent}; for round in 1 2 3; do {round}; done"))?;
    }
    Ok(())
}

/// Proves that storms of writes, cgroups and forks raise no violation, use bounded memory, and hide no later drift.
pub fn the_agent_weathers_them(lab: &Lab) -> Result<()> {
    let owner = lab.run(&Pod::exclusive("owner", 2, "--threads 1 --duty 5"))?;
    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    // Reset the peak RSS, which dates from reading the kernel's BTF.
    lab.write(&format!("/proc/{}/clear_refs", lab.agent_pid()?), "5")?;
    let before = peak_kib(lab)?;

    cgroups_and_forks(lab, &owner)?;
    write_storm(lab, &owner)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.ensure_no_violation()?;
    let growth = peak_kib(lab)?.saturating_sub(before);
    ensure!(growth < GROWTH_LIMIT_KIB, "the agent grew by {growth} KiB");

    lab.write(&owner.file("cpuset.cpus"), "0-11")?;
    // The write may be queued behind the last of the storm.
    lab.wait_for_status("the drift has its writer", |status| {
        let drift = status.findings.into_iter().find(|finding| finding.kind == FindingKind::CpusetDrift)?;
        drift.cause.filter(|cause| cause.comm.raw() == "lab-guest").map(drop)
    })
}

/// The agent's peak resident memory.
fn peak_kib(lab: &Lab) -> Result<u64> {
    let status = lab.read(&format!("/proc/{}/status", lab.agent_pid()?))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak.context("no VmHWM")?.parse()?)
}
