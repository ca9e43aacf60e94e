//! Reads counters and tasks from procfs. None of these files makes the kernel interrupt another CPU.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::Pid;
use agent_engine::time::Duration;
use agent_engine::view::{CpuLoad, Interrupts};

use super::{interrupts_text, numbered};
use cli_common::input::{self, InputError, SizeLimit};

const STAT_LIMIT: SizeLimit = SizeLimit::mib(4);
/// The file has 11 bytes for each CPU and interrupt source.
const INTERRUPTS_LIMIT: SizeLimit = SizeLimit::mib(128);
const TASK_FILE_LIMIT: SizeLimit = SizeLimit::mib(2);
/// Fields of `/proc/PID/stat`, numbered as in proc(5).
const PARENT_FIELD: usize = 4;
pub(super) const START_TIME_FIELD: usize = 22;
/// Columns of `/proc/net/softnet_stat`, from 0.
const RPS_COLUMN: usize = 9;
const CPU_COLUMN: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MountNamespace(u64);

/// Each online CPU's time since boot.
pub(crate) fn cpu_times(proc_root: &Path) -> Result<BTreeMap<Cpu, CpuLoad>, InputError> {
    let (path, bytes) = read_table(proc_root, "stat", STAT_LIMIT)?;
    let text = String::from_utf8_lossy(&bytes);
    let tick = Duration::from_secs(1).as_micros() / u128::from(rustix::param::clock_ticks_per_second().max(1));
    let span = |ticks: u128| Duration::from_micros((ticks * tick).try_into().unwrap_or(u64::MAX));
    let rows = text.lines().filter_map(|line| {
        let (cpu, counts) = line.strip_prefix("cpu")?.split_once(' ')?;
        let counts: Vec<u128> =
            counts.split(' ').filter_map(|count| count.parse::<u64>().ok()).map(u128::from).collect();
        let &[user, nice, system, idle, iowait, hard, soft, steal] = counts.first_chunk()?;
        let busy = span(user + nice + system + hard + soft);
        Some((
            cpu.parse().ok()?,
            CpuLoad { busy, idle: span(idle + iowait), interrupted: span(hard + soft), stolen: span(steal) },
        ))
    });
    let times: BTreeMap<_, _> = rows.collect();
    if times.is_empty() { Err(InputError::invalid(&path, "it lists no CPU")) } else { Ok(times) }
}

/// Reads a file in procfs. If the runtime has masked it, as in an unprivileged container, reads PID 1's instead.
fn read_table(proc_root: &Path, name: &str, limit: SizeLimit) -> Result<(PathBuf, Vec<u8>), InputError> {
    let path = proc_root.join(name);
    let mut bytes = input::read_bytes(&path, limit)?;
    if bytes.is_empty() {
        let masked =
            |error| InputError::invalid(&path, format!("it is empty, as when a runtime masks it, and {error}"));
        bytes = input::read_bytes(&proc_root.join("1/root/proc").join(name), limit).map_err(masked)?;
    }
    Ok((path, bytes))
}

/// The interrupts that each of `cpus` has taken since boot, by source, leaving out counts of zero.
pub(crate) fn interrupts(proc_root: &Path, cpus: &CpuSet) -> Result<Vec<Interrupts>, InputError> {
    let (path, bytes) = read_table(proc_root, "interrupts", INTERRUPTS_LIMIT)?;
    interrupts_text::parse(&String::from_utf8_lossy(&bytes), cpus)
        .ok_or_else(|| InputError::invalid(&path, "it lists no CPU"))
}

/// How often RPS has interrupted each CPU with packets, modulo 2^32. Every network namespace shows the same counts.
pub(crate) fn rps_interrupts(proc_root: &Path) -> Result<BTreeMap<Cpu, u32>, InputError> {
    let text = input::read_text(&proc_root.join("1/net/softnet_stat"), STAT_LIMIT)?;
    let row = |line: &str| {
        let column = |index| u32::from_str_radix(line.split(' ').nth(index)?, 16).ok();
        Some((column(CPU_COLUMN)?.try_into().ok()?, column(RPS_COLUMN)?))
    };
    Ok(text.lines().filter_map(row).collect())
}

/// The identity of a task's mount namespace.
pub(crate) fn mount_namespace(proc_root: &Path, pid: Pid) -> Result<MountNamespace, InputError> {
    let path = task_dir(proc_root, pid).join("ns/mnt");
    fs::metadata(&path).map(|namespace| MountNamespace(namespace.ino())).map_err(|error| InputError::io(&path, error))
}

/// The IDs of all processes.
pub(crate) fn processes(proc_root: &Path) -> Result<Vec<Pid>, InputError> {
    Ok(numbered(proc_root, "")?.into_iter().map(Pid).collect())
}

