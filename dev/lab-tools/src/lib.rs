//! Cgroups and workloads for the benchmarks and for the checks of the probes. Each cleans up after itself.

pub mod cgroup;
pub mod workload;
