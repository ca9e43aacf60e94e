//! The steps that these scenarios share.

use agent_engine::cpuset::CpuSet;
use agent_engine::kubelet::allocated;
use agent_engine::status::Verdict;
use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};

use crate::host::guest::Containerd;
use crate::lab::scenarios::enforce::manage::MANAGE;
use crate::lab::scenarios::enforce::steps::list;
use crate::lab::{Container, Lab, Running, wait_for, wait_until};

/// Starts the agent in `manage`, and waits until it is connected as an NRI plugin.
pub fn start_plugin(lab: &Lab, flags: &str) -> Result<()> {
    lab.start_agent(&format!("{MANAGE} {flags}"))?;
    wait_for_nri(lab)
}

/// Waits until NRI is up, and the runtime has finished synchronizing the plugin.
pub fn wait_for_nri(lab: &Lab) -> Result<()> {
    lab.wait_for_status("NRI is up", |status| {
        (status.sources.get(&Source::Nri) == Some(&SourceState::Up)).then_some(())
    })?;
    wait_until("containerd has synchronized the plugin", || {
        let latest =
            lab.sh("grep -i 'pinwarden.* synchroniz\\|synchronizing.*pinwarden' /var/log/containerd.log | tail -n 1")?;
        // containerd 1.7 logs only the start of that.
        Ok(!latest.contains("synchronizing") || lab.guest().parts().containerd == Containerd::V1_7)
    })?;
    lab.wait_for_next_judgement()
}

/// Makes `container` print its allowed CPUs as soon as it starts, and then sleep.
pub fn telling(container: Container) -> Container {
    container.script("grep Cpus_allowed_list /proc/self/status; exec sleep inf")
}

/// Waits for a `telling` container's first line, and returns its time and the CPUs that the container started on.
pub fn first_cpus(lab: &Lab, pod: &str, container: &str) -> Result<(jiff::Timestamp, CpuSet)> {
    let line = wait_for(&format!("{pod}/{container} has printed its CPUs"), || {
        Ok(lab.log_of(pod, container)?.lines().next().map(str::to_owned))
    })?;
    let mut words = line.split_whitespace();
    Ok((words.next().context("no time")?.parse()?, words.last().context("no CPUs")?.parse()?))
}

/// Waits for a `telling` container's first restart, and returns the CPUs that it started on. It reads only that run's
/// log, since kubelet's garbage collector may have removed the first.
pub fn restart_cpus(lab: &Lab, pod: &str, container: &str) -> Result<CpuSet> {
    wait_for(&format!("{pod}/{container} has restarted"), || {
        let log = lab.try_sh(&format!("cat /var/log/pods/default_{pod}_*/{container}/1.log"))?.stdout;
        Ok(log.split_whitespace().last().map(str::parse).transpose()?)
    })
}

/// Waits until the container holds a promise of `count` CPUs, and returns them.
pub fn wait_for_promise(lab: &Lab, pod: &str, container: &str, count: usize) -> Result<CpuSet> {
    lab.wait_for_status(&format!("{pod}/{container} holds {count} CPUs"), |status| {
        let is_wanted = |one: &&agent_engine::status::ContainerStatus| {
            (one.subject.pod.raw(), one.subject.container.raw()) == (pod, container)
        };
        let found = status.containers.iter().find(is_wanted)?;
        (found.verdict == Verdict::Held && found.promise.len() == count).then(|| found.promise.clone())
    })
}

/// Waits until the pod's `pinwarden.io/CPUsAssigned` condition has `reason`.
pub fn wait_for_condition(lab: &Lab, pod: &str, reason: &str) -> Result<()> {
    wait_until(&format!("the condition of {pod} has the reason {reason}"), || {
        let is_wanted = |one: &serde_json::Value| one["type"] == "pinwarden.io/CPUsAssigned" && one["reason"] == reason;
        Ok(list(&lab.pod(pod)?["status"]["conditions"]).iter().any(is_wanted))
    })
}

/// Waits until neither the container nor its pod has a CFS quota.
pub fn wait_for_no_quota(lab: &Lab, owner: &Running) -> Result<()> {
    wait_until(&format!("{} has no quota", owner.pod), || {
        Ok(lab.read(&owner.file("cpu.max"))?.starts_with("max")
            && lab.read(&owner.file("../cpu.max"))?.starts_with("max"))
    })
}

/// Fails if a promise overlaps another or the shared pool.
pub fn ensure_promises_are_apart(lab: &Lab) -> Result<()> {
    let status = lab.status()?;
    let mut taken = status.shared.clone();
    for container in &status.containers {
        ensure!(!taken.intersects(&container.promise), "CPUs are promised twice: {status:?}");
        taken |= &container.promise;
    }
    Ok(())
}

/// Guaranteed pod-level resources.
pub fn pod_budget(cpus: u32) -> serde_json::Value {
    let amounts = serde_json::json!({"cpu": cpus.to_string(), "memory": "256Mi"});
    serde_json::json!({"requests": amounts, "limits": amounts})
}

/// Records a pod-level resize in the state file of a frozen kubelet, as a newer one would.
pub fn stage_pod_level_grant(lab: &Lab, pod: &Running, cpus: u32) -> Result<()> {
    const ALLOCATED: &str = "/var/lib/kubelet/allocated_pods_state";
    let mut granted = allocated::decode(&lab.read(ALLOCATED)?)?;
    granted.get_mut(pod.pod_uid.as_str()).context("kubelet has no record")?.budget =
        serde_json::from_value(pod_budget(cpus))?;
    lab.write(&format!("{ALLOCATED}.new"), allocated::encode(&granted))?;
    lab.sh(&format!("mv {ALLOCATED}.new {ALLOCATED}")).map(drop)
}
