//! Audits how the kernel is tuned for the promised CPUs. None of it bears on whether promises can be verified.

use std::collections::BTreeSet;
use std::path::Path;

use agent_engine::cpuset::{Cpu, CpuSet};

use super::check::{Check, Health};
use crate::sources::irqbalance::Irqbalance;
use crate::sources::{irqs, list, numbered, optional, procfs, read_mask, read_value, topology};
use cli_common::input::InputError;

/// An idle state's exit latency, in microseconds, above which it gets a warning.
const SLOW_WAKE: u64 = 10;
/// Steal is worth a warning from one part in this many of a CPU's time.
const STEAL_PART: u32 = 1000;
const NAMES_SHOWN: usize = 6;

/// An audit's message, `Ok` if tuned and `Err` if not, unless the setting cannot be read.
type Audit = Result<Result<String, String>, InputError>;

struct Node<'a> {
    sys_root: &'a Path,
    proc_root: &'a Path,
    promised: &'a CpuSet,
}

/// Runs every tuning check, or none if no CPU is promised.
pub(super) fn all(sys_root: &Path, proc_root: &Path, promised: &CpuSet) -> Vec<Check> {
    let node = Node { sys_root, proc_root, promised };
    let check = |(name, audit, change): (&'static str, Audit, &'static str)| match audit {
        Ok(found) => Check::new(name, found, (Health::Warning, change)),
        Err(error) => Check::new(name, Err::<&str, _>(error), (Health::Warning, "this is not known")),
    };
    let audits = [
        (
            "isolcpus",
            topology::isolated(sys_root).map(|cpus| node.covered_by(&cpus, "isolated")),
            "if each thread pins itself, boot with isolcpus=managed_irq,domain,CPUS; otherwise use --shield host",
        ),
        (
            "nohz_full",
            topology::tickless(sys_root).map(|cpus| node.covered_by(&cpus, "free of the tick")),
            "boot with nohz_full=CPUS",
        ),
        ("rcu_nocbs", node.rcu(), "boot with rcu_nocbs=CPUS"),
        (
            "irq_affinity",
            node.interrupts(),
            "boot with irqaffinity= for the other CPUs, or use --shield irqs; managed interrupts need isolcpus=managed_irq,CPUS",
        ),
        ("irqbalance", node.irqbalance(), "set IRQBALANCE_BANNED_CPULIST, or use --shield irqs"),
        (
            "workqueues",
            node.workqueues(),
            "write the other CPUs to /sys/devices/virtual/workqueue/cpumask, or use --shield workqueues",
        ),
        (
            "rt_throttling",
            node.throttling(),
            "for real-time pollers, set kernel.sched_rt_runtime_us=-1, once nothing else needs their CPUs",
        ),
        (
            "fair_server",
            node.fair_server(),
            "keep normal tasks off a real-time poller's CPUs; with a runtime of 0, kernel work there starves",
        ),
        ("rps", node.packet_steering(), "write the other CPUs to each such queue's rps_cpus"),
        ("nmi_watchdog", node.nmi_watchdog(), "set kernel.nmi_watchdog=0, or take them out of kernel.watchdog_cpumask"),
        ("steal", node.steal(), "pin the virtual CPUs to dedicated cores on the hypervisor"),
        ("psi", Ok(node.pressure()), "memory reclaim is counted and not timed; boot with psi=1"),
        ("governor", node.governor(), "set the performance governor on them"),
        (
            "idle_states",
            node.idle_states(),
            "disable those states on them, or set their power/pm_qos_resume_latency_us",
        ),
    ];
    if promised.is_empty() { Vec::new() } else { audits.map(check).into() }
}

/// Joins the first few names for a message, and counts the rest.
fn first_few(names: Vec<String>) -> String {
    let more = (names.len() > NAMES_SHOWN).then(|| format!("and {} more", names.len() - NAMES_SHOWN));
    names.into_iter().take(NAMES_SHOWN).chain(more).collect::<Vec<_>>().join(", ")
}

