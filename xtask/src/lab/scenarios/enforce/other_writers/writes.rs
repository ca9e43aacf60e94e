//! A write changes only the cpuset.

use std::time::Duration;

use agent_engine::status::Verdict;
use anyhow::{Result, ensure};

use super::steps::{mask_of, pin};
use crate::lab::scenarios::enforce::nri::steps::{start_plugin, wait_for_promise};
use crate::lab::scenarios::enforce::steps::{ALL_CPUS, allowed_cpus, wait_for_cpus};
use crate::lab::{APP, Lab, Pod, stays_true, wait_until};

/// Proves that an owner's own pins and a neighbour's outlast resizes and `release`, on a kernel that resets them.
pub(super) fn pins_stay(lab: &Lab) -> Result<()> {
    start_plugin(lab, "")?;
    let [du, web] = lab.run_all([Pod::exclusive("du", 2, "--threads 2 --duty 2 --spread"), Pod::shared("web", "")])?;
    wait_for_promise(lab, "du", APP, 2)?;
    let pins = format!(
        "for id in $(cat {}); do grep Cpus_allowed_list /proc/$id/status; done | grep -v '[-,]'",
        du.file("cgroup.threads")
    );
    wait_until("both threads are pinned", || Ok(lab.try_sh(&pins)?.stdout.lines().count() == 2))?;
    let (before, neighbour) = (lab.sh(&pins)?, pin(lab, &web, "11".parse()?)?);
    let are_kept = || Ok(lab.try_sh(&pins)?.stdout.trim() == before && mask_of(lab, &neighbour)?.to_string() == "11");
    for count in [4, 2] {
        lab.resize("du", count)?;
        wait_for_promise(lab, "du", APP, count)?;
        stays_true(Duration::from_secs(8), "the pins stay", are_kept)?;
    }
    lab.ensure_no_violation()?;
    lab.stop_agent()?;
    lab.pinwarden_json::<serde_json::Value>("release")?;
    ensure!(lab.effective(&du.cgroup)?.len() == 12 && are_kept()?, "`release` lost a pin");
    Ok(())
}

/// Proves that a repair leaves an owner with no quota, though systemd has one of 1% on record, as crun 1.21 leaves it.
pub(super) fn quota_stays(lab: &Lab) -> Result<()> {
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    let quota = owner.file("cpu.max");
    lab.sh(&format!("systemctl set-property --runtime {} CPUQuota=1% AllowedCPUs={ALL_CPUS}", owner.scope()))?;
    wait_until("systemd has written both", || {
        Ok(lab.read(&quota)? == "1000 100000" && lab.effective(&owner.cgroup)?.len() == 12)
    })?;
    lab.write(&quota, "max")?;
    lab.start_agent("--mode repair")?;
    wait_for_cpus(lab, &owner, &owner.cpus)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    ensure!(allowed_cpus(lab, &owner)? == owner.cpus, "systemd was not told");
    lab.sh("systemctl daemon-reload")?;
    stays_true(Duration::from_secs(3), "it has no quota", || Ok(lab.read(&quota)?.starts_with("max")))
}
