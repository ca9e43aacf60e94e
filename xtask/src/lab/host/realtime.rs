//! What the real-time guest needs beyond the others: Debian's `rt` kernel, and an image of real pollers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::disks::Root;
use super::image::Image;
use super::process::{output, run};
use super::{apt, cache};

pub const POLLERS_IMAGE: &str = "lab.invalid/pollers:1";
/// It forwards from a null device to itself, with no huge pages.
pub const TESTPMD_ARGUMENTS: &str = "--no-huge -m 64 --no-pci --no-shconf --no-telemetry -d librte_net_null.so.23 \
                                     -d librte_mempool_ring.so.23 --vdev net_null0 \
                                     -- --total-num-mbufs 2048 --forward-mode io --auto-start --stats-period 5";

const SERIES: &str = "6.12";
/// Those that the guest's scripts load, and `dummy`, for a scenario to load.
const MODULES: &str = "crc32c_generic dummy ext4 nvme overlay veth virtio_blk virtio_net virtio_pci virtio_rng";
/// This kernel has no disk driver built in. The root disk gets its modules from here.
const INIT: &str = "#!/busybox sh\nset -e\n/busybox mkdir -p /bin /dev /disk\n/busybox --install -s /bin\n\
                    mount -t devtmpfs dev /dev\n\
                    for module in crc32c_generic ext4 nvme virtio_rng; do modprobe $module; done\n\
                    until [ -b /dev/nvme0n1 ]; do sleep 0.1; done\nmount -t ext4 /dev/nvme0n1 /disk\n\
                    cp -R /lib/modules /disk/usr/lib\nexec switch_root /disk /init\n";

const POLLER_PACKAGES: &str = "dpdk-dev rt-tests util-linux";
const PROGRAMS: [&str; 3] = ["dpdk-testpmd", "oslat", "chrt"];
/// DPDK loads these as it starts.
const DRIVERS: [&str; 2] = ["librte_net_null.so.23", "librte_mempool_ring.so.23"];

pub struct RealtimeKernel(PathBuf);

impl RealtimeKernel {
    pub fn get(root: &Root) -> Result<Self> {
        cache::entry("realtime", &format!("{SERIES}\n{MODULES}\n{INIT}"), |entry| build_kernel(entry, root)).map(Self)
    }

    pub fn image(&self) -> PathBuf {
        self.0.join("vmlinuz")
    }

    pub fn initramfs(&self) -> PathBuf {
        self.0.join("initramfs")
    }
}

fn build_kernel(entry: &Path, root: &Root) -> Result<()> {
    let scratch = tempfile::tempdir_in(entry)?;
    let (tree, initramfs) = (scratch.path().join("tree"), scratch.path().join("initramfs"));
    let kernel = apt::with_current_lists(|| apt::newest_kernel(SERIES, "rt"))?;
    let release = kernel.trim_start_matches("linux-image-");
    apt::new_tree(&tree)?;
    apt::unpack(&[kernel.clone(), "kmod".into()], &tree)?;
    fs::rename(tree.join(format!("boot/vmlinuz-{release}")), entry.join("vmlinuz"))?;

    let kmod = |name| {
        let mut command = Command::new(tree.join("usr/bin/kmod"));
        command.arg0(name).env("LD_LIBRARY_PATH", tree.join("usr/lib/x86_64-linux-gnu"));
        command
    };
    output(kmod("depmod").arg("-b").arg(&tree).arg(release))?;
    let flags = ["--all", "--show-depends", "--set-version", release, "--dirname"];
    let needed = output(kmod("modprobe").args(flags).arg(&tree).args(MODULES.split(' ')))?;
    let modules = initramfs.join("lib/modules").join(release);
    fs::create_dir_all(&modules)?;
    for file in needed.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()).map(Path::new) {
        fs::copy(file, modules.join(file.file_name().context("a module has no name")?))?;
    }
    for list in ["modules.builtin", "modules.builtin.modinfo", "modules.order"] {
        fs::copy(tree.join("lib/modules").join(release).join(list), modules.join(list))?;
    }
    output(kmod("depmod").arg("-b").arg(&initramfs).arg(release))?;

    fs::copy(root.busybox(), initramfs.join("busybox"))?;
    fs::write(initramfs.join("init"), INIT)?;
    fs::set_permissions(initramfs.join("init"), fs::Permissions::from_mode(0o755))?;
    let mut pack = Command::new(root.busybox());
    pack.current_dir(&initramfs).args(["sh", "-ec", "find . | cpio -o -H newc -R 0:0"]);
    run(pack.stdout(File::create(entry.join("initramfs"))?))
}

/// The archive of [`POLLERS_IMAGE`].
pub fn pollers_image() -> Result<PathBuf> {
    let recipe = format!("{POLLER_PACKAGES}\n{PROGRAMS:?}\n{DRIVERS:?}");
    Ok(cache::entry("pollers", &recipe, build_pollers)?.join("image.tar"))
}

fn build_pollers(entry: &Path) -> Result<()> {
    let tree = tempfile::tempdir_in(entry)?;
    let mut packages = apt::with_current_lists(|| apt::closure(POLLER_PACKAGES))?;
    // The rest is for building programs with DPDK.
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
