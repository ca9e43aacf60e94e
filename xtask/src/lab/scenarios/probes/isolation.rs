//! The agent neither runs on a promised CPU nor interrupts one. The evidence is from ftrace, not the agent's probes.

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Context, Result, ensure};

use crate::lab::{Lab, Pod, Running};

const TRACE: &str = "/sys/kernel/tracing/instances/isolation";

/// Proves that the agent neither runs on nor sends an IPI to a promised CPU, as promises come and go.
pub fn the_agent_leaves_promised_cpus_alone(lab: &Lab) -> Result<()> {
    let busy = |name, cpus| Pod::exclusive(name, cpus, &format!("--threads {cpus} --spread --duty 5"));
    let first = lab.run(&busy("first", 4))?;
    lab.start_agent("")?;
    lab.wait_for_verdict("first", Verdict::Held)?;
    trace_agent(lab)?;

    let second = lab.run(&busy("second", 6))?;
    lab.wait_for_verdict("second", Verdict::Held)?;
    ensure_untouched(lab, &first.cpus)?;

    exercise(lab, &first)?;
    ensure_untouched(lab, &(&first.cpus | &second.cpus))?;

    lab.delete("first")?;
    let third = lab.run(&busy("third", 2))?;
    lab.wait_for_verdict("third", Verdict::Held)?;
    ensure_untouched(lab, &second.cpus)?;
    exercise(lab, &third)?;
    ensure_untouched(lab, &(&second.cpus | &third.cpus))
}

/// Records each switch to or from the agent's threads, present and future, and each interrupt that they send.
fn trace_agent(lab: &Lab) -> Result<()> {
    let pid = lab.agent_pid()?;
    lab.undo_later(&format!("rmdir {TRACE}"));
    lab.sh(&format!(
        "[ -d /sys/kernel/tracing/instances ] || mount -t tracefs tracefs /sys/kernel/tracing
         mkdir {TRACE}; cd {TRACE}
         echo 1 > options/event-fork; ls /proc/{pid}/task > set_event_pid
         for event in sched/sched_switch ipi/ipi_send_cpu ipi/ipi_send_cpumask; do echo 1 > events/$event/enable; done"
    ))
    .map(drop)
}

/// Makes the agent do all that it does: judge a fault, write its journal, and answer its clients.
fn exercise(lab: &Lab, owner: &Running) -> Result<()> {
    lab.write(&owner.file("cpuset.cpus"), owner.cpus.first().context("no CPUs")?.to_string())?;
    lab.wait_for_finding(&owner.pod, FindingKind::CpusetDrift)?;
    lab.metrics()?;
    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    lab.wait_for_verdict(&owner.pod, Verdict::Held).map(drop)
}

/// Fails if the trace since the last call shows the agent running on or interrupting a `promised` CPU.
fn ensure_untouched(lab: &Lab, promised: &CpuSet) -> Result<()> {
    let trace = lab.sh(&format!("cd {TRACE}; grep -v '^#' trace; : > trace"))?;
    ensure!(trace.contains("sched_switch"), "ftrace did not see the agent run at all");
    for line in trace.lines() {
        let touched = touched_cpus(line).with_context(|| format!("cannot read the trace line {line}"))?;
        ensure!(!touched.intersects(promised), "CPUs {promised} are promised, and yet: {line}");
    }
    Ok(())
}

/// The CPU that an ftrace record was made on, and the CPUs that it sends an IPI to. IPIs sent from an interrupt or to
/// wake a task are left out, since the agent does not choose them.
fn touched_cpus(line: &str) -> Option<CpuSet> {
    let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name));
    let mut cpus =
        CpuSet::from(line.split_once(" [")?.1.split_once(']')?.0.parse::<u32>().ok().map(Cpu::try_from)?.ok()?);
    // Flags such as `d.h1.`: in an interrupt, the agent only happens to be the current task.
    let in_interrupt = line.split_once("] ")?.1.chars().nth(2)? != '.';
    // The agent does not choose the CPU of a task that it wakes, such as the log's reader; that task is `noise`.
    let wakes_another = field("callback=") == Some("0x0") || line.contains("ttwu_queue_wakelist");
    if in_interrupt || wakes_another {
        return Some(cpus);
    }
    if let Some(cpu) = field("cpu=") {
        cpus.insert(cpu.parse().ok()?);
    }
    if let Some(mask) = field("cpumask=") {
        let bits = u32::from_str_radix(mask.rsplit(',').next()?, 16).ok()?;
        cpus |= &(0..u32::BITS)
            .filter(|bit| bits >> bit & 1 != 0)
            .filter_map(|bit| Cpu::try_from(bit).ok())
            .collect::<CpuSet>();
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_touches_its_own_cpu_and_those_it_interrupts() {
        for (record, cpus) in [
            ("[003] d..2. 9.1: sched_switch: prev_comm=pinwarden prev_pid=5", "3"),
            ("[000] ...1. 9.1: ipi_send_cpu: cpu=7 callsite=smp_call+0x1 callback=aperfmperf+0x0", "0,7"),
            (
                "[000] ...1. 9.1: ipi_send_cpumask: cpumask=00000000,00000030 callsite=on_each+0x1 callback=tlb+0x0",
                "0,4-5",
            ),
            ("[000] d..3. 9.1: ipi_send_cpu: cpu=7 callsite=wakeup_preempt+0x1 callback=0x0", "0"),
            ("[001] d.h1. 9.1: ipi_send_cpu: cpu=7 callsite=kick_ilb+0x1 callback=nohz_csd_func+0x0", "1"),
        ] {
            assert_eq!(touched_cpus(&format!("runc:[2:INIT]-5 {record}")), cpus.parse().ok(), "{record}");
        }
    }
}
