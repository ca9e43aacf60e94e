//! The modes that change cpusets, and the journal.

mod clock;
mod eviction;
mod journal;
mod manage;
mod repair;
mod stops;

use agent_engine::cpuset::CpuSet;
use anyhow::Result;
use serde_json::Value;

use crate::lab::{Guest, Kubelet, Lab, Running, Scenario, wait_for, wait_until};

/// With kubelet's own reconcile period, so that whatever happens at once is not kubelet's doing.
const UNHURRIED: Kubelet = Kubelet::STATIC.extra("cpuManagerReconcilePeriod: 10s");
const ALL_CPUS: &str = "0-11";

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("journal-outlives-the-agent", journal::outlives_the_agent),
    Scenario::new("journal-keeps-every-writer", journal::keeps_every_writer).kubelet(Kubelet::NONE),
    Scenario::new("clock-stepped-between-runs", clock::between_runs),
    Scenario::new("clock-stepped-under-the-agent", clock::under_the_agent),
    Scenario::new("repair-mends", repair::mends),
    Scenario::new("repair-holds-back", repair::holds_back),
    Scenario::new("repair-ordinary-events", repair::ordinary_events),
    Scenario::new("repair-eviction-time", eviction::benchmark).kubelet(UNHURRIED),
    Scenario::new("repair-v1", repair::on_cgroup_v1).on(Guest::CgroupV1),
    Scenario::new("manage-resizes", manage::resizes).kubelet(Kubelet::NONE),
    Scenario::new("manage-survives", manage::survives).kubelet(Kubelet::NONE),
    Scenario::new("manage-stopped-at-each-write", stops::at_each_write).kubelet(Kubelet::NONE),
];

fn wait_for_cpus(lab: &Lab, container: &Running, cpus: &CpuSet) -> Result<()> {
    wait_until(&format!("{} has CPUs {cpus}", container.pod), || Ok(lab.effective(&container.cgroup)? == *cpus))
}

/// Waits until `owner` has `count` CPUs and `neighbour` has all the others.
fn wait_for_split(lab: &Lab, owner: &Running, count: usize, neighbour: &Running) -> Result<CpuSet> {
    let all: CpuSet = ALL_CPUS.parse()?;
    wait_for(&format!("{} has {count} CPUs and {} the rest", owner.pod, neighbour.pod), || {
        let cpus = lab.effective(&owner.cgroup)?;
        Ok((cpus.len() == count && lab.effective(&neighbour.cgroup)? == &all - &cpus).then_some(cpus))
    })
}

/// The messages of the Events with this reason on the container's pod.
fn events(lab: &Lab, container: &Running, reason: &str) -> Result<Vec<String>> {
    let selector = format!("--field-selector=involvedObject.uid={},reason={reason}", container.pod_uid);
    Ok(list(&lab.get(&["events", &selector])?["items"]).iter().map(|event| event["message"].to_string()).collect())
}

fn wait_for_event(lab: &Lab, container: &Running, reason: &str, words: &str) -> Result<()> {
    wait_until(&format!("{} has an Event {reason} that says {words:?}", container.pod), || {
        Ok(events(lab, container, reason)?.iter().any(|message| message.contains(words)))
    })
}

fn annotate(lab: &Lab, pod: &str, change: &str) -> Result<()> {
    lab.kubectl(&["annotate", "pod", pod, "--overwrite", change]).map(drop)
}

/// The CPUs that systemd would write on a reload.
fn allowed_cpus(lab: &Lab, container: &Running) -> Result<CpuSet> {
    Ok(lab.sh(&format!("systemctl show --value -p AllowedCPUs {}", container.scope()))?.replace(' ', ",").parse()?)
}

/// Kills the container, and waits for its next run.
fn crash(lab: &Lab, container: &Running) -> Result<Running> {
    lab.write(&container.file("cgroup.kill"), "1")?;
    wait_for("the container has restarted", || {
        Ok(Some(lab.container(&container.pod, "app")?).filter(|next| next.id != container.id))
    })
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
