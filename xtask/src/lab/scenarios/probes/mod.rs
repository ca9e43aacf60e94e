//! The probes, in real kernels: alone, and inside the agent.

mod isolation;
mod storms;

use anyhow::{Result, ensure};

use crate::lab::host::target_dir;
use crate::lab::{Guest, Lab, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("probes-loading", |lab| check(lab, "loading")),
    Scenario::new("probes-events", |lab| check(lab, "events")).core(),
    Scenario::new("probes-runs", |lab| check(lab, "runs")),
    Scenario::new("probes-storms", |lab| check(lab, "storms")),
    Scenario::new("probes-v1-loading", |lab| check(lab, "loading")).on(Guest::CgroupV1),
    Scenario::new("probes-v1-events", |lab| check(lab, "events")).on(Guest::CgroupV1).core(),
    Scenario::new("probes-v1-runs", |lab| check(lab, "runs")).on(Guest::CgroupV1),
    Scenario::new("isolation-from-promised-cpus", isolation::the_agent_leaves_promised_cpus_alone),
    Scenario::new("storms-of-writes-cgroups-and-forks", storms::the_agent_weathers_them),
];

pub(super) const PROBE_CHECK: &str = "/usr/local/bin/probe-check";

pub(super) fn install_probe_check(lab: &Lab) -> Result<()> {
    if lab.sh(&format!("[ -x {PROBE_CHECK} ]")).is_err() {
        lab.put(&target_dir().join("debug/probe-check"), PROBE_CHECK)?;
    }
    Ok(())
}

/// Runs one group of the checks in `bench/src/bin/probe-check`.
fn check(lab: &Lab, group: &str) -> Result<()> {
    install_probe_check(lab)?;
    // Real-time throttling would switch a poller out every second. Without any, it starves kernel workers that the
    // checks end up waiting for.
    let [period, runtime] = ["period", "runtime"].map(|name| format!("/proc/sys/kernel/sched_rt_{name}_us"));
    lab.undo_later(&format!("echo {} > {runtime}; echo {} > {period}", lab.read(&runtime)?, lab.read(&period)?));
    lab.sh(&format!("echo 5000000 > {period}; echo 4950000 > {runtime}"))?;
    let report = lab.sh(&format!("{PROBE_CHECK} {group} 2>&1 || echo FAIL"))?;
    std::fs::write(lab.logs().join("probe-check.log"), &report)?;
    ensure!(!report.is_empty() && report.lines().all(|line| line.starts_with("ok")), "{report}");
    Ok(())
}
