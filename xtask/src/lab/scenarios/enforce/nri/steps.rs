//! The steps that these scenarios share.

use agent_engine::cpuset::CpuSet;
use agent_engine::status::Verdict;
use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};

use crate::lab::scenarios::enforce::manage::MANAGE;
use crate::lab::scenarios::enforce::steps::list;
use crate::lab::{Container, Lab, Running, wait_for, wait_until};

pub(super) fn start_plugin(lab: &Lab, flags: &str) -> Result<()> {
    lab.start_agent(&format!("{MANAGE} {flags}"))?;
    wait_for_nri(lab)
}

/// Also waits for the runtime to apply the agent's first answer, which can undo a direct write for a moment.
pub(super) fn wait_for_nri(lab: &Lab) -> Result<()> {
    lab.wait_for_status("NRI is up", |status| {
        (status.sources.get(&Source::Nri) == Some(&SourceState::Up)).then_some(())
    })?;
    wait_until("containerd has applied the agent's corrections", || {
        let latest =
            lab.sh("grep 'pinwarden.* synchronized\\|synchronizing.*pinwarden' /var/log/containerd.log | tail -n 1")?;
        Ok(latest.contains("connected and synchronized"))
    })?;
    lab.wait_for_next_judgement()
}

/// It prints its CPUs as it starts, and waits for nothing.
pub(super) fn telling(container: Container) -> Container {
    container.script("grep Cpus_allowed_list /proc/self/status; exec sleep inf")
}

/// What a `telling` container printed, and when.
pub(super) fn first_cpus(lab: &Lab, pod: &str, container: &str) -> Result<(jiff::Timestamp, CpuSet)> {
    let line = wait_for(&format!("{pod}/{container} has printed its CPUs"), || {
        Ok(lab.log_of(pod, container)?.lines().next().map(str::to_owned))
    })?;
    let mut words = line.split_whitespace();
    Ok((words.next().context("no time")?.parse()?, words.last().context("no CPUs")?.parse()?))
}

pub(super) fn wait_for_promise(lab: &Lab, pod: &str, container: &str, count: usize) -> Result<CpuSet> {
    lab.wait_for_status(&format!("{pod}/{container} holds {count} CPUs"), |status| {
        let is_it = |one: &&agent_engine::status::ContainerStatus| {
            (one.subject.pod.raw(), one.subject.container.raw()) == (pod, container)
        };
        let found = status.containers.iter().find(is_it)?;
        (found.verdict == Verdict::Held && found.promise.len() == count).then(|| found.promise.clone())
    })
}

pub(super) fn wait_for_condition(lab: &Lab, pod: &str, reason: &str) -> Result<()> {
    wait_until(&format!("the condition of {pod} has the reason {reason}"), || {
        let is_it = |one: &serde_json::Value| one["type"] == "pinwarden.io/CPUsAssigned" && one["reason"] == reason;
        Ok(list(&lab.pod(pod)?["status"]["conditions"]).iter().any(is_it))
    })
}

/// Neither the container nor its pod has a CFS quota.
pub(super) fn wait_for_no_quota(lab: &Lab, owner: &Running) -> Result<()> {
    wait_until(&format!("{} has no quota", owner.pod), || {
        Ok(lab.read(&owner.file("cpu.max"))?.starts_with("max")
            && lab.read(&owner.file("../cpu.max"))?.starts_with("max"))
    })
}

pub(super) fn ensure_promises_are_apart(lab: &Lab) -> Result<()> {
    let status = lab.status()?;
    let mut taken = status.shared.clone();
    for container in &status.containers {
        ensure!(!taken.intersects(&container.promise), "CPUs are promised twice: {status:?}");
        taken |= &container.promise;
    }
    Ok(())
}
