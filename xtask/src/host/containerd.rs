//! The runtimes that Debian 12 lacks or has too old. The programs of Debian's later suites run on it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::cache;
use super::guest::Containerd;
use super::suite::Suite;

const CONTAINERD: [&str; 3] = ["containerd", "containerd-shim-runc-v2", "ctr"];

/// The programs of this containerd, downloaded unless they are cached. There are none for the one on the root disk.
pub fn programs(version: Containerd) -> Result<Vec<PathBuf>> {
    version.suite().map_or(Ok(Vec::new()), |suite| fetch("containerd", suite, &CONTAINERD))
}

/// gVisor's `runsc`.
pub fn gvisor() -> Result<PathBuf> {
    Ok(fetch("runsc", "trixie", &["runsc"])?.remove(0))
}

/// Downloads a Debian package from `suite` unless it is cached, and returns the paths of these programs in it.
fn fetch(package: &str, suite: &str, programs: &[&str]) -> Result<Vec<PathBuf>> {
    let unpack = |entry: &Path| {
        let tree = tempfile::tempdir_in(entry)?;
        Suite::open(suite, "amd64")?.unpack(&[package.into()], tree.path())?;
        programs.iter().try_for_each(|name| Ok(fs::rename(tree.path().join("usr/bin").join(name), entry.join(name))?))
    };
    let entry = cache::entry(package, suite, unpack)?;
    Ok(programs.iter().map(|name| entry.join(name)).collect())
}
