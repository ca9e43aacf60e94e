//! The steps that these scenarios share.

use agent_engine::cpuset::CpuSet;
use anyhow::Result;
use serde_json::Value;

use crate::lab::{Lab, Running, wait_for, wait_until};

pub(super) const ALL_CPUS: &str = "0-11";

/// Waits until the container's effective cpuset is `cpus`.
pub(super) fn wait_for_cpus(lab: &Lab, container: &Running, cpus: &CpuSet) -> Result<()> {
    wait_until(&format!("{} has CPUs {cpus}", container.pod), || Ok(lab.effective(&container.cgroup)? == *cpus))
}

/// Waits until `owner` has `count` CPUs and `neighbour` has all the others.
pub(super) fn wait_for_split(lab: &Lab, owner: &Running, count: usize, neighbour: &Running) -> Result<CpuSet> {
    let all: CpuSet = ALL_CPUS.parse()?;
    wait_for(&format!("{} has {count} CPUs and {} the rest", owner.pod, neighbour.pod), || {
        let cpus = lab.effective(&owner.cgroup)?;
        Ok((cpus.len() == count && lab.effective(&neighbour.cgroup)? == &all - &cpus).then_some(cpus))
    })
}

/// The messages of the Events with this reason on the container's pod.
pub(super) fn events(lab: &Lab, container: &Running, reason: &str) -> Result<Vec<String>> {
    let selector = format!("--field-selector=involvedObject.uid={},reason={reason}", container.pod_uid);
    Ok(list(&lab.get(&["events", &selector])?["items"]).iter().map(|event| event["message"].to_string()).collect())
}

/// Waits until the container's pod has an Event with `reason` whose message contains `words`.
pub(super) fn wait_for_event(lab: &Lab, container: &Running, reason: &str, words: &str) -> Result<()> {
    wait_until(&format!("{} has an Event {reason} that says {words:?}", container.pod), || {
        Ok(events(lab, container, reason)?.iter().any(|message| message.contains(words)))
    })
}

/// Runs `kubectl annotate` with `change`: `KEY=VALUE` to set, or `KEY-` to remove.
pub fn annotate(lab: &Lab, pod: &str, change: &str) -> Result<()> {
    lab.kubectl(&["annotate", "pod", pod, "--overwrite", change]).map(drop)
}

/// The container's `AllowedCPUs`, which systemd would write to its cpuset on a reload.
pub(super) fn allowed_cpus(lab: &Lab, container: &Running) -> Result<CpuSet> {
    Ok(lab.sh(&format!("systemctl show --value -p AllowedCPUs {}", container.scope()))?.replace(' ', ",").parse()?)
}

/// Kills the container, and waits for its next run.
pub fn crash(lab: &Lab, container: &Running) -> Result<Running> {
    lab.write(&container.file("cgroup.kill"), "1")?;
    wait_for("the container has restarted", || {
        Ok(Some(lab.container(&container.pod, "app")?).filter(|next| next.id != container.id))
    })
}

/// The elements of a JSON array; none for any other value.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
