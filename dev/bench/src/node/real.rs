//! 250 pods in real cgroups, each with two sleeping processes. One of them is promised this machine's last CPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use agent_engine::cpuset::{Cpu, CpuSet};
use anyhow::{Context, Result};
use lab_tools::cgroup::Cgroup;
use lab_tools::workload::{Process, pin, placed, this_program};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::Node;
use super::pod::Pod;

const PODS: u32 = 250;
/// A run's top cgroup is named by this and its process ID.
const TOP: &str = "pinwarden-bench-";

pub struct RealNode {
    pub node: Node,
    pub online: CpuSet,
    pub promised: Cpu,
    pub shared: Cpu,
    // The fields below are dropped in this order: tasks, then cgroups from the leaves up.
    tasks: Vec<Process>,
    apps: Vec<Cgroup>,
    sandboxes: Vec<Cgroup>,
    pods: Vec<Cgroup>,
    /// A host cgroup outside `kubepods`, which may run on any CPU.
    pub stranger: Cgroup,
    above: [Cgroup; 2],
}

impl RealNode {
    /// Makes real cgroups and processes for 250 pods on this machine, with kubelet's files to match.
    pub fn new(agent: &Path) -> Result<Self> {
        let online = pinwarden::sources::topology::online(Path::new("/sys"))?;
        let (first, promised) = online.first().zip(online.iter().skip(1).last()).context("it takes two CPUs")?;
        pin(None, first)?;
        let shared = &online - &promised.into();
        let promise = |number| if number == 0 { promised.into() } else { CpuSet::new() };
        let pods: Vec<_> = (0..PODS).map(|number| Pod { number, promise: promise(number) }).collect();

        let top = Cgroup::at_root(&format!("{TOP}{}", std::process::id()))?;
        remove_abandoned(top.dir.parent().context("the top cgroup has no parent")?)?;
        let mut real = Self {
            node: Node::new(agent, &pods, &shared)?,
            online,
            promised,
            shared: first,
            tasks: Vec::new(),
            apps: Vec::new(),
            sandboxes: Vec::new(),
            pods: Vec::new(),
            stranger: top.child("stranger")?,
            above: [top.child("kubepods")?, top],
        };
        for pod in &pods {
            real.start(pod, if pod.promise.is_empty() { &shared } else { &pod.promise }, first)?;
        }
        // The agent looks through every process until it finds one of this name.
        let kubelet = real.node.path("kubelet/kubelet");
        symlink(std::env::current_exe()?, &kubelet)?;
        real.tasks.push(Process::start(placed(Command::new(kubelet).args(["work", "sleep"]), &real.stranger, first)?)?);
        Ok(real)
    }

    /// The cgroup of the container that has the promise.
    pub fn owner(&self) -> &Cgroup {
        &self.apps[0]
    }

    /// The cgroups of two containers in the shared pool.
    pub fn neighbours(&self) -> [&Cgroup; 2] {
        [&self.apps[1], &self.apps[2]]
    }

    /// Creates a pod's cgroups, and starts a sleeping process in its sandbox and in its container.
    fn start(&mut self, pod: &Pod, cpus: &CpuSet, shared_cpu: Cpu) -> Result<()> {
        let parent = self.above[0].child(&format!("pod{}", pod.uid()))?;
        let (sandbox, app) = (parent.child(&pod.sandbox_id())?, parent.child(&pod.app_id())?);
        app.write("cpuset.cpus", cpus)?;
        self.tasks.extend([
            contained_sleeper(&sandbox, shared_cpu)?,
            contained_sleeper(&app, cpus.first().unwrap_or(shared_cpu))?,
        ]);
        self.apps.push(app);
        self.sandboxes.push(sandbox);
        self.pods.push(parent);
        Ok(())
    }
}

/// Removes the cgroups under `root` of runs that a signal ended. Their tasks died with them.
fn remove_abandoned(root: &Path) -> Result<()> {
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        let name = entry.file_name();
        let pid = name.to_str().and_then(|name| name.strip_prefix(TOP)?.parse::<u32>().ok());
        if pid.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            remove_subtree(&entry.path())?;
        }
    }
    Ok(())
}

/// Removes a cgroup and its descendants. `remove_dir_all` cannot, since a cgroup's files refuse `unlink`.
fn remove_subtree(cgroup: &Path) -> Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_subtree(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup).with_context(|| format!("cannot remove {}", cgroup.display()))
}

/// Starts a sleeping process in its own mount namespace, by which the agent recognises a container's tasks.
fn contained_sleeper(cgroup: &Cgroup, cpu: Cpu) -> Result<Process> {
    let mut command = this_program()?;
    // SAFETY: the closure makes one system call, which leaves the table of descriptors alone.
    unsafe { command.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWNS)?)) };
    Process::start(placed(command.args(["work", "sleep"]), cgroup, cpu)?)
}
