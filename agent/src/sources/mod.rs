//! Readers of the node: kubelet's files and socket, cgroups, sysfs, procfs and the API server.
//!
//! They keep no state about the node and draw no conclusions. The caller decides when to read.

pub(crate) mod allocated;
pub(crate) mod api;
pub(crate) mod cgroups;
pub(crate) mod checkpoint;
pub(crate) mod files;
pub(crate) mod grpc;
pub(crate) mod inotify;
mod interrupts_text;
pub(crate) mod irqbalance;
pub(crate) mod irqs;
pub(crate) mod kubelet;
pub(crate) mod log_links;
pub(crate) mod numa;
mod numa_text;
pub(crate) mod pod_resources;
pub(crate) mod pods;
pub(crate) mod procfs;
pub(crate) mod smi;
pub(crate) mod stamp;
#[cfg(test)]
pub(crate) mod test_tree;
pub mod topology;
pub(crate) mod watch;

use std::fmt::Display;
use std::fs::{self, DirEntry};
use std::path::Path;
use std::str::FromStr;

use agent_engine::cpu_mask;
use agent_engine::cpuset::CpuSet;

use cli_common::input::STATE_FILE_LIMIT;
use cli_common::input::{self, InputError, SizeLimit};

/// The size limit for one value in sysfs or a cgroup, which is above the longest CPU list.
const VALUE_LIMIT: SizeLimit = SizeLimit::kib(64);

const SET_KUBELET_DIR: &str = "set --kubelet-dir (chart value kubeletDir) to kubelet's root directory";

/// Reads a kernel file that holds one value.
pub(crate) fn read_value<T: FromStr<Err: Display>>(path: &Path) -> Result<T, InputError> {
    input::read_text(path, VALUE_LIMIT)?.trim().parse().map_err(|cause| InputError::invalid(path, cause))
}

/// Lists a directory, with its path in any error.
pub(crate) fn list(dir: &Path) -> Result<Vec<DirEntry>, InputError> {
    fs::read_dir(dir).and_then(Iterator::collect).map_err(|error| InputError::io(dir, error))
}

/// Reads a kernel file that holds CPUs as a hexadecimal mask.
pub(crate) fn read_mask(path: &Path) -> Result<CpuSet, InputError> {
    cpu_mask::parse(&read_value::<String>(path)?).ok_or_else(|| InputError::invalid(path, "it is not a mask of CPUs"))
}

/// The numbers in the names of entries such as `node0` and `node1`, ascending.
pub(crate) fn numbered(dir: &Path, prefix: &str) -> Result<Vec<u32>, InputError> {
    let number = |entry: &DirEntry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
    let mut numbers: Vec<u32> = list(dir)?.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// Turns the error for a missing file into `None`.
pub(crate) fn optional<T>(result: Result<T, InputError>) -> Result<Option<T>, InputError> {
    match result {
        Err(error) if error.is_gone() => Ok(None),
        other => other.map(Some),
    }
}

/// Adds what to do about an error.
fn advise(error: &InputError, advice: &str) -> InputError {
    InputError::invalid(&error.path, format!("{}; {advice}", error.problem))
}
