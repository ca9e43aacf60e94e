//! A node larger than this machine: its sysfs, procfs and cgroups are plain files. The probes are real, and sized
//! for its CPUs. Each pod has four cgroups and twenty threads, and three quarters of the CPUs are promised in pairs.

use std::fmt::Write;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::kubelet::checkpoint::encode_v2;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::view::Assignments;
use anyhow::Result;
use pinwarden::nri::api;
use serde_json::json;

use super::Node;
use super::pod::{APP, Pod};

const THREADS_PER_POD: u32 = 20;
/// Above the kernel's highest PID, so that no simulated thread ID is a real one.
const FIRST_THREAD: u32 = 5_000_000;
const NUMA_NODES: u32 = 4;
const DEVICE_INTERRUPTS: u32 = 200;

pub struct SimulatedNode {
    pub node: Node,
    pods: Vec<Pod>,
}

fn cpu_range(numbers: Range<u32>) -> CpuSet {
    numbers.filter_map(|number| Cpu::try_from(number).ok()).collect()
}

impl SimulatedNode {
    /// Makes a node of plain files that imitate sysfs, procfs, the cgroups and kubelet.
    pub fn new(agent: &Path, pod_count: u32, cpus: u32) -> Result<Self> {
        let pool = cpus / 4;
        let pair = |number: u32| cpu_range(pool + 2 * number..cpus.min(pool + 2 * number + 2));
        let pods: Vec<_> = (0..pod_count).map(|number| Pod { number, promise: pair(number) }).collect();
        let mut node = Node::new(agent, &pods, &cpu_range(0..pool))?;
        for (flag, dir) in [("sys-root", "sys"), ("proc-root", "proc"), ("cgroup-root", "cgroup")] {
            node.point(flag, dir);
        }
        let simulated = Self { node, pods };
        simulated.write_sysfs(cpus)?;
        simulated.write_procfs(cpus)?;
        simulated.write_cgroups(&cpu_range(0..cpus), &cpu_range(0..pool))?;
        Ok(simulated)
    }

    /// Changes one owner: sends a watch event with a new label, and rewrites its cpuset.
    pub fn change_one_pod(&self, change: u32) -> Result<()> {
        let pod = &self.pods[0];
        let mut object = pod.object();
        object["metadata"]["labels"]["change"] = change.to_string().into();
        self.node.api.announce("MODIFIED", &object);
        let cpuset = self.node.path(&format!("cgroup/kubepods/pod{}/{}/cpuset.cpus", pod.uid(), pod.app_id()));
        // Write without truncating, since the kernel's file is never seen empty.
        let mut file = fs::File::options().write(true).open(cpuset)?;
        Ok(std::io::Write::write_all(&mut file, pod.promise.to_string().as_bytes())?)
    }

    /// Sets the agent's flags for `repair` mode.
    pub fn hand_to_repair(&mut self) {
        self.node.flags.push("--mode=repair".into());
        self.node.point("systemd-socket", "no-systemd");
    }

    /// Sets up `manage` mode, with kubelet's promises moved to its store. Returns the path of the NRI socket.
    pub fn hand_to_manage(&mut self) -> Result<PathBuf> {
        let node = &mut self.node;
        let owners = self.pods.iter().filter(|pod| !pod.promise.is_empty());
        let entry = |pod: &Pod| (format!("{}/{APP}", pod.uid()), json!({"cpus": pod.promise, "baseline": pod.promise}));
        let exclusive: serde_json::Map<_, _> = owners.map(entry).collect();
        let shared = cpu_range(0..self.pods[0].promise.first().map_or(0, Cpu::number));
        node.store = Some(serde_json::from_value(json!({"shared": shared, "exclusive": exclusive, "fractional": []}))?);
        node.write("kubelet/cpu_manager_state", encode_v2(CpuPolicy::None, &Assignments::default()))?;
        node.write("kubelet/config.json", json!({"cpuManagerPolicy": "none", "reservedSystemCPUs": "0"}))?;
        node.flags.push("--mode=manage".into());
        node.point("nri-socket", "nri.sock");
        node.point("systemd-socket", "no-systemd");
        Ok(node.path("nri.sock"))
    }

    /// A new container in a pod on the shared pool, as the runtime sends it over NRI.
    pub fn neighbour(&self) -> (api::Sandbox, api::Container) {
        let (pod, container) = self.pods[self.pods.len() - 1].for_nri();
        // No such slice exists here, so the container is given the pool and does not inherit it.
        (
            api::Sandbox { linux: Some(api::LinuxSandbox { cgroup_parent: "/kubepods/besteffort".into() }), ..pod },
            container,
        )
    }

    /// Sends the watch event for a new pod that requests one exclusive CPU, and returns its NRI objects.
    pub fn schedule_owner(&self, number: u32) -> (api::Sandbox, api::Container) {
        let pod = Pod { number, promise: cpu_range(0..1) };
        self.node.api.announce("ADDED", &pod.object());
        pod.for_nri()
    }

    /// Sends the watch event that deletes a pod from `schedule_owner`.
    pub fn delete_owner(&self, number: u32) {
        self.node.api.announce("DELETED", &Pod { number, promise: cpu_range(0..1) }.object());
    }

