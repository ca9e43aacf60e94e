//! The shield, with the real systemd, kernel and irqbalance.

use std::time::Duration;

use agent_engine::cpu_mask;
use agent_engine::cpuset::CpuSet;
use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Context, Result, ensure};

use super::manage::MANAGE;
use super::steps::ALL_CPUS;
use crate::lab::{Lab, Pod, stays_true, wait_for, wait_until};

const WORKQUEUES: &str = "/sys/devices/virtual/workqueue/cpumask";
const SYSTEM: &str = "/sys/fs/cgroup/system.slice";
const SETTINGS: &str = "cat /sys/devices/virtual/workqueue/cpumask /proc/irq/default_smp_affinity /proc/irq/*/smp_affinity_list \
                        /sys/fs/cgroup/*.s*/cpuset.cpus.effective; systemctl show -p AllowedCPUs system.slice init.scope";

/// Proves that the shield keeps host services, workqueues and IRQs off a resized promise, and `release` restores them.
pub fn follows_a_resize(lab: &Lab) -> Result<()> {
    lab.undo_later(&format!("pinwarden release > /dev/null || true; echo fff > {WORKQUEUES}"));
    // An operator's own mask, which the shield must never widen.
    lab.write(WORKQUEUES, "7ff")?;
    lab.start_agent(MANAGE)?;
    let before = lab.sh(SETTINGS)?;
    lab.run(&Pod::exclusive("owner", 2, ""))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    let hog = || lab.spawn("hog", "lab-guest work --threads 12 --duty 30");
    hog()?;
    wait_until("with no shield the hog takes promised CPUs", || Ok(taken_by_hog(lab)? > Duration::from_millis(100)))?;
    lab.stop_agent()?;

    let shielded = format!("{MANAGE} --shield host,workqueues,irqs");
    lab.start_agent(&shielded)?;
    for count in [2, 4, 2] {
        lab.resize("owner", count)?;
        let promise = lab.wait_for_status(&format!("it has {count} CPUs"), |status| {
            status
                .containers
                .into_iter()
                .find(|one| one.promise.len() == count && one.verdict == Verdict::Held)
                .map(|one| one.promise)
        })?;
        let (rest, line) = (&ALL_CPUS.parse::<CpuSet>()? - &promise, network_irq(lab)?);
        wait_until("all three have followed", || {
            let irq: CpuSet = lab.read(&format!("/proc/irq/{line}/smp_affinity_list"))?.parse()?;
            Ok(lab.effective(SYSTEM)? == rest
                && irq == rest
                && cpu_mask::parse(&lab.read(WORKQUEUES)?) == Some(&rest - &"11".parse()?))
        })?;
        lab.sh("systemctl daemon-reload")?;
        let since = lab.status()?.at;
        lab.wait_for_status("the agent has counted what came before", |status| {
            (status.at > since + Duration::from_secs(2)).then_some(())
        })?;
        let taken = taken_by_hog(lab)?;
        stays_true(Duration::from_secs(8), "the hog takes nothing", || Ok(taken_by_hog(lab)? == taken))?;
    }
    lab.sh("systemctl is-active lab-hog; systemctl stop lab-hog")?;
    let incomplete = lab.wait_for_finding("", FindingKind::ShieldIncomplete)?;
    ensure!(incomplete.message.raw().contains("nvme0q"), "the disk's managed interrupts are not named: {incomplete:?}");

    lab.kill_agent()?;
    lab.start_agent(&shielded)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.kill_agent()?;
    let released = lab.pinwarden("release")?;
    ensure!(released.code == 0 && released.stdout.contains("the shield gave back"), "{released:?}");
    let after = lab.sh(SETTINGS)?;
    ensure!(after == before, "it was\n{before}\nand is\n{after}");
    Ok(())
}

/// Proves that the shield bans promised CPUs through irqbalance, and yields to a rival writer of the workqueue mask.
pub fn with_irqbalance(lab: &Lab) -> Result<()> {
    lab.undo_later("pinwarden release > /dev/null || true; for irq in /proc/irq/*/; do echo 0-11 > $irq/smp_affinity_list || true; done");
    lab.sh("mkdir -p /run/irqbalance")?;
    lab.spawn("irqbalance", "-E IRQBALANCE_BANNED_CPULIST=11 irqbalance --foreground --interval 2")?;
    let owner = lab.run(&Pod::exclusive("owner", 6, ""))?;
    ensure!(lab.pinwarden("doctor")?.stdout.contains("are not banned to it"), "doctor does not see irqbalance");
    lab.start_agent("--mode repair --shield irqs,workqueues")?;
    let says = |words: &str| Ok(lab.pinwarden("doctor")?.stdout.contains(words));
    wait_until("irqbalance has the ban", || says("all are banned to it"))?;
    let affinity = format!("/proc/irq/{}/smp_affinity_list", network_irq(lab)?);
    wait_until("it has moved the interrupt", || Ok(!lab.read(&affinity)?.parse::<CpuSet>()?.intersects(&owner.cpus)))?;
    let store = lab.read("/var/lib/pinwarden/shield.json")?;
    ensure!(store.contains(r#""irqbalance","original":"0-10""#) && !store.contains(r#"{"irq":"#), "{store}");

    lab.spawn("rival", &format!("sh -c 'while sleep 1; do echo fff > {WORKQUEUES}; done'"))?;
    let is_contested = |one: &agent_engine::status::Finding| one.kind == FindingKind::ShieldContested;
    crate::lab::wait_until_within(Duration::from_mins(2), "the shield gives way", || {
        Ok(lab.status()?.findings.iter().any(is_contested))
    })?;
    lab.delete("owner")?;
    wait_for("all is given back", || Ok(lab.read("/var/lib/pinwarden/shield.json").err()))?;
    lab.ensure_no_violation()
}

/// The IRQ number of the guest's network input queue.
fn network_irq(lab: &Lab) -> Result<String> {
    lab.sh("grep -l -e -input.0 /sys/kernel/irq/*/actions | cut -d / -f 5")
}

/// The time that `lab-hog.service` has run on the owner's promised CPUs.
fn taken_by_hog(lab: &Lab) -> Result<Duration> {
    let owner = lab.status()?.containers.pop().context("there is no owner")?;
    Ok(owner
        .effect
        .noise
        .iter()
        .filter(|share| share.name.raw().contains("lab-hog"))
        .map(|share| share.tally.time)
        .sum())
}