/// The ID of a process's parent.
pub(crate) fn parent(proc_root: &Path, pid: Pid) -> Result<Pid, InputError> {
    stat_field(&thread_dir(proc_root, pid), PARENT_FIELD).map(Pid)
}

/// The IDs of a process's threads.
pub(crate) fn threads_of(proc_root: &Path, pid: Pid) -> Result<Vec<Pid>, InputError> {
    Ok(numbered(&task_dir(proc_root, pid).join("task"), "")?.into_iter().map(Pid).collect())
}

/// A task's directory in procfs.
pub(super) fn task_dir(proc_root: &Path, pid: Pid) -> PathBuf {
    proc_root.join(pid.to_string())
}

/// A thread's own directory, whose `stat` is for it alone; `/proc/TID/stat` sums over the whole process.
fn thread_dir(proc_root: &Path, thread: Pid) -> PathBuf {
    proc_root.join(format!("{thread}/task/{thread}"))
}

/// Reads a task's file as lossy UTF-8, since a task chooses its own name and arguments.
pub(super) fn read_task_file(path: &Path) -> Result<String, InputError> {
    Ok(String::from_utf8_lossy(&input::read_bytes(path, TASK_FILE_LIMIT)?).into_owned())
}

/// One field of the text of `/proc/PID/status`.
pub(super) fn status_field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}

/// Parses one numbered field of `/proc/PID/stat`.
pub(super) fn stat_field<T: std::str::FromStr>(task_dir: &Path, number: usize) -> Result<T, InputError> {
    let path = task_dir.join("stat");
    let stat = read_task_file(&path)?;
    // The second field is the task's name, which can hold spaces and parentheses.
    let field =
        stat.rsplit_once(") ").and_then(|(_, rest)| rest.split_ascii_whitespace().nth(number - 3)?.parse().ok());
    field.ok_or_else(|| InputError::invalid(&path, format!("field {number} is not a number")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn cpu_times_leave_out_the_total() {
        let tree = Tree::with(&[("stat", "cpu  9 9 9 9 9 9 9 9\ncpu3 100 0 50 700 100 20 30 500 0 0\nintr 5\n")]);
        let times = cpu_times(tree.root()).unwrap();
        let loads: Vec<_> = times
            .values()
            .map(|load| [load.busy, load.idle, load.interrupted, load.stolen].map(|t| t.as_millis()))
            .collect();
        assert_eq!(loads, [[2000, 8000, 500, 5000]]);
    }

    #[test]
    fn interrupts_follow_the_headings_past_an_offline_cpu() {
        let table = "      CPU0  CPU2\n 24:  5  7  PCI-MSI 1-edge  nvme0q1\n 25:  1  0  PCI-MSI 2-edge  eth0\n\
                     LOC:  3  9  Local timer interrupts\nERR:  4\n";
        let found = interrupts(Tree::with(&[("interrupts", table)]).root(), &"1-2".parse().unwrap()).unwrap();
        let found: Vec<_> = found.iter().map(|row| (row.cpu.number(), row.name.raw(), row.count)).collect();
        assert_eq!(found, [(2, "24 nvme0q1", 7), (2, "LOC", 9)]);
    }

    #[test]
    fn an_empty_table_is_an_error_unless_the_nodes_own_can_be_read() {
        let (tree, cpu) = (Tree::with(&[("stat", "intr 5\n"), ("interrupts", "")]), "0".parse().unwrap());
        assert!(cpu_times(tree.root()).unwrap_err().to_string().contains("no CPU"));
        assert!(interrupts(tree.root(), &cpu).unwrap_err().to_string().contains("masks it"));
        tree.write("1/root/proc/interrupts", "CPU0\nLOC: 3 Local timer interrupts\n");
        assert_eq!(interrupts(tree.root(), &cpu).unwrap().len(), 1);
    }

    #[test]
    fn steered_packets_go_by_the_cpu_in_each_row() {
        let row = |rps, cpu| format!("{}{rps:08x} 00000000 00000000 {cpu:08x}\n", "00000009 ".repeat(9));
        let found = rps_interrupts(Tree::with(&[("1/net/softnet_stat", &(row(3, 0) + &row(255, 18)))]).root()).unwrap();
        assert_eq!(found.iter().map(|(cpu, &count)| (cpu.number(), count)).collect::<Vec<_>>(), [(0, 3), (18, 255)]);
    }

    #[test]
    fn a_threads_name_cannot_shift_its_fields() {
        let fields: Vec<String> = (3..=52).map(|number| number.to_string()).collect();
        let tree = Tree::with(&[("7/task/7/stat", &format!("7 (a) 1 2\n) {}\n", fields.join(" ")))]);
        assert_eq!(parent(tree.root(), Pid(7)).unwrap(), Pid(4));
        assert_eq!(threads_of(tree.root(), Pid(7)).unwrap(), [Pid(7)]);
    }
}
