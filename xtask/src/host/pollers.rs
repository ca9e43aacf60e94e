//! A container image of real busy-polling programs: DPDK's testpmd and oslat.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::disks::Root;
use super::image::Image;
use super::process::output;
use super::{apt, cache};

pub const POLLERS_IMAGE: &str = "lab.invalid/pollers:1";
/// Makes testpmd forward from a null device to itself, with no huge pages.
pub const TESTPMD_ARGUMENTS: &str = "--no-huge -m 64 --no-pci --no-shconf --no-telemetry -d librte_net_null.so.23 \
                                     -d librte_mempool_ring.so.23 --vdev net_null0 \
                                     -- --total-num-mbufs 2048 --forward-mode io --auto-start --stats-period 5";

const POLLER_PACKAGES: &str = "dpdk-dev rt-tests util-linux";
const PROGRAMS: [&str; 3] = ["dpdk-testpmd", "oslat", "chrt"];
/// The drivers that DPDK loads at run time.
const DRIVERS: [&str; 2] = ["librte_net_null.so.23", "librte_mempool_ring.so.23"];

/// Builds the archive of [`POLLERS_IMAGE`] unless it is cached, and returns its path.
pub fn pollers_image() -> Result<PathBuf> {
    let recipe = format!("{POLLER_PACKAGES}\n{PROGRAMS:?}\n{DRIVERS:?}");
    Ok(cache::entry("pollers", &recipe, build_pollers)?.join("image.tar"))
}

/// Fills a cache entry with the image: the programs, and the libraries that they need.
fn build_pollers(entry: &Path) -> Result<()> {
    let tree = tempfile::tempdir_in(entry)?;
    let mut packages = apt::with_current_lists(|| apt::closure(POLLER_PACKAGES))?;
    // The other dependencies are only for compiling against DPDK.
    packages.retain(|name| POLLER_PACKAGES.split(' ').any(|own| own == name) || is_runtime_library(name));
    apt::new_tree(tree.path())?;
    apt::unpack(&packages, tree.path())?;

    let libraries = tree.path().join("usr/lib/x86_64-linux-gnu");
    let mut image = Image::with_busybox(&fs::read(Root::get()?.busybox())?)?;
    let mut needed = BTreeSet::from(DRIVERS.map(str::to_owned));
    for driver in DRIVERS {
        needed.extend(linked_by(&libraries.join(driver), &libraries)?);
    }
    for program in PROGRAMS {
        let file = tree.path().join("usr/bin").join(program);
        image.add_program(program, &fs::read(&file)?)?;
        needed.extend(linked_by(&file, &libraries)?);
    }
    for name in needed {
        image.add_library(&name, &fs::read(libraries.join(&name)).with_context(|| format!("cannot read {name}"))?)?;
    }
    Ok(fs::write(entry.join("image.tar"), image.save_as(POLLERS_IMAGE)?)?)
}

/// Whether a Debian package holds shared libraries that the pollers may need at run time.
fn is_runtime_library(package: &str) -> bool {
    (package.starts_with("lib") || ["ibverbs-providers", "zlib1g"].contains(&package)) && !package.ends_with("-dev")
}

/// The names of the libraries that a file needs, with the loader's own.
fn linked_by(file: &Path, libraries: &Path) -> Result<Vec<String>> {
    const LOADER: &str = "ld-linux-x86-64.so.2";
    let listed =
        output(Command::new(libraries.join(LOADER)).arg("--library-path").arg(libraries).arg("--list").arg(file))?;
    let names =
        listed.lines().filter_map(|line| Some(line.split_once(" => ")?.0.trim())).filter(|name| !name.contains('/'));
    Ok(names.chain([LOADER]).map(str::to_owned).collect())
}
