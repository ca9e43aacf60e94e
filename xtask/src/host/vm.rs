//! QEMU, and the connection to the server in its guest.

use std::cell::RefCell;
use std::io::BufReader;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use lab_guest::{Operation, Reply, Request};
use tempfile::TempDir;

use super::control_plane::{API_IN_GUEST, ControlPlane, secret};
use super::disks::Root;
use super::guest::{Guest, KernelBuild};
use super::kernel::Kernel;
use super::ports::free_port;
use super::process::{Daemon, last_lines, tool};
use super::{arm64, cache, tsc};
use crate::host::wait::{wait_until_within, wait_within};

/// The node's address, which exists only inside QEMU.
pub const NODE_IP: &str = "10.0.2.15";
pub const AGENT_PORT: u16 = 9757;

const BOOT_TIMEOUT: Duration = Duration::from_mins(4);
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);
const KVM_TRIAL_TIMEOUT: Duration = Duration::from_secs(8);

/// With `norandmaps`, the emulator can reuse the code that it has translated for an earlier process.
const KERNEL_ARGUMENTS: &str = "quiet panic=-1 oops=panic mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests";
const X86_ARGUMENTS: &str = "root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 tsc=reliable";
/// Single-threaded: with a thread for each CPU, the emulated kernel panics on repeated attaching and detaching.
const EMULATION: &str = "tcg,thread=single";
const HEADLESS: [&str; 6] = ["-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"];

pub struct Vm {
    qemu: RefCell<Daemon>,
    /// Holds the payload, with its credentials, and the changes to the root disk.
    _scratch: TempDir,
    console: PathBuf,
    token: String,
    command_port: u16,
    pub agent_port: u16,
}

impl Vm {
    /// Starts QEMU without waiting; `wait_for_boot` waits. The guest can reach the API server and nothing else.
    pub fn start(guest: Guest, plane: &ControlPlane, logs: &Path) -> Result<Self> {
        let root = Root::get()?;
        let scratch = tempfile::Builder::new().prefix("guest-").tempdir_in(logs)?;
        fs::set_permissions(scratch.path(), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        let (token, command_port, agent_port) = (secret()?, free_port()?, free_port()?);
        let mut files = plane.guest_files()?;
        files.push((lab_guest::TOKEN_FILE, token.clone()));
        // Use symbolic links, because QEMU would read commas and spaces in a path as option syntax.
        std::os::unix::fs::symlink(root.busybox(), scratch.path().join("busybox"))?;

        let network = format!(
            "user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{command_port}-{NODE_IP}:{},\
             hostfwd=tcp:127.0.0.1:{agent_port}-{NODE_IP}:{AGENT_PORT},\
             hostfwd=tcp:127.0.0.1:{kubelet_port}-{NODE_IP}:{kubelet_port},\
             guestfwd=tcp:{API_IN_GUEST}:443-cmd:./busybox nc 127.0.0.1 {}",
            lab_guest::PORT,
            plane.api_port,
            kubelet_port = plane.kubelet_port,
        );
        let hardware = "-smp 12,sockets=2,cores=3,threads=2 -m 4G \
             -object memory-backend-ram,id=ram0,size=2G -numa node,nodeid=0,cpus=0-5,memdev=ram0 \
             -object memory-backend-ram,id=ram1,size=2G -numa node,nodeid=1,cpus=6-11,memdev=ram1 \
             -device virtio-net-pci,netdev=net,romfile= -device virtio-rng-pci";
        let mut qemu = match guest {
            Guest::Arm64 => arm64_machine(&root, scratch.path(), &files)?,
            _ => x86_machine(guest, &root, scratch.path(), &files)?,
        };
        qemu.current_dir(scratch.path()).env("TMPDIR", scratch.path());
        qemu.args(HEADLESS).args(hardware.split_whitespace()).args(["-netdev", &network]);
        let console = logs.join("console.log");
        let qemu = RefCell::new(Daemon::start(&mut qemu, &console)?);
        Ok(Self { qemu, _scratch: scratch, console, token, command_port, agent_port })
    }

    /// Waits until the guest's server answers.
    pub fn wait_for_boot(&self) -> Result<()> {
        wait_until_within(BOOT_TIMEOUT, "the guest has booted", || {
            self.ensure_healthy()?;
            Ok(self.exchange(Operation::Read, "/proc/uptime", &[], Duration::from_secs(1)).is_ok())
        })
    }

    /// Fails if the guest's kernel has panicked, which an oops makes it do, or QEMU has ended.
    pub fn ensure_healthy(&self) -> Result<()> {
        let console = String::from_utf8_lossy(&fs::read(&self.console)?).into_owned();
        if console.contains("Kernel panic") {
            bail!("the guest's kernel panicked; {} ends with:\n{}", self.console.display(), last_lines(&console, 40));
        }
        self.qemu.borrow_mut().ensure_running()
    }

    /// Sends a request to the guest's `lab-guest` server. On failure, reports a kernel panic or QEMU's exit first.
    pub fn request(&self, operation: Operation, argument: &str, body: &[u8]) -> Result<Reply> {
        self.exchange(operation, argument, body, REPLY_TIMEOUT).or_else(|error| {
            self.ensure_healthy()?;
            Err(error).with_context(|| format!("the guest did not answer `{argument}`"))
        })
    }

    /// Sends one request and reads its reply on a new connection, with `limit` as the timeout.
    fn exchange(&self, operation: Operation, argument: &str, body: &[u8], limit: Duration) -> io::Result<Reply> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.command_port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(limit))?;
        stream.set_write_timeout(Some(limit))?;
        Request { token: self.token.clone(), operation, argument: argument.into(), body: body.into() }.send(&stream)?;
        Reply::receive(BufReader::new(stream))
    }
}

