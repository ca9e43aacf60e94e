//! The kernels that are not on the root disk, each with an initramfs that has its modules.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::disks::Root;
use super::process::{output, run};
use super::suite::Suite;
use super::{apt, cache};

/// The modules that the guests' scripts load, and `dummy` for a scenario. Not every kernel has `crc32c_generic`.
const MODULES: &str = "crc32c_generic dummy ext4 nvme overlay veth virtio_blk virtio_net virtio_pci virtio_rng";
/// The initramfs's init script. These kernels may have no disk driver built in. It copies the modules to the root disk.
const INIT: &str = "#!/busybox sh\nset -e\n/busybox mkdir -p /bin /dev /disk\n/busybox --install -s /bin\n\
                    mount -t devtmpfs dev /dev\n\
                    for module in crc32c_generic ext4 nvme virtio_rng; do modprobe $module || true; done\n\
                    until [ -b /dev/nvme0n1 ]; do sleep 0.1; done\nmount -t ext4 /dev/nvme0n1 /disk\n\
                    cp -R /lib/modules /disk/usr/lib\nexec switch_root /disk /init\n";

pub struct Kernel(PathBuf);

impl Kernel {
    /// Downloads, unless it is cached, the newest kernel of a series such as `6.12` and a flavour such as `rt`.
    pub fn get(root: &Root, suite: &str, series: &str, flavour: &str) -> Result<Self> {
        let build = |entry: &Path| {
            let files = tempfile::tempdir_in(entry)?;
            unpack(&Suite::open(suite, "amd64")?, series, &format!("{flavour}-amd64"), entry, files.path())?;
            fs::copy(root.busybox(), files.path().join("busybox"))?;
            pack(root, files.path(), INIT, &entry.join("initramfs"))
        };
        cache::entry("kernel", &format!("{suite} {series} {flavour}\n{MODULES}\n{INIT}"), build).map(Self)
    }

    /// The path of the kernel's image.
    pub fn image(&self) -> PathBuf {
        self.0.join("vmlinuz")
    }

    /// The path of the kernel's initramfs.
    pub fn initramfs(&self) -> PathBuf {
        self.0.join("initramfs")
    }
}

/// Puts `vmlinuz` in `entry`, and the modules that the lab needs under `files`.
pub fn unpack(suite: &Suite, series: &str, flavour: &str, entry: &Path, files: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(entry)?;
    let tree = scratch.path();
    let image = apt::newest_kernel(suite.tool("apt-cache")?, series, flavour)?;
    let release = image.trim_start_matches("linux-image-");
    // From Linux 7 on, `linux-image` is a metapackage that depends on the other parts.
    let listed = output(suite.tool("apt-cache")?.args(["pkgnames", "linux-"]))?;
    let parts = ["image", "base", "binary", "modules"].map(|part| format!("linux-{part}-{release}"));
    let parts: Vec<_> = parts.into_iter().filter(|part| listed.lines().any(|name| name == part)).collect();
    apt::new_tree(tree)?;
    suite.unpack(&parts, tree)?;
    apt::unpack(&["kmod".into()], tree)?;
    let all = tree.join("lib/modules").join(release);
    let places = [tree.join(format!("boot/vmlinuz-{release}")), all.join("vmlinuz")];
    fs::copy(places.iter().find(|file| file.exists()).context("the packages have no kernel")?, entry.join("vmlinuz"))?;

    let kmod = |name| {
        let mut command = Command::new(tree.join("usr/bin/kmod"));
        command.arg0(name).env("LD_LIBRARY_PATH", tree.join("usr/lib/x86_64-linux-gnu"));
        command
    };
    output(kmod("depmod").arg("-b").arg(tree).arg(release))?;
    let flags = ["--all", "--show-depends", "--set-version", release, "--dirname"];
    // Ignore the exit status: `modprobe` fails for a module that this kernel lacks, but still lists the others.
    let needed = String::from_utf8(kmod("modprobe").args(flags).arg(tree).args(MODULES.split(' ')).output()?.stdout)?;
    let modules = files.join("lib/modules").join(release);
    fs::create_dir_all(&modules)?;
    for file in needed.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()).map(Path::new) {
        fs::copy(file, modules.join(file.file_name().context("a module has no name")?))?;
    }
    for list in ["modules.builtin", "modules.builtin.modinfo", "modules.order"] {
        fs::copy(all.join(list), modules.join(list))?;
    }
    output(kmod("depmod").arg("-b").arg(files).arg(release)).map(drop)
}

/// Writes an initramfs of `files`, with this script as its first process.
pub fn pack(root: &Root, files: &Path, init: &str, to: &Path) -> Result<()> {
    fs::write(files.join("init"), init)?;
    fs::set_permissions(files.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::set_permissions(files, fs::Permissions::from_mode(0o755))?;
    let mut pack = Command::new(root.busybox());
    pack.current_dir(files).args(["sh", "-ec", "find . | cpio -o -H newc -R 0:0"]);
    run(pack.stdout(File::create(to)?))
}
