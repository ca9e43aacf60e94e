//! pinwarden's pure logic. Nothing here does I/O or reads a clock: time and the node's state come in as values,
//! so any decision can be replayed from a snapshot.

#![warn(unreachable_pub)]

pub mod account;
pub mod alloc;
pub mod cgroup_path;
pub mod cpu_mask;
pub mod cpuset;
pub mod enforce;
pub mod explain;
pub mod ids;
pub mod journal;
pub mod judge;
pub mod kubelet;
pub mod labels;
mod model;
mod newer;
pub mod pod;
pub mod promises;
pub mod quantity;
pub mod rate_limit;
pub mod report;
mod resizes;
mod runtimes;
pub mod scenario;
pub mod scheduler;
mod sealed;
pub mod stalls;
pub mod status;
pub mod text;
pub mod time;
pub mod topology;
pub mod view;
