//! Reads where containers' devices are, and how much memory each NUMA node has left.

use std::collections::BTreeMap;
use std::path::Path;

use agent_engine::kubelet::devices;
use agent_engine::topology::NumaId;
use agent_engine::view::{DeviceNodes, MemoryAmount};

use super::{STATE_FILE_LIMIT, list, numbered, optional, read_value};
use crate::input::{self, InputError};

const KIB: u64 = 1024;

/// Kubelet keeps no such file until a device plugin has come.
pub(crate) fn devices(kubelet_dir: &Path) -> Result<DeviceNodes, InputError> {
    let path = kubelet_dir.join("device-plugins/kubelet_internal_checkpoint");
    let Some(text) = optional(input::read_text(&path, STATE_FILE_LIMIT))? else { return Ok(DeviceNodes::new()) };
    devices::decode(&text).map_err(|cause| InputError::invalid(&path, cause))
}

/// A kernel without NUMA has no nodes.
pub(crate) fn free_memory(sys_root: &Path) -> Result<BTreeMap<NumaId, MemoryAmount>, InputError> {
    let nodes = sys_root.join("devices/system/node");
    let numbers = optional(numbered(&nodes, "node"))?.unwrap_or_default();
    numbers.into_iter().map(|node| Ok((NumaId(node), free_on(&nodes.join(format!("node{node}")))?))).collect()
}

fn free_on(node: &Path) -> Result<MemoryAmount, InputError> {
    let path = node.join("meminfo");
    let text: String = read_value(&path)?;
    let bytes = |name: &str| {
        let value =
            text.lines().find_map(|line| line.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok());
        value.map(|kib| kib.saturating_mul(KIB)).ok_or_else(|| InputError::invalid(&path, format!("it has no {name}")))
    };
    let mut free = MemoryAmount::default();
    // Of the page cache, only what is not in use lately.
    free.ordinary = bytes("MemFree:")?.saturating_add(bytes("Inactive(file):")?);
    for pool in optional(list(&node.join("hugepages")))?.unwrap_or_default() {
        let kib = pool
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok());
        let Some(size) = kib.map(|kib| KIB.saturating_mul(kib)) else { continue };
        free.huge.insert(size, size.saturating_mul(read_value(&pool.path().join("free_hugepages"))?));
    }
    Ok(free)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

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
