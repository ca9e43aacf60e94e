//! Checks that the fast path loses no escape or intrusion, against ftrace's record of the same context switches.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::{CgroupId, Pid};
use anyhow::{Context, Result, ensure};
use lab_tools::cgroup::Cgroup;
use lab_tools::workload::{Work, pin, wait_for};
use pinwarden::probes::OwnedCpus;

use crate::puppet::{Order, Puppet};
use crate::rig::Rig;

crate::checks![every_offending_switch_is_counted, a_process_with_no_main_thread_arms_every_cpu];

const ROUNDS: u32 = 400;
const PUPPETS: usize = 6;
const TRACEFS: &str = "/sys/kernel/tracing";

/// How many stretches each cgroup began on each CPU.
type Counts = BTreeMap<(CgroupId, Cpu), u64>;

/// Every switch to a puppet, or to a task that one started.
struct Trace(File);

impl Trace {
    /// Starts an ftrace instance that records each context switch to the check's child processes, whose command names
    /// begin with `puppet`.
    fn start() -> Result<Self> {
        if !Path::new(TRACEFS).join("instances").exists() {
            std::process::Command::new("mount").args(["-t", "tracefs", "tracefs", TRACEFS]).status()?;
        }
        let dir = Self::dir();
        fs::create_dir(&dir)?;
        fs::write(format!("{dir}/events/sched/sched_switch/filter"), r#"next_comm ~ "puppet*""#)?;
        fs::write(format!("{dir}/events/sched/sched_switch/enable"), "1")?;
        Ok(Self(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(format!("{dir}/trace_pipe"))?))
    }

    /// The directory of the ftrace instance.
    fn dir() -> String {
        format!("{TRACEFS}/instances/fast_path")
    }

    /// Reads the traced context switches since the last call. Each has its CPU, the number N of the incoming task's
    /// command name `puppetN`, and that task's ID.
    fn switches(&mut self) -> Result<Vec<(Cpu, usize, Pid)>> {
        let mut text = String::new();
        match self.0.read_to_string(&mut text) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
        let parse = |line: &str| {
            let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name));
            let cpu = line.split_once(" [")?.1.split_once(']')?.0.parse().ok()?;
            Some((cpu, field("next_comm=puppet")?.parse().ok()?, Pid(field("next_pid=")?.parse().ok()?)))
        };
        text.lines().map(|line| parse(line).with_context(|| format!("cannot read {line}"))).collect()
    }
}

/// Checks that the probes count exactly the switches to misplaced tasks that ftrace records, while sleeping tasks are
/// moved between CPUs and cgroups, wake and fork, and the promises change.
fn every_offending_switch_is_counted(rig: &mut Rig) -> Result<()> {
    let cgroups = [rig.top.child("first")?, rig.top.child("second")?, rig.top.child("neighbour")?];
    let start = |number| Puppet::start(&format!("puppet{number}"), if number % 2 == 0 { 1 } else { 2 });
    let mut puppets = (0..PUPPETS).map(start).collect::<Result<Vec<_>>>()?;
    let mut trace = Trace::start()?;
    let outcome = play(rig, &cgroups, &mut puppets, &mut trace);
    drop(trace);
    outcome.and(Ok(fs::remove_dir(Trace::dir())?))
}

