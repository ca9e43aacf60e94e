//! Resizes as the workload and its owner see them.

use std::time::{Duration, Instant};

use agent_engine::cpuset::CpuSet;
use agent_engine::quantity::Quantity;
use anyhow::{Result, ensure};
use serde_json::json;

use super::steps::{
    first_cpus, restart_cpus, start_plugin, telling, wait_for_condition, wait_for_no_quota, wait_for_promise,
};
use crate::host::wait::stays_true;
use crate::lab::scenarios::enforce::steps::{list, wait_for_split};
use crate::lab::{APP, Container, Lab, Pod, Running, wait_until};

/// Proves that the example workload follows a growth and a shrink, gets its notice, and never runs off its promise.
pub(super) fn example_follows(lab: &Lab) -> Result<()> {
    start_plugin(lab, "")?;
    let [du, web] = lab.run_all([Pod::follower("du"), Pod::shared("web", "")])?;
    let baseline = wait_for_promise(lab, "du", APP, 2)?;
    wait_for_threads_on(lab, &du, &baseline)?;
    wait_for_no_quota(lab, &du)?;

    lab.resize("du", 4)?;
    lab.wait_for_cpus_assigned("du")?;
    let grown = lab.effective(&du.cgroup)?;
    ensure!(grown.len() == 4 && !lab.effective(&web.cgroup)?.intersects(&grown), "the condition came early: {grown}");
    wait_for_threads_on(lab, &du, &grown)?;

    let asked = Instant::now();
    lab.resize("du", 2)?;
    wait_for_threads_on(lab, &du, &baseline)?;
    ensure!(lab.effective(&du.cgroup)? == grown, "the CPUs were taken before the workload had left them");
    lab.wait_for_cpus_assigned("du")?;
    ensure!(asked.elapsed() >= Duration::from_secs(5), "the notice was cut short");
    ensure!(wait_for_split(lab, &du, 2, &web)? == baseline);
    wait_for_no_quota(lab, &du)?;

    let effect = &lab.wait_for_verdict("du", agent_engine::status::Verdict::Held)?.effect;
    ensure!(effect.escaped.time.is_zero(), "it worked outside its promise: {effect:?}");
    ensure!(!lab.log_of("du", APP)?.contains("cannot"), "{}", lab.log_of("du", APP)?);
    let events = lab.get(&["events"])?;
    ensure!(!list(&events["items"]).iter().any(|event| event["message"].to_string().contains("(unnamed)")));
    lab.ensure_no_violation()
}

/// Proves that a refused shrink stays charged, alerts and has its CFS quota lifted, and that the runtime's record of the cpuset stays current.
pub(super) fn refused_shrink(lab: &Lab) -> Result<()> {
    start_plugin(lab, "")?;
    let [du, web] = lab.run_all([Pod::exclusive("du", 2, ""), Pod::shared("web", "")])?;
    lab.resize("du", 1)?;
    wait_for_condition(lab, "du", "ResizeInfeasible")?;
    wait_until("the runtime's update has failed", || {
        Ok(lab.pod("du")?["status"]["conditions"].to_string().contains("it still has 2 exclusive CPUs"))
    })?;
    ensure!(lab.pod("du")?["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"] == "2");
    ensure!(lab.metrics()?.sum("pinwarden_resize_state", &[("pod", "du"), ("state", "infeasible")])? > 0.0);
    wait_for_no_quota(lab, &du)?;
    // Kubelet writes the pod's quota again at each retry, so any one look can find it there.
    let in_systemd = format!("systemctl show --value -p CPUQuotaPerSecUSec $(basename $(realpath {}))", du.file(".."));
    wait_until("systemd has no quota to restore at a reload", || Ok(lab.sh(&in_systemd)?.trim() == "infinity"))?;
    lab.sh("systemctl daemon-reload")?;
    wait_for_no_quota(lab, &du)?;

    lab.resize("du", 4)?;
    lab.wait_for_cpus_assigned("du")?;
    wait_for_kubelet(lab, "cpu", "4")?;
    let cpus = wait_for_split(lab, &du, 4, &web)?;
    ensure!(lab.pod("du")?["status"]["containerStatuses"][0]["resources"]["limits"]["cpu"] == "4", "the limit is old");
    wait_for_no_quota(lab, &du)?;
    ensure!(lab.read(&du.file("cpu.stat"))?.contains("nr_throttled 0"), "it was throttled");
    lab.ensure_no_violation()?;

    // With the agent stopped, kubelet's update writes whatever cpuset the runtime has on record.
    lab.stop_agent()?;
    let amounts = json!({"memory": "96Mi"});
    let container = json!({"name": APP, "resources": {"requests": amounts, "limits": amounts}});
    lab.patch("du", "resize", &json!({"spec": {"containers": [container]}}))?;
    wait_until("the memory is resized", || Ok(lab.read(&du.file("memory.max"))? == (96 << 20).to_string()))?;
    ensure!(lab.effective(&du.cgroup)? == cpus, "the runtime's record was stale");

    lab.pinwarden_json::<serde_json::Value>("release")?;
    ensure!(lab.read(&du.file("cpu.max"))? == "400000 100000", "release left it with all CPUs and no quota");
    ensure!(!lab.pod("du")?["status"]["conditions"].to_string().contains("pinwarden"), "the condition is still there");
    Ok(())
}

