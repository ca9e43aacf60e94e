//! `--other-writers`: the chart in `manage` with the shield, on Linux 6.1 beside the real `TuneD` and irqbalance.

use std::time::{Duration, Instant};

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::enforce::{Placements, Store};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::host::tuned;
use crate::host::wait::wait_until_within;
use crate::lab::scenarios::chart::release::{Release, wait_for_agent};
use crate::lab::scenarios::enforce::nri::steps::{first_cpus, telling, wait_for_nri};
use crate::lab::scenarios::enforce::other_writers::steps::{AsFound, GRACE, mask_of, pin, slow_to_stop};
use crate::lab::{APP, Container, Lab, Pod, Running, wait_until};

const VALUES: &str = "mode=manage,manage.reservedCpus=0,settle=25s,shield={host,workqueues,irqs}";
const PROFILE: &str = "[scheduler]\nisolated_cores=11\ncgroup_ps_blacklist=kubepods\nruntime=0\n\
                       [sysfs]\n/sys/devices/virtual/workqueue/cpumask=7ff\n";
/// With those in their grace period, this many owners of up to three CPUs always fit.
const OWNERS: usize = 2;
const NEIGHBOURS: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Step {
    ReplaceOwner,
    ReplaceNeighbour,
    Resize,
    UpgradeChart,
    KillAgent,
    RestartContainerd,
    ReloadSystemd,
}

const STEPS: [Step; 10] = {
    use Step::{KillAgent, ReloadSystemd, ReplaceNeighbour, ReplaceOwner, Resize, RestartContainerd, UpgradeChart};
    [
        ReplaceOwner,
        ReplaceOwner,
        ReplaceNeighbour,
        Resize,
        Resize,
        UpgradeChart,
        UpgradeChart,
        KillAgent,
        RestartContainerd,
        ReloadSystemd,
    ]
};

struct Owner {
    running: Running,
    size: usize,
    /// A thread, and the CPU that it is pinned to.
    pin: (String, Cpu),
}

struct Soak<'a> {
    lab: &'a Lab,
    release: Release<'a>,
    rng: Rng,
    owners: Vec<Owner>,
    neighbours: Vec<Running>,
    /// The last owner that was deleted, which may still be in its grace period.
    stopping: Option<Running>,
    /// Kubelet delays each further restart of a container, so the agent's is killed once for each upgrade.
    may_kill: bool,
    starts: Vec<Duration>,
}

/// Runs the soak of `manage` beside `TuneD` and irqbalance, for `span`.
pub(super) fn run(lab: &Lab, rng: Rng, span: Duration) -> Result<()> {
    start_other_writers(lab)?;
    let found = AsFound::read(lab)?;
    let release = Release::install(lab, VALUES)?;
    wait_for_nri(lab)?;
    let mut soak = Soak {
        lab,
        release,
        rng,
        owners: Vec::new(),
        neighbours: Vec::new(),
        stopping: None,
        may_kill: true,
        starts: Vec::new(),
    };
    soak.replace_owner()?;
    let (start, mut taken) = (Instant::now(), Vec::new());
    while start.elapsed() < span {
        let step = match STEPS[soak.rng.usize(..STEPS.len())] {
            Step::KillAgent if !soak.may_kill => Step::UpgradeChart,
            step => step,
        };
        taken.push(format!("{step:?}"));
        soak.take(step).and_then(|()| soak.check()).with_context(|| format!("step {}, {step:?}", taken.len()))?;
        println!("[{:5} s] step {}: {step:?}", start.elapsed().as_secs(), taken.len());
    }
    soak.release.uninstall()?;
    wait_until("the hook's pods have gone", || Ok(lab.try_sh("pgrep -x pinwarden")?.code != 0))?;
    let threads = found.ensure_restored(lab)?;
    soak.ensure_pins()?;
    lab.sh("systemctl is-active lab-tuned && systemctl is-active lab-irqbalance")?;

    taken.sort();
    let counts: Vec<_> = taken.chunk_by(String::eq).map(|same| format!("{} {}", same.len(), same[0])).collect();
    let slowest = soak.starts.iter().max().copied().unwrap_or_default();
    println!("{}; {} starts, the slowest in {} s", counts.join(", "), soak.starts.len(), slowest.as_secs());
    println!("No start was on a promise, no pin was lost, and every cpuset and {threads} threads' masks are as found");
    Ok(())
}

/// Starts `TuneD` and irqbalance in the guest.
fn start_other_writers(lab: &Lab) -> Result<()> {
    lab.put(&tuned::archive()?, "/tmp/tuned.tar")?;
    lab.sh("busybox tar -xf /tmp/tuned.tar -C /; rm /tmp/tuned.tar; mkdir -p /etc/tuned/lab /run/tuned /var/log/tuned /run/irqbalance")?;
    lab.write("/etc/tuned/lab/tuned.conf", PROFILE)?;
    lab.spawn("tuned", "tuned --no-dbus --log --profile lab")?;
    let applied = || {
        Ok(lab
            .read("/var/log/tuned/tuned.log")
            .is_ok_and(|log| log.contains("static tuning from profile 'lab' applied")))
    };
    wait_until_within(Duration::from_mins(5), "TuneD has applied its profile", applied)?;
    ensure!(
        mask_of(lab, "1")?.to_string() == "0-10",
        "TuneD did not move the host: {}",
        lab.read("/var/log/tuned/tuned.log")?
    );
    lab.spawn("irqbalance", "-E IRQBALANCE_BANNED_CPULIST=11 irqbalance --foreground")
}

