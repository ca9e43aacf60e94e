//! Lost pins, starved kernel work and migrations.

use agent_engine::account::{Migration, MigrationReason};
use agent_engine::status::FindingKind::{KernelWorkStarved, ThreadPinsLost};
use agent_engine::status::Verdict;
use anyhow::{Result, ensure};
use serde_json::Value;

use super::faults::{Poller, start_agent};
use crate::lab::scenarios::stalls::steps::ensure_prints;
use crate::lab::{Lab, Pod, wait_for, wait_until};

/// Proves that a thread's lost pin is reported with its cause, and so is a kworker that starves behind a poller.
pub(super) fn pins_and_starved_work(lab: &Lab) -> Result<()> {
    let Poller { pod, cpu, tid, .. } = Poller::run(lab, "owner", 1)?;
    lab.run(&Pod::exclusive("restless", 2, "--threads 1 --spread --repin"))?;
    start_agent(lab, "", &["owner", "restless"])?;
    lab.sh("sleep 8")?;
    lab.ensure_no_violation()?;

    lab.sh(&format!("taskset -pc {} {tid}", pod.cpus))?;
    let finding = lab.wait_for_finding("owner", ThreadPinsLost)?;
    ensure!(finding.cause.as_ref().is_some_and(|cause| cause.comm.raw() == "taskset"), "{finding:?}");
    ensure_prints(
        lab,
        "explain default/owner --verbose",
        &["is broken", &format!("poller (tid {tid}) had pinned itself to CPU {cpu}")],
    )?;
    lab.sh(&format!("taskset -pc {cpu} {tid}"))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;

    // Work that somebody waits for, behind a poller that never yields.
    lab.sh(&format!("chrt -f -p 1 {tid}"))?;
    lab.undo_later(&format!("chrt -o -p 0 {tid} || true"));
    lab.spawn("refresh", "sysctl vm.stat_refresh=1")?;
    let message = lab.wait_for_finding("owner", KernelWorkStarved)?.message;
    let words = ["kworker/", "behind poller", "refresh_vm_stats, queued by sysctl"];
    ensure!(words.iter().all(|word| message.raw().contains(word)), "{message}");
    lab.sh(&format!("chrt -o -p 0 {tid}"))?;
    wait_until("the work has run", || Ok(lab.status()?.findings.iter().all(|one| one.kind != KernelWorkStarved)))?;

    // Hotplug erases a mask for good.
    let online = format!("/sys/devices/system/cpu/cpu{cpu}/online");
    lab.undo_later(&format!("echo 1 > {online}"));
    lab.sh(&format!("echo 0 > {online}; sleep 1; echo 1 > {online}"))?;
    let mask = lab.sh(&format!("taskset -pc {tid}"))?;
    if !mask.ends_with(&format!(" {cpu}")) {
        lab.wait_for_finding("owner", ThreadPinsLost)?;
    }
    ensure!(
        lab.status()?.findings.iter().all(|one| one.kind != ThreadPinsLost || one.subject.pod.raw() == "owner"),
        "the pod that pins itself is blamed"
    );
    Ok(())
}

/// Proves that migrations are listed with their reasons: the balancer, a wake-up or a change of affinity.
pub(super) fn migrations(lab: &Lab) -> Result<()> {
    let owner = lab.run(&Pod::exclusive("owner", 2, "--threads 4 --duty 60 --name worker"))?;
    lab.run(&Pod::exclusive("restless", 2, "--threads 1 --spread --repin"))?;
    start_agent(lab, "", &["owner", "restless"])?;
    let listed = |pod: &str| -> Result<Vec<Migration>> {
        Ok(serde_json::from_value(
            lab.pinwarden_json::<Value>(&format!("explain default/{pod}"))?["migrations"].take(),
        )?)
    };
    for (pod, reason) in [
        ("owner", MigrationReason::Balancer),
        ("owner", MigrationReason::WakeUp),
        ("restless", MigrationReason::Affinity),
    ] {
        wait_for(&format!("a thread is moved by {reason}"), || {
            Ok(listed(pod)?.into_iter().find(|one| one.reason == reason))
        })?;
    }
    let is_sound = |one: &Migration| {
        one.comm.raw() == "worker"
            && one.from != one.to
            && owner.cpus.contains(one.to)
            && one.reason != MigrationReason::Affinity
    };
    ensure!(listed("owner")?.iter().all(is_sound), "{:?}", listed("owner")?);
    ensure_prints(lab, "explain default/restless --verbose", &["by a changed mask or cpuset"])?;
    ensure!(
        lab.pinwarden("stalls default/owner --output trace")?.stdout.contains("worker migrated from CPU"),
        "the trace has none"
    );
    lab.ensure_no_violation()
}
