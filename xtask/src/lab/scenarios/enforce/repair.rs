//! `repair` on the real kubelet.

use std::time::Duration;

use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::steps::{ALL_CPUS, annotate, crash, list, wait_for_cpus, wait_for_event, wait_for_split};
use crate::lab::{Container, Lab, Pod, Running, stays_true, wait_until};

/// Flags for `repair`, with a default kubelet's settle window: an emulated container can outlast the lab's to start.
const REPAIR: &str = "--mode repair --settle 25s";
/// How long to watch for an unwanted write: several times what a repair takes.
const WATCH_PERIOD: Duration = Duration::from_secs(4);

/// Proves that `repair` undoes drifts, overlaps and systemd overrides, moves a debug container, and counts each write.
pub fn mends(lab: &Lab) -> Result<()> {
    let (owner, web) = start(lab, REPAIR)?;
    mends_both(lab, &owner, &web)?;
    override_is_mended(lab, &owner, "8-9")?;

    let debug = json!({"spec": {"ephemeralContainers": [Container::unlimited("debug").json()]}});
    lab.patch("web", "ephemeralcontainers", &debug)?;
    let debug = lab.container("web", "debug")?;
    let late = lab.run(&Pod::exclusive("late", 2, "").runtime("crun"))?;
    let late = Running { cgroup: late.file("container"), cpus: lab.effective(&late.file("container"))?, ..late };
    wait_for_cpus(lab, &debug, &(&debug.cpus - &late.cpus))?;
    lab.wait_for_verdict("late", Verdict::Held)?;
    override_is_mended(lab, &late, "10-11")?;
    lab.delete("late")?;
    wait_for_cpus(lab, &debug, &debug.cpus)?;

    wait_for_event(lab, &owner, "CPUSetWritten", "to undo a drift")?;
    wait_until("the metric and the journal count the same writes", || {
        Ok(lab.metrics()?.sum("pinwarden_repairs_total", &[("result", "applied")])?.to_string()
            == writes(lab)?.len().to_string())
    })?;
    ensure_manage_refuses(lab, "policy is static")
}

/// Proves that a repaired systemd override does not come back on `daemon-reload`.
pub fn outlasts_reloads(lab: &Lab) -> Result<()> {
    let (owner, _) = start(lab, &format!("{REPAIR} --clear-after 60s"))?;
    override_is_mended(lab, &owner, "8-9")?;
    for _ in 0..6 {
        lab.sh("systemctl daemon-reload")?;
    }
    lab.write(&owner.file("cpuset.cpus"), ALL_CPUS)?;
    wait_until("that is mended too", || Ok(writes(lab)?.iter().any(|write| write["was"] == ALL_CPUS)))?;
    ensure!(writes(lab)?.len() == 2, "a reload brought the drift back: {:#?}", writes(lab)?);
    let story = lab.pinwarden("report --output json")?.stdout;
    ensure!(!story.contains("\"comm\": \"enforce\"") && !story.contains("Write the promise back"), "{story}");
    ensure!(story.contains("writes the cpuset back by itself") && !story.contains("repair_contested"), "{story}");
    Ok(())
}

/// Proves that `repair` undoes a drift and an overlap on cgroup v1.
pub fn on_cgroup_v1(lab: &Lab) -> Result<()> {
    let (owner, web) = start(lab, REPAIR)?;
    mends_both(lab, &owner, &web)
}

/// Proves that `repair` writes nothing in a dry run or for a pod that opts out, and yields to a persistent writer.
pub fn holds_back(lab: &Lab) -> Result<()> {
    let (owner, _) = start(lab, "--mode repair --dry-run")?;
    let stays_wide =
        |why: &str| stays_true(WATCH_PERIOD, why, || Ok(lab.read(&owner.file("cpuset.cpus"))? == ALL_CPUS));
    lab.write(&owner.file("cpuset.cpus"), ALL_CPUS)?;
    wait_for_event(lab, &owner, "CPUSetDryRun", "would set")?;
    stays_wide("a dry run changes nothing")?;
    lab.stop_agent()?;

    annotate(lab, "owner", "pinwarden.io/repair=off")?;
    lab.start_agent("--mode repair --settle 2s")?;
    lab.wait_for_finding("owner", FindingKind::CpusetDrift)?;
    stays_wide("the opt-out is obeyed")?;
    annotate(lab, "owner", "pinwarden.io/repair-")?;
    wait_for_cpus(lab, &owner, &owner.cpus)?;

    let script = format!("while :; do echo {ALL_CPUS} > {}; sleep 1; done", owner.file("cpuset.cpus"));
    lab.write("/tmp/rival.sh", script)?;
    lab.spawn("rival", "sh /tmp/rival.sh")?;
    let contested = lab.wait_for_finding("owner", FindingKind::RepairContested)?;
    ensure!(contested.cause.as_ref().is_some_and(|cause| cause.cgroup.raw().contains("rival")), "{contested:?}");
    stays_wide("repair has given way")?;
    lab.wait_for_finding("owner", FindingKind::CpusetDrift).map(drop)
}

