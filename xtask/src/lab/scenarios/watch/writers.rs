//! Steps that check how the agent names the writer of a cgroup.

use agent_engine::status::FindingKind::CpusetDrift;
use agent_engine::status::Verdict;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{blames, wait_for_blame};
use crate::lab::{Guest, Lab, Running};

/// Widens the owner's cpuset from a shell that exits at once, checks that the drift names that shell by its PID on the
/// node, and undoes the drift.
pub(super) fn names_a_writer(lab: &Lab, owner: &Running) -> Result<()> {
    // Under lockdown a new cgroup's event has no path, so the unit must last until the agent has listed its slice.
    let pause = if lab.guest() == Guest::LockedDown { "sleep 3; " } else { "" };
    let script = format!("{pause}echo $$$$ > /tmp/writer; echo 0,{} > {}", owner.cpus, owner.file("cpuset.cpus"));
    super::run_as(lab, "tuner", &script)?;
    let pid = lab.read("/tmp/writer")?;
    let drift =
        wait_for_blame(lab, CpusetDrift, |drift| drift.cause.as_ref().is_some_and(|cause| cause.comm.raw() == "sh"))?;
    ensure!(drift.cause.as_ref().is_some_and(|cause| cause.pid.to_string() == pid), "the writer was {pid}: {drift:?}");
    ensure!(lab.guest().has_cgroup_v1() || blames(&drift, "tuner"), "the unit is not named: {drift:?}");
    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    lab.wait_for_verdict(&owner.pod, Verdict::Held).map(drop)
}

/// Runs `doctor`, which must finish and report that writers are named by `method`, such as `fanotify`.
pub(super) fn ensure_write_probe_is(lab: &Lab, method: &str) -> Result<()> {
    let diagnosis: Value = lab.pinwarden_json("doctor")?;
    let mut checks = diagnosis["checks"].as_array().into_iter().flatten();
    let check = checks.find(|check| check["name"] == "write_probes").context("doctor has no write_probes")?;
    ensure!(check["detail"].as_str().is_some_and(|detail| detail.starts_with(method)), "{check}");
    Ok(())
}
