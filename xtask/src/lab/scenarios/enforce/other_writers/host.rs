//! The host's own threads and settings, a kernel that makes the agent wait, and a disk that takes nothing.

use std::time::Duration;

use agent_engine::cpu_mask;
use agent_engine::cpuset::CpuSet;
use agent_engine::status::Verdict;
use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::steps::{AsFound, mask_of};

use crate::lab::{Lab, Pod, stays_true, wait_until};

const DEFAULT_AFFINITY: &str = "/proc/irq/default_smp_affinity";

/// Proves that on an `isolcpus` node the shield moves neither host threads nor an interrupt onto isolated CPUs, and
/// that `release` restores each mask, even after another writer has cleared and set a CPU in the default IRQ affinity.
pub(super) fn shield_gives_back(lab: &Lab) -> Result<()> {
    lab.undo_later("pinwarden release > /dev/null || true");
    lab.spawn("pinned", "-p CPUAffinity=0 sleep inf")?;
    let main_thread = |unit: &str| lab.sh(&format!("systemctl show --value -p MainPID {unit}"));
    let (pinned, containerd) = (main_thread("lab-pinned")?, main_thread("containerd")?);
    // Before Linux 6.2, joining a cpuset has reset the masks that these two inherited.
    lab.sh(&format!("taskset -apc 0-5 {containerd}; taskset -apc 0-5 1"))?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    // The driver allows its receive interrupt every CPU, whatever `irqaffinity` says. Have it start on a promised one.
    let line = lab.sh("grep -l 'virtio.*-input.0' /sys/kernel/irq/*/actions | cut -d / -f 5")?;
    let affinity = format!("/proc/irq/{line}/smp_affinity_list");
    let receives_on = || anyhow::Ok(lab.read(&format!("/proc/irq/{line}/effective_affinity_list"))?.parse::<CpuSet>()?);
    lab.write(&affinity, owner.cpus.to_string())?;
    wait_until("the interrupt is on a promised CPU", || Ok(receives_on()?.is_subset(&owner.cpus)))?;
    lab.write(&affinity, "0-11")?;
    let (found, housekeeping) = (AsFound::read(lab)?, "0-5".parse::<CpuSet>()?);
    ensure!(owner.cpus.is_subset(&housekeeping), "the promise {} would narrow nothing", owner.cpus);
    lab.start_agent("--mode repair --shield host,workqueues,irqs")?;
    let rest = &housekeeping - &owner.cpus;
    let default_affinity = || cpu_mask::parse(&lab.read(DEFAULT_AFFINITY)?).context("no mask");
    wait_until("the host has been narrowed", || {
        Ok(mask_of(lab, &containerd)? == rest && mask_of(lab, "1")? == rest && default_affinity()? == rest)
    })?;
    ensure!(mask_of(lab, &pinned)?.to_string() == "0", "the unit's CPUAffinity is lost");
    wait_until("the interrupt has moved", || Ok(!receives_on()?.intersects(&owner.cpus)))?;
    ensure!(receives_on()?.is_subset(&rest), "the interrupt has moved to CPU {}", receives_on()?);

    // As CRI-O does: read the mask, clear a CPU, write it back, and later set that CPU again.
    let without = &rest - &"0".parse()?;
    for mask in [&without, &rest] {
        lab.write(DEFAULT_AFFINITY, cpu_mask::format(mask))?;
        stays_true(Duration::from_secs(12), "the other writer's value stays", || Ok(default_affinity()? == *mask))?;
    }
    lab.kill_agent()?;
    lab.pinwarden_json::<Value>("release")?;
    ensure!(receives_on()?.is_subset(&housekeeping), "the interrupt is left on CPU {}", receives_on()?);
    found.ensure_restored(lab).map(drop)
}

/// Proves that the agent goes on judging while an attach hangs, and gives up fexit when a fair server is turned off.
pub(super) fn attach_hangs(lab: &Lab) -> Result<()> {
    const RT_RUNTIME: &str = "/proc/sys/kernel/sched_rt_runtime_us";
    const FAIR_SERVER: &str = "/sys/kernel/debug/sched/fair_server/cpu5/runtime";
    lab.sh("mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug")?;
    // This kernel leaves throttling off, and the agent would start with fanotify.
    lab.undo_later(&format!("echo {} > {RT_RUNTIME}", lab.read(RT_RUNTIME)?));
    lab.write(RT_RUNTIME, "950000")?;
    lab.start_agent("")?;
    wait_until("the agent uses fexit", || Ok(lab.agent_log()?.contains("fexit gives")))?;
    let agent = lab.agent_pid()?;
    let thread = lab.sh(&format!("grep -lx attach /proc/{agent}/task/*/comm | cut -d / -f 5"))?;
    lab.spawn("hang", &format!("strace -p {thread} -e trace=bpf,close -e inject=bpf,close:delay_enter=3600s"))?;
    wait_until("strace has attached", || {
        Ok(!lab.read(&format!("/proc/{thread}/status"))?.contains("TracerPid:\t0\n"))
    })?;

    lab.run(&Pod::exclusive("owner", 2, "").annotation("pinwarden.io/stall-threshold", "100us"))?;
    lab.undo_later(&format!("echo {} > {FAIR_SERVER}", lab.read(FAIR_SERVER)?));
    lab.write(FAIR_SERVER, "0")?;
    let is_up = |source| anyhow::Ok(lab.status()?.sources.get(&source) == Some(&SourceState::Up));
    wait_until("fexit is given up", || Ok(!is_up(Source::WriteProbes)?))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.wait_for_next_judgement()?;
    ensure!(!is_up(Source::InterruptProbes)?, "no attach was held up");

    lab.sh("systemctl stop lab-hang")?;
    wait_until("the probes have attached", || Ok(is_up(Source::InterruptProbes)? && is_up(Source::WriteProbes)?))?;
    ensure!(lab.agent_log()?.contains("the fair server is off on CPU 5"), "fanotify is not in use");
    Ok(())
}

/// Proves that the agent runs with a read-only state directory, counts the records that it loses, and serves IPv6.
pub(super) fn read_only_state(lab: &Lab) -> Result<()> {
    const STATE: &str = "/var/lib/pinwarden";
    lab.start_agent("")?;
    lab.kill_agent()?;
    lab.undo_later(&format!("umount {STATE} || true; rm -f /run/pinwarden-lost-records-*"));
    lab.sh(&format!("mount --bind -o ro {STATE} {STATE}"))?;
    lab.start_agent("--listen [::]:9757")?;
    lab.run(&Pod::exclusive("owner", 2, ""))?;
    wait_until("the metrics have the owner, over IPv6", || {
        Ok(lab.sh("busybox wget -qO- 'http://[::1]:9757/metrics'")?.contains("pod=\"owner\""))
    })?;
    ensure!(lab.agent_log()?.contains("Read-only file system") && !lab.agent_log()?.contains('\u{1b}'));
    lab.stop_agent()?;
    let lost = || anyhow::Ok(lab.pinwarden_json::<Value>("report")?["lost_records"].as_u64().unwrap_or(0));
    let at_stop = lost()?;
    lab.sh(&format!("umount {STATE}"))?;
    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.stop_agent()?;
    ensure!(at_stop > 0 && lost()? == at_stop, "{at_stop} records were lost, and later {}", lost()?);
    Ok(())
}
