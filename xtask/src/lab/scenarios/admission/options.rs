//! Picks random CPU manager options that a given kubelet release accepts.

use anyhow::Result;
use fastrand::Rng;

use super::random::compare;
use crate::lab::{Kubelet, Lab};

const CORES: &str = "distribute-cpus-across-cores";
const NUMA: &str = "distribute-cpus-across-numa";
const UNCORE: &str = "prefer-align-cpus-by-uncorecache";
const WHOLE: &str = "full-pcpus-only";
const SOCKET: &str = "align-by-socket";
/// Each policy option, with the first minor release in the lab that has it.
const OPTIONS: [(&str, u64); 6] =
    [(WHOLE, 29), (NUMA, 29), (SOCKET, 29), (CORES, 31), (UNCORE, 32), ("strict-cpu-reservation", 32)];
const CONFLICTS: [[&str; 2]; 5] =
    [[CORES, WHOLE], [CORES, NUMA], [UNCORE, CORES], [UNCORE, NUMA], [SOCKET, "single-numa-node"]];

/// Proves that the allocator predicts kubelet 1.`minor` over thirty random steps, under options seeded by `minor`.
pub fn with_random_options(lab: &Lab, minor: u64) -> Result<()> {
    let mut random = Rng::with_seed(minor);
    let policy = ["none", "best-effort", "restricted", "single-numa-node"][random.usize(..4)];
    let mut options: Vec<&str> = Vec::new();
    for (option, since) in OPTIONS {
        let is_chosen = |name: &&str| [option, policy].contains(name) || options.contains(name);
        if since <= minor && random.bool() && !CONFLICTS.iter().any(|pair| pair.iter().all(is_chosen)) {
            options.push(option);
        }
    }
    let (reserved, allocatable) = [("0", "11"), ("0-1", "10"), ("0,6", "10")][random.usize(..3)];
    let kubelet = Kubelet::STATIC.options(options.leak()).gates(&["CPUManagerPolicyAlphaOptions"]).reserved(reserved);
    lab.configure_kubelet(kubelet.topology(policy, if random.bool() { "pod" } else { "container" }))?;
    compare(lab, minor, 30, allocatable)
}
