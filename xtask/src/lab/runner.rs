//! Runs scenarios one after another, each on a clean node, and reports on them.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use setup::progress;

use super::resume::Passes;
use super::{Guest, Kubelet, Lab, Scenario};
use crate::host::target_dir;

const BOOT_FAILURE_LIMIT: u32 = 3;

/// Runs the scenarios that are not among `passes` yet, and adds those that pass. Returns whether all have passed.
pub fn run(chosen: &[Scenario], passes: &mut Passes) -> Result<bool> {
    let scenarios: Vec<_> = chosen.iter().filter(|scenario| !passes.contains(scenario.name)).collect();
    if scenarios.len() < chosen.len() {
        println!("Resuming: {} passed earlier", chosen.len() - scenarios.len());
    }
    let logs = new_log_dir()?;
    println!("Logs are in {}", logs.display());
    let mut node: Option<Lab> = None;
    let mut failed = Vec::new();
    let mut failed_boots = 0;
    for (index, scenario) in scenarios.iter().enumerate() {
        let place = format!("[{}/{}] {}", index + 1, scenarios.len(), scenario.name);
        let booted = match node.take().filter(|lab| lab.guest() == scenario.guest) {
            Some(lab) => Ok(lab),
            None if failed_boots >= BOOT_FAILURE_LIMIT => Err(anyhow!("not run: too many boots have failed")),
            None => boot(scenario.guest, scenario.kubelet, &logs.join(format!("boot-{}", index + 1))),
        };
        let mut lab = match booted {
            Ok(lab) => lab,
            Err(error) => {
                println!("{place} FAILED\n{error:#}");
                failed.push(scenario.name);
                failed_boots += 1;
                continue;
            }
        };
        let start = Instant::now();
        let scenario_logs = logs.join(scenario.name);
        let outcome = attempt(&mut lab, scenario, &scenario_logs);
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        println!("{place} {verdict} ({} s)", start.elapsed().as_secs());
        if let Err(error) = outcome {
            failed.push(scenario.name);
            let evidence = lab.save_evidence().unwrap_or_default();
            println!("{error:#}\n{evidence}\n--- more in {}\n", scenario_logs.display());
        } else {
            passes.record(scenario.name)?;
        }
        if let Some(next) = scenarios.get(index + 1).filter(|next| next.guest == scenario.guest) {
            match lab.clean(next.kubelet) {
                Ok(()) => node = Some(lab),
                Err(error) => println!("Replacing the node, which could not be cleaned: {error:#}"),
            }
        }
    }
    if !failed.is_empty() {
        println!("Failed: {}", failed.join(" "));
    }
    println!("{} passed, {} failed", chosen.len() - failed.len(), failed.len());
    Ok(failed.is_empty())
}

/// Creates a directory for this run's logs, named by the time.
pub fn new_log_dir() -> Result<PathBuf> {
    let dir = target_dir().join("lab").join(jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S").to_string());
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

/// Boots a node and starts kubelet on it, printing progress.
pub fn boot(guest: Guest, kubelet: Kubelet, logs: &Path) -> Result<Lab> {
    println!("Booting a node: {}", guest.description());
    let start = Instant::now();
    let lab = progress::show(|progress| {
        let job = progress.start("the node", "starting the control plane, Linux and containerd");
        let mut lab = Lab::boot(guest, logs).context("the node did not boot")?;
        job.set("starting kubelet");
        lab.prepare(kubelet, logs).with_context(|| match lab.save_evidence() {
            Ok(_) => format!("the node did not start; its logs are in {}", logs.display()),
            Err(error) => format!("the node did not start, and its logs could not be saved ({error:#})"),
        })?;
        anyhow::Ok(lab)
    })?;
    println!("The node is up ({} s)", start.elapsed().as_secs());
    Ok(lab)
}

/// Runs one scenario and saves the agent's log. A panic of the scenario or of the guest's kernel becomes an error.
fn attempt(lab: &mut Lab, scenario: &Scenario, logs: &Path) -> Result<()> {
    lab.prepare(scenario.kubelet, logs)?;
    let outcome = catch_unwind(AssertUnwindSafe(|| (scenario.run)(lab)));
    lab.ensure_healthy()?;
    lab.save_agent_log()?;
    outcome.unwrap_or_else(|_| Err(anyhow!("the scenario panicked")))
}
