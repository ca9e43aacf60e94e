//! containerd 2, for its NRI. Debian 12 has only 1.6, but the programs of Debian's `sid` run on it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::cache;
use super::suite::Suite;

pub const PROGRAMS: [&str; 3] = ["containerd", "containerd-shim-runc-v2", "ctr"];
const SUITE: &str = "sid";

/// Downloads containerd 2 unless it is cached, and returns the directory that has [`PROGRAMS`].
pub fn with_nri() -> Result<PathBuf> {
    cache::entry("containerd", SUITE, fetch)
}

/// Fills a cache entry with [`PROGRAMS`] from Debian's package.
fn fetch(entry: &Path) -> Result<()> {
    let tree = tempfile::tempdir_in(entry)?;
    Suite::open(SUITE, "amd64")?.unpack(&["containerd".into()], tree.path())?;
    PROGRAMS.into_iter().try_for_each(|name| Ok(fs::rename(tree.path().join("usr/bin").join(name), entry.join(name))?))
}