impl Node<'_> {
    /// Passes if every promised CPU is in `cpus`, which `state` describes.
    fn covered_by(&self, cpus: &CpuSet, state: &str) -> Result<String, String> {
        let rest = self.promised - cpus;
        if rest.is_empty() { Ok(format!("all are {state}")) } else { Err(format!("CPUs {rest} are not {state}")) }
    }

    /// Passes if no promised CPU is in `allowed`, where `what` may run.
    fn clear_of(&self, allowed: &CpuSet, what: &str) -> Result<String, String> {
        let common = self.promised & allowed;
        if common.is_empty() {
            Ok(format!("{what} may use none of them"))
        } else {
            Err(format!("{what} may use CPUs {common}"))
        }
    }

    /// Checks that RCU callbacks are offloaded, by `rcu_nocbs` on the kernel's command line or by `nohz_full`.
    fn rcu(&self) -> Audit {
        let path = self.proc_root.join("cmdline");
        let line: String = read_value(&path)?;
        let highest = topology::online(self.sys_root)?.iter().last().map_or(0, Cpu::number);
        let listed = match line.split(' ').filter_map(|word| word.strip_prefix("rcu_nocbs=")).next_back() {
            Some("all") => self.promised.clone(),
            list => list
                .unwrap_or_default()
                .replace('N', &highest.to_string())
                .parse()
                .map_err(|cause| InputError::invalid(&path, format!("rcu_nocbs: {cause}")))?,
        };
        Ok(self.covered_by(&(&listed | &topology::tickless(self.sys_root)?), "free of RCU callbacks"))
    }

    /// Checks that no device's interrupt is delivered to a promised CPU.
    fn interrupts(&self) -> Audit {
        let mut names = Vec::new();
        for line in irqs::lines(self.proc_root)? {
            if optional(irqs::delivered_to(self.proc_root, line))?.is_some_and(|cpus| cpus.intersects(self.promised)) {
                names.push(irqs::name(self.sys_root, line).raw().to_owned());
            }
        }

        Ok(if names.is_empty() {
            Ok("no device's interrupt goes to them".into())
        } else {
            Err(format!("these go to them: {}", first_few(names)))
        })
    }

    /// Checks that irqbalance, if it runs, has the promised CPUs banned.
    fn irqbalance(&self) -> Audit {
        let Some(daemon) = Irqbalance::find(self.proc_root)? else { return Ok(Ok("none is listening".into())) };
        Ok(self.covered_by(&daemon.banned()?, "banned to it"))
    }

    /// Checks that unbound workqueues may not run on a promised CPU.
    fn workqueues(&self) -> Audit {
        Ok(self.clear_of(&read_mask(&self.sys_root.join(irqs::WORKQUEUE_MASK))?, "unbound work"))
    }

    /// Checks that real-time throttling is off.
    fn throttling(&self) -> Audit {
        let read = |name| read_value::<i64>(&self.proc_root.join(format!("sys/kernel/sched_rt_{name}_us")));
        let (runtime, period) = (read("runtime")?, read("period")?);
        Ok(if runtime < 0 || runtime >= period {
            Ok("off".into())
        } else {
            Err(format!("a real-time task can be stopped for {} µs in every {period}", period - runtime))
        })
    }

    /// Checks in debugfs that the fair server is off. From Linux 6.12 it preempts real-time tasks for normal ones.
    fn fair_server(&self) -> Audit {
        let (mut served, mut longest) = (CpuSet::new(), 0);
        let dir = self.sys_root.join("kernel/debug/sched");
        if !dir.exists() {
            return Ok(Ok("not known, since debugfs is not mounted".into()));
        }
        for cpu in self.promised.iter() {
            let runtime = optional(read_value::<u64>(&dir.join(format!("fair_server/cpu{cpu}/runtime"))))?;
            if let Some(nanos @ 1..) = runtime {
                served.insert(cpu);
                longest = longest.max(nanos / 1000);
            }
        }
        Ok(if served.is_empty() {
            Ok("off".into())
        } else {
            Err(format!("it can take {longest} µs in each period from a real-time task on CPUs {served}"))
        })
    }

    /// Checks that RPS steers no packets to promised CPUs, for the devices in this network namespace.
    fn packet_steering(&self) -> Audit {
        let mut queues = Vec::new();
        for device in optional(list(&self.sys_root.join("class/net")))?.unwrap_or_default() {
            let dir = device.path().join("queues");
            for queue in if dir.is_dir() { numbered(&dir, "rx-")? } else { Vec::new() } {
                if optional(read_mask(&dir.join(format!("rx-{queue}/rps_cpus"))))?
                    .is_some_and(|cpus| cpus.intersects(self.promised))
                {
                    queues.push(format!("{} rx-{queue}", device.file_name().to_string_lossy()));
                }
            }
        }
        Ok(if queues.is_empty() {
            Ok("no queue steers packets to them".into())
        } else {
            Err(format!("these steer packets to them: {}", first_few(queues)))
        })
    }

    /// Checks that the NMI watchdog is off on the promised CPUs.
    fn nmi_watchdog(&self) -> Audit {
        let sysctl = |name| self.proc_root.join("sys/kernel").join(name);
        if optional(read_value::<u8>(&sysctl("nmi_watchdog")))?.unwrap_or(0) == 0 {
            return Ok(Ok("off".into()));
        }
        Ok(self.clear_of(&read_value(&sysctl("watchdog_cpumask"))?, "its NMIs"))
    }

    /// Checks that no hypervisor has taken a noticeable share of the promised CPUs.
    fn steal(&self) -> Audit {
        let (mut robbed, times) = (CpuSet::new(), procfs::cpu_times(self.proc_root)?);
        for (&cpu, load) in times.iter().filter(|&(&cpu, _)| self.promised.contains(cpu)) {
            if load.stolen > (load.busy + load.idle) / STEAL_PART {
                robbed.insert(cpu);
            }
        }
        Ok(if robbed.is_empty() {
            Ok("none to speak of".into())
        } else {
            Err(format!("a hypervisor has taken over 0.1% of CPUs {robbed} since boot"))
        })
    }

    /// Checks that the kernel keeps pressure stall information (PSI).
    fn pressure(&self) -> Result<String, String> {
        if self.proc_root.join("pressure/memory").exists() { Ok("on".into()) } else { Err("off".into()) }
    }

    /// The path of one of a CPU's files in sysfs.
    fn cpu_file(&self, cpu: Cpu, name: &str) -> std::path::PathBuf {
        self.sys_root.join(format!("devices/system/cpu/cpu{cpu}/{name}"))
    }

    /// Checks that the promised CPUs have the `performance` frequency governor.
    fn governor(&self) -> Audit {
        let (mut slow, mut governors) = (CpuSet::new(), BTreeSet::new());
        for cpu in self.promised.iter() {
            let governor = optional(read_value::<String>(&self.cpu_file(cpu, "cpufreq/scaling_governor")))?;
            if let Some(governor) = governor.filter(|governor| governor != "performance") {
                slow.insert(cpu);
                governors.insert(governor);
            }
        }
        let governors = Vec::from_iter(governors).join(", ");
        Ok(if slow.is_empty() {
            Ok("the kernel lowers no frequency".into())
        } else {
            Err(format!("CPUs {slow} have {governors}"))
        })
    }

    /// Checks that the promised CPUs cannot enter an idle state that is slow to wake from.
    fn idle_states(&self) -> Audit {
        let (mut slow, mut longest) = (CpuSet::new(), 0);
        for cpu in self.promised.iter() {
            // `n/a` allows no state, and 0 allows all.
            let limit = match optional(read_value::<String>(&self.cpu_file(cpu, "power/pm_qos_resume_latency_us")))?
                .as_deref()
            {
                Some("n/a") => 0,
                limit => limit.and_then(|limit| limit.parse().ok()).filter(|&limit| limit > 0).unwrap_or(u64::MAX),
            };
            for state in optional(numbered(&self.cpu_file(cpu, "cpuidle"), "state"))?.unwrap_or_default() {
                let read = |name| read_value::<u64>(&self.cpu_file(cpu, &format!("cpuidle/state{state}/{name}")));
                let exit = read("latency")?;
                if exit > SLOW_WAKE && exit <= limit && read("disable")? == 0 {
                    slow.insert(cpu);
                    longest = longest.max(exit);
                }
            }
        }
        Ok(if slow.is_empty() {
            Ok(format!("none takes over {SLOW_WAKE} µs to leave"))
        } else {
            Err(format!("CPUs {slow} have states that take up to {longest} µs to leave"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn each_setting_is_passed_when_tuned_and_named_when_not() {
        let cpu = "sys/devices/system/cpu";
        let settings = [
            ("isolcpus", format!("{cpu}/isolated"), "2-3", "2", "CPUs 3 are not isolated"),
            ("nohz_full", format!("{cpu}/nohz_full"), "2-7", "(null)", "CPUs 2-3 are not free of the tick"),
            ("rcu_nocbs", "proc/cmdline".into(), "ro", "ro rcu_nocbs=3-N", "CPUs 2 are not free of RCU"),
            ("irq_affinity", "proc/irq/24/effective_affinity_list".into(), "0", "3", "these go to them: 24"),
            ("workqueues", "sys/devices/virtual/workqueue/cpumask".into(), "03", "07", "may use CPUs 2"),
            ("rt_throttling", "proc/sys/kernel/sched_rt_runtime_us".into(), "-1", "950000", "for 50000 µs"),
            (
                "governor",
                format!("{cpu}/cpu2/cpufreq/scaling_governor"),
                "performance",
                "powersave",
                "2 have powersave",
            ),
            ("fair_server", "sys/kernel/debug/sched/fair_server/cpu3/runtime".into(), "0", "50000000", "50000 µs"),
            ("rps", "sys/class/net/eth0/queues/rx-1/rps_cpus".into(), "03", "08", "eth0 rx-1"),
            ("nmi_watchdog", "proc/sys/kernel/watchdog_cpumask".into(), "0-1", "0-2", "may use CPUs 2"),
            ("steal", "proc/stat".into(), "cpu2 900 0 0 100 0 0 0 0", "cpu2 900 0 0 100 0 0 0 9", "of CPUs 2"),
            ("idle_states", format!("{cpu}/cpu3/cpuidle/state2/disable"), "1", "0", "up to 170 µs"),
        ];
        let tree = Tree::with(&[
            ("sys/devices/system/cpu/online", "0-7"),
            ("sys/devices/system/cpu/cpu3/cpuidle/state2/latency", "170"),
            ("proc/sys/kernel/sched_rt_period_us", "1000000"),
            ("proc/irq/24/eth0/.keep", ""),
            ("proc/sys/kernel/nmi_watchdog", "1"),
            ("proc/pressure/memory", ""),
        ]);
        let audit = || all(&tree.root().join("sys"), &tree.root().join("proc"), &"2-3".parse().unwrap());
        for (_, file, tuned, ..) in &settings {
            tree.write(file, tuned);
        }
        assert!(audit().iter().all(|check| check.result == Health::Ok), "{:?}", audit());
        for (name, file, _, untuned, expected) in &settings {
            tree.write(file, untuned);
            let check = audit().into_iter().find(|check| check.name == *name).unwrap();
            assert!(check.result == Health::Warning && check.detail.raw().contains(expected), "{check:?}");
        }
    }
}