/// Proves that a growth which kubelet grants and never applies gives no CPUs, for which the pod would not be charged.
pub(super) fn withdrawn_growth(lab: &Lab) -> Result<()> {
    start_plugin(lab, "")?;
    // Kubelet applies no resize while it waits for a hook of the same pod.
    let hook = json!({"postStart": {"exec": {"command": ["sleep", "20"]}}});
    lab.create(&Pod::new("du", [Container::new(APP, 2), Container::new("slow", "100m").set("lifecycle", hook)]))?;
    let cpus = wait_for_promise(lab, "du", APP, 2)?;
    let is_unchanged = || Ok(lab.status()?.containers.iter().any(|owner| owner.promise == cpus));
    for size in ["4", "100m"] {
        lab.resize("du", size)?;
        let granted: Quantity = size.parse()?;
        lab.wait_for_status("kubelet grants it", |status| {
            status.containers.iter().any(|owner| owner.granted == Some(granted)).then_some(())
        })?;
        stays_true(Duration::from_secs(3), "it keeps its two CPUs", is_unchanged)?;
    }
    let du = lab.container("du", APP)?;
    let charged = lab.pod("du")?["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"].clone();
    ensure!(du.cpus == cpus && charged == "2", "it has {} and is charged {charged}", du.cpus);

    lab.resize("du", 4)?;
    wait_for_kubelet(lab, "cpu", "4")?;
    ensure!(lab.effective(&du.cgroup)?.len() == 4, "kubelet reported the growth before it was made");
    lab.ensure_no_violation()
}

/// Proves that a container starts on as many CPUs as it is created with: the old count if kubelet grants a growth while
/// it is starting the pod, and the new one if the container restarts for the growth.
pub(super) fn growth_at_a_start(lab: &Lab) -> Result<()> {
    start_plugin(lab, "")?;
    // Kubelet goes on from the hook with the spec that it began with.
    let hook = json!({"postStart": {"exec": {"command": ["sleep", "10"]}}});
    let slow = Container::new("slow", "100m").set("lifecycle", hook);
    lab.create(&Pod::new("du", [slow, telling(Container::new(APP, 2))]))?;
    wait_until("the first container runs", || Ok(lab.try_sh("pgrep -fx 'sleep 10'")?.code == 0))?;
    lab.resize("du", 4)?;
    let cpus = first_cpus(lab, "du", APP)?.1;
    ensure!(cpus.len() == 2, "it started on {cpus}");
    wait_for_promise(lab, "du", APP, 4)?;

    let policy = json!([{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]);
    lab.run_all([Pod::new("jvm", [telling(Container::new(APP, 2)).set("resizePolicy", policy)])])?;
    lab.resize("jvm", 3)?;
    let cpus = restart_cpus(lab, "jvm", APP)?;
    ensure!(cpus == wait_for_promise(lab, "jvm", APP, 3)?, "it restarted on {cpus}");
    ensure!(!lab.get(&["events"])?.to_string().contains("no exclusive CPUs"), "a creation was refused");
    lab.ensure_no_violation()
}

/// Waits until the status of the pod `du` has `amount` of `resource`, and no resize is pending.
fn wait_for_kubelet(lab: &Lab, resource: &str, amount: &str) -> Result<()> {
    wait_until("kubelet has finished the resize", || {
        let status = &lab.pod("du")?["status"];
        let is_reported = status["containerStatuses"][0]["resources"]["requests"][resource] == amount;
        Ok(is_reported && !status["conditions"].to_string().contains("PodResize"))
    })
}

/// Waits until each of `cpus` has a thread pinned to it, and no thread may run elsewhere.
fn wait_for_threads_on(lab: &Lab, container: &Running, cpus: &CpuSet) -> Result<()> {
    let process = lab.read(&container.file("cgroup.procs"))?;
    wait_until(&format!("the threads are on CPUs {cpus}"), || {
        let masks = lab.try_sh(&format!("grep -h Cpus_allowed_list /proc/{process}/task/*/status"))?.stdout;
        let masks: Vec<CpuSet> = masks.lines().filter_map(|line| line.split('\t').nth(1)?.parse().ok()).collect();
        Ok(masks.iter().all(|mask| mask.is_subset(cpus)) && cpus.iter().all(|cpu| masks.contains(&cpu.into())))
    })
}
