//! Faults in which a cpuset is not what kubelet promised.

use agent_engine::cpuset::CpuSet;
use agent_engine::status::FindingKind::{CpusetDrift, Escape, Intrusion, Overlap};
use agent_engine::status::{Status, Verdict};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{ALL_CPUS, blames, crowded_owner, ensure_mentions, owner, run_as, wait_for_blame, watch, write_cpuset_as};
use crate::lab::{Container, Guest, Lab, Pod, Scenario, wait_for, wait_until};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("drift-by-script", by_script).core(),
    Scenario::new("drift-by-script-v1", by_script).on(Guest::CgroupV1),
    Scenario::new("drift-by-systemd", by_systemd),
    Scenario::new("drift-by-old-runc", by_old_runc),
    Scenario::new("drift-by-two-writers", by_two_writers),
    Scenario::new("drift-between-scrapes", between_scrapes).core(),
    Scenario::new("drift-with-no-write", with_no_write),
    Scenario::new("overlap-by-widened-neighbour", widened_neighbour),
    Scenario::new("overlap-by-debug-container", debug_container),
];

/// Proves that a script's cpuset write gives one incident, with a drift, an escape and the writer, and then clears.
fn by_script(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [crowded_owner()])?;
    let file = owner.file("cpuset.cpus");
    lab.write("/tmp/tuner.sh", format!("echo $$ > /tmp/tuner; echo {ALL_CPUS} > {file}"))?;
    run_as(lab, "tuner", ". /tmp/tuner.sh")?;
    let pid: u32 = lab.read("/tmp/tuner")?.parse()?;
    let drift = wait_for_blame(lab, CpusetDrift, |drift| {
        drift.cause.as_ref().is_some_and(|cause| cause.pid.0 == pid && cause.comm.raw() == "sh")
    })?;
    // On cgroup v1 the probes know a task by its cpuset, and systemd gives its units none.
    ensure!(lab.guest() == Guest::CgroupV1 || blames(&drift, "tuner"), "the unit is not named: {drift:?}");
    ensure!(drift.cpus == &ALL_CPUS.parse::<CpuSet>()? - &owner.cpus, "the drift is on {}", drift.cpus);
    let escape = lab.wait_for_finding("owner", Escape)?;
    ensure!(escape.incident.is_some() && escape.incident == drift.incident, "one cause gave two incidents");
    let broken = lab.wait_for_verdict("owner", Verdict::Broken)?;
    ensure!(broken.promise == owner.cpus && broken.effective.to_string() == ALL_CPUS, "{broken:?}");
    wait_until("escaped time is exported", || {
        Ok(lab.metrics()?.sum("pinwarden_escaped_seconds_total", &[("pod", "owner")])? > 0.0)
    })?;
    lab.http("/readyz").context("a violation must not fail readiness")?;

    write_cpuset_as(lab, "mender", &owner, &owner.cpus.to_string())?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.ensure_no_violation_but(&[CpusetDrift, Escape])
}

/// Proves that a drift through `AllowedCPUs` is blamed on systemd.
fn by_systemd(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [crowded_owner()])?;
    lab.sh(&format!("systemctl set-property --runtime {} AllowedCPUs=8-9", owner.scope()))?;
    ensure_systemd_is_blamed(lab)
}

/// Proves that runc 1.1's bug is caught: it byte-swaps the mask that it gives systemd, which applies it on a reload.
fn by_old_runc(lab: &Lab) -> Result<()> {
    lab.start_agent("")?;
    // These two pods leave the owner 8-9, which swaps to 0-1. The kernel would refuse CPUs that do not exist.
    lab.run(&Pod::exclusive("first", 4, ""))?;
    lab.run(&Pod::exclusive("second", 2, ""))?;
    let owner = lab.run(&Pod::exclusive("owner", 2, "--threads 1").runtime("old-runc"))?;
    ensure!(owner.cpus.to_string() == "8-9", "the owner has {}", owner.cpus);
    lab.sh("systemctl daemon-reload")?;
    ensure_systemd_is_blamed(lab)
}

/// Checks that the owner's drift is blamed on systemd, and that only a drift and an escape are raised.
fn ensure_systemd_is_blamed(lab: &Lab) -> Result<()> {
    wait_for_blame(lab, CpusetDrift, |drift| {
        drift.cause.as_ref().is_some_and(|cause| cause.pid.0 == 1 && cause.comm.raw() == "systemd")
    })?;
    lab.wait_for_finding("owner", Escape)?;
    lab.ensure_no_violation_but(&[CpusetDrift, Escape])
}

