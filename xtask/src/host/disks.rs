//! The guest's two disks. The root disk is Debian's packages, unpacked once and cached. The payload is a tar file
//! with everything that changes between runs, which the guest unpacks over its root as it boots.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::guest::Guest;
use super::image::{Image, append};
use super::process::{output, tool};
use super::{apt, cache, containerd, target_dir, workspace};

/// The container image of the lab's pods and of their sandboxes.
pub const WORK_IMAGE: &str = "lab.invalid/work:1";

pub(super) const PACKAGES: &str = "base-files bash bpftool busybox-static containerd containernetworking-plugins coreutils crun \
                        dash dbus findutils grep iproute2 irqbalance kmod libc-bin mawk mount procps runc sed strace systemd \
                        util-linux";
const KERNELS: [&str; 2] = ["6.12", "6.1"];
/// The init script. The root disk is NVMe, whose driver is built in. The payload is virtio: two NVMe disks could swap.
const INIT: &str = "#!/bin/sh -e\nmount -t devtmpfs dev /dev || true\nmodprobe -a virtio_pci virtio_blk\n\
                    until [ -b /dev/vda ]; do sleep 0.1; done\ntar -xmf /dev/vda -C /\nexec /etc/lab/boot\n";
/// What `lab-guest` is linked against, for its container image.
const LIBRARIES: [&str; 3] = ["ld-linux-x86-64.so.2", "libc.so.6", "libgcc_s.so.1"];

/// The cached root disk, with the files from it that the host needs.
pub struct Root(PathBuf);

impl Root {
    /// Returns the cached root disk, building it first if needed.
    pub fn get() -> Result<Self> {
        let kubernetes = cache::kubernetes()?;
        let recipe = format!("{PACKAGES}\n{KERNELS:?}\n{LIBRARIES:?}\n{INIT}\n{}", kubernetes.display());
        cache::entry("root", &recipe, |entry| build_root(entry, &kubernetes)).map(Self)
    }

    /// The path of the guest's root disk.
    pub fn disk(&self) -> PathBuf {
        self.0.join("root.img")
    }

    /// The path of the guest's kernel of this series.
    pub fn kernel(&self, series: &str) -> PathBuf {
        self.0.join(format!("vmlinuz-{series}"))
    }

    /// The path of busybox, which is statically linked and so runs on the host too.
    pub fn busybox(&self) -> PathBuf {
        self.0.join("busybox")
    }

    /// Writes the archive that the guest unpacks at boot: the lab's configuration files, this checkout's programs, the
    /// container image, and `files`.
    pub fn write_payload(&self, path: &Path, guest: Guest, files: &[(&str, String)]) -> Result<()> {
        let mut payload = tar::Builder::new(File::create(path)?);
        payload.sparse(false);
        payload.mode(tar::HeaderMode::Deterministic);
        payload.append_dir_all("etc", workspace().join("dev/lab-guest/overlay/etc"))?;
        for program in ["pinwarden", "lab-guest"] {
            append(&mut payload, &format!("usr/local/bin/{program}"), &built(program)?)?;
        }
        for program in containerd::programs(guest.parts().containerd)? {
            let name = program.file_name().unwrap_or_default().display();
            append(&mut payload, &format!("usr/bin/{name}"), &fs::read(&program)?)?;
        }
        if let Some(release) = guest.parts().kubelet {
            let prefix = cache::conda("kubelet", &[&format!("kubernetes-node={release}")])?;
            append(&mut payload, "usr/local/bin/kubelet", &fs::read(prefix.join("bin/kubelet"))?)?;
        }
        append(&mut payload, "etc/lab/work.tar", &self.work_image()?)?;
        for (name, text) in files {
            append(&mut payload, name.trim_start_matches('/'), text.as_bytes())?;
        }
        let file = payload.into_inner()?;
        Ok(file.set_len(file.metadata()?.len().next_multiple_of(1 << 20))?)
    }

    /// Builds the archive of `WORK_IMAGE`.
    fn work_image(&self) -> Result<Vec<u8>> {
        let mut image = Image::with_busybox(&fs::read(self.busybox())?)?;
        for program in ["lab-guest", "follow-cpus"] {
            image.add_program(program, &built(program)?)?;
        }
        for library in LIBRARIES {
            image.add_library(library, &fs::read(self.0.join(library))?)?;
        }
        image.save_as(WORK_IMAGE)
    }
}

/// Reads a program from `target/debug`.
fn built(program: &str) -> Result<Vec<u8>> {
    let path = target_dir().join("debug").join(program);
    fs::read(&path).with_context(|| format!("cannot read {}; run `cargo build`", path.display()))
}

/// Fills a cache entry with the root disk and kernels. It needs no privileges, since no install script runs.
fn build_root(entry: &Path, kubernetes: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(entry)?;
    let tree = scratch.path().join("tree");
    let packages = apt::with_current_lists(|| {
        let newest = |series| apt::newest_kernel(tool("apt-cache")?, series, "cloud-amd64");
        let kernels = KERNELS.into_iter().map(newest).collect::<Result<_>>()?;
        Ok([apt::closure(PACKAGES)?, kernels].concat())
    })?;
    eprintln!("Building the guest's disk from {} Debian packages in {}", packages.len(), entry.display());
    apt::new_tree(&tree)?;
    for dir in ["usr/local/bin", "opt/runc/bin"] {
        fs::create_dir_all(tree.join(dir))?;
    }
    apt::unpack(&packages, &tree)?;
    for modules in fs::read_dir(tree.join("usr/lib/modules"))? {
        let release = modules?.file_name().display().to_string();
        output(Command::new(tree.join("usr/bin/kmod")).arg0("depmod").arg("-b").arg(&tree).arg(&release))?;
        let series = release.split('.').take(2).collect::<Vec<_>>().join(".");
        fs::rename(tree.join(format!("boot/vmlinuz-{release}")), entry.join(format!("vmlinuz-{series}")))?;
    }
    symlink("mawk", tree.join("usr/bin/awk"))?;
    symlink("/run", tree.join("var/run"))?;
    fs::write(tree.join("init"), INIT)?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::copy(kubernetes.join("bin/kubelet"), tree.join("usr/local/bin/kubelet"))?;
    fs::copy(kubernetes.join("bin/runc"), tree.join("opt/runc/bin/runc"))?;
    // The runc from conda-forge needs a newer libseccomp than Debian's.
    fs::copy(kubernetes.join("lib/libseccomp.so.2"), tree.join("usr/lib/x86_64-linux-gnu/libseccomp.so.2"))?;
    fs::copy(tree.join("usr/bin/busybox"), entry.join("busybox"))?;
    for library in LIBRARIES {
        fs::copy(tree.join("usr/lib/x86_64-linux-gnu").join(library), entry.join(library))?;
    }
    output(tool("mke2fs")?.args(["-q", "-t", "ext4", "-d"]).arg(&tree).arg(entry.join("root.img")).arg("4G"))?;
    Ok(())
}
