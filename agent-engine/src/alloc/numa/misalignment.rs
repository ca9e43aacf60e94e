//! Checks a set of CPUs against the node's alignment policies. The result raises alerts, so any set that kubelet could
//! have chosen passes, however poor.

use std::collections::BTreeSet;
use std::fmt;

use crate::cpuset::CpuSet;
use crate::kubelet::config::{KubeletConfig, TopologyPolicy, TopologyScope};
use crate::topology::Topology;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Misalignment {
    /// Under `full-pcpus-only`, the set has these CPUs without all their siblings.
    SplitCores(CpuSet),
    /// The set is on more NUMA nodes than the topology policy admits.
    SpansNodes { policy: TopologyPolicy, used: usize, allowed: usize },
}

impl fmt::Display for Misalignment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SplitCores(cpus) => write!(out, "it has only part of a core (CPUs {cpus}) under full-pcpus-only"),
            Self::SpansNodes { policy, used, allowed } => {
                write!(out, "it spans {used} NUMA nodes where topology policy {policy} allows {allowed}")
            }
        }
    }
}

/// How `cpus` breaks `full-pcpus-only` or the topology policy, if it does.
/// For a container in a pod with a pod-level set, pass the pod's set: the policies do not apply within it.
pub(crate) fn misalignment(cpus: &CpuSet, topology: &Topology, config: &KubeletConfig) -> Option<Misalignment> {
    // With a CPU offline, this is no longer the topology that kubelet chose from.
    if cpus.iter().any(|cpu| topology.place(cpu).is_none()) {
        return None;
    }
    split_cores(cpus, topology, config).or_else(|| spans_nodes(cpus, topology, config))
}

/// Finds partial cores in `cpus` that kubelet could not have assigned under `full-pcpus-only`.
fn split_cores(cpus: &CpuSet, topology: &Topology, config: &KubeletConfig) -> Option<Misalignment> {
    if !config.cpu_policy_options.is_on("full-pcpus-only") {
        return None;
    }
    let cores = topology.grouped(|place| place.core);
    let threads = cores.values().next()?.len();
    // Kubelet uses the average number of threads per core, so on a hybrid processor it splits cores freely.
    if cores.values().any(|core| core.len() != threads) {
        return None;
    }
    let reserved = &config.reserved_cpus;
    let reservation_splits = if reserved.is_empty() {
        !config.reserved_amount.rounded_up().is_multiple_of(threads)
    } else {
        cores.values().any(|core| core.intersects(reserved) && !core.is_subset(reserved))
    };
    // A device can steer `best-effort` to a node with an odd number free, and the remainder then splits any core.
    if reservation_splits && config.topology_policy == TopologyPolicy::BestEffort {
        return None;
    }
    // The siblings of reserved CPUs stay assignable, and are taken when whole cores run out.
    let split = cores.values().filter(|core| !core.is_subset(cpus) && !core.intersects(reserved)).collect::<CpuSet>();
    Some(&split & cpus).filter(|halves| !halves.is_empty()).map(Misalignment::SplitCores)
}

/// Finds whether `cpus` spans more NUMA nodes than the topology policy allows.
fn spans_nodes(cpus: &CpuSet, topology: &Topology, config: &KubeletConfig) -> Option<Misalignment> {
    let policy = config.topology_policy;
    // Pod scope and `align-by-socket` can prefer more nodes than the container's own size needs.
    let widened = config.topology_scope == TopologyScope::Pod || config.cpu_policy_options.is_on("align-by-socket");
    let allowed = match policy {
        TopologyPolicy::SingleNumaNode => 1,
        TopologyPolicy::Restricted if !widened => {
            fewest_nodes(topology.grouped(|place| place.numa).values().map(CpuSet::len), cpus.len())
        }
        _ => return None,
    };
    let used = cpus.iter().filter_map(|cpu| Some(topology.place(cpu)?.numa)).collect::<BTreeSet<_>>().len();
    (used > allowed).then_some(Misalignment::SpansNodes { policy, used, allowed })
}

/// The fewest NUMA nodes, of the given sizes, that hold `count` CPUs; all of them if they are too small.
pub(in crate::alloc) fn fewest_nodes(sizes: impl Iterator<Item = usize>, count: usize) -> usize {
    let mut sizes: Vec<usize> = sizes.collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let mut held = 0;
    let enough = sizes.iter().position(|size| {
        held += size;
        held >= count
    });
    enough.map_or(sizes.len(), |index| index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::alloc::testing::{config, cpus, machine};

    #[test]
    fn only_sets_that_kubelet_could_not_choose_are_flagged() {
        use TopologyPolicy::{BestEffort, None, Restricted, SingleNumaNode};
        let whole = &["full-pcpus-only"][..];
        for (set, reserved, options, policy, flagged) in [
            ("2-3", "0", whole, None, false),
            ("3-4", "0", whole, None, true),
            ("3-4", "0", &[], None, false),
            ("1,3", "0,2", whole, SingleNumaNode, false),
            ("1-4", "0", whole, BestEffort, false),
            ("3-4", "0-1", whole, BestEffort, true),
            ("3-4", "0", &[], SingleNumaNode, true),
            ("3-4", "0", &[], Restricted, true),
            ("2-7", "0", &[], Restricted, false),
            ("3-4", "0", &["align-by-socket"], Restricted, false),
            ("3-4,9", "0", whole, SingleNumaNode, false),
        ] {
            let found = misalignment(&cpus(set), &machine(1, 2, 2, 2), &config(reserved, options, policy));
            assert_eq!(found.is_some(), flagged, "{set} with {reserved} reserved, {options:?}, {policy}");
        }
    }
}