impl Soak<'_> {
    /// Performs one step. Those that take the agent or the runtime away start a pod meanwhile.
    fn take(&mut self, step: Step) -> Result<()> {
        let lab = self.lab;
        match step {
            Step::ReplaceOwner => self.replace_owner(),
            Step::ReplaceNeighbour => self.replace_neighbour(),
            Step::Resize => {
                let index = self.rng.usize(..self.owners.len());
                let owner = &mut self.owners[index];
                owner.size = 5 - owner.size;
                lab.resize(&owner.running.pod, owner.size)
            }
            Step::UpgradeChart => {
                self.release.start_upgrade(&format!("podAnnotations.round=r{}", self.starts.len()))?;
                self.may_kill = true;
                self.replace_neighbour()?;
                wait_for_agent(lab)
            }
            Step::KillAgent => {
                lab.sh("kill -KILL $(pgrep -x pinwarden)")?;
                self.may_kill = false;
                self.replace_neighbour()
            }
            Step::RestartContainerd => {
                lab.sh("systemctl restart containerd")?;
                self.replace_neighbour()
            }
            Step::ReloadSystemd => lab.sh("systemctl daemon-reload").map(drop),
        }
    }

    /// Waits until the agent is back and each owner has its size, and checks the pins.
    fn check(&self) -> Result<()> {
        wait_until_within(Duration::from_mins(3), "the agent is back", || Ok(self.lab.status().is_ok()))?;
        wait_for_nri(self.lab)?;
        for Owner { running, size, .. } in &self.owners {
            wait_until(&format!("{} has {size} CPUs", running.pod), || {
                let cpus = self.promise_of(&running.pod_uid)?;
                Ok(cpus.len() == *size && self.lab.effective(&running.cgroup)? == cpus)
            })?;
        }
        self.lab.wait_for_next_judgement()?;
        self.ensure_pins()
    }

    /// Checks that each owner's pinned thread still has its mask.
    fn ensure_pins(&self) -> Result<()> {
        for Owner { running, pin: (thread, cpu), .. } in &self.owners {
            let mask = mask_of(self.lab, thread)?;
            ensure!(mask.iter().eq([*cpu]), "{} was pinned to {cpu}, and has {mask}", running.pod);
        }
        Ok(())
    }

    /// Starts a new exclusive pod, first deleting one if there are enough.
    fn replace_owner(&mut self) -> Result<()> {
        if self.owners.len() == OWNERS {
            if let Some(earlier) = self.stopping.take() {
                self.lab.try_sh(&format!("echo 1 > {}", earlier.file("cgroup.kill")))?;
                wait_until("the last one has gone", || Ok(self.lab.pod(&earlier.pod).is_err()))?;
            }
            let leaving = self.owners.swap_remove(self.rng.usize(..OWNERS)).running;
            self.lab.kubectl(&["delete", "pod", &leaving.pod, "--wait=false"])?;
            self.stopping = Some(leaving);
        }
        let (running, first) = self.start(&slow_to_stop(&format!("owner-{}", self.starts.len()), "2"))?;
        ensure!(first == self.promise_of(&running.pod_uid)?, "{} started on {first}", running.pod);
        let cpu = running.cpu()?;
        self.owners.push(Owner { pin: (pin(self.lab, &running, cpu)?, cpu), running, size: 2 });
        Ok(())
    }

    /// Starts a new shared pod, first deleting one if there are enough.
    fn replace_neighbour(&mut self) -> Result<()> {
        if self.neighbours.len() == NEIGHBOURS {
            self.lab.kubectl(&["delete", "pod", &self.neighbours.remove(0).pod, "--wait=false"])?;
        }
        let name = format!("neighbour-{}", self.starts.len());
        let pod = if self.rng.bool() {
            slow_to_stop(&name, "50m")
        } else {
            Pod::new(&name, [telling(Container::unlimited(APP))])
        };
        let running = self.start(&pod)?.0;
        self.neighbours.push(running);
        Ok(())
    }

    /// Starts a pod, and returns it with its first CPUs. It must not be held up, nor start on another's promise.
    fn start(&mut self, pod: &Pod) -> Result<(Running, CpuSet)> {
        let (began, before) = (Instant::now(), self.placements()?.promised);
        let running = self.lab.run(pod)?;
        let (first, took) = (first_cpus(self.lab, pod.name(), APP)?.1, began.elapsed());
        let others = &(&before & &self.placements()?.promised) - &self.promise_of(&running.pod_uid)?;
        ensure!(!first.intersects(&others), "{} started on {first}, with {others} promised", pod.name());
        ensure!(took < GRACE / 2, "{} took {took:?} to start", pod.name());
        self.starts.push(took);
        Ok((running, first))
    }

    /// The containers' CPUs according to `manage`'s store, read from the disk so that this works while the agent is
    /// down.
    fn placements(&self) -> Result<Placements> {
        let store = Store::decode(self.lab.read("/var/lib/pinwarden/assignments.json")?.as_bytes())?;
        Ok(Placements::stored(&store, agent_engine::judge::Exemptions::default()))
    }

    /// The exclusive CPUs that the store gives the pod with this UID.
    fn promise_of(&self, uid: &str) -> Result<CpuSet> {
        let placements = self.placements()?;
        Ok(placements.containers.keys().filter(|key| key.pod.raw() == uid).map(|key| placements.due(key)).collect())
    }
}