/// The QEMU command for an x86-64 guest. Its disks go in `dir`, in which QEMU must run.
fn x86_machine(guest: Guest, root: &Root, dir: &Path, files: &[(&str, String)]) -> Result<Command> {
    let disks = "-drive if=none,id=root,format=raw,file=root.img,snapshot=on \
                 -drive if=none,id=payload,format=raw,file=payload.tar \
                 -device nvme,serial=lab,drive=root -device virtio-blk-pci,drive=payload";
    root.write_payload(&dir.join("payload.tar"), guest, files)?;
    std::os::unix::fs::symlink(root.disk(), dir.join("root.img"))?;
    let with_modules = |kernel: Kernel| (kernel.image(), Some(kernel.initramfs()));
    let (kernel, initramfs) = match guest.parts().kernel {
        KernelBuild::Cloud(series) => (root.kernel(series), None),
        KernelBuild::Realtime => with_modules(Kernel::get(root, "bookworm-security", "6.12", "rt")?),
        KernelBuild::FromSuite { suite, series } => with_modules(Kernel::get(root, suite, series, "cloud")?),
    };
    let accelerator = if kvm_works(root)? { "kvm" } else { EMULATION };
    let arguments =
        format!("{KERNEL_ARGUMENTS} {X86_ARGUMENTS} tsc_early_khz={} {}", tsc::khz()?, guest.kernel_arguments());
    let mut qemu = qemu(accelerator, &kernel, &arguments)?;
    qemu.args(initramfs.iter().flat_map(|file| ["-initrd".as_ref(), file.as_os_str()])).args(disks.split_whitespace());
    Ok(qemu)
}

/// The QEMU command for the arm64 guest, with the CPU model of a Graviton 2.
fn arm64_machine(root: &Root, dir: &Path, files: &[(&str, String)]) -> Result<Command> {
    let kernel = arm64::prepare(root, dir, files)?;
    let mut qemu = tool("qemu-system-aarch64")?;
    qemu.args(["-machine", "virt,gic-version=3", "-cpu", "neoverse-n1", "-accel", EMULATION, "-initrd", "initramfs"]);
    qemu.args(["-append", &format!("{KERNEL_ARGUMENTS} console=ttyAMA0"), "-kernel"]).arg(kernel);
    Ok(qemu)
}

/// The base QEMU command for x86-64. The CPU model is Intel's, because with `max` Linux 6.1 sees no SMT siblings.
fn qemu(accelerator: &str, kernel: &Path, arguments: &str) -> Result<Command> {
    let mut qemu = tool("qemu-system-x86_64")?;
    qemu.args(["-machine", "q35", "-cpu", "Nehalem,vendor=GenuineIntel"]);
    qemu.args(["-accel", accelerator, "-append", arguments, "-kernel"]).arg(kernel);
    Ok(qemu)
}

/// Whether KVM can run a guest. In a nested VM `/dev/kvm` may open and still not work, so this boots a kernel as far
/// as its search for a root disk. The result is cached until the host restarts.
fn kvm_works(root: &Root) -> Result<bool> {
    // Without VMX or SVM, `/dev/kvm` is a software hypervisor, which is made for guests with special kernels.
    let has_virtualization =
        fs::read_to_string("/proc/cpuinfo")?.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"));
    if !has_virtualization || fs::File::options().read(true).write(true).open("/dev/kvm").is_err() {
        return Ok(false);
    }
    let trial = cache::entry("kvm", &fs::read_to_string("/proc/sys/kernel/random/boot_id")?, |entry| {
        let console = entry.join("console.log");
        let mut command = qemu("kvm", &root.kernel("6.12"), "console=ttyS0 quiet panic=-1")?;
        let mut qemu = Daemon::start(command.args(HEADLESS).args(["-smp", "2", "-m", "512M"]), &console)?;
        // A timeout is no error: the console log decides.
        let _ = wait_within(KVM_TRIAL_TIMEOUT, "the trial has ended", || Ok(qemu.ensure_running().err()));
        Ok(())
    })?;
    Ok(String::from_utf8_lossy(&fs::read(trial.join("console.log"))?).contains("Unable to mount root fs"))
}
