//! Reads where containers' devices and memory are, and how much memory each NUMA node has left.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agent_engine::cgroup_path;
use agent_engine::cpuset::CpuSet;
use agent_engine::ids::CgroupPath;
use agent_engine::kubelet::devices;
use agent_engine::scheduler::NodeMemory;
use agent_engine::topology::NumaId;
use agent_engine::view::{DeviceNodes, MemoryAmount, MemoryPlace};

use super::cgroups::{CgroupVersion, Cgroupfs};
use super::numa_text::{by_node, kibibytes};
use super::{STATE_FILE_LIMIT, list, numbered, optional, read_value};
use cli_common::input::{self, InputError};

const KIB: u64 = 1024;

/// The NUMA nodes of containers' devices. Empty until a device plugin registers and kubelet creates the checkpoint.
pub(crate) fn devices(kubelet_dir: &Path) -> Result<DeviceNodes, InputError> {
    let path = kubelet_dir.join("device-plugins/kubelet_internal_checkpoint");
    let Some(text) = optional(input::read_text(&path, STATE_FILE_LIMIT))? else { return Ok(DeviceNodes::new()) };
    devices::decode(&text).map_err(|cause| InputError::invalid(&path, cause))
}

/// The available memory of each NUMA node: free pages, inactive page cache and free huge pages. Empty on a kernel
/// without NUMA.
pub(crate) fn free_memory(sys_root: &Path) -> Result<BTreeMap<NumaId, MemoryAmount>, InputError> {
    // Of the page cache, only inactive pages count as free.
    each_node(sys_root, |node| amount_on(node, &["MemFree:", "Inactive(file):"], "free_hugepages"))
}

/// The total and the free memory of each NUMA node, both ordinary and in huge pages. No page cache counts as free.
pub(crate) fn memory(sys_root: &Path) -> Result<BTreeMap<NumaId, NodeMemory>, InputError> {
    each_node(sys_root, |node| {
        let total = amount_on(node, &["MemTotal:"], "nr_hugepages")?;
        Ok(NodeMemory { total, free: amount_on(node, &["MemFree:"], "free_hugepages")? })
    })
}

/// Calls `read` with the sysfs directory of each NUMA node.
fn each_node<T>(
    sys_root: &Path,
    read: impl Fn(&Path) -> Result<T, InputError>,
) -> Result<BTreeMap<NumaId, T>, InputError> {
    let nodes = sys_root.join("devices/system/node");
    let numbers = optional(numbered(&nodes, "node"))?.unwrap_or_default();
    numbers.into_iter().map(|node| Ok((NumaId(node), read(&nodes.join(format!("node{node}")))?))).collect()
}

/// The sum of these `fields` of a node's `meminfo`, and the huge pages that each pool's file `pages` counts.
fn amount_on(node: &Path, fields: &[&str], pages: &str) -> Result<MemoryAmount, InputError> {
    let path = node.join("meminfo");
    let (text, mut amount) = (read_value::<String>(&path)?, MemoryAmount::default());
    for field in fields {
        let kib = kibibytes(&text, field).map_err(|cause| InputError::invalid(&path, cause))?;
        amount.ordinary = amount.ordinary.saturating_add(kib.saturating_mul(KIB));
    }
    for pool in optional(list(&node.join("hugepages")))?.unwrap_or_default() {
        let kib = pool
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok());
        let Some(size) = kib.map(|kib| KIB.saturating_mul(kib)) else { continue };
        amount.huge.insert(size, size.saturating_mul(read_value(&pool.path().join(pages))?));
    }
    Ok(amount)
}

/// The NUMA nodes that have memory.
pub(crate) fn nodes_with_memory(sys_root: &Path) -> Result<BTreeSet<NumaId>, InputError> {
    read_nodes(&sys_root.join("devices/system/node/has_memory"))
}

/// Reads a list of NUMA nodes, which has the same format as a CPU list.
fn read_nodes(path: &Path) -> Result<BTreeSet<NumaId>, InputError> {
    Ok(read_value::<CpuSet>(path)?.iter().map(|node| NumaId(node.number())).collect())
}

