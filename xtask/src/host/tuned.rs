//! `TuneD` and its Python, as a tar file to unpack over the guest's root.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::disks::PACKAGES;
use super::process::{output, tool};
use super::{apt, cache};

/// The scheduler plugin imports perf's Python module, which needs none of that package's other dependencies.
const PERF: &str = "linux-perf libnuma1";

/// Builds an archive of `TuneD` and its dependencies unless it is cached, and returns its path.
pub fn archive() -> Result<PathBuf> {
    Ok(cache::entry("tuned", &format!("{PACKAGES} {PERF}"), build)?.join("tuned.tar"))
}

/// Fills a cache entry with the archive of `TuneD`.
fn build(entry: &Path) -> Result<()> {
    let tree = tempfile::tempdir_in(entry)?;
    let (present, mut packages) = apt::with_current_lists(|| Ok((apt::closure(PACKAGES)?, apt::closure("tuned")?)))?;
    packages.extend(PERF.split(' ').map(String::from));
    packages.retain(|name| !present.contains(name));
    apt::new_tree(tree.path())?;
    apt::unpack(&packages, tree.path())?;
    output(tool("tar")?.arg("-cf").arg(entry.join("tuned.tar")).arg("-C").arg(tree.path()).args(["etc", "usr"]))
        .map(drop)
}
