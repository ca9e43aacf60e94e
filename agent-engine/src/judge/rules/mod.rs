//! Each rule checks one link between grant, promise, cpuset and where threads ran, and gives evidence.

pub(super) mod advisories;
pub(super) mod cpusets;
mod crowds;
pub(super) mod locality;
pub(super) mod noise;
pub(super) mod promises;
pub(super) mod runs;
pub(super) mod stalls;
pub(super) mod threads;
