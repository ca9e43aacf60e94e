//! Another runtime, pods and modes that must be left alone, and an upgrade.

use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::status::Verdict;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::steps::{first_cpus, start_plugin, telling, wait_for_no_quota, wait_for_promise};
use crate::host::workspace;
use crate::lab::scenarios::enforce::manage::{MANAGE, STORE};
use crate::lab::scenarios::enforce::steps::wait_for_event;
use crate::lab::{APP, Container, Lab, Pod, stays_true, wait_until};

/// Proves that `manage` places and resizes under crun, and changes nothing in a dry run or for an exempt pod.
pub(super) fn crun_exemptions_and_dry_run(lab: &Lab) -> Result<()> {
    let owner = |name| Pod::new(name, [telling(Container::new(APP, 2))]);
    lab.start_agent(&format!("{MANAGE} --dry-run --on-no-room reject"))?;
    let dry = lab.run(&owner("dry"))?;
    wait_for_event(lab, &dry, "CPUSetDryRun", "would set")?;
    ensure!(
        first_cpus(lab, "dry", APP)?.1.len() == 12 && lab.effective(&dry.cgroup)?.len() == 12,
        "a dry run placed it"
    );
    ensure!(
        lab.read(&dry.file("cpu.max"))? == "200000 100000" && lab.read(STORE).is_err(),
        "a dry run changed something"
    );
    lab.kubectl(&["delete", "pod", "dry"])?;
    lab.stop_agent()?;

    start_plugin(lab, "--exempt default/pinned=elsewhere")?;
    let du = lab.run(&owner("du").runtime("crun"))?;
    ensure!(first_cpus(lab, "du", APP)?.1 == wait_for_promise(lab, "du", APP, 2)?, "it did not start on its promise");
    lab.resize("du", 4)?;
    ensure!(wait_for_promise(lab, "du", APP, 4)? == lab.effective(&du.file("container"))?);
    wait_for_no_quota(lab, &du)?;
    lab.resize("du", 2)?;
    ensure!(wait_for_promise(lab, "du", APP, 2)? == lab.effective(&du.file("container"))?);
    lab.ensure_no_violation()?;

    let exempt = lab.run(&owner("exempt").label("pinned", "elsewhere"))?;
    lab.wait_for_verdict("exempt", Verdict::Exempt)?;
    ensure!(first_cpus(lab, "exempt", APP)?.1.len() == 12, "it was placed");
    ensure!(lab.read(&exempt.file("cpuset.cpus"))?.is_empty() && lab.read(&exempt.file("cpu.max"))? == "200000 100000");
    Ok(())
}

/// Proves that `manage` adopts the first release's store and moves nothing. Only the pod's UID and checksum are edited.
pub(super) fn older_store(lab: &Lab) -> Result<()> {
    let written =
        std::fs::read_to_string(workspace().join("agent/tests/compatibility/9205618/manage/assignments.json"))?;
    let store: Value = serde_json::from_str(&written)?;
    let (key, entry) = store["exclusive"].as_object().and_then(|all| all.iter().next()).context("it has no owner")?;
    let list = |value: &Value| Ok::<CpuSet, anyhow::Error>(value.as_str().unwrap_or_default().parse()?);
    let (cpus, baseline, shared) = (list(&entry["cpus"])?, list(&entry["baseline"])?, list(&store["shared"])?);
    let [du, web] = lab.run_all([Pod::exclusive("du", cpus.len().try_into()?, ""), Pod::shared("web", "")])?;
    for (container, cpus) in [(&du, &cpus), (&web, &shared)] {
        lab.sh(&format!("systemctl set-property --runtime {} AllowedCPUs={cpus}", container.scope()))?;
        wait_until("systemd has written it", || Ok(lab.effective(&container.cgroup)? == *cpus))?;
    }
    let body = written.split(",\"sum\"").next().unwrap_or_default().replace(key, &format!("{}/{APP}", du.pod_uid));
    let sum = body.bytes().fold(0x811c_9dc5_u32, |sum, byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    lab.sh("mkdir -p /var/lib/pinwarden")?;
    lab.write(STORE, format!("{body},\"sum\":\"{sum:08x}\"}}\n"))?;

    start_plugin(lab, "")?;
    stays_true(Duration::from_secs(5), "no cpuset changes", || {
        Ok(lab.effective(&du.cgroup)? == cpus && lab.effective(&web.cgroup)? == shared)
    })?;
    ensure!(lab.wait_for_verdict("du", Verdict::Held)?.baseline == baseline, "the baseline is lost");
    let log = lab.agent_log()?;
    ensure!(
        !log.contains("cpuset of default/du/app")
            && !log.contains("cpuset of default/web/app")
            && !log.contains("store_rebuilt"),
        "{log}"
    );
    lab.ensure_no_violation()
}
