//! Whether attaching or detaching fexit could wait for a promised CPU.
//!
//! Either may wait, unkillably and with ftrace's and the hotplug lock held, until a kernel worker has run on every CPU.
//! A real-time task that is never throttled lets none run.

use std::path::Path;

use agent_common::TaskDetails;
use agent_engine::cpuset::CpuSet;

use crate::probes::setup::ProbeSetup;
use crate::sources::{numbered, read_value, topology};
use cli_common::input::InputError;

const FAIR_SERVERS: &str = "kernel/debug/sched/fair_server";

#[derive(Debug, thiserror::Error)]
pub(super) enum Hazard {
    #[error("this is a real-time kernel")]
    RealtimeKernel,
    #[error("CPUs {0} are isolated")]
    Isolated(CpuSet),
    #[error("real-time throttling is off")]
    ThrottlingOff,
    #[error("the fair server is off on CPU {0}")]
    FairServerOff(u32),
    #[error("a real-time task is running on CPU {0}")]
    RealtimeTask(u32),
    #[error("the scheduler's settings are not known ({0})")]
    Unreadable(#[from] InputError),
}

/// Checks that fexit is safe to attach: no real-time kernel, isolated CPUs, unthrottled or running real-time tasks.
pub(super) fn check_node(setup: &ProbeSetup, is_realtime: bool, running: &[TaskDetails]) -> Result<(), Hazard> {
    if is_realtime {
        return Err(Hazard::RealtimeKernel);
    }
    let isolated = topology::isolated_or_tickless(&setup.sys_root)?;
    if !isolated.is_empty() {
        return Err(Hazard::Isolated(isolated));
    }
    check_starvation(setup)?;
    check_tasks(running)
}

/// Checks that real-time tasks cannot starve kernel workers: RT throttling and every fair server must be on.
pub(super) fn check_starvation(setup: &ProbeSetup) -> Result<(), Hazard> {
    check_throttling(&setup.proc_root)?;
    // A container's own sysfs has no debugfs, so also try the host's. If neither can be listed, rely on the sysctl.
    let dirs = [setup.sys_root.clone(), setup.proc_root.join("1/root/sys")].map(|root| root.join(FAIR_SERVERS));
    let Some((cpus, dir)) = dirs.iter().find_map(|dir| Some((numbered(dir, "cpu").ok()?, dir))) else { return Ok(()) };
    for cpu in cpus {
        match read_value::<u64>(&dir.join(format!("cpu{cpu}/runtime"))) {
            Ok(0) => return Err(Hazard::FairServerOff(cpu)),
            // Kernel lockdown denies reading these files, but then also writing them.
            Err(error) if !error.is_permission_denied() => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

/// Checks that real-time throttling is on. Cheap enough to poll.
pub(super) fn check_throttling(proc_root: &Path) -> Result<(), Hazard> {
    let read = |name| read_value::<i64>(&proc_root.join(format!("sys/kernel/sched_rt_{name}_us")));
    let runtime = read("runtime")?;
    if runtime < 0 || runtime >= read("period")? { Err(Hazard::ThrottlingOff) } else { Ok(()) }
}

/// Checks that no user process is running under a real-time policy.
pub(super) fn check_tasks(running: &[TaskDetails]) -> Result<(), Hazard> {
    const REALTIME: [i32; 3] = [libc::SCHED_FIFO, libc::SCHED_RR, libc::SCHED_DEADLINE];
    let is_realtime = |one: &&TaskDetails| one.task.kernel_thread == 0 && REALTIME.contains(&one.policy.cast_signed());
    running.iter().find(is_realtime).map_or(Ok(()), |one| Err(Hazard::RealtimeTask(one.task.cpu)))
}

#[cfg(test)]
mod tests {
    use agent_common::SchedTask;

    use super::*;
    use crate::config::WriteProbe;
    use crate::probes::CgroupVersion;
    use crate::sources::test_tree::Tree;

    const RUNTIME: &str = "proc/sys/kernel/sched_rt_runtime_us";
    const NOHZ_FULL: &str = "sys/devices/system/cpu/nohz_full";

    /// The hazard's message on an untuned node with the files in `changes` overwritten.
    fn hazard(changes: &[(&str, &str)], is_realtime: bool, running: &[TaskDetails]) -> Option<String> {
        let tree = Tree::with(&[
            (RUNTIME, "950000\n"),
            ("proc/sys/kernel/sched_rt_period_us", "1000000\n"),
            (NOHZ_FULL, "      (null)\n"),
            ("proc/1/root/sys/kernel/debug/sched/fair_server/cpu0/runtime", "50000000\n"),
        ]);
        for (name, content) in changes {
            tree.write(name, content);
        }
        let (sys_root, proc_root) = (tree.root().join("sys"), tree.root().join("proc"));
        let setup = ProbeSetup { sys_root, proc_root, hierarchy: CgroupVersion::V2, write_probe: WriteProbe::Auto };
        check_node(&setup, is_realtime, running).err().map(|hazard| hazard.to_string())
    }

    #[test]
    fn each_tuning_for_pollers_rules_fexit_out() {
        assert_eq!(hazard(&[], false, &[]), None);
        assert_eq!(hazard(&[], true, &[]).unwrap(), "this is a real-time kernel");
        for (file, content, expected) in [
            (RUNTIME, "-1", "throttling is off"),
            (RUNTIME, "1000000", "throttling is off"),
            (RUNTIME, "", "sched_rt_runtime_us"),
            (NOHZ_FULL, "2-3", "CPUs 2-3 are isolated"),
            ("sys/devices/system/cpu/isolated", "4", "CPUs 4 are isolated"),
            ("proc/1/root/sys/kernel/debug/sched/fair_server/cpu5/runtime", "0", "off on CPU 5"),
        ] {
            let found = hazard(&[(file, content)], false, &[]).unwrap();
            assert!(found.contains(expected), "{found}");
        }
    }

    #[test]
    fn a_real_time_process_rules_it_out_and_a_kernel_thread_does_not() {
        let fifo = |kernel_thread| TaskDetails {
            task: SchedTask { cpu: 3, kernel_thread, ..SchedTask::default() },
            policy: 1,
            ..TaskDetails::default()
        };
        assert_eq!(hazard(&[], false, &[fifo(1), TaskDetails::default()]), None);
        assert_eq!(hazard(&[], false, &[fifo(0)]).unwrap(), "a real-time task is running on CPU 3");
    }
}
