//! `cargo xtask soak`: seeded churn on a real node, with a fault now and then. Every fault must be caught, nothing
//! else may be raised, and the agent's memory must stay flat.

mod other_writers;
mod realtime;

use std::time::{Duration, Instant};

use agent_engine::cpuset::CpuSet;
use agent_engine::status::FindingKind::{CpusetDrift, Escape, Intrusion, Overlap};
use agent_engine::status::{FindingKind, Severity, Verdict};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use self::realtime::Poller;
use super::scenarios::enforce::other_writers::OLD_WITH_NRI;
use super::{APP, Container, Guest, Kubelet, Lab, Pod, Running, runner, wait_until};

/// The limit on exclusive pods. With at most two CPUs each, this many always fit on the node.
const OWNERS: usize = 4;
/// The limit on exclusive pods with `--realtime`, where half of the CPUs are reserved.
const REALTIME_OWNERS: usize = 2;
const NEIGHBOURS: usize = 3;
const STEPS_PER_FAULT: u32 = 8;
/// A light workload, since under emulation all the guest's CPUs share one thread of the host.
const WORK: &str = "--threads 1 --duty 2";
/// The agent's settle window beside a kubelet with the default reconcile period. The lab's usual window is shorter than
/// an emulated kubelet needs to reconcile this many containers.
const SETTLE: Duration = Duration::from_secs(25);
/// How much the agent's own memory may grow between the second and the last quarter of the run.
const GROWTH_LIMIT_KIB: u64 = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// How long to run
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=100_000))]
    minutes: u64,
    /// Repeats the steps of an earlier run [default: a new seed]
    #[arg(long)]
    seed: Option<u64>,
    /// Soaks manage with NRI: owners are really resized, containerd restarts too, and no fault is injected
    #[arg(long)]
    manage: bool,
    /// Soaks repair and the shield on the real-time kernel, beside a poller that is also stalled now and then
    #[arg(long, conflicts_with = "manage")]
    realtime: bool,
    /// Soaks the chart in manage with the shield, beside `TuneD` and irqbalance, through upgrades, kills and an uninstall
    #[arg(long, conflicts_with_all = ["manage", "realtime"])]
    other_writers: bool,
    #[command(flatten)]
    pub build: super::build::Build,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    ReplaceOwner,
    ReplaceNeighbour,
    CrashContainer,
    Resize,
    ReloadSystemd,
    RestartKubelet,
    RestartContainerd,
    Drift,
    Overlap,
    Stall,
}

/// The steps that must raise no violation, each with its weight.
const ORDINARY: [(Step, usize); 6] = [
    (Step::ReplaceOwner, 10),
    (Step::ReplaceNeighbour, 6),
    (Step::CrashContainer, 3),
    (Step::Resize, 3),
    (Step::ReloadSystemd, 1),
    (Step::RestartKubelet, 1),
];
const MANAGE_ONLY: [Step; 7] =
    [Step::Resize, Step::Resize, Step::Resize, Step::Resize, Step::Resize, Step::Resize, Step::RestartContainerd];

/// Boots a node and runs the soak, saving the evidence if it fails.
pub fn run(options: &Options) -> Result<()> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let logs = runner::new_log_dir()?;
    println!("Soaking for {} min with --seed {seed}; logs are in {}", options.minutes, logs.display());
    let (guest, kubelet) = match options {
        Options { other_writers: true, .. } => (OLD_WITH_NRI, Kubelet::NONE),
        Options { manage: true, .. } => (Guest::Nri, Kubelet::NONE),
        Options { realtime: true, .. } => (Guest::Realtime, Kubelet::STATIC.reserved("0-5")),
        _ => (Guest::Default, Kubelet::STATIC),
    };
    let lab = runner::boot(guest, kubelet, &logs)?;
    let mut soak = Soak {
        lab: &lab,
        rng: Rng::with_seed(seed),
        owners: Vec::default(),
        neighbours: Vec::default(),
        poller: None,
        pods_made: Default::default(),
    };
    let span = Duration::from_mins(options.minutes);
    let outcome = if options.other_writers { other_writers::run(&lab, soak.rng, span) } else { soak.run(span) };
    lab.ensure_healthy()?;
    lab.save_agent_log()?;
    outcome.inspect_err(|_| println!("{}", lab.save_evidence().unwrap_or_default()))
}