    /// Whether the container and the sandbox of every pod with no promise have `cpus` as their cpuset.
    pub fn neighbours_have(&self, cpus: &str) -> Result<bool> {
        for pod in self.pods.iter().filter(|pod| pod.promise.is_empty()) {
            for id in [pod.app_id(), pod.sandbox_id()] {
                let cpuset = self.node.path(&format!("cgroup/kubepods/pod{}/{id}/cpuset.cpus", pod.uid()));
                if fs::read_to_string(cpuset)?.trim() != cpus {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Writes the simulated node's CPU topology.
    fn write_sysfs(&self, cpus: u32) -> Result<()> {
        let per_node = cpus / NUMA_NODES;
        for file in ["online", "possible"] {
            self.node.write(&format!("sys/devices/system/cpu/{file}"), cpu_range(0..cpus))?;
        }
        self.node.write("sys/devices/system/node/has_memory", cpu_range(0..NUMA_NODES))?;
        for numa in 0..NUMA_NODES {
            let list = cpu_range(numa * per_node..(numa + 1) * per_node);
            self.node.write(&format!("sys/devices/system/node/node{numa}/cpulist"), list)?;
        }
        for cpu in 0..cpus {
            let dir = format!("sys/devices/system/cpu/cpu{cpu}/topology");
            self.node.write(&format!("{dir}/physical_package_id"), cpu / per_node)?;
            self.node.write(&format!("{dir}/core_id"), cpu / 2)?;
        }
        Ok(symlink("/sys/kernel", self.node.path("sys/kernel"))?)
    }

    /// Writes the simulated node's `/proc/stat` and `/proc/interrupts`.
    fn write_procfs(&self, cpus: u32) -> Result<()> {
        let (mut stat, mut interrupts) = (String::new(), String::new());
        for cpu in 0..cpus {
            writeln!(stat, "cpu{cpu} 100 0 100 100000 0 0 10 0 0 0")?;
            write!(interrupts, " {:>10}", format!("CPU{cpu}"))?;
        }
        for irq in 0..DEVICE_INTERRUPTS {
            write!(interrupts, "\n{irq:4}:")?;
            for cpu in 0..cpus {
                write!(interrupts, " {:10}", u32::from(cpu == irq % cpus))?;
            }
            write!(interrupts, " PCI-MSI {irq}-edge queue{irq}")?;
        }
        self.node.write("proc/stat", stat)?;
        self.node.write("proc/interrupts", interrupts)?;

        let stat = |name: &str| format!("1 ({name}) S{}", " 0".repeat(49));
        self.node.write("proc/1/ns/mnt", "")?;
        for (file, content) in [
            ("comm", "kubelet"),
            ("cmdline", "kubelet"),
            ("cgroup", "0::/system.slice/kubelet.service"),
            ("status", "Uid:\t0"),
            ("stat", &stat("kubelet")),
        ] {
            self.node.write(&format!("proc/3/{file}"), content)?;
        }

        // Every thread's directory in procfs is a symbolic link to `proc/thread`.
        self.node.write("proc/thread/schedstat", "1000 1000 1")?;
        self.node.write("proc/thread/stat", stat("app"))?;
        self.node.write("proc/thread/status", format!("Cpus_allowed_list:\t{}", cpu_range(0..cpus)))?;
        self.node.write("proc/thread/ns/mnt", "")?;
        fs::create_dir(self.node.path("proc/thread/task"))?;
        for thread in self.pods.iter().flat_map(threads) {
            symlink("thread", self.node.path(&format!("proc/{thread}")))?;
            symlink("..", self.node.path(&format!("proc/thread/task/{thread}")))?;
        }
        Ok(())
    }

    /// Writes the cgroup files of every simulated pod.
    fn write_cgroups(&self, all: &CpuSet, shared: &CpuSet) -> Result<()> {
        self.node.write("cgroup/cgroup.controllers", "cpuset cpu")?;
        self.write_cgroup("", all, 0..0)?;
        self.write_cgroup("kubepods", all, 0..0)?;
        for pod in &self.pods {
            let (dir, Range { start, end }) = (format!("kubepods/pod{}", pod.uid()), threads(pod));
            let cpus = if pod.promise.is_empty() { shared } else { &pod.promise };
            self.write_cgroup(&dir, all, 0..0)?;
            self.write_cgroup(&format!("{dir}/{}", pod.sandbox_id()), all, start..start + 1)?;
            self.write_cgroup(&format!("{dir}/{}", pod.app_id()), cpus, start + 1..start + 2)?;
            self.write_cgroup(&format!("{dir}/{}/workers", pod.app_id()), cpus, start + 2..end)?;
        }
        Ok(())
    }

    /// Writes one simulated cgroup's cpuset, threads and other files.
    fn write_cgroup(&self, dir: &str, cpus: &CpuSet, threads: Range<u32>) -> Result<()> {
        let threads = threads.map(|thread| thread.to_string()).collect::<Vec<_>>().join("\n");
        let cpus = cpus.to_string();
        for (file, content) in [
            ("cpuset.cpus", cpus.as_str()),
            ("cpuset.cpus.effective", &cpus),
            ("cgroup.events", "populated 1"),
            ("cgroup.procs", threads.lines().next().unwrap_or_default()),
            ("cgroup.threads", &threads),
            ("cpu.max", "max 100000"),
            ("cpuset.mems.effective", "0-3"),
            ("memory.numa_stat", "anon N0=4096 N1=4096 N2=4096 N3=4096"),
        ] {
            self.node.write(&format!("cgroup/{dir}/{file}"), content)?;
        }
        Ok(())
    }
}

/// The IDs of a pod's simulated threads.
fn threads(pod: &Pod) -> Range<u32> {
    let first = FIRST_THREAD + pod.number * THREADS_PER_POD;
    first..first + THREADS_PER_POD
}
