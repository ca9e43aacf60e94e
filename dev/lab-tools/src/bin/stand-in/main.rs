//! Stands in for allocators that the lab cannot install. It pins containers through the real runtime and keeps the
//! allocator's record, so it is for the lab's guest only.

mod dra;
mod grpc;
mod runtime;
mod topology_aware;

use std::fs;
use std::path::Path;

use agent_engine::cpuset::CpuSet;
use anyhow::{Context, Result};
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// dra-driver-cpu, with two CPUs for each claim
    Dra,
    /// nri-plugins' topology-aware policy
    TopologyAware,
}

/// Runs a stand-in for a DRA driver or an NRI resource policy.
fn main() -> Result<()> {
    let online: CpuSet = fs::read_to_string("/sys/devices/system/cpu/online")?.trim().parse()?;
    // Both real allocators keep a reserved CPU out of the shared pool.
    let cpus = online.iter().skip(1).collect();
    match Command::parse() {
        Command::Dra => dra::run(cpus),
        Command::TopologyAware => topology_aware::run(cpus),
    }
}

/// Picks the lowest `count` free CPUs outside core 0, which in the lab's numbering fills whole cores first.
fn pick(free: &CpuSet, count: usize) -> CpuSet {
    free.iter().filter(|cpu| cpu.number() > 1).take(count).collect()
}

/// Replaces a JSON file atomically by a rename, as both real allocators do.
fn replace(path: &Path, content: &serde_json::Value) -> Result<()> {
    let draft = path.with_extension("saving");
    fs::create_dir_all(path.parent().context("no directory")?)?;
    fs::write(&draft, content.to_string())?;
    Ok(fs::rename(draft, path)?)
}
