//! What every check starts with: attached probes, a cgroup to work under, and some CPUs.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::status::Tally;
use anyhow::{Context, Result, ensure};
use cli_common::input::{SizeLimit, read_text};
use lab_tools::cgroup::{Cgroup, probe_setup};
use lab_tools::workload::{Process, pin, wait_for};
use pinwarden::probes::{EventKind, OwnedCpus, Probes, RawRun};

pub struct Rig {
    pub probes: Probes,
    pub top: Cgroup,
    /// The CPU on which the checks themselves run.
    pub shared: Cpu,
    /// Two CPUs of the second NUMA node.
    pub near: [Cpu; 2],
    /// A CPU of the first NUMA node.
    pub far: Cpu,
}

impl Rig {
    /// Attaches the real probes, for the checks to drive.
    pub fn new() -> Result<Self> {
        let node = |number| -> Result<[Cpu; 2]> {
            let path = format!("/sys/devices/system/node/node{number}/cpulist");
            let cpus: CpuSet = read_text(path.as_ref(), SizeLimit::kib(4))?.trim().parse()?;
            cpus.first().zip(cpus.iter().skip(1).last()).map(Into::into).context("a NUMA node has too few CPUs")
        };
        let ([shared, far], near) = (node(0)?, node(1)?);
        pin(None, shared)?;
        Ok(Self { probes: Probes::attach(&probe_setup())?, top: Cgroup::at_root("probe-check")?, shared, near, far })
    }

    /// Clears all promises and followed threads, and discards pending events and runs.
    pub fn reset(&mut self) {
        self.probes.publish(&[], &CpuSet::new());
        self.probes.follow(&BTreeMap::new());
        self.events();
        self.probes.collect();
    }

    /// Drains the probes' pending events.
    pub fn events(&mut self) -> Vec<EventKind> {
        self.probes.events().into_iter().map(|event| event.kind).collect()
    }
}

/// Tells the probes that `cpus` are promised to `cgroup`, replacing any earlier promise.
pub fn promise(probes: &mut Probes, cgroup: &Cgroup, cpus: &[Cpu]) {
    let cpus: CpuSet = cpus.iter().copied().collect();
    probes.publish(&[OwnedCpus { cgroups: vec![cgroup.id], cpus: cpus.clone() }], &cpus);
}

/// What the probes charged to one cgroup while a process in it was using its CPU.
pub struct Observed {
    pub runs: Vec<RawRun>,
    pub tally: Tally,
    /// The same process's CPU time according to the scheduler.
    used: Duration,
}

impl Observed {
    /// Gathers the time that the probes charge to `cgroup` while `process` uses a second of CPU time. It collects
    /// repeatedly, so that time counted twice would show.
    pub fn over_a_second(probes: &mut Probes, cgroup: &Cgroup, process: &Process) -> Result<Self> {
        probes.collect();
        let before = process.cpu_time()?;
        let (mut runs, mut tally) = (Vec::new(), Tally::default());
        let used = wait_for("the workload to run for a second", || {
            thread::sleep(Duration::from_millis(30));
            let collected = probes.collect();
            let used = process.cpu_time()?.saturating_sub(before);
            ensure!(collected.gap.is_none(), "a gap: {:?}", collected.gap);
            runs.extend(collected.runs.into_iter().filter(|run| run.cgroup == cgroup.id));
            Ok(Some(used).filter(|&used| used > Duration::from_secs(1)))
        })?;
        for run in &runs {
            tally.add(run.tally);
        }
        Ok(Self { runs, tally, used })
    }

    /// Fails unless the probes charged the process's CPU time to within 10%.
    pub fn all_charged(&self) -> Result<()> {
        let (charged, used) = (self.tally.time, self.used);
        ensure!(charged.abs_diff(used) < used / 10, "charged {charged:?}, but the scheduler counts {used:?}");
        Ok(())
    }

    /// Fails if the probes charged any run to the cgroup.
    pub fn none_charged(&self) -> Result<()> {
        ensure!(self.runs.is_empty(), "charged {:?}", self.runs);
        Ok(())
    }
}

/// Waits until a process has finished starting and is running its workload.
pub fn busy(process: Process) -> Result<Process> {
    let start = process.cpu_time()?;
    wait_for("the workload to start", || Ok((process.cpu_time()? > start + Duration::from_millis(400)).then_some(())))?;
    Ok(process)
}
