//! Counts the IPIs that reach a poller on a `nohz_full` CPU, while the agent starts, runs, answers and stops.

use std::fmt::Write;
use std::time::{Duration, Instant};

use agent_engine::cpuset::Cpu;
use agent_engine::status::Verdict;
use anyhow::{Result, ensure};

use crate::lab::{Lab, Pod};

const RUN: Duration = Duration::from_mins(10);
/// The kernel frees what a program held some time after it ends.
const AFTERMATH: Duration = Duration::from_secs(5);
const TRACE: &str = "/sys/kernel/tracing/instances/interrupts";
const FLAGS: &str = "--query-port 9758";
const COMMANDS: [&str; 8] = [
    "status",
    "explain default/owner",
    "stalls default/owner",
    "report",
    "plan default/owner --cpus 4",
    "snapshot",
    "check --duration 1s",
    "doctor",
];

struct Counter<'a> {
    lab: &'a Lab,
    cpu: Cpu,
    figures: String,
}

impl Counter<'_> {
    /// The CPU's function call, rescheduling, TLB and IRQ work interrupts, whoever sent them.
    fn total(&self) -> Result<u64> {
        let column = self.cpu.number() + 2;
        let script = format!("awk '/^ *(CAL|RES|TLB|IWI):/ {{ n += ${column} }} END {{ print n }}' /proc/interrupts");
        Ok(self.lab.sh(&script)?.parse()?)
    }

    /// Counts the IPIs during `action`, and saves who sent them. It leaves out the restarts of the tick by the kernel's
    /// timer and RCU threads, which come with no agent too; the figures have their rate.
    fn during(&mut self, what: &str, action: impl FnOnce() -> Result<()>) -> Result<usize> {
        let (began, before) = (Instant::now(), self.total()?);
        action()?;
        std::thread::sleep(AFTERMATH);
        let (total, seconds) = (self.total()? - before, began.elapsed().as_secs());
        let senders = self.lab.sh(&format!("cd {TRACE}; grep -v '^#' trace || true; : > trace"))?;
        let is_kernels_own = |line: &str| {
            ["ktimers/", "rcuc/"].iter().any(|thread| line.trim_start().starts_with(thread))
                && line.contains("callsite=irq_work_queue")
        };
        let count = senders.lines().filter(|line| !is_kernels_own(line)).count();
        std::fs::write(self.lab.logs().join(format!("{}.trace", what.replace([' ', '/'], "-"))), senders)?;
        writeln!(self.figures, "{what}: {count}; with the kernel's own, {total} in {seconds} s")?;
        std::fs::write(self.lab.logs().join("figures.txt"), &self.figures)?;
        Ok(count)
    }
}

/// Proves that a running agent and the commands beside it, except `stalls --trace`, send no IPI to a promised CPU. Also
/// counts the IPIs of tracing and of starting and stopping the agent.
pub fn none_while_it_runs(lab: &Lab) -> Result<()> {
    let owner = lab.run(&Pod::exclusive("owner", 2, "--threads 1 --spread"))?;
    let cpu = owner.cpu()?;
    lab.stop_proactive_compaction()?;
    lab.undo_later(&format!("rmdir {TRACE}"));
    lab.sh(&format!(
        "[ -d /sys/kernel/tracing/instances ] || mount -t tracefs tracefs /sys/kernel/tracing
         mkdir {TRACE}; cd {TRACE}/events/ipi
         echo 'cpu == {cpu}' > ipi_send_cpu/filter; echo 'cpumask & CPUS{{{cpu}}}' > ipi_send_cpumask/filter
         echo 1 | tee ipi_send_cpu/enable ipi_send_cpumask/enable"
    ))?;
    let mut counter = Counter { lab, cpu, figures: String::new() };
    let start = || lab.start_agent(FLAGS).and_then(|()| lab.wait_for_verdict("owner", Verdict::Held)).map(drop);
    let run = |command: &str| {
        let output = lab.pinwarden(command)?;
        ensure!(output.code != 2 && !output.stdout.is_empty(), "`{command}`: {output:?}");
        Ok(())
    };

    counter.during("no agent", || lab.sh("sleep 25").map(drop))?;
    counter.during("check, with no agent", || run("check --duration 1s"))?;
    counter.during("doctor, with no agent", || run("doctor"))?;
    ensure!(counter.during("a start", start)? > 0, "attaching the probes went uncounted");
    let mut beside_it = counter.during("running, with scrapes and queries", || {
        let began = Instant::now();
        while began.elapsed() < RUN {
            lab.metrics()?;
            for query in ["doctor", "report?since=1h", "explain?namespace=default&pod=owner&since=1h"] {
                lab.sh(&format!("busybox wget -q -O /dev/null 'http://127.0.0.1:9758/v1/{query}'"))?;
            }
            lab.status()?;
            std::thread::sleep(Duration::from_secs(15));
        }
        Ok(())
    })?;
    for command in COMMANDS {
        beside_it += counter.during(command, || run(command))?;
    }
    counter.during("stalls --trace 2s", || run("stalls default/owner --trace 2s"))?;
    counter.during("an upgrade", || lab.stop_agent().and_then(|()| start()))?;
    counter.during("a stop", || lab.stop_agent())?;
    ensure!(beside_it == 0, "CPU {cpu} was interrupted:\n{}", counter.figures);
    Ok(())
}
