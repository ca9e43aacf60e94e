//! Runs `probe-check` in the guest.

use anyhow::{Result, ensure};

use crate::host::target_dir;
use crate::lab::Lab;

pub(crate) const PROBE_CHECK: &str = "/usr/local/bin/probe-check";

/// Copies the program `probe-check` into the guest.
pub(crate) fn install_probe_check(lab: &Lab) -> Result<()> {
    if lab.sh(&format!("[ -x {PROBE_CHECK} ]")).is_err() {
        lab.put(&target_dir().join("debug/probe-check"), PROBE_CHECK)?;
    }
    Ok(())
}

/// Runs one group of the checks in `dev/lab-tools/src/bin/probe-check`.
pub(crate) fn check(lab: &Lab, group: &str) -> Result<()> {
    install_probe_check(lab)?;
    // Default RT throttling would switch a poller out every second. With no throttling, the poller starves kernel
    // workers that the checks wait for.
    let [period, runtime] = ["period", "runtime"].map(|name| format!("/proc/sys/kernel/sched_rt_{name}_us"));
    lab.undo_later(&format!("echo {} > {runtime}; echo {} > {period}", lab.read(&runtime)?, lab.read(&period)?));
    lab.sh(&format!("echo 5000000 > {period}; echo 4950000 > {runtime}"))?;
    let report = lab.sh(&format!("{PROBE_CHECK} {group} 2>&1 || echo FAIL"))?;
    std::fs::write(lab.logs().join("probe-check.log"), &report)?;
    ensure!(!report.is_empty() && report.lines().all(|line| line.starts_with("ok")), "{report}");
    Ok(())
}