/// Reads on which NUMA nodes a container's memory is and may be, from cgroup files and with no page-table walk.
/// `root` is the container's top cgroup, and `cpuset` is the cgroup that has its cpuset.
pub(crate) fn memory_place(
    cgroupfs: &Cgroupfs,
    root: &CgroupPath,
    cpuset: &CgroupPath,
    available: &BTreeSet<NumaId>,
) -> Result<MemoryPlace, InputError> {
    let (anonymous, unit, huge, mems) = match cgroupfs.version() {
        CgroupVersion::V1 => {
            ("hierarchical_anon", rustix::param::page_size() as u64, "hierarchical_total", "cpuset.effective_mems")
        }
        CgroupVersion::V2 => ("anon", 1, "total", "cpuset.mems.effective"),
    };
    let mut bytes = BTreeMap::new();
    let path = cgroupfs.dir_of("memory", root).join("memory.numa_stat");
    if !path.exists() && cgroupfs.dir(root).exists() {
        return Err(InputError::invalid(&path, "the memory controller is off"));
    }
    add_by_node(&path, anonymous, unit, &mut bytes)?;
    for entry in optional(list(&cgroupfs.dir_of("hugetlb", root)))?.unwrap_or_default() {
        let name = entry.file_name();
        if name.to_str().is_some_and(|name| name.starts_with("hugetlb.") && name.ends_with(".numa_stat")) {
            add_by_node(&entry.path(), huge, 1, &mut bytes)?;
        }
    }
    let resident = bytes.into_iter().map(|(node, bytes)| (node, bytes >> 20)).collect();

    // Where the controller is off, the nearest ancestor's set applies.
    let mut upward = std::iter::successors(Some(cpuset.clone()), cgroup_path::parent);
    let allowed = upward.find_map(|cgroup| optional(read_nodes(&cgroupfs.dir(&cgroup).join(mems))).transpose());
    let allowed = allowed.transpose()?.unwrap_or_else(|| available.clone());
    Ok(MemoryPlace { resident, allowed, available: available.clone() })
}

/// Adds the per-node counts in row `name` of a `numa_stat` file to `bytes`, at `unit` bytes each.
fn add_by_node(path: &Path, name: &str, unit: u64, bytes: &mut BTreeMap<NumaId, u64>) -> Result<(), InputError> {
    let text = input::read_text(path, STATE_FILE_LIMIT)?;
    for (node, count) in by_node(&text, name).map_err(|cause| InputError::invalid(path, cause))? {
        let total = bytes.entry(node).or_default();
        *total = total.saturating_add(count.saturating_mul(unit));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn a_container_has_its_anonymous_and_huge_pages_and_not_its_files() {
        let tree = Tree::with(&[
            ("cgroup.controllers", ""),
            ("pod/cpuset.mems.effective", "1\n"),
            ("pod/c/memory.numa_stat", "anon_thp N0=9 N1=9\nanon N0=1048576 N1=2097152\nfile N0=999999999 N1=0\n"),
            ("pod/c/hugetlb.1GB.numa_stat", "total=1073741824 N0=0 N1=1073741824\n"),
        ]);
        let (cgroupfs, cgroup) = (Cgroupfs::open(tree.root()).unwrap(), "/pod/c".into());
        let place = memory_place(&cgroupfs, &cgroup, &cgroup, &BTreeSet::new()).unwrap();
        assert_eq!((place.resident, place.allowed), ([(NumaId(0), 1), (NumaId(1), 1026)].into(), [NumaId(1)].into()));
    }

    #[test]
    fn a_node_has_its_free_memory_its_idle_cache_and_its_free_huge_pages() {
        let meminfo = "devices/system/node/node1/meminfo";
        let tree = Tree::with(&[
            (meminfo, "Node 1 MemFree:  100 kB\nNode 1 Active(file): 7 kB\nNode 1 Inactive(file): 20 kB\n"),
            ("devices/system/node/node1/hugepages/hugepages-2048kB/free_hugepages", "3\n"),
        ]);
        let free = &free_memory(tree.root()).unwrap()[&NumaId(1)];
        assert_eq!((free.ordinary, &free.huge), (120 * KIB, &[(2 << 20, 6 << 20)].into()));
        tree.write(meminfo, "");
        assert!(free_memory(tree.root()).unwrap_err().to_string().contains("meminfo: it has no MemFree"));
    }
}