struct Soak<'a> {
    lab: &'a Lab,
    rng: Rng,
    owners: Vec<Member>,
    neighbours: Vec<Member>,
    poller: Option<Poller>,
    pods_made: u32,
}

struct Member {
    running: Running,
    /// Each container is crashed only once, since a second crash would mean waiting out kubelet's back-off.
    has_crashed: bool,
}

impl Soak<'_> {
    /// Takes random steps for `span`, checking the verdicts after each and the agent's memory at the end.
    fn run(&mut self, span: Duration) -> Result<()> {
        let manages = self.lab.guest().has_nri();
        let is_realtime = self.lab.guest() == Guest::Realtime;
        let mode = if manages {
            "--mode manage"
        } else if is_realtime {
            realtime::FLAGS
        } else {
            "--mode observe"
        };
        self.lab.start_agent(&format!("--settle {}s {mode}", SETTLE.as_secs()))?;
        self.poller = is_realtime.then(|| Poller::start(self.lab)).transpose()?;
        self.replace_owner()?;
        self.replace_neighbour()?;
        let ordinary: Vec<_> = ORDINARY
            .into_iter()
            .flat_map(|(step, weight)| vec![step; weight])
            .chain(MANAGE_ONLY.into_iter().filter(|_| manages))
            .chain([Step::Stall; 4].into_iter().filter(|_| is_realtime))
            .collect();
        let (start, mut stalls) = (Instant::now(), 0);
        let (mut steps, mut expected, mut memory) = (0, 0.0, Vec::new());
        while start.elapsed() < span {
            steps += 1;
            let is_fault = !manages && steps % STEPS_PER_FAULT == 0;
            let choices = if is_fault { &[Step::Drift, Step::Overlap][..] } else { &ordinary };
            let step = choices[self.rng.usize(..choices.len())];
            self.take(step).with_context(|| format!("step {steps}, {step:?}"))?;
            self.wait_until_all_held().with_context(|| format!("after step {steps}, {step:?}"))?;
            if let Some(poller) = &self.poller {
                poller.ensure_shielded(self.lab, &self.lab.status()?).with_context(|| format!("after step {steps}"))?;
            }
            stalls += u32::from(matches!(step, Step::Stall));
            let raised = self.raised(&[])?;
            if is_fault {
                expected = raised;
            }
            ensure!(raised <= expected, "step {steps}, {step:?}, raised a false violation");
            let kib = self.agent_memory_kib()?;
            memory.push(kib);
            println!("[{:5} s] step {steps}: {step:?}; the agent has {kib} KiB", start.elapsed().as_secs());
        }
        let (early, late) = (median_of_quarter(&memory, 1), median_of_quarter(&memory, 3));
        let faults = if manages { 0 } else { steps / STEPS_PER_FAULT };
        println!(
            "{steps} steps, {} pods, {faults} faults and {stalls} stalls caught, nothing else raised",
            self.pods_made
        );
        println!("The agent's anonymous memory: {early} KiB in the second quarter, {late} KiB in the last");
        ensure!(manages || faults > 0, "the run was too short to reach a fault");
        ensure!(late <= early + GROWTH_LIMIT_KIB, "the agent's memory grew");
        Ok(())
    }

    /// Performs one step, on a random owner or neighbour.
    fn take(&mut self, step: Step) -> Result<()> {
        let lab = self.lab;
        let owner = self.owners[self.rng.usize(..self.owners.len())].running.clone();
        let neighbour = self.neighbours[self.rng.usize(..self.neighbours.len())].running.clone();
        match step {
            Step::ReplaceOwner => self.replace_owner(),
            Step::ReplaceNeighbour => self.replace_neighbour(),
            Step::CrashContainer => self.crash_container(),
            // Kubelet grants the neighbour's resize. Under `static` it refuses the owner's, unless that is a no-op.
            Step::Resize => {
                lab.resize(&owner.pod, self.rng.u32(1..=if lab.guest().has_nri() { 2 } else { 3 }))?;
                lab.resize(&neighbour.pod, format!("{}m", self.rng.u32(100..=300)))
            }
            Step::ReloadSystemd => lab.sh("systemctl daemon-reload").map(drop),
            Step::RestartKubelet => lab.restart_kubelet(),
            Step::RestartContainerd => lab.sh("systemctl restart containerd").map(drop),
            Step::Drift => self.widen(&owner, &self.expected_cpus(None)?, &owner, [CpusetDrift, Escape]),
            Step::Overlap => self.widen(&neighbour, &self.expected_cpus(Some(&owner))?, &owner, [Overlap, Intrusion]),
            Step::Stall => self.poller.as_ref().context("there is no poller")?.stall(lab),
        }
    }

    /// Starts a new exclusive pod, first deleting one if there are enough.
    fn replace_owner(&mut self) -> Result<()> {
        // Beside the poller, the neighbours' requests leave room for only one large owner.
        let is_tight = self.poller.is_some() && self.owners.iter().any(|owner| owner.running.cpus.len() > 1);
        let pod = Pod::exclusive(&self.next_name("owner"), self.rng.u32(1..=if is_tight { 1 } else { 2 }), WORK);
        let limit = if self.poller.is_some() { REALTIME_OWNERS } else { OWNERS };
        replace(self.lab, &mut self.rng, &mut self.owners, limit, pod)
    }

    /// Starts a new shared pod, first deleting one if there are enough.
    fn replace_neighbour(&mut self) -> Result<()> {
        let pod = Pod::new(&self.next_name("neighbour"), [Container::new(APP, "200m").work(WORK)]);
        replace(self.lab, &mut self.rng, &mut self.neighbours, NEIGHBOURS, pod)
    }

    /// A pod name that the soak has not used yet.
    fn next_name(&mut self, role: &str) -> String {
        self.pods_made += 1;
        format!("{role}-{}", self.pods_made)
    }

    /// Kills a random container that has not crashed yet, and waits for its restart.
    fn crash_container(&mut self) -> Result<()> {
        let members = self.owners.iter_mut().chain(&mut self.neighbours);
        let Some(member) = self.rng.choice(members.filter(|member| !member.has_crashed).collect::<Vec<_>>()) else {
            return Ok(());
        };
        let crashed = member.running.clone();
        self.lab.write(&crashed.file("cgroup.kill"), "1")?;
        member.has_crashed = true;
        wait_until("the container has restarted", || {
            member.running = self.lab.container(&crashed.pod, APP)?;
            Ok(member.running.id != crashed.id)
        })
    }

    /// Adds `extra` to the cpuset of `target`, then restores it.
    /// That must raise `kinds[0]` for `victim`, and nothing outside `kinds`.
    fn widen(&self, target: &Running, extra: &CpuSet, victim: &Running, kinds: [FindingKind; 2]) -> Result<()> {
        let lab = self.lab;
        let others = || -> Result<f64> {
            let own: Result<f64> = kinds.into_iter().map(|kind| self.raised(&[("kind", kind.into())])).sum();
            Ok(self.raised(&[])? - own?)
        };
        if self.poller.is_some() {
            // Within the settle window, `repair` undoes a change to a recently expected cpuset before it is a finding.
            std::thread::sleep(SETTLE);
        }
        let others_before = others()?;
        // crun keeps the container in a child of its scope.
        let mut cgroups = vec![target.cgroup.clone(), target.file("container")];
        cgroups.retain(|cgroup| lab.effective(cgroup).is_ok());
        let innermost = cgroups.last().context("the container has no cgroup")?;
        // Kubelet may still owe a neighbour a write, which would mend the fault before it is seen.
        let expected_cpus = self.expected_cpus(Some(target))?;
        wait_until("kubelet has caught up", || Ok(lab.effective(innermost)? == expected_cpus))?;

        let files = cgroups.iter().map(|cgroup| format!("{cgroup}/cpuset.cpus"));
        let mut saved = files.map(|file| Ok((lab.read(&file)?, file))).collect::<Result<Vec<_>>>()?;
        // Skip empty cpusets: they limit nothing, and the kernel would not let them be emptied again.
        saved.retain(|(cpus, _)| !cpus.is_empty());
        let caught = || self.raised(&[("kind", kinds[0].into())]);
        let caught_before = caught()?;
        saved.iter().try_for_each(|(_, file)| lab.write(file, (&expected_cpus | extra).to_string()))?;
        if self.poller.is_some() {
            // Use the counter, since `repair` can close the finding before the next poll.
            wait_until("the fault is caught", || Ok(caught()? > caught_before))?;
        } else {
            lab.wait_for_finding(&victim.pod, kinds[0])?;
        }
        saved.iter().rev().try_for_each(|(cpus, file)| lab.write(file, cpus))?;
        self.wait_until_all_held()?;
        ensure!(others()? <= others_before, "the fault raised more than {kinds:?}");
        Ok(())
    }

    /// The cpuset that kubelet's checkpoint gives the container: its promise, or else the shared pool.
    fn expected_cpus(&self, container: Option<&Running>) -> Result<CpuSet> {
        let checkpoint = self.lab.checkpoint()?;
        let promise = container.and_then(|container| checkpoint["entries"][&container.pod_uid][APP].as_str());
        Ok(promise.or(checkpoint["defaultCpuSet"].as_str()).context("the checkpoint has no shared pool")?.parse()?)
    }

    /// Waits until every owner's promise is held.
    fn wait_until_all_held(&self) -> Result<()> {
        self.lab.wait_for_status("every owner is held", |status| {
            let held = status.containers.iter().filter(|container| container.verdict == Verdict::Held).count();
            let calm = status.findings.iter().all(|finding| finding.severity == Severity::Advisory);
            (calm && held == self.owners.len() + usize::from(self.poller.is_some()) && held == status.containers.len())
                .then_some(())
        })
    }

    /// How many violations with these labels the agent has raised.
    fn raised(&self, labels: &[(&str, &str)]) -> Result<f64> {
        self.lab.metrics()?.sum("pinwarden_findings_total", &[labels, &[("severity", "violation")]].concat())
    }

    /// The agent's resident anonymous memory. Pages of the executable are left out, since they come and go at the
    /// kernel's choice.
    fn agent_memory_kib(&self) -> Result<u64> {
        let status = self.lab.read(&format!("/proc/{}/status", self.lab.agent_pid()?))?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("no RssAnon")?;
        Ok(line.trim_end_matches("kB").trim().parse()?)
    }
}

/// Starts a pod, first deleting one of `members` if there are `limit` already.
fn replace(lab: &Lab, rng: &mut Rng, members: &mut Vec<Member>, limit: usize, pod: Pod) -> Result<()> {
    if members.len() == limit {
        let leaving = members.swap_remove(rng.usize(..limit));
        lab.kubectl(&["delete", "pod", &leaving.running.pod])?;
    }
    let pod = if rng.u8(..4) == 0 { pod.runtime("crun") } else { pod };
    members.push(Member { running: lab.run(&pod)?, has_crashed: false });
    Ok(())
}

/// The median of one quarter of `samples`, with quarters counted from 0.
fn median_of_quarter(samples: &[u64], quarter: usize) -> u64 {
    let mut part = samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4].to_vec();
    part.sort_unstable();
    part.get(part.len() / 2).copied().unwrap_or_default()
}