/// Proves that two alternating writers give one incident and one finding, which names both.
fn by_two_writers(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    let mut incidents = Vec::new();
    for (unit, cpus) in [("first", "0-5"), ("second", "6-11")].repeat(3) {
        write_cpuset_as(lab, unit, &owner, cpus)?;
        incidents.push(lab.wait_for_finding("owner", CpusetDrift)?.incident);
    }
    incidents.dedup();
    ensure!(matches!(incidents[..], [Some(_)]), "the writes gave the incidents {incidents:?}");
    wait_for_blame(lab, CpusetDrift, |drift| blames(drift, "first") && blames(drift, "second"))?;
    let drifts = lab.metrics()?.sum("pinwarden_findings_total", &[("kind", "cpuset_drift")])?;
    ensure!(drifts < 2.0, "{drifts} findings were counted");
    Ok(())
}

/// Proves that a drift of 200 ms is counted and reported with its writer, though no scrape saw it.
fn between_scrapes(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    let (file, promise) = (owner.file("cpuset.cpus"), &owner.cpus);
    run_as(lab, "blip", &format!("echo {ALL_CPUS} > {file}; sleep 0.2; echo {promise} > {file}"))?;
    wait_until("the drift is counted", || {
        Ok(lab.metrics()?.sum("pinwarden_findings_total", &[("kind", "cpuset_drift")])? > 0.0)
    })?;
    let drift = wait_for("the report has the drift", || {
        Ok(super::reported_findings(lab)?.into_iter().find(|finding| finding.kind == CpusetDrift))
    })?;
    ensure!(blames(&drift, "blip"), "the writer is missing: {drift:?}");
    lab.wait_for_verdict("owner", Verdict::Held).map(drop)
}

/// Proves that a runtime that never sets the cpuset gives a drift, with no writer.
fn with_no_write(lab: &Lab) -> Result<()> {
    lab.start_agent("")?;
    let owner = lab.run(&owner("").runtime("no-cpusets"))?;
    ensure!(lab.read(&owner.file("cpuset.cpus"))?.is_empty(), "the runtime did set a cpuset");
    lab.wait_for_finding("owner", CpusetDrift)?;

    lab.stop_agent()?;

    // With no history, `check` gives the cpuset a settle window from the checkpoint's last change.
    let check = wait_for("check has a verdict", || {
        let check = lab.pinwarden("check --duration 1s --output json")?;
        Ok((check.code != 3).then_some(check))
    })?;
    let status: Status = serde_json::from_str(&check.stdout).with_context(|| format!("{check:?}"))?;
    let drift = status.findings.iter().find(|finding| finding.kind == CpusetDrift);
    ensure!(check.code == 1 && drift.is_some_and(|drift| drift.cause.is_none()), "{check:?}");
    Ok(())
}

/// Proves that widening a shared container gives one incident, with an overlap and then an intrusion.
fn widened_neighbour(lab: &Lab) -> Result<()> {
    let [owner, neighbour] = watch(lab, [owner(""), Pod::shared("neighbour", "")])?;
    write_cpuset_as(lab, "tuner", &neighbour, ALL_CPUS)?;
    let overlap = wait_for_blame(lab, Overlap, |overlap| blames(overlap, "tuner"))?;
    ensure!(overlap.cpus == owner.cpus, "{overlap:?}");
    ensure_mentions(&overlap, &["neighbour"])?;

    super::intrude(lab, &neighbour, owner.cpu()?, "--duty 30")?;
    let intrusion = lab.wait_for_finding("owner", Intrusion)?;
    ensure!(intrusion.incident == overlap.incident, "one cause gave two incidents");
    ensure_mentions(&intrusion, &["neighbour"])?;

    write_cpuset_as(lab, "mender", &neighbour, &lab.status()?.shared.to_string())?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.ensure_no_violation_but(&[Overlap, Intrusion])
}

/// Proves that an ephemeral container gives an overlap, since kubelet never updates its cpuset.
fn debug_container(lab: &Lab) -> Result<()> {
    lab.start_agent("")?;
    lab.run(&Pod::shared("debugged", ""))?;
    let debugger = json!({"spec": {"ephemeralContainers": [Container::unlimited("debugger").json()]}});
    lab.patch("debugged", "ephemeralcontainers", &debugger)?;
    lab.container("debugged", "debugger")?;
    lab.run(&owner(""))?;
    ensure_mentions(&lab.wait_for_finding("owner", Overlap)?, &["debugger"])?;
    lab.ensure_no_violation_but(&[Overlap, Intrusion])
}