/// Runs seeded random rounds of moves, wake-ups and forks, and compares the probes' counts with the trace.
fn play(rig: &mut Rig, cgroups: &[Cgroup; 3], puppets: &mut [Puppet], trace: &mut Trace) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(29);
    let online: CpuSet = fs::read_to_string("/sys/devices/system/cpu/online")?.trim().parse()?;
    let mut cpus: Vec<Cpu> = online.iter().filter(|&cpu| cpu != rig.shared).collect();
    let mut homes = [cgroups[2].id; PUPPETS];
    puppets.iter().try_for_each(|puppet| cgroups[2].write("cgroup.procs", puppet.process.pid()))?;
    let (mut owners, mut children) = (Vec::new(), BTreeMap::new());
    let (mut traced, mut counted, mut on_disarmed) = (Counts::new(), Counts::new(), 0);
    for round in 0..ROUNDS {
        if round % 25 == 0 {
            random.shuffle(&mut cpus);
            let promise = |(cgroup, cpus): (&Cgroup, &[Cpu])| OwnedCpus {
                cgroups: vec![cgroup.id],
                cpus: cpus.iter().copied().collect(),
            };
            owners = cgroups[..2].iter().zip(cpus.chunks(2)).map(promise).collect();
            rig.probes.publish(&owners, &owners.iter().map(|owner| &owner.cpus).collect());
        }
        let disarmed = disarm(rig, &online)?;
        let mut woken = Vec::new();
        for (puppet, home) in puppets.iter_mut().zip(&mut homes) {
            if random.u8(..4) == 0 {
                let cgroup = &cgroups[random.usize(..cgroups.len())];
                cgroup.write("cgroup.procs", puppet.process.pid())?;
                *home = cgroup.id;
            }
            match random.u8(..6) {
                0 => puppet.allow(&online)?,
                1 => puppet.allow(&cpus[random.usize(..cpus.len())].into())?,
                2 => puppet.allow(&cpus[random.usize(..4)].into())?,
                _ => {}
            }
            if random.bool() {
                puppet.order(Order::ALL[random.usize(..Order::ALL.len())])?;
                woken.push(puppet);
            }
        }
        woken.into_iter().try_for_each(|puppet| puppet.wait().map(drop))?;
        rig.events();

        // A task that has been reaped can still be on its way out.
        let agreed = wait_for("the counts to agree", || {
            for (cpu, number, task) in trace.switches()? {
                let is_child = task != puppets[number].tid;
                let cgroup = if is_child { *children.entry(task).or_insert(homes[number]) } else { homes[number] };
                let own = owners.iter().find(|owner| owner.cgroups == [cgroup]).map(|owner| owner.cpus.contains(cpu));
                if own.map_or(owners.iter().any(|owner| owner.cpus.contains(cpu)), |own| !own) {
                    *traced.entry((cgroup, cpu)).or_default() += 1;
                    on_disarmed += u32::from(disarmed.contains(cpu));
                }
            }
            let collected = rig.probes.collect();
            ensure!(collected.gap.is_none(), "a gap: {:?}", collected.gap);
            for run in collected.runs.iter().filter(|run| run.comm.raw().starts_with("puppet")) {
                *counted.entry((run.cgroup, run.cpu)).or_default() += run.tally.count;
            }
            Ok((counted == traced).then_some(()))
        });
        agreed.with_context(|| format!("round {round}: the trace has {traced:?}, and the probes {counted:?}"))?;
    }
    ensure!(on_disarmed >= ROUNDS / 4, "only {on_disarmed} escapes were to a CPU that had been disarmed");
    println!("ok   {} offending switches, {on_disarmed} of them on disarmed CPUs", traced.values().sum::<u64>());
    Ok(())
}

/// Checks that a process arms the shared CPUs as it joins an owner, although its main thread has exited and stays behind.
fn a_process_with_no_main_thread_arms_every_cpu(rig: &mut Rig) -> Result<()> {
    let (owner, neighbour) = (rig.top.child("joined")?, rig.top.child("left")?);
    let online: CpuSet = fs::read_to_string("/sys/devices/system/cpu/online")?.trim().parse()?;
    let cpus: CpuSet = online.iter().find(|&cpu| cpu != rig.shared).into_iter().collect();
    rig.probes.publish(&[OwnedCpus { cgroups: vec![owner.id], cpus: cpus.clone() }], &cpus);
    let process = Work::Zombie.start(&neighbour, rig.shared)?;
    let stat = format!("/proc/{}/stat", process.pid());
    wait_for("the main thread to exit", || Ok(fs::read_to_string(&stat)?.contains(") Z ").then_some(())))?;
    ensure!(disarm(rig, &online)?.len() > 1, "the shared CPUs are not disarmed");
    owner.write("cgroup.procs", process.pid())?;
    let disarmed = rig.probes.disarmed_cpus()?;
    ensure!(disarmed.is_empty(), "CPUs {disarmed} are still disarmed");
    Ok(())
}

/// Opens the fast path on each shared CPU that has no owner's thread, by scanning the threads and then running on every
/// CPU. Returns the shared CPUs on which it is open.
fn disarm(rig: &mut Rig, online: &CpuSet) -> Result<CpuSet> {
    for _ in 0..3 {
        rig.probes.disarmed_cpus()?;
    }
    online.iter().chain([rig.shared]).try_for_each(|cpu| pin(None, cpu))?;
    Ok(rig.probes.disarmed_cpus()?)
}
