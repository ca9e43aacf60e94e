//! Installs what the build and the lab need and this machine lacks. Each step says what it will do first.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::disks::Root;
use super::process::{as_root, find, output, run};
use super::{apt, cache};

const BPF_LINKER: &str = "0.13.0";
/// The linker's LLVM must be no older than rustc's.
const LLVM: u32 = 22;

/// Each program, with the Debian package that has it.
const LAB_PROGRAMS: &[(&str, &str)] =
    &[("qemu-system-x86_64", "qemu-system-x86"), ("mke2fs", "e2fsprogs"), ("openssl", "openssl")];
const TEST_PROGRAMS: &[(&str, &str)] = &[("bpftool", "bpftool"), ("node", "nodejs"), ("npm", "npm")];

/// Each has the needs of the one before it too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Purpose {
    /// `cargo build`
    Build,
    /// `cargo xtask demo`
    Demo,
    /// Every test and scenario
    Test,
}

pub fn set_up(purpose: Purpose) -> Result<()> {
    rust_source()?;
    bpf_linker()?;
    if purpose >= Purpose::Demo {
        ensure!(cfg!(target_arch = "x86_64"), "the lab needs an x86-64 machine");
        programs(LAB_PROGRAMS)?;
        Root::get()?;
    }
    if purpose >= Purpose::Test {
        programs(TEST_PROGRAMS)?;
        prometheus()?;
    }
    Ok(())
}

/// Installs the package of each program that is missing.
pub fn programs(programs: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> = programs.iter().filter(|(name, _)| find(name).is_none()).map(|entry| entry.1).collect();
    if missing.is_empty() { Ok(()) } else { apt::install(&missing) }
}

/// A line of `rustc -vV`.
fn rustc_detail(name: &str) -> Result<String> {
    let details = output(Command::new("rustc").arg("-vV"))?;
    let value = details.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    value.map(str::to_owned).with_context(|| format!("`rustc -vV` gives no {name}"))
}

fn rust_source() -> Result<()> {
    let rustlib = PathBuf::from(output(Command::new("rustc").arg("--print=sysroot"))?.trim()).join("lib/rustlib");
    let present = || rustlib.join("src/rust/library/core").exists();
    if present() {
        return Ok(());
    }
    eprintln!("Installing rust-src into {}: the probes' `core` is built from source", rustlib.display());
    match output(Command::new("rustup").args(["component", "add", "rust-src"])) {
        Ok(_) if present() => return Ok(()),
        Ok(_) => eprintln!("rustup does not manage this toolchain; trying conda-forge"),
        Err(_) => eprintln!("`rustup component add rust-src` did not work; trying conda-forge"),
    }
    let prefix = cache::conda("rust-src", &[&format!("rust-src={}", rustc_detail("release")?)])
        .context("rust-src is missing; `rustup component add rust-src` is the usual way to get it")?;
    let mut copy = if is_writable(&rustlib) { Command::new("cp") } else { as_root("cp")? };
    run(copy.arg("-R").arg(prefix.join("lib/rustlib/src")).arg(&rustlib))
}

fn is_writable(dir: &Path) -> bool {
    rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
}

fn bpf_linker() -> Result<()> {
    if find("bpf-linker").is_some() {
        return Ok(());
    }
    let rustc_llvm: u32 = rustc_detail("LLVM version")?.split('.').next().unwrap_or_default().parse()?;
    if rustc_llvm > LLVM {
        bail!("this rustc has LLVM {rustc_llvm}: use Rust 1.95, or put a bpf-linker for that LLVM on PATH");
    }
    let llvm_bin = PathBuf::from(format!("/usr/lib/llvm-{LLVM}/bin"));
    let needed = [format!("llvm-{LLVM}-dev"), format!("libpolly-{LLVM}-dev"), "libzstd-dev".into()];
    let missing: Vec<_> = needed.iter().map(String::as_str).filter(|package| !apt::is_installed(package)).collect();
    if !missing.is_empty() {
        apt::install(&missing).context("bpf-linker is missing, and building it needs LLVM")?;
    }
    eprintln!("Installing bpf-linker {BPF_LINKER} with `cargo install`");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([llvm_bin].into_iter().chain(std::env::split_paths(&path)))?;
    run(Command::new("cargo")
        .env("PATH", path)
        .args(["install", "bpf-linker", "--version", BPF_LINKER, "--locked", "--no-default-features"])
        .arg(format!("--features=llvm-{LLVM}")))?;
    find("bpf-linker").map(drop).context("bpf-linker is installed; put cargo's bin directory on PATH")
}

/// Unpacked and not installed, because Debian would start it as a service.
fn prometheus() -> Result<()> {
    const PROGRAMS: [&str; 2] = ["prometheus", "promtool"];
    if PROGRAMS.into_iter().all(|program| find(program).is_some()) {
        return Ok(());
    }
    let tools = cache::tools()?;
    eprintln!("Unpacking Prometheus into {}", tools.display());
    let scratch = tempfile::tempdir_in(cache::dir()?)?;
    apt::unpack(&["prometheus".into()], scratch.path())?;
    fs::create_dir_all(&tools)?;
    for program in PROGRAMS {
        fs::rename(scratch.path().join("usr/bin").join(program), tools.join(program))?;
    }
    Ok(())
}