/// Proves that through ordinary pod events and restarts, `repair` only moves shared containers off promised CPUs.
pub fn ordinary_events(lab: &Lab) -> Result<()> {
    let (owner, _) = start(lab, REPAIR)?;
    let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 5, "timeoutSeconds": 20});
    let sidecar = Container::new("sidecar", 1).set("restartPolicy", "Always".into());
    let with_init = Pod::new("staged", [Container::new("app", 1).set("readinessProbe", probe)])
        .init([sidecar, Container::new("init", 2).work("--seconds 1")]);
    lab.create(&Pod::new("job", [Container::new("app", 2).work("--seconds 1")]).spec("restartPolicy", "Never".into()))?;
    lab.write("/etc/kubernetes/manifests/static.json", Pod::exclusive("static", 1, "").json().to_string())?;
    lab.undo_later("rm -f /etc/kubernetes/manifests/static.json");
    lab.run_all([with_init, Pod::shared("second", "")])?;
    lab.wait_for_verdict("static-node1", Verdict::Held)?;

    let owner = crash(lab, &owner)?;
    let child = owner.file("child");
    lab.sh(&format!("mkdir {child}; echo +cpuset > {}", owner.file("cgroup.subtree_control")))?;
    lab.write(&format!("{child}/cpuset.cpus"), owner.cpu()?.to_string())?;
    lab.resize("owner", 4)?;
    lab.delete("staged")?;
    lab.run(&Pod::exclusive("next", 2, ""))?;
    lab.sh("systemctl daemon-reload")?;
    lab.restart_kubelet()?;
    lab.wait_for_verdict("next", Verdict::Held)?;
    stays_true(WATCH_PERIOD, "every write was an eviction", || {
        let others: Vec<_> = writes(lab)?.into_iter().filter(|write| write["purpose"] != "evict").collect();
        ensure!(others.is_empty(), "repair also wrote {others:#?}");
        Ok(true)
    })?;
    lab.ensure_no_violation()
}

/// Starts the pods `owner` and `web`, then the agent with `flags`, and waits until the promise is held.
fn start(lab: &Lab, flags: &str) -> Result<(Running, Running)> {
    let [owner, web] = lab.run_all([Pod::exclusive("owner", 2, "--threads 1 --duty 5"), Pod::shared("web", "")])?;
    wait_for_split(lab, &owner, 2, &web)?;
    lab.start_agent(flags)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    Ok((owner, web))
}

/// Widens the owner's cpuset and then its neighbour's, and checks that each is repaired.
fn mends_both(lab: &Lab, owner: &Running, web: &Running) -> Result<()> {
    for container in [owner, web] {
        lab.write(&container.file("cpuset.cpus"), ALL_CPUS)?;
        ensure!(wait_for_split(lab, owner, 2, web)? == owner.cpus);
    }
    lab.wait_for_verdict("owner", Verdict::Held).map(drop)
}

/// Sets the owner's `AllowedCPUs` to `cpus` through systemd, and checks that this is repaired.
fn override_is_mended(lab: &Lab, owner: &Running, cpus: &str) -> Result<()> {
    lab.sh(&format!("systemctl set-property --runtime {} AllowedCPUs={cpus}", owner.scope()))?;
    wait_until("the override is mended", || Ok(writes(lab)?.iter().any(|write| write["was"] == cpus)))?;
    wait_for_cpus(lab, owner, &owner.cpus)
}

/// Checks that `manage` refuses to start, with `why` in its error.
fn ensure_manage_refuses(lab: &Lab, why: &str) -> Result<()> {
    let refusal = lab.pinwarden("run --mode manage --listen 127.0.0.1:0 --state-dir /tmp/refused")?;
    ensure!(refusal.stderr.contains(why), "manage said: {}", refusal.stderr);
    Ok(())
}

/// The cpuset writes that the agent has recorded in its journal.
fn writes(lab: &Lab) -> Result<Vec<Value>> {
    Ok(list(&lab.pinwarden_json::<Value>("report")?["writes"]).to_vec())
}
