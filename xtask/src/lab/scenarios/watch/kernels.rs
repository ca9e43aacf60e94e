//! Nodes on which the probes must work in another way: with no fexit, no ring buffer, or other process IDs.

use agent_engine::status::FindingKind::{Intrusion, Overlap};
use agent_engine::status::Verdict;
use anyhow::{Result, ensure};

use super::writers::names_a_writer;
use super::{ALL_CPUS, blames, intrude, owner, tasks, wait_for_blame, write_cpuset_as};
use crate::lab::scenarios::probes::probe_check::{PROBE_CHECK, install_probe_check};
use crate::lab::{Guest, Kubelet, Lab, Pod, Scenario, wait_until};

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

/// Proves that fanotify names a cpuset's writer on cgroup v1.
fn on_cgroup_v1(lab: &Lab) -> Result<()> {
    lab.start_agent("--write-probe fanotify")?;
    let owner = lab.run(&owner(""))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    names_a_writer(lab, &owner)?;
    lab.stop_agent()
}

/// Proves that events use the queue map if the ring buffer's lock can sleep. Debian's cannot, so the BTF is patched.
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

/// Proves that a drift, an overlap and an intrusion get their culprits, with all probes up. The log must name `method`.
fn catches_faults(lab: &Lab, flags: &str, method: &str) -> Result<()> {
    lab.start_agent(flags)?;
    wait_until(&format!("the agent's log says {method:?}"), || Ok(lab.agent_log()?.contains(method)))?;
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
        .filter(|line| lab.guest() != Guest::LockedDown || !line.contains("affinity_probes"))
        .count();
    ensure!(down == 0, "some probes are down: {:?}", lab.status()?);
    lab.sh("systemctl stop lab-intruder").map(drop)
}
