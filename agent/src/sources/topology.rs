//! Reads the CPU topology from sysfs, by the rules that kubelet's cAdvisor uses.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::topology::{CoreId, CpuPlace, NumaId, SocketId, Topology, UncoreId};

use super::{advise, numbered, optional, read_value};
use cli_common::input::InputError;

const CPUS: &str = "devices/system/cpu";
const NODES: &str = "devices/system/node";

/// The online CPUs. One small read: compare it with [`Topology::online`] to notice hotplug.
pub fn online(sys_root: &Path) -> Result<CpuSet, InputError> {
    read_value(&sys_root.join(CPUS).join("online"))
        .map_err(|error| advise(&error, "set --sys-root to where sysfs is mounted"))
}

/// The CPUs that `isolcpus` takes out of load balancing.
pub fn isolated(sys_root: &Path) -> Result<CpuSet, InputError> {
    Ok(optional(read_value(&sys_root.join(CPUS).join("isolated")))?.unwrap_or_default())
}

/// The `nohz_full` CPUs. With none, the file is missing, empty or `(null)`.
pub(crate) fn tickless(sys_root: &Path) -> Result<CpuSet, InputError> {
    let list = optional(read_value::<String>(&sys_root.join("devices/system/cpu/nohz_full")))?;
    Ok(list.and_then(|list| list.parse().ok()).unwrap_or_default())
}

/// The CPUs that are kept quiet from boot, by `isolcpus` or `nohz_full`.
pub(crate) fn isolated_or_tickless(sys_root: &Path) -> Result<CpuSet, InputError> {
    Ok(&isolated(sys_root)? | &tickless(sys_root)?)
}

/// Reads each online CPU's core, socket, NUMA node and cache from sysfs.
pub fn read(sys_root: &Path) -> Result<Topology, InputError> {
    let mut topology = Topology::default();
    let mut numa_of = BTreeMap::new();
    for node in optional(numbered(&sys_root.join(NODES), "node"))?.unwrap_or_default() {
        let dir = sys_root.join(NODES).join(format!("node{node}"));
        numa_of.extend(read_value::<CpuSet>(&dir.join("cpulist"))?.iter().map(|cpu| (cpu, NumaId(node))));
        if let Some(row) = optional(read_value::<String>(&dir.join("distance")))? {
            topology.distances.insert(NumaId(node), row.split(' ').filter_map(|hops| hops.parse().ok()).collect());
        }
    }

    let mut cores = BTreeMap::new();
    for cpu in online(sys_root)?.iter() {
        let dir = cpu_dir(sys_root, cpu).join("topology");
        // Some virtual machines report package -1.
        let socket = SocketId(read_value::<i64>(&dir.join("physical_package_id"))?.try_into().unwrap_or(0));
        let numa = numa_of.get(&cpu).copied().unwrap_or(NumaId(socket.0));
        let core_id: i64 = read_value(&dir.join("core_id"))?;
        let core = *cores.entry((numa, socket, core_id)).or_insert(CoreId(cpu.number()));
        topology.cpus.push(CpuPlace { cpu, core, socket, numa, uncore: UncoreId(socket.0) });
    }
    find_uncore_caches(sys_root, &mut topology)?;
    Ok(topology)
}

/// Sets each CPU's uncore cache ID. A last-level cache that spans its whole NUMA node keeps the socket's ID.
fn find_uncore_caches(sys_root: &Path, topology: &mut Topology) -> Result<(), InputError> {
    let cores = topology.grouped(|place| (place.numa, place.core));
    let mut caches = BTreeMap::new();
    for (&(numa, core), threads) in &cores {
        let Some(first) = threads.first() else { continue };
        let cores_in_node = cores.range((numa, CoreId(0))..=(numa, CoreId(u32::MAX))).count();
        let dir = cpu_dir(sys_root, first).join("cache");
        for index in optional(numbered(&dir, "index"))?.unwrap_or_default() {
            let cache = dir.join(format!("index{index}"));
            if optional(read_value::<u32>(&cache.join("level")))? > Some(2)
                && read_value::<CpuSet>(&cache.join("shared_cpu_list"))?.len() != cores_in_node * threads.len()
                && let Some(id) = optional(read_value(&cache.join("id")))?
            {
                caches.insert(core, UncoreId(id));
                break;
            }
        }
    }
    for place in &mut topology.cpus {
        place.uncore = caches.get(&place.core).copied().unwrap_or(place.uncore);
    }
    Ok(())
}

/// A CPU's directory in sysfs.
fn cpu_dir(sys_root: &Path, cpu: Cpu) -> PathBuf {
    sys_root.join(CPUS).join(format!("cpu{cpu}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    /// Two sockets of two cores, with siblings four apart. Only the second socket has a cache for each core.
    fn machine() -> Tree {
        let tree = Tree::with(&[("devices/system/cpu/online", "0-6\n")]);
        for cpu in 0..7 {
            let (core, socket) = (cpu % 2, cpu % 4 / 2);
            let sharing = if socket == 0 { "0-1,4-5".to_owned() } else { ["2,6", "3"][core].to_owned() };
            for (file, value) in [
                ("topology/core_id", core.to_string()),
                ("topology/physical_package_id", socket.to_string()),
                ("cache/index3/level", "3".to_owned()),
                ("cache/index3/id", (10 + cpu % 4).to_string()),
                ("cache/index3/shared_cpu_list", sharing),
            ] {
                tree.write(&format!("{CPUS}/cpu{cpu}/{file}"), &value);
            }
        }
        tree
    }

    /// One field of each CPU, in CPU order.
    fn column(topology: &Topology, field: fn(&CpuPlace) -> u32) -> Vec<u32> {
        topology.cpus.iter().map(field).collect()
    }

    #[test]
    fn cores_take_their_lowest_cpu_and_sockets_stand_in_for_missing_nodes() {
        let topology = read(machine().root()).unwrap();
        assert_eq!(column(&topology, |place| place.core.0), [0, 1, 2, 3, 0, 1, 2]);
        assert_eq!(column(&topology, |place| place.numa.0), [0, 0, 1, 1, 0, 0, 1]);
        assert_eq!(column(&topology, |place| place.uncore.0), [0, 0, 12, 13, 0, 0, 12]);
    }

    #[test]
    fn nodes_without_cpus_keep_their_distances() {
        let tree = machine();
        for (node, cpus, distance) in [(0, "0-7", "10 20"), (2, "\n", "20 10")] {
            tree.write(&format!("{NODES}/node{node}/cpulist"), cpus);
            tree.write(&format!("{NODES}/node{node}/distance"), distance);
        }
        let topology = read(tree.root()).unwrap();
        assert_eq!(column(&topology, |place| place.numa.0), [0; 7]);
        assert_eq!(topology.distances[&NumaId(2)], [20, 10]);
    }
}
