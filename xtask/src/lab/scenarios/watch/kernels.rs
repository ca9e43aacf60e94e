//! Nodes on which the probes must work in another way: with no fexit, no ring buffer, or other process IDs.

use agent_engine::status::FindingKind::{CpusetDrift, Intrusion, Overlap};
use agent_engine::status::Verdict;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{ALL_CPUS, blames, intrude, owner, tasks, wait_for_blame, write_cpuset_as};
use crate::lab::scenarios::probes::probe_check::{PROBE_CHECK, install_probe_check};
use crate::lab::{Guest, Kubelet, Lab, Pod, Running, Scenario, wait_until};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("kernel-with-fanotify", |lab| catches_faults(lab, "--write-probe fanotify", "fanotify")),
    Scenario::new("kernel-v1-with-fanotify", on_cgroup_v1).on(Guest::CgroupV1),
    Scenario::new("kernel-whose-ring-sleeps", ring_sleeps).on(Guest::Realtime).kubelet(Kubelet::STATIC.reserved("0-5")),
    Scenario::new("kernel-locked-down", |lab| catches_faults(lab, "", "lockdown")).on(Guest::LockedDown),
    Scenario::new("kernel-locked-down-moved-process", tasks::moved_process).on(Guest::LockedDown),
    Scenario::new("kernel-of-a-nested-node", |lab| catches_faults(lab, "", "fexit")).on(Guest::Nested),
    Scenario::new("kernel-of-a-nested-node-with-fanotify", |lab| {
        catches_faults(lab, "--write-probe fanotify", "fanotify")
    })
    .on(Guest::Nested),
    Scenario::new("kernel-of-a-nested-node-moved-process", tasks::moved_process).on(Guest::Nested),
];

fn on_cgroup_v1(lab: &Lab) -> Result<()> {
    lab.start_agent("--write-probe fanotify")?;
    let owner = lab.run(&owner(""))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    names_a_writer(lab, &owner)?;
    lab.stop_agent()
}

/// Debian's kernels have the raw lock, so the agent is shown BTF that says otherwise.
fn ring_sleeps(lab: &Lab) -> Result<()> {
    const BTF: &str = "/sys/kernel/btf/vmlinux";
    install_probe_check(lab)?;
    lab.undo_later(&format!("umount {BTF}"));
    lab.sh(&format!("{PROBE_CHECK} btf-with-sleeping-ring > /tmp/vmlinux; mount --bind /tmp/vmlinux {BTF}"))?;
    catches_faults(lab, "", "can sleep")?;
    let queue = lab.sh("bpftool map show name QUEUE")?;
    ensure!(!queue.contains("max_entries 1 "), "events do not go through the queue: {queue}");
    Ok(())
}

/// A promise is held, a drift has its writer, and an intruder has its process ID, with every source up.
fn catches_faults(lab: &Lab, flags: &str, way: &str) -> Result<()> {
    lab.start_agent(flags)?;
    wait_until(&format!("the agent's log says {way:?}"), || Ok(lab.agent_log()?.contains(way)))?;
    let [owner, neighbour] = lab.run_all([owner(""), Pod::shared("neighbour", "")])?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.ensure_no_violation()?;
    names_a_writer(lab, &owner)?;

    write_cpuset_as(lab, "widener", &neighbour, ALL_CPUS)?;
    wait_for_blame(lab, Overlap, |overlap| blames(overlap, "widener"))?;
    intrude(lab, &neighbour, owner.cpu()?, "--duty 20 --name busybody")?;
    let intrusion = lab.wait_for_finding("owner", Intrusion)?;
    ensure!(intrusion.message.raw().contains("neighbour"), "the intruder is not named: {intrusion:?}");
    let down = lab
        .metrics()?
        .series("pinwarden_source_up", &[])
        .filter(|line| line.contains("probes") && line.ends_with(" 0"))
        .count();
    ensure!(down == 0, "some probes are down: {:?}", lab.status()?);
    lab.sh("systemctl stop lab-intruder").map(drop)
}

/// The writer exits at once, and must still be named, by the ID that it had on the node.
pub(super) fn names_a_writer(lab: &Lab, owner: &Running) -> Result<()> {
    let script = format!("echo $$$$ > /tmp/writer; echo 0,{} > {}", owner.cpus, owner.file("cpuset.cpus"));
    super::run_as(lab, "tuner", &script)?;
    let pid = lab.read("/tmp/writer")?;
    let drift =
        wait_for_blame(lab, CpusetDrift, |drift| drift.cause.as_ref().is_some_and(|cause| cause.comm.raw() == "sh"))?;
    ensure!(drift.cause.as_ref().is_some_and(|cause| cause.pid.to_string() == pid), "the writer was {pid}: {drift:?}");
    ensure!(lab.guest().has_cgroup_v1() || blames(&drift, "tuner"), "the unit is not named: {drift:?}");
    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    lab.wait_for_verdict(&owner.pod, Verdict::Held).map(drop)
}

/// Runs `doctor`, which must end and say that writers are named in this way.
pub(super) fn ensure_way_is(lab: &Lab, way: &str) -> Result<()> {
    let diagnosis: Value = lab.pinwarden_json("doctor")?;
    let mut checks = diagnosis["checks"].as_array().into_iter().flatten();
    let check = checks.find(|check| check["name"] == "write_probes").context("doctor has no write_probes")?;
    ensure!(check["detail"].as_str().is_some_and(|detail| detail.starts_with(way)), "{check}");
    Ok(())
}
