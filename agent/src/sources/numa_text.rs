//! Parses the kernel's per-NUMA-node memory statistics.

use agent_engine::topology::NumaId;

/// Parses field `name` of a node's `meminfo`, from a line such as `Node 0 MemFree:  100 kB`.
pub(super) fn kibibytes(meminfo: &str, name: &str) -> Result<u64, String> {
    let value = meminfo.lines().find_map(|line| line.split_once(name)?.1.split_whitespace().next()?.parse().ok());
    value.ok_or_else(|| format!("it has no {name}"))
}

/// Parses row `name` of a `numa_stat` file, such as `anon N0=4096 N1=0` or `total=4096 N0=4096 N1=0`.
pub(super) fn by_node(numa_stat: &str, name: &str) -> Result<Vec<(NumaId, u64)>, String> {
    let line = numa_stat.lines().find(|line| line.split([' ', '=']).next() == Some(name));
    let pair = |word: &str| {
        let (node, count) = word.strip_prefix('N')?.split_once('=')?;
        Some((NumaId(node.parse().ok()?), count.parse().ok()?))
    };
    let words = line.ok_or_else(|| format!("it has no {name}"))?.split(' ').skip(1);
    words.map(pair).collect::<Option<_>>().ok_or_else(|| format!("its {name} is not by node"))
}
