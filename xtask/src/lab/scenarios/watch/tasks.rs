//! Faults that only the scheduler's own record shows, and the accuracy of that record.

use std::time::Duration;

use agent_engine::status::FindingKind::{Escape, Intrusion, Overlap};
use agent_engine::status::Verdict;
use anyhow::{Context, Result, ensure};

use super::pollers::never_throttle;
use super::{ALL_CPUS, blames, crowded_owner, intrude, owner, run_as, wait_for_blame, watch};
use crate::lab::{Guest, Lab, Pod, Running, Scenario, stays_true, wait_until};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("escape-by-moved-process", moved_process),
    Scenario::new("intrusion-that-never-yields", never_yields),
    Scenario::new("intrusion-time-is-accurate", time_is_accurate),
];

/// Proves that a process moved out of its container's cgroup is an escape, even after that cgroup is removed.
pub(super) fn moved_process(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [crowded_owner()])?;
    let pid = lab.read(&owner.file("cgroup.procs"))?;
    lab.undo_later(&format!("kill -9 {pid} || true"));
    // systemd removes a scope that has become empty, so one process stays behind.
    lab.spawn("stayer", &format!("lab-guest work --cgroup {}", owner.cgroup))?;
    wait_until("a second process has joined", || Ok(lab.read(&owner.file("cgroup.procs"))? != pid))?;

    // Only the kernel's own root cgroup may have both tasks and children.
    let outside =
        format!("/sys/fs/cgroup{}/cgroup.procs", if lab.guest() == Guest::Nested { "/init.scope" } else { "" });
    // Under lockdown a new cgroup's event has no path, so the agent can name only one that it still finds.
    let stay = if lab.guest() == Guest::LockedDown { "; sleep 3" } else { "" };
    run_as(lab, "mover", &format!("echo {pid} > {outside}{stay}"))?;
    wait_for_blame(lab, Escape, |escape| blames(escape, "mover"))?;

    lab.write(&owner.file("cgroup.procs"), &pid)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;

    // Now the moved process is the only one, so the container's cgroup is removed while it runs on.
    lab.sh("systemctl stop lab-stayer")?;
    lab.write(&outside, &pid)?;
    wait_until("systemd has removed the scope", || Ok(lab.effective(&owner.cgroup).is_err()))?;
    lab.wait_for_finding("owner", Escape)?;
    stays_true(Duration::from_secs(4), "the escape is active", || {
        Ok(lab.status()?.findings.iter().any(|finding| finding.kind == Escape))
    })?;
    lab.ensure_no_violation_but(&[Escape])
}

/// Proves that a `SCHED_FIFO` intruder that never switches out is counted, whether it or the agent started first.
fn never_yields(lab: &Lab) -> Result<()> {
    let [owner, neighbour] = lab.run_all([owner(""), Pod::shared("neighbour", "")])?;
    let cpu = owner.cpu()?;
    never_throttle(lab, cpu)?;
    lab.undo_later(&format!("echo 1 > {} || true", neighbour.file("cgroup.kill")));
    lab.write(&neighbour.file("cpuset.cpus"), ALL_CPUS)?;
    intrude(lab, &neighbour, cpu, "--fifo 50 --seconds 80")?;
    wait_until("the intruder is there", || Ok(lab.read(&neighbour.file("cgroup.threads"))?.lines().count() == 3))?;
    lab.start_agent("")?;
    ensure_intrusion_grows(lab).context("an intruder that was there before the agent")?;

    lab.sh("systemctl stop lab-intruder")?;
    lab.wait_for_status("the intrusion has cleared", |status| {
        status.findings.iter().all(|finding| finding.kind != Intrusion).then_some(())
    })?;
    intrude(lab, &neighbour, cpu, "--fifo 50 --seconds 80")?;
    ensure_intrusion_grows(lab).context("an intruder that came after the agent")?;
    lab.sh("systemctl stop lab-intruder")?;
    lab.ensure_no_violation_but(&[Overlap, Intrusion])
}

/// Waits for an intrusion on the owner, and for two more seconds of it to be counted.
fn ensure_intrusion_grows(lab: &Lab) -> Result<()> {
    lab.wait_for_finding("owner", Intrusion)?;
    let start = foreign_seconds(lab)?;
    wait_until("two more seconds of intrusion are counted", || Ok(foreign_seconds(lab)? > start + 2.0))
}

/// Proves that the foreign time is within 10% of the intruder's own `cpu.stat`.
fn time_is_accurate(lab: &Lab) -> Result<()> {
    let [owner, neighbour] = watch(lab, [owner(""), Pod::shared("neighbour", "")])?;
    // All that the neighbour runs from now on is on a promised CPU.
    lab.write(&neighbour.file("cpuset.cpus"), owner.cpus.to_string())?;
    lab.wait_for_finding("owner", Overlap)?;
    let (foreign_before, used_before) = (foreign_seconds(lab)?, used_seconds(lab, &neighbour)?);
    lab.sh(&format!("lab-guest work --cgroup {} --threads 1 --duty 50 --seconds 4", neighbour.cgroup))?;
    let used = used_seconds(lab, &neighbour)? - used_before;
    let ended = lab.status()?.at;
    lab.wait_for_status("the agent has judged twice more", |status| {
        (status.at.duration_since(ended).as_secs() >= 2).then_some(())
    })?;
    let foreign = foreign_seconds(lab)? - foreign_before;
    println!("foreign time {foreign:.3} s, the intruder's cpu.stat {used:.3} s");
    ensure!(used > 1.0 && (foreign - used).abs() <= used / 10.0, "they differ by more than 10%");
    Ok(())
}

/// The time that other containers have run on the owner's CPUs, from the agent's metrics.
fn foreign_seconds(lab: &Lab) -> Result<f64> {
    lab.metrics()?.sum("pinwarden_foreign_seconds_total", &[("pod", "owner"), ("class", "container")])
}

/// The container's CPU time, from its `cpu.stat`.
fn used_seconds(lab: &Lab, container: &Running) -> Result<f64> {
    let stat = lab.read(&container.file("cpu.stat"))?;
    let used = stat.lines().find_map(|line| line.strip_prefix("usage_usec ")).context("cpu.stat has no usage")?;
    Ok(used.parse::<f64>()? / 1e6)
}
