//! The arm64 guest, which lives in its initramfs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::disks::Root;
use super::process::{run, tool};
use super::setup::programs;
use super::suite::Suite;
use super::{apt, cache, kernel};
use crate::host::cross;

pub const PROGRAMS: [&str; 3] = ["pinwarden", "lab-guest", "probe-check"];
const PACKAGES: &str = "bpftool busybox-static libgcc-s1";
const INIT: &str = "#!/bin/busybox sh\nset -e\n/bin/busybox --install -s /bin\n\
                    export PATH=/usr/local/bin:/usr/sbin:/usr/bin\nmkdir -p /dev /proc /sys /tmp\n\
                    mount -t devtmpfs dev /dev\nmount -t proc proc /proc\nmount -t sysfs sysfs /sys\n\
                    mount -t cgroup2 none /sys/fs/cgroup\nmount -t tracefs none /sys/kernel/tracing\n\
                    for module in virtio_pci virtio_net virtio_rng; do modprobe $module; done\n\
                    ip link set lo up\nip link set eth0 up\nip address add 10.0.2.15/24 dev eth0\n\
                    hostname node1\nlab-guest serve &\nwhile :; do wait; done\n";

/// Writes `initramfs` in `dir`, with this checkout's programs and `files`. Returns the kernel's path.
pub fn prepare(root: &Root, dir: &Path, files: &[(&str, String)]) -> Result<PathBuf> {
    programs(&[("qemu-system-aarch64", "qemu-system-arm")])?;
    let (base, tree) = (cache::entry("arm64", PACKAGES, build_base)?, dir.join("tree"));
    run(tool("cp")?.arg("-a").arg(base.join("tree")).arg(&tree))?;
    fs::create_dir_all(tree.join("usr/local/bin"))?;
    for program in PROGRAMS {
        let built = cross::output_dir("debug").join(program);
        fs::copy(&built, tree.join("usr/local/bin").join(program))
            .with_context(|| format!("no {}", built.display()))?;
    }
    for (name, text) in files {
        let file = tree.join(name.trim_start_matches('/'));
        fs::create_dir_all(file.parent().context("a file has no directory")?)?;
        fs::write(file, text)?;
    }
    kernel::pack(root, &tree, INIT, &dir.join("initramfs"))?;
    Ok(base.join("vmlinuz"))
}

/// Fills a cache entry with the arm64 kernel and the Debian packages of the initramfs.
fn build_base(entry: &Path) -> Result<()> {
    let (tree, stable) = (entry.join("tree"), Suite::open("bookworm", "arm64")?);
    apt::new_tree(&tree)?;
    stable.unpack(&apt::closure_by(stable.tool("apt-get")?, PACKAGES)?, &tree)?;
    kernel::unpack(&Suite::open("bookworm-backports", "arm64")?, "6.12", "cloud-arm64", entry, &tree)
}
